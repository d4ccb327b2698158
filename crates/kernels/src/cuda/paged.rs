//! Attention over the block cache: our kernel for single tokens, and flash attention for prompts.

use tch::{Kind, Tensor};

use super::launch::{Module, WARP, options, threads_for};
use super::{Kernel, flash};
use crate::{BLOCK_TOKENS, Heads, KvBlocks, Span};

const _: () = assert!(BLOCK_TOKENS == WARP, "a warp scores one block");

/// The rows of a product on tensor cores.
const MOST_HEADS: usize = 8;
pub(super) const MOST_SPLITS: usize = 64;

/// The query heads that one warp computes, from one read of their keys and values.
fn heads_of_a_warp(heads: Heads) -> usize {
    (1..=MOST_HEADS).rfind(|&count| heads.group().is_multiple_of(count)).unwrap_or(1)
}

fn module(cache: &KvBlocks) -> Option<Module> {
    let heads = cache.heads;
    let module = Module::new(Kernel::PagedAttention, options(&cache.keys))?;
    (heads.width.is_multiple_of(8) && heads.width <= 256)
        .then(|| module.for_heads(heads, heads_of_a_warp(heads)))
}

/// What the kernels read of a pass.
#[derive(Default)]
struct Lists {
    /// For each row.
    slots: Vec<i32>,
    /// Row, context length and start in `tables`.
    queries: Vec<[i32; 3]>,
    tables: Vec<i32>,
}

impl Lists {
    fn store(&mut self, span: &Span) {
        self.slots.extend(span.slots().map(|(block, place)| (block * BLOCK_TOKENS + place) as i32));
    }

    fn store_and_query(&mut self, span: &Span) {
        let (rows, table) = (self.slots.len() as i32.., self.tables.len() as i32);
        let queries = rows.zip(span.positions.clone());
        self.queries.extend(queries.map(|(row, position)| [row, position as i32 + 1, table]));
        self.tables.extend(span.blocks.iter().map(|&block| block as i32));
        self.store(span);
    }

    fn pad(&mut self, rows: usize) {
        self.queries.extend((self.slots.len()..rows).map(|row| [row as i32, 0, 0]));
        self.slots.resize(rows, -1);
    }

    fn joined(&self) -> Vec<i32> {
        [&self.slots, self.queries.as_flattened(), &self.tables].concat()
    }
}

/// [`Lists`] on the device, end to end.
struct Launches {
    module: Module,
    lists: Tensor,
    rows: usize,
    queries: usize,
}

impl Launches {
    /// The output [T, H d], of which the rows that have no query are left unset.
    fn attend(&self, qkv: &Tensor, cache: &KvBlocks, layer: usize) -> Tensor {
        let (Self { module, lists, rows, queries: count }, heads) = (self, cache.heads);
        assert_eq!(qkv.size(), [*rows as i64, heads.qkv_width() as i64]);
        assert!(qkv.is_contiguous() && options(qkv) == options(&cache.keys));
        let from = |start: usize| lists.slice(0, start as i64, None, 1);
        let (queries, tables) = (from(*rows), from(rows + 3 * count));
        let [keys, values] = [&cache.keys, &cache.values].map(|all| all.select(1, layer as i64));
        let stride = keys.stride()[0] as usize;
        let threads = threads_for(heads.key_value_width(), 256);
        module.launch(
            "store_in_cache",
            [*rows, 1, 1],
            threads,
            &[&keys, &values, &stride, qkv, lists],
        );

        // With few queries, several warps share each context, so that the GPU is still full.
        let warps = heads.query / heads_of_a_warp(heads);
        let wanted = 32 * module.gpu.properties.multiprocessors;
        let splits = (wanted / (count * warps).max(1)).clamp(1, MOST_SPLITS);
        let (part_count, wide) =
            ((count * heads.query * splits) as i64, (Kind::Float, qkv.device()));
        let parts = ferl_tensor::empty([part_count, heads.width as i64], wide);
        let log_totals = ferl_tensor::empty([part_count], wide);
        let y = ferl_tensor::empty([*rows as i64, heads.query_width() as i64], options(qkv));
        let scale = heads.scale() as f32;
        module.launch(
            "attend_to_split",
            [*count, warps, splits],
            WARP,
            &[&parts, &log_totals, &keys, &values, &stride, qkv, &queries, &tables, &scale],
        );
        let grid = [*count, heads.query, 1];
        module.launch(
            "merge_splits",
            grid,
            heads.width,
            &[&y, &parts, &log_totals, &queries, &splits],
        );
        y
    }
}

