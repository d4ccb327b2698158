//! The sampler's side of [`Mixer`]: what each layer keeps of the sequences' past, in blocks.
//!
//! The caller decides which block belongs to which sequence, and names them in each pass's spans:
//! a list for each [cache group](Reach), with the same sequences in the same order.

mod reach;
mod store;
mod teacher_forcing;

use ferl_kernels::cuda::BlockTables;
use ferl_kernels::{DecodeScan, Qkv, Recurrence, Span};
use ferl_params::Params;
use tch::{Device, Kind, Tensor};

pub use self::reach::Reach;
use self::store::{Pass, Store, state_spans};
pub use self::teacher_forcing::paged_hidden_states;
use crate::mixer::Mixer;

pub struct Cache {
    groups: Vec<Group>,
    /// One for each shape of layer, with the index of its group.
    stores: Vec<(usize, Store)>,
    /// For each mixer, its store and its layer in that store.
    places: Vec<(usize, usize)>,
}

/// How the device finds a decoding sequence's blocks in one cache group.
enum Group {
    /// It has no layer.
    Empty,
    Tables(BlockTables),
    /// Each pass names the slots.
    States,
}

impl Cache {
    /// `block_count` gives the size of each group's pool.
    pub fn new(params: &Params, block_count: impl Fn(Reach) -> usize) -> Self {
        let spec = params.spec();
        let (reaches, mixers) = (Reach::groups(spec), &spec.mixers);
        let mut groups = Vec::from_iter(reaches.iter().map(|_| Group::Empty));
        let (mut stores, mut places) = (Vec::new(), Vec::<(usize, usize)>::new());
        for (index, mixer) in mixers.iter().enumerate() {
            if let Some(earlier) = mixers[..index].iter().rposition(|other| other == mixer) {
                places.push((places[earlier].0, places[earlier].1 + 1));
                continue;
            }
            let reach = Reach::of(mixer, spec);
            let group = reaches.iter().position(|&it| it == reach).expect("every mixer's reach");
            groups[group] = match reach {
                Reach::State => Group::States,
                _ => Group::Tables(BlockTables::new(params.options().1)),
            };
            let layers = mixers.iter().filter(|&other| other == mixer).count();
            places.push((stores.len(), 0));
            stores.push((group, Store::new(params, index, layers, block_count(reach))));
        }
        Self { groups, stores, places }
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    pub fn copy_block(&mut self, group: usize, from: u32, to: u32) {
        for (_, store) in self.stores.iter_mut().filter(|store| store.0 == group) {
            store.copy_block(from, to);
        }
    }

    /// Fills the blocks with noise, for timing passes whose prompts were never computed.
    pub fn randomise(&mut self) {
        self.stores.iter_mut().for_each(|(_, store)| store.randomise());
    }

    /// The mixer of a pass of any prompts and single tokens.
    pub fn pass<'a>(&'a mut self, spans: &'a [Vec<Span<'a>>]) -> Paged<'a> {
        let passes = self.stores.iter_mut().map(|(group, store)| store.pass(&spans[*group]));
        Paged { passes: passes.collect(), places: &self.places }
    }

    /// Whether the GPU has the kernels for [`Self::decode_pass`].
    pub fn can_decode(&mut self, device: Device) -> bool {
        let empty = |_| ferl_tensor::empty([0], (Kind::Int64, device));
        self.decode_pass(&Vec::from_iter(self.groups.iter().map(empty))).is_some()
    }

    /// For each group, what [`Self::decode_pass`] reads of a pass of `rows`. The first are the
    /// `spans` of one token each, as [`BlockTables::describe`] takes them.
    pub fn describe(&mut self, spans: &[Vec<Span>], ids: &[u64], rows: usize) -> Vec<Vec<i64>> {
        let words = self.groups.iter_mut().zip(spans).map(|(group, spans)| match group {
            Group::Empty => Vec::new(),
            Group::Tables(tables) => tables.describe(spans, ids, rows),
            Group::States => DecodeScan::describe(&state_spans(spans), rows),
        });
        words.collect()
    }

    /// [`Self::describe`] for a pass of padding alone, which changes no block.
    pub fn describe_padding(&self, rows: usize) -> Vec<Vec<i64>> {
        let words = self.groups.iter().map(|group| match group {
            Group::Empty => Vec::new(),
            Group::Tables(_) => BlockTables::padding(0..rows).collect(),
            Group::States => DecodeScan::describe(&[], rows),
        });
        words.collect()
    }

    /// The mixer of a pass that a CUDA graph can record. Before each pass, the caller copies its
    /// [description](Self::describe) into `words`. `None` without the GPU's kernels.
    pub fn decode_pass<'a>(&'a mut self, words: &[Tensor]) -> Option<Paged<'a>> {
        let stores = self.stores.iter_mut();
        let passes = stores.map(|(group, store)| store.decode_pass(words[*group].shallow_clone()));
        Some(Paged { passes: passes.collect::<Option<_>>()?, places: &self.places })
    }
}

/// A pass that adds its tokens to the cache, and lets them see the earlier ones there.
pub struct Paged<'a> {
    passes: Vec<Pass<'a>>,
    places: &'a [(usize, usize)],
}

impl Mixer for Paged<'_> {
    fn attend(&mut self, mixer: usize, qkv: Qkv) -> Tensor {
        let (store, layer) = self.places[mixer];
        let Pass::Attend(attend) = &mut self.passes[store] else {
            panic!("not an attention layer")
        };
        attend(qkv, layer)
    }

    fn scan(&mut self, mixer: usize, recurrence: Recurrence) -> Tensor {
        let (store, layer) = self.places[mixer];
        let Pass::Scan(scan) = &mut self.passes[store] else { panic!("not a recurrent layer") };
        scan(recurrence, layer)
    }
}
