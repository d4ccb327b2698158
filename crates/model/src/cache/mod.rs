//! The sampler's side of [`Mixer`]: what each layer keeps of the sequences' past, in blocks.
//!
//! The caller decides which block belongs to which sequence, and names them in each pass's spans:
//! a list for each [cache group](Reach), with the same sequences in the same order.

mod reach;
mod teacher_forcing;

use ferl_kernels::cuda::BlockTables;
use ferl_kernels::{DecodePass, KvBlocks, PagedPass, Qkv, Recurrence, Span};
use ferl_params::Params;
use tch::{Kind, Tensor};

pub use self::reach::Reach;
pub use self::teacher_forcing::paged_hidden_states;
use crate::mixer::{Mixer, local_heads};

pub struct Cache {
    groups: Vec<Group>,
    /// One for each shape of layer.
    stores: Vec<Store>,
    /// For each mixer, its store and its layer in that store.
    places: Vec<(usize, usize)>,
}

struct Group {
    /// The block tables of decoding sequences on the device. `None` if no attention reads them.
    tables: Option<BlockTables>,
}

/// The blocks of all layers of one shape.
struct Store {
    group: usize,
    blocks: KvBlocks,
}

impl Cache {
    /// `block_count` gives the size of each group's pool.
    pub fn new(params: &Params, block_count: impl Fn(Reach) -> usize) -> Self {
        let (spec, device) = (params.spec(), params.options().1);
        let (reaches, mixers) = (Reach::groups(spec), &spec.mixers);
        let (mut stores, mut places) = (Vec::new(), Vec::<(usize, usize)>::new());
        for (index, mixer) in mixers.iter().enumerate() {
            if let Some(earlier) = mixers[..index].iter().rposition(|other| other == mixer) {
                places.push((places[earlier].0, places[earlier].1 + 1));
                continue;
            }
            let reach = Reach::of(mixer, spec);
            let group = reaches.iter().position(|&it| it == reach).expect("every mixer's reach");
            let (count, layers) =
                (block_count(reach), mixers.iter().filter(|&it| it == mixer).count());
            let blocks = KvBlocks::new(count, layers, local_heads(params, index), params.options());
            places.push((stores.len(), 0));
            stores.push(Store { group, blocks });
        }
        let groups = (0..reaches.len()).map(|group| Group {
            tables: stores.iter().any(|it| it.group == group).then(|| BlockTables::new(device)),
        });
        Self { groups: groups.collect(), stores, places }
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    pub fn copy_block(&mut self, group: usize, from: u32, to: u32) {
        for store in self.stores.iter_mut().filter(|store| store.group == group) {
            store.blocks.copy_block(from, to);
        }
    }

    /// Fills the blocks with noise, for timing passes whose prompts were never computed.
    pub fn randomise(&mut self) {
        self.stores.iter_mut().for_each(|store| store.blocks.randomise());
    }

    /// The mixer of a pass of any prompts and single tokens.
    pub fn pass<'a>(&'a mut self, spans: &'a [Vec<Span<'a>>]) -> Paged<'a> {
        let passes = self.stores.iter_mut().map(|Store { group, blocks }| -> Pass<'a> {
            let pass = PagedPass::new(blocks, &spans[*group]);
            Box::new(move |qkv, layer| pass.attend(qkv, blocks, layer))
        });
        Paged { passes: passes.collect(), places: &self.places }
    }

    /// Whether the GPU has the kernels for [`Self::decode_pass`].
    pub fn can_decode(&mut self, device: tch::Device) -> bool {
        let empty = |_| ferl_tensor::empty([0], (Kind::Int64, device));
        self.decode_pass(&Vec::from_iter(self.groups.iter().map(empty))).is_some()
    }

    /// For each group, what [`Self::decode_pass`] reads of a pass of `rows`. The first are the
    /// `spans` of one token each, as [`BlockTables::describe`] takes them.
    pub fn describe(&mut self, spans: &[Vec<Span>], ids: &[u64], rows: usize) -> Vec<Vec<i64>> {
        let words = self.groups.iter_mut().zip(spans).map(|(group, spans)| {
            group.tables.as_mut().map_or_else(Vec::new, |tables| tables.describe(spans, ids, rows))
        });
        words.collect()
    }

    /// [`Self::describe`] for a pass of padding alone, which changes no block.
    pub fn describe_padding(&self, rows: usize) -> Vec<Vec<i64>> {
        let words = self.groups.iter().map(|group| {
            group.tables.as_ref().map_or_else(Vec::new, |_| BlockTables::padding(0..rows).collect())
        });
        words.collect()
    }

    /// The mixer of a pass that a CUDA graph can record. Before each pass, the caller copies its
    /// [description](Self::describe) into `words`. `None` without the GPU's kernels.
    pub fn decode_pass<'a>(&'a mut self, words: &[Tensor]) -> Option<Paged<'a>> {
        let passes = self.stores.iter_mut().map(|Store { group, blocks }| -> Option<Pass<'a>> {
            let pass = DecodePass::new(blocks, words[*group].shallow_clone())?;
            Some(Box::new(move |qkv, layer| pass.attend(qkv, blocks, layer)))
        });
        Some(Paged { passes: passes.collect::<Option<_>>()?, places: &self.places })
    }
}

/// One store's share of a pass, for any of its layers.
type Pass<'a> = Box<dyn FnMut(Qkv, usize) -> Tensor + 'a>;

/// A pass that adds its tokens to the cache, and lets them see the earlier ones there.
pub struct Paged<'a> {
    passes: Vec<Pass<'a>>,
    places: &'a [(usize, usize)],
}

impl Mixer for Paged<'_> {
    fn attend(&mut self, mixer: usize, qkv: Qkv) -> Tensor {
        let (store, layer) = self.places[mixer];
        self.passes[store](qkv, layer)
    }

    fn scan(&mut self, _: usize, _: Recurrence) -> Tensor {
        unreachable!("the cache is made for attention layers alone")
    }
}
