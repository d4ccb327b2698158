//! What a worker's tensors take, from a model's config alone.

mod cache;
mod tower;

pub use ferl_kernels::BLOCK_TOKENS;
use ferl_kernels::cuda::Gpu;
use ferl_model::Model;
use ferl_protocol::{
    BucketSpec, Load, Mesh, ModelSpec, Precision, Rank, SamplerLimits, Split, Width,
};
use tch::Kind;

pub use self::cache::CacheSizes;
pub(crate) use self::cache::pool_blocks;
pub use self::tower::{CALL_TOKENS, TowerSizes};
use crate::logits::Logits;

/// The memory formula. Its sizes are in bytes, for the worker of a layout that holds the most.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub precision: Precision,
    pub mesh: Mesh,
    pub is_gpu: bool,
}

/// One worker's share of one model. Sizes are in bytes, and 0 for a part that the model lacks.
#[derive(Debug, Clone)]
pub struct ModelSizes {
    /// The parameters in the compute dtype, without those that it shares with another model.
    pub weights: u64,
    /// This replica's shard of the f32 master weights.
    pub masters: u64,
    /// This replica's shard of the f32 gradient.
    pub gradients: u64,
    /// This replica's shard of AdamW's two moments.
    pub moments: u64,
    /// This replica's f32 shard of the largest bucket.
    pub largest_bucket: u64,
    /// The f32 gradient that each backward pass makes, before it is sharded.
    pub whole_gradient: u64,
    /// The most of that gradient that exists at once, on its way to other replicas.
    pub in_transit: u64,
    /// Activations of a forward pass.
    pub forward_per_token: u64,
    /// Activations of a forward and backward pass.
    pub training_per_token: u64,
    /// Activations of a forward and backward pass with recomputation.
    pub recomputing_per_token: u64,
    pub cache: CacheSizes,
    pub tower: TowerSizes,
    pub trains_tower: bool,
    /// The weights that the backbone's forward pass can read, shared ones included.
    readable: u64,
    /// Those of them that are experts', and how much of that one token reads.
    experts: (u64, u64),
    /// What a forward pass sends to the other workers of its replica.
    pub all_reduced_per_token: u64,
    /// FLOPs of a forward pass's GEMMs with weights, of which a token meets only its own experts'.
    pub flops_per_token: u64,
    pub layers: usize,
    /// The longest sequence that the model is meant for, in tokens.
    pub max_positions: usize,
}

impl ModelSizes {
    /// The bytes of the model's parameters, gradients and optimiser state.
    pub fn resident(&self) -> u64 {
        self.weights + self.masters + self.gradients + self.moments
    }

    /// The bytes of weights that a pass of `tokens` reads, if those choose their experts at random.
    pub fn read_per_pass(&self, tokens: f64) -> f64 {
        let (all, active) = (self.experts.0 as f64, self.experts.1 as f64);
        let unchosen = if all > 0.0 { all * (1.0 - active / all).powf(tokens) } else { 0.0 };
        self.readable as f64 - unchosen
    }
}

impl Footprint {
    /// The footprint of the worker that has loaded `model`.
    pub(crate) fn of(model: &Model) -> Self {
        let (kind, device) = model.options();
        let precision = if kind == Kind::Float { Precision::Float32 } else { Precision::Bfloat16 };
        let is_gpu = device.is_cuda() || Gpu::current(device).is_some();
        Self { precision, mesh: model.process_groups().rank.mesh, is_gpu }
    }

    /// All the sizes that the memory planner reads of a model.
    pub fn sizes(self, load: &Load) -> ModelSizes {
        let (spec, rank) = (&load.folder.spec, Rank { mesh: self.mesh, global: 0 });
        let (all, trainable) = load.parameter_counts(rank);
        let own = match (load.shares_with, &load.lora) {
            (None, _) => all,
            (Some(_), Some(_)) => trainable,
            (Some(_), None) => 0,
        };
        let buckets = if load.trained { load.trainable_by_bucket(rank) } else { Vec::new() };
        let f32_shard = |weights: u64| 4 * weights.div_ceil(self.mesh.data as u64);
        let trained: u64 = buckets.iter().sum();
        let (of_backbone, of_tower) = buckets.split_at(buckets.len().min(spec.buckets.len()));
        let backbone: u64 = load.count_by_bucket(rank, |_| true)[..spec.buckets.len()].iter().sum();
        let (of_experts, active) = expert_counts(load, rank);
        ModelSizes {
            weights: own * self.precision.bytes(),
            masters: if self.precision == Precision::Float32 { 0 } else { f32_shard(trained) },
            gradients: f32_shard(trained),
            moments: 2 * f32_shard(trained),
            largest_bucket: f32_shard(buckets.iter().copied().max().unwrap_or(0)),
            whole_gradient: 4 * trained,
            in_transit: self.in_transit(of_backbone, of_tower),
            forward_per_token: self.forward_per_token(spec),
            training_per_token: self.training_per_token(spec, false),
            recomputing_per_token: self.training_per_token(spec, true),
            cache: self.cache(spec),
            tower: self.tower(spec),
            trains_tower: of_tower.iter().any(|&count| count > 0),
            readable: backbone * self.precision.bytes(),
            experts: (of_experts * self.precision.bytes(), active * self.precision.bytes()),
            all_reduced_per_token: self.all_reduced_per_token(spec),
            flops_per_token: 2 * (backbone - of_experts + active),
            layers: spec.layers(),
            max_positions: spec.max_positions,
        }
    }

