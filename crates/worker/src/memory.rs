//! What a worker's tensors take, from a model's config alone.

use ferl_kernels::{BLOCK_TOKENS, Copies};
use ferl_model::{Architecture, Model, Peers};
use ferl_protocol::{Layout, Load, Offload, Place, Precision, SamplerLimits};
use tch::Kind;

use crate::logits::Logits;

/// Sizes in bytes, for the worker of a layout that holds the most.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub precision: Precision,
    pub layout: Layout,
    pub is_gpu: bool,
}

impl Footprint {
    /// For the worker that holds the loaded `model`.
    pub(crate) fn of(model: &Model) -> Self {
        let (kind, device) = model.options();
        let precision = if kind == Kind::Float { Precision::Float32 } else { Precision::Bfloat16 };
        Self { precision, layout: model.peers().place.layout, is_gpu: device.is_cuda() }
    }

    fn share(self, load: &Load) -> Model {
        load.model_among(Peers::unconnected(Place { layout: self.layout, rank: 0 }))
    }

    /// A model's weights and, if it is trained, a shard of its masters, gradients and two moments.
    pub fn resident(self, load: &Load) -> u64 {
        let (all, trainable) = self.share(load).weight_counts();
        let own = match (load.shares_with, &load.lora) {
            (None, _) => all,
            (Some(_), Some(_)) => trainable,
            (Some(_), None) => 0,
        };
        let master = if self.precision == Precision::Float32 { 0 } else { 4 };
        let shard = if load.trained { trainable.div_ceil(self.layout.data as u64) } else { 0 };
        let is_offloaded = load.offload != Offload::NONE && self.is_gpu;
        let moments = if is_offloaded { 0 } else { 2 * 4 };
        own * self.precision.bytes() + shard * (master + 4 + moments)
    }

    /// What of that is on the device while another model learns or samples.
    pub fn between_uses(self, load: &Load) -> u64 {
        if load.offload != Offload::NONE
            && self.is_gpu
            && !load.trained
            && load.shares_with.is_none()
        {
            return 0;
        }
        self.resident(load)
    }

    /// The copy of a model's weights that some CPUs sample faster from, if it is wide enough for one.
    pub fn repacked(self, load: &Load) -> Option<u64> {
        Copies::suit(load.folder.architecture.hidden)
            .then(|| self.share(load).weight_counts().0 * self.precision.bytes())
    }

    /// The sampler's largest pass, doubled for the products' scratch and the allocator's gaps.
    pub fn sampler_pass(self, architecture: &Architecture, limits: SamplerLimits) -> u64 {
        let tokens = limits.max_prefill_tokens.saturating_add(limits.max_sequences);
        (tokens as u64).saturating_mul(2 * self.forward_per_token(architecture))
    }

    /// Gradients on their way to other replicas: those of the embedding, the head and two blocks,
    /// and a buffer for receiving the largest.
    pub fn in_transit(self, load: &Load) -> u64 {
        match self.share(load).trainable_by_stage()[..] {
            [embedding, block, .., head] if load.trained && self.layout.data > 1 => {
                4 * (embedding + head + 2 * block + embedding.max(block).max(head))
            }
            _ => 0,
        }
    }

    /// Activations for each token of a forward pass, in which only one block's exist at a time.
    pub fn forward_per_token(self, architecture: &Architecture) -> u64 {
        let at_work = 2 * architecture.hidden + self.feed_forward(architecture);
        (self.block_values(architecture) + at_work) as u64 * self.precision.bytes()
    }

    /// Activations for each token of a forward and backward pass.
    pub fn training_per_token(self, architecture: &Architecture, recompute: bool) -> u64 {
        let saved = if recompute { architecture.hidden } else { self.block_values(architecture) };
        // The block at work also has its gradients, and the allocator some gaps.
        (saved * architecture.layers) as u64 * self.precision.bytes()
            + 3 * self.forward_per_token(architecture)
    }

    fn feed_forward(self, architecture: &Architecture) -> usize {
        architecture.feed_forward.div_ceil(self.layout.tensor)
    }

    fn block_values(self, architecture: &Architecture) -> usize {
        let heads = architecture.heads_of_each(self.layout.tensor);
        let normalised = if architecture.normalises_queries_and_keys() {
            heads.query_width() + heads.key_value_width()
        } else {
            0
        };
        2 * architecture.hidden
            + heads.qkv_width()
            + normalised
            + heads.query_width()
            + 2 * self.feed_forward(architecture)
    }

    /// One chunk of this worker's logits, and the `sampled` rows that a replica gathers and joins.
    pub fn logits(self, architecture: &Architecture, sampled: usize) -> u64 {
        let (vocabulary, workers) = (architecture.vocabulary, self.layout.tensor);
        let rows = Logits::rows_on(self.is_gpu, vocabulary);
        let gathered = if workers > 1 { 2 * rows.min(sampled) * vocabulary } else { 0 };
        4 * (rows * vocabulary.div_ceil(workers) + gathered) as u64
    }

    pub fn kv_block(self, architecture: &Architecture) -> u64 {
        let width = architecture.heads_of_each(self.layout.tensor).key_value_width();
        (2 * architecture.layers * width * BLOCK_TOKENS) as u64 * self.precision.bytes()
    }
}

pub fn kv_blocks(tokens: usize) -> usize {
    tokens.div_ceil(BLOCK_TOKENS)
}

#[cfg(test)]
mod tests;