/// The spans of several tokens. Their contexts are copied out of the cache for flash attention.
struct Prompts {
    calls: Vec<flash::Call>,
    rows: Tensor,
    /// Of each token of each context.
    blocks: Tensor,
    places: Tensor,
}

impl Prompts {
    fn attend(&self, y: &Tensor, qkv: &Tensor, cache: &KvBlocks, layer: usize) {
        let Heads { query, width, .. } = cache.heads;
        let by_head = |x: &Tensor| x.unflatten(1, [-1, width as i64]).narrow(1, 0, query as i64);
        // Both as [blocks, B, G, d].
        let keys = cache.keys.select(1, layer as i64).permute([0, 3, 1, 2]);
        let values = cache.values.select(1, layer as i64).permute([0, 2, 1, 3]);
        for call in &self.calls {
            let slots = [Some(call.keys(&self.blocks)), Some(call.keys(&self.places))];
            let [k, v] = [&keys, &values].map(|all| all.index(&slots).contiguous());
            let rows = call.queries(&self.rows);
            let (output, _) = call.forward(&by_head(qkv).index_select(0, &rows), &k, &v);
            let _ = by_head(y).index_copy_(0, &rows, &output);
        }
    }
}

/// Any pass's spans, on the device once for all layers.
pub struct Plan {
    launches: Launches,
    prompts: Option<Prompts>,
}

impl Plan {
    pub fn new(cache: &KvBlocks, spans: &[Span]) -> Option<Self> {
        let (module, device) = (module(cache)?, cache.keys.device());
        let has_flash = flash::is_available(cache.heads, options(&cache.keys));
        let (mut lists, mut runs, mut rows, mut context) =
            (Lists::default(), vec![], vec![], vec![]);
        for span in spans {
            let Span { positions, blocks } = span;
            if has_flash && positions.len() > 1 {
                runs.push((positions.len(), positions.end));
                rows.extend((lists.slots.len() as i64..).take(positions.len()));
                let all = Span { positions: 0..positions.end, blocks };
                context.extend(all.slots().map(|(block, place)| (block as i64, place as i64)));
                lists.store(span);
            } else {
                lists.store_and_query(span);
            }
        }
        let prompts = (!runs.is_empty()).then(|| {
            let (blocks, places): (Vec<_>, Vec<_>) = context.into_iter().unzip();
            let [rows, blocks, places] =
                [rows, blocks, places].map(|list| ferl_tensor::vector(&list, device));
            Prompts { calls: flash::calls(&runs, device), rows, blocks, places }
        });
        let (rows, queries) = (lists.slots.len(), lists.queries.len());
        let lists = ferl_tensor::vector(&lists.joined(), device);
        Some(Self { launches: Launches { module, lists, rows, queries }, prompts })
    }

    pub fn attend(&self, qkv: &Tensor, cache: &KvBlocks, layer: usize) -> Tensor {
        let y = self.launches.attend(qkv, cache, layer);
        self.prompts.iter().for_each(|prompts| prompts.attend(&y, qkv, cache, layer));
        y
    }
}

/// Attention for a fixed number of rows, whose launches a graph can record: from pass to pass
/// only the content of one buffer changes. Rows beyond those of the spans store nothing.
pub struct Decoding(Launches);

impl Decoding {
    /// With room for spans that have `blocks` in all.
    pub fn new(cache: &KvBlocks, rows: usize, blocks: usize) -> Option<Self> {
        let module = module(cache)?;
        let lists =
            ferl_tensor::zeros([(4 * rows + blocks) as i64], (Kind::Int, cache.keys.device()));
        Some(Self(Launches { module, lists, rows, queries: rows }))
    }

    pub fn has_room_for(&self, blocks: usize) -> bool {
        4 * self.0.rows + blocks <= self.0.lists.numel()
    }

    pub fn set(&self, spans: &[Span]) {
        let mut lists = Lists::default();
        spans.iter().for_each(|span| lists.store_and_query(span));
        assert!(lists.slots.len() <= self.0.rows);
        lists.pad(self.0.rows);
        let lists = ferl_tensor::vector(&lists.joined(), self.0.lists.device());
        self.0.lists.narrow(0, 0, lists.size()[0]).copy_(&lists);
    }

    /// As [`paged_attention`](crate::paged_attention) on the spans that were last set.
    pub fn attend(&self, qkv: &Tensor, cache: &mut KvBlocks, layer: usize) -> Tensor {
        self.0.attend(qkv, cache, layer)
    }
}