    /// The activations of the sampler's largest pass, doubled for GEMM scratch and fragmentation.
    /// On a GPU, decoding's CUDA graphs keep the memory of one more pass beside it. A call of the
    /// tower has up to `call_tokens`.
    pub fn sampler_pass(self, spec: &ModelSpec, limits: SamplerLimits, call_tokens: usize) -> u64 {
        let rows = limits.max_sequences.saturating_mul(1 + usize::from(self.is_gpu));
        let tokens = limits.max_prefill_tokens.saturating_add(rows);
        let backbone = (tokens as u64).saturating_mul(2 * self.forward_per_token(spec));
        // The tower runs first, so their activations never exist together.
        backbone.max(2 * call_tokens as u64 * self.tower(spec).forward)
    }

    /// Gradients on their way to other replicas: those of the embedding, the head, two layers and
    /// the whole `tower`, and a buffer for receiving the largest.
    fn in_transit(self, buckets: &[u64], tower: &[u64]) -> u64 {
        match *buckets {
            [embedding, ref layers @ .., head] if self.mesh.data > 1 => {
                let layer = layers.iter().copied().max().unwrap_or(0);
                let largest = tower.iter().copied().fold(embedding.max(layer).max(head), u64::max);
                4 * (embedding + head + 2 * layer + tower.iter().sum::<u64>() + largest)
            }
            _ => 0,
        }
    }

    /// Each row-parallel layer's output is all-reduced. In a ring of N workers, each sends
    /// 2 (N - 1) / N of a tensor.
    fn all_reduced_per_token(self, spec: &ModelSpec) -> u64 {
        let row_parallel = spec.weights().filter(|weight| weight.split == Split::Columns);
        let values: usize = row_parallel.map(|weight| weight.rows()).sum();
        let workers = self.mesh.tensor;
        (2 * values * (workers - 1) / workers) as u64 * self.precision.bytes()
    }

    /// Activations for each token of a forward pass, in which only one block's exist at a time.
    pub fn forward_per_token(self, spec: &ModelSpec) -> u64 {
        let of_layer =
            |layer: &BucketSpec| self.values(&layer.saved) + self.values(&layer.transient);
        let block = spec.buckets.iter().map(of_layer).max().unwrap_or(0) as u64;
        // A visual token's features exist in its item and in the pass.
        block * self.precision.bytes() + 2 * self.tower(spec).features
    }

    /// Activations for each token of a forward and backward pass.
    pub fn training_per_token(self, spec: &ModelSpec, recompute: bool) -> u64 {
        let saved = match recompute {
            true => spec.hidden * spec.layers(),
            false => spec.buckets.iter().map(|layer| self.values(&layer.saved)).sum(),
        };
        // The block at work also has its gradients, and the allocator some gaps.
        saved as u64 * self.precision.bytes() + 3 * self.forward_per_token(spec)
    }

    /// The values that this worker holds of these activations, for each token.
    fn values(self, activations: &[Width]) -> usize {
        let local = |width: &Width| match *width {
            Width::Replicated(values) => values,
            Width::Partitioned(values) => values.div_ceil(self.mesh.tensor),
            Width::Heads { count, width } => count.div_ceil(self.mesh.tensor) * width,
            Width::GpuScratch(_) if !self.is_gpu => 0,
            Width::GpuScratch(values) => {
                (4 * values).div_ceil(self.mesh.tensor * self.precision.bytes() as usize)
            }
        };
        activations.iter().map(local).sum()
    }

    /// One chunk of this worker's logits, and the `sampled` rows that a replica gathers and joins.
    pub fn logits(self, spec: &ModelSpec, sampled: usize) -> u64 {
        let (vocabulary, workers) = (spec.vocabulary, self.mesh.tensor);
        let rows = Logits::rows_on(self.is_gpu, vocabulary);
        let gathered = if workers > 1 { 2 * rows.min(sampled) * vocabulary } else { 0 };
        // A soft cap's slopes, and then the unscaled logits, exist beside the logits' gradient.
        let head = &spec.head;
        let chunks = 1 + usize::from(head.soft_cap.is_some() || head.token_scales.is_some());
        4 * (chunks * rows * vocabulary.div_ceil(workers) + gathered) as u64
    }

    pub fn tower(self, spec: &ModelSpec) -> TowerSizes {
        TowerSizes::new(spec, self.precision.bytes())
    }

    pub fn cache(self, spec: &ModelSpec) -> CacheSizes {
        CacheSizes::new(spec, self.mesh.tensor, self.precision.bytes())
    }
}

/// The parameters that `rank` holds of all experts, and of those that one token is routed to.
fn expert_counts(load: &Load, rank: Rank) -> (u64, u64) {
    let spec = &load.folder.spec;
    spec.routers().fold((0, 0), |(all, active), (bucket, routing)| {
        let params =
            spec.buckets[bucket].modules.iter().flat_map(|it| it.params(load.lora.as_ref()));
        let count: usize =
            params.filter(|it| it.experts.is_some()).map(|it| it.local_len(rank)).sum();
        (all + count as u64, active + (count / routing.experts * routing.top_k) as u64)
    })
}

pub fn kv_blocks(tokens: usize) -> usize {
    tokens.div_ceil(BLOCK_TOKENS)
}

#[cfg(test)]
mod tests;
