//! Attention over the paged KV cache: our kernel for single tokens, and flash attention for
//! prompts.

use tch::{Device, Kind, Tensor};

use super::launch::{Module, WARP, options, threads_for};
use super::rope::{Operands, threads_of_a_row};
use super::tables::{Query, address, query};
use super::{Kernel, flash};
use crate::types::{BLOCK_TOKENS, Heads, KvBlocks, Span};

const _: () = assert!(BLOCK_TOKENS == WARP, "a warp scores one block");

/// The most query heads of one warp, which are the rows of a tensor-core multiplication.
const MAX_HEADS: usize = 8;
/// The widest key or value.
const MAX_WIDTH: usize = 512;
/// The most features of a value that one warp has registers for, as `SLICE` in `paged.cu`.
const SLICE: usize = 256;
/// The most warps that share one query's context, as in flash-decoding's split-KV.
pub const MAX_SPLITS: usize = 64;
/// A window that no sequence fills, and whose arithmetic fits in an i32.
const MAX_WINDOW: usize = 1 << 30;
/// The i64 values of one [`Query`].
const QUERY_LEN: usize = size_of::<Query>() / size_of::<i64>();

/// The query heads that one warp computes, from one read of their keys and values.
fn heads_of_a_warp(heads: Heads) -> usize {
    (1..=MAX_HEADS).rfind(|&count| heads.group().is_multiple_of(count)).unwrap_or(1)
}

fn module(cache: &KvBlocks) -> Option<Module> {
    let heads = cache.heads;
    let module = Module::new(Kernel::PagedAttention, options(&cache.keys))?;
    heads.widths_suit(MAX_WIDTH).then(|| module.for_heads(heads, heads_of_a_warp(heads)))
}

/// The paged-attention kernels, with the queries of one pass.
pub struct Launches {
    module: Module,
    /// A [`Query`] for each row, in any order.
    queries: Tensor,
    /// How many of the queries, from the first, attend. The others only store their keys and
    /// values.
    attending: usize,
}

impl Launches {
    /// For rows that all attend. `queries` is an i64 vector, whose content may change between passes.
    pub fn for_decoding(cache: &KvBlocks, queries: Tensor) -> Option<Self> {
        let module = module(cache)?;
        assert!(queries.is_contiguous() && queries.numel().is_multiple_of(QUERY_LEN));
        assert_eq!(options(&queries), (Kind::Int64, cache.keys.device()));
        let attending = queries.numel() / QUERY_LEN;
        Some(Self { module, queries, attending })
    }

    /// Applies `rotation` to `qkv` in place, and stores its keys and values in the cache.
    pub fn store(&self, qkv: &Tensor, rotation: &Operands, cache: &KvBlocks, layer: usize) {
        let (heads, rows) = (cache.heads, self.queries.numel() / QUERY_LEN);
        assert_eq!(qkv.size(), [rows as i64, heads.qkv_width() as i64]);
        assert!(qkv.is_contiguous() && options(qkv) == options(&cache.keys));
        let (keys, values, stride) = of_layer(cache, layer);
        let threads = threads_for(heads.widths()[1].max(threads_of_a_row(heads)), 256);
        let arguments = rotation.after(&[&keys, &values, &stride, qkv, &self.queries]);
        self.module.launch("store_in_cache", [rows, 1, 1], threads, &arguments);
    }

    /// The output [T, H e], of which the rows that do not attend are left unset.
    pub fn attend(
        &self,
        qkv: &Tensor,
        sinks: Option<&Tensor>,
        cache: &KvBlocks,
        layer: usize,
    ) -> Tensor {
        let (Self { module, queries, attending: count }, heads) = (self, cache.heads);
        let (keys, values, stride) = of_layer(cache, layer);
        // With few queries, several warps share each context, so that the GPU is still full.
        let warps = heads.query / heads_of_a_warp(heads) * heads.value_width.div_ceil(SLICE);
        let wanted = 32 * module.gpu.properties.multiprocessors;
        let window = heads.window.unwrap_or(MAX_WINDOW).min(MAX_WINDOW);
        let most_splits = MAX_SPLITS.min(window.div_ceil(BLOCK_TOKENS) + 1);
        let splits = (wanted / (count * warps).max(1)).clamp(1, most_splits);
        let (part_count, wide) =
            ((count * heads.query * splits) as i64, (Kind::Float, qkv.device()));
        let parts = ferl_tensor::empty([part_count, heads.value_width as i64], wide);
        let log_totals = ferl_tensor::empty([part_count], wide);
        let y = ferl_tensor::empty([qkv.size()[0], heads.output_width() as i64], options(qkv));
        let (scale, cap) = (heads.scale as f32, heads.soft_cap.unwrap_or(0.0) as f32);
        assert!(sinks.is_none_or(|sinks| options(sinks) == wide && sinks.numel() == heads.query));
        module.launch(
            "attend_to_split",
            [*count, warps, splits],
            WARP,
            &[&parts, &log_totals, &keys, &values, &stride, qkv, queries, &scale, &cap, &window],
        );
        let grid = [*count, heads.query, 1];
        module.launch(
            "merge_splits",
            grid,
            heads.value_width,
            &[&y, &parts, &log_totals, queries, &sinks, &window, &splits],
        );
        y
    }
}

