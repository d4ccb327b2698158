//! The KV pool, and the passes that read it. On a GPU, those that only decode are replayed graphs.

use std::collections::BTreeMap;
use std::rc::Rc;

use ferl_kernels::cuda::{BlockTables, Decoding, Gpu, Graph, Kernel};
use ferl_kernels::{BLOCK_TOKENS, KvBlocks, PagedPass, Products, Span};
use ferl_model::{Group, Input, Model, Uploaded};
use ferl_protocol::SamplerLimits;
use tch::Tensor;

use crate::memory::Footprint;
use crate::{free, machine};

/// A larger pool takes the place of the last update's activations, rather than adding to them. A
/// step that fills it is long, so paging those in again costs it little.
const LARGE_POOL_BYTES: usize = 1 << 30;

pub struct Cache {
    /// By their rows. They hold the pool's address, so they go with it.
    recorded: BTreeMap<usize, Recorded>,
    blocks: KvBlocks,
    tables: BlockTables,
    pub block_count: usize,
    pub gpu: Option<Rc<Gpu>>,
    /// Like the keys and values, any copies of weights in it are good until the next update.
    pub products: Products,
}

/// A pass, with the buffers that it reads and writes.
struct Recorded {
    graph: Graph,
    input: Uploaded,
    description: Tensor,
    hidden: Tensor,
}

impl Cache {
    /// As planned, or as much of that as a GPU has room for, but at least `least_blocks`.
    pub fn new(model: &Model, limits: SamplerLimits, least_blocks: usize) -> Self {
        let (architecture, gpu) = (model.architecture(), Gpu::current(model.options().1));
        gpu.iter().for_each(|gpu| gpu.empty_cache());
        let fitting = free::beside_logits(model).map_or(u64::MAX, |bytes| {
            let footprint = Footprint::of(model);
            let pass = footprint.sampler_pass(architecture, limits);
            bytes.saturating_sub(pass) / footprint.kv_block(architecture)
        });
        let block_count = limits.kv_blocks.min(least_blocks.max(fitting as usize));
        let values = 2 * architecture.layers * model.heads().key_value_width() * BLOCK_TOKENS;
        if block_count * values * model.options().0.elt_size_in_bytes() > LARGE_POOL_BYTES {
            machine::return_freed_memory();
        }
        let blocks =
            KvBlocks::new(block_count, architecture.layers, model.heads(), model.options());
        let products =
            if limits.repacks { Products::Repacked(Default::default()) } else { Products::Plain };
        let tables = BlockTables::new(model.options().1);
        Self { recorded: BTreeMap::new(), blocks, tables, block_count, gpu, products }
    }

    pub fn release(mut self) {
        let gpu = self.gpu.take();
        drop(self);
        gpu.iter().for_each(|gpu| gpu.empty_cache());
    }

    pub fn copy_block(&mut self, from: u32, to: u32) {
        self.blocks.copy_block(from, to);
    }

    /// The final hidden states of the input's outputs, valid until the next call.
    pub fn forward(&mut self, model: &Model, input: &Input, spans: &[Span]) -> Tensor {
        self.replay(model, input, spans).unwrap_or_else(|| {
            let attention = PagedPass::new(&self.blocks, spans);
            let input = model.upload(input);
            model.forward(&input, |layer, qkv| attention.attend(qkv, &mut self.blocks, layer))
        })
    }

    fn replay(&mut self, model: &Model, input: &Input, spans: &[Span]) -> Option<Tensor> {
        let gpu = self.gpu.as_ref().filter(|gpu| gpu.trusts(Kernel::Graph))?;
        let only_decodes = [input.tokens.len(), input.outputs.len()] == [spans.len(); 2];
        // Tensor parallelism's collectives are not recorded.
        if !only_decodes || model.peers().size(Group::Tensor) > 1 {
            return None;
        }
        let rows = padded_rows(spans.len());
        let padded =
            |list: &[u32]| list.iter().copied().chain(std::iter::repeat(0)).take(rows).collect();
        let input = Input {
            tokens: padded(&input.tokens),
            positions: padded(&input.positions),
            outputs: padded(&input.outputs),
        };
        // Spans carry no id, so each pass's sequences count as new.
        let device = model.options().1;
        self.tables.describe(&[], &[], 0);
        let words = self.tables.describe(spans, &Vec::from_iter(0..spans.len() as u64), rows);
        if !self.recorded.contains_key(&rows) {
            let description = ferl_tensor::vector(&words, device);
            let attention = Decoding::new(&self.blocks, description.shallow_clone())?;
            let (input, mut hidden) = (model.upload(&input), Tensor::new());
            let graph = gpu.capture(|| {
                hidden = model
                    .forward(&input, |layer, qkv| attention.attend(qkv, &mut self.blocks, layer));
            });
            self.recorded.insert(rows, Recorded { graph, input, description, hidden });
        }
        let pass = self.recorded.get_mut(&rows)?;
        pass.input.overwrite(&input);
        pass.description.copy_(&ferl_tensor::vector(&words, device));
        pass.graph.replay();
        Some(pass.hidden.narrow(0, 0, spans.len() as i64))
    }
}

/// Few sizes, since each is recorded anew in every step. Small passes take as long as reading the
/// weights does, so their padding is free.
fn padded_rows(rows: usize) -> usize {
    if rows <= 128 { rows.next_power_of_two().max(8) } else { rows.next_multiple_of(128) }
}
