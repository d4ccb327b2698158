//! The sampler's memory budget: what was planned and is free, and less after it has run out.

use ferl_base::{Bytes, Error, Result, count};
use ferl_kernels::BLOCK_TOKENS;
use ferl_kernels::cuda::Gpu;
use ferl_model::Model;
use ferl_protocol::{Axis, SamplerLimits};
use tch::Kind;

use crate::free_memory;
use crate::logits::Logits;
use crate::memory::{CALL_TOKENS, Footprint};
use crate::oom::OutOfMemory;

pub struct Budget {
    /// The current limits. Any that an out-of-memory error lowers stays low for later KV pools.
    pub limits: SamplerLimits,
    pub allows_graphs: bool,
    /// The tokens that the longest submitted sequence may reach.
    longest: usize,
}

impl Budget {
    pub fn new(limits: SamplerLimits) -> Self {
        Self { limits, allows_graphs: true, longest: 0 }
    }

    pub fn allow_for(&mut self, sequence_tokens: usize) {
        self.longest = self.longest.max(sequence_tokens);
    }

    /// The KV blocks that the longest submitted sequence needs, plus one.
    pub fn least_blocks(&self) -> usize {
        self.longest.div_ceil(BLOCK_TOKENS) + 1
    }

    /// The limits for a new KV pool, which are the same on all workers of a replica. It leaves
    /// `reserved` bytes free.
    pub fn fit(&self, model: &Model, reserved: u64) -> SamplerLimits {
        Gpu::current(model.options().1).inspect(|gpu| gpu.empty_cache());
        let (footprint, spec) = (Footprint::of(model), model.spec());
        let bytes = free_memory::beside_logits(model).map_or(u64::MAX, |free| {
            free.saturating_sub(footprint.sampler_pass(spec, self.limits, CALL_TOKENS))
                .saturating_sub(reserved)
        });
        footprint.cache(spec).fit(self.limits, self.least_blocks(), bytes)
    }

    /// Workers that split a model cannot repeat a pass. So beside a new pool of `blocks`, while they
    /// can still agree on a smaller one, each allocates and frees the memory of its largest pass.
    /// That size is an upper bound, so it is no reason to refuse the smallest pool.
    pub fn try_largest_pass(&self, model: &Model, logits: &mut Logits, blocks: usize) {
        let (footprint, spec) = (Footprint::of(model), model.spec());
        if !footprint.is_gpu || footprint.mesh.tensor == 1 || blocks <= self.least_blocks() {
            return;
        }
        // The buffer of this worker's own logits outlives a pass, and may be there already.
        logits.reserve(model, Logits::rows_at_once(model));
        let gathered =
            footprint.logits(spec, self.limits.max_sequences) - footprint.logits(spec, 0);
        let bytes = footprint.sampler_pass(spec, self.limits, CALL_TOKENS) + gathered;
        drop(ferl_tensor::empty([bytes as i64], (Kind::Uint8, model.options().1)));
    }

    /// Lowers the budget after a KV pool of `blocks` could not be allocated.
    pub fn shrink_pool(&mut self, model: &Model, blocks: usize, oom: &OutOfMemory) -> Result<()> {
        let change = self.smaller_pool(blocks).ok_or_else(|| self.too_long(model, oom))?;
        warn(model, &change);
        Ok(())
    }

    /// Lowers the budget after a pass ran out of memory beside a KV pool of `blocks`, while it
    /// computed `prefilling` tokens of prompts. What costs the least speed is given up first.
    pub fn shrink_pass(
        &mut self,
        model: &Model,
        blocks: usize,
        prefilling: usize,
        oom: &OutOfMemory,
    ) -> Result<()> {
        if model.process_groups().size(Axis::Tensor) > 1 {
            // The other workers wait inside the pass, in a collective that cannot be cancelled.
            std::panic::resume_unwind(Box::new(format!(
                "a sampling pass beside a KV pool of {} does not fit, and workers that split a model cannot repeat one: {}",
                count(blocks * BLOCK_TOKENS, "token"),
                oom.0
            )));
        }
        let pool = self.smaller_pool(blocks);
        let is_large = 2 * prefilling > self.limits.max_prefill_tokens;
        let prefill = (prefilling > 1 && (is_large || pool.is_none())).then(|| {
            self.limits.max_prefill_tokens = prefilling / 2;
            format!("prefills of at most {}", count(prefilling / 2, "token"))
        });
        let change = pool.into_iter().chain(prefill).reduce(|a, b| format!("{a} and {b}"));
        let change = change.or_else(|| self.smaller_batch());
        warn(model, &change.ok_or_else(|| self.too_long(model, oom))?);
        Ok(())
    }

    fn smaller_pool(&mut self, blocks: usize) -> Option<String> {
        (blocks > self.least_blocks()).then(|| {
            self.limits = self.limits.with_kv_blocks((blocks * 3 / 4).max(self.least_blocks()));
            format!("a KV pool of {}", count(self.limits.kv_blocks * BLOCK_TOKENS, "token"))
        })
    }

    fn smaller_batch(&mut self) -> Option<String> {
        if self.limits.max_sequences > 1 {
            self.limits.max_sequences /= 2;
            self.limits.resident_sequences = self.limits.resident_sequences.div_ceil(2);
            return Some(format!("at most {}", count(self.limits.max_sequences, "sequence")));
        }
        std::mem::take(&mut self.allows_graphs).then(|| "no CUDA graphs".into())
    }

    fn too_long(&self, model: &Model, oom: &OutOfMemory) -> Error {
        let least = self.limits.with_kv_blocks(self.least_blocks());
        Error::new(
            "sampler",
            format!(
                "one sequence of up to {}, whose KV cache takes {}, does not fit: {}",
                count(self.longest, "token"),
                Bytes(Footprint::of(model).cache(model.spec()).bytes(least)),
                oom.0
            ),
            "stop whatever else uses this device's memory, or lower data.max_response_length",
        )
    }
}

fn warn(model: &Model, change: &str) {
    if let Some(gpu) = Gpu::current(model.options().1) {
        gpu.warn(&format!("sampling ran out of memory, so it goes on with {change}"));
    }
}