/// A layer's keys and values, and how many keys lie from one of its blocks to the next.
fn of_layer(cache: &KvBlocks, layer: usize) -> (Tensor, Tensor, usize) {
    let [keys, values] = [&cache.keys, &cache.values].map(|all| all.select(1, layer as i64));
    (keys, values, cache.keys.stride()[0] as usize / cache.heads.width)
}

/// The spans of several tokens. The blocks that they see are copied out of the cache for flash
/// attention.
struct Prompts {
    calls: Vec<flash::Call>,
    rows: Tensor,
    /// The KV block of each token of each context. `places` has its offset in that block.
    blocks: Tensor,
    places: Tensor,
}

impl Prompts {
    /// `spans` has each span with its first row of `qkv`.
    fn new(spans: &[(usize, &Span)], heads: Heads, device: Device) -> Self {
        let (mut runs, mut rows, mut blocks, mut places) = (vec![], vec![], vec![], vec![]);
        for &(first_row, span) in spans {
            let span = span.windowed(heads);
            runs.push((span.positions.len(), span.positions.end));
            rows.extend((first_row as i64..).take(span.positions.len()));
            for (block, place) in (Span { positions: 0..span.positions.end, ..span }).slots() {
                blocks.push(block as i64);
                places.push(place as i64);
            }
        }
        let [rows, blocks, places] =
            [rows, blocks, places].map(|list| ferl_tensor::vector(&list, device));
        Self { calls: flash::calls(&runs, device), rows, blocks, places }
    }

    fn attend(
        &self,
        y: &Tensor,
        qkv: &Tensor,
        sinks: Option<&Tensor>,
        cache: &KvBlocks,
        layer: usize,
    ) {
        let [q, ..] = flash::by_head(qkv, cache.heads);
        // Both as [blocks, B, G, width].
        let keys = cache.keys.select(1, layer as i64).permute([0, 3, 1, 2]);
        let values = cache.values.select(1, layer as i64).permute([0, 2, 1, 3]);
        for call in &self.calls {
            let slots = [Some(call.keys(&self.blocks)), Some(call.keys(&self.places))];
            let [k, v] = [&keys, &values].map(|all| all.index(&slots).contiguous());
            let rows = call.queries(&self.rows);
            let (output, _) = call.forward([&q.index_select(0, &rows), &k, &v], sinks, cache.heads);
            let _ = y.shallow_clone().index_copy_(0, &rows, &output.flatten(1, 2));
        }
    }
}

/// The attention metadata of a pass of prompts and single tokens, uploaded once for all layers.
pub struct Metadata {
    launches: Launches,
    prompts: Option<Prompts>,
    /// The block tables, kept alive because the queries hold addresses in them.
    _tables: Tensor,
}

impl Metadata {
    pub fn new(cache: &KvBlocks, spans: &[Span]) -> Option<Self> {
        let (module, device) = (module(cache)?, cache.keys.device());
        let has_flash = flash::is_available(cache.heads, options(&cache.keys));
        let first_rows = starts(spans.iter().map(|span| span.positions.len()));
        let (prompts, others): (Vec<_>, Vec<_>) =
            first_rows.zip(spans).partition(|(_, span)| has_flash && span.positions.len() > 1);

        let blocks = others.iter().flat_map(|(_, span)| span.blocks).map(|&block| i64::from(block));
        let tables = ferl_tensor::vector(&Vec::from_iter(blocks), device);
        let addresses =
            starts(others.iter().map(|(_, span)| span.blocks.len())).map(address(&tables));
        let mut queries: Vec<_> = others.iter().zip(addresses).flat_map(queries_of).collect();
        let attending = queries.len();
        queries.extend(prompts.iter().flat_map(|prompt| queries_of((prompt, 0))));
        let queries = ferl_tensor::vector(queries.as_flattened(), device);
        Some(Self {
            launches: Launches { module, queries, attending },
            prompts: (!prompts.is_empty()).then(|| Prompts::new(&prompts, cache.heads, device)),
            _tables: tables,
        })
    }

    pub fn attend(
        &self,
        qkv: &Tensor,
        sinks: Option<&Tensor>,
        rotation: &Operands,
        cache: &KvBlocks,
        layer: usize,
    ) -> Tensor {
        self.launches.store(qkv, rotation, cache, layer);
        let y = self.launches.attend(qkv, sinks, cache, layer);
        self.prompts.iter().for_each(|prompts| prompts.attend(&y, qkv, sinks, cache, layer));
        y
    }
}

/// Where each of several runs starts, if they lie end to end.
fn starts(lens: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
    lens.scan(0, |next, len| Some(std::mem::replace(next, *next + len)))
}

/// The queries of a span, given its first row and the address of its block table.
fn queries_of((&(first_row, span), table): (&(usize, &Span), i64)) -> Vec<Query> {
    let rows = (first_row..).zip(span.positions.clone());
    rows.map(|(row, position)| query(row, span, position, table)).collect()
}
