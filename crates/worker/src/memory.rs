//! What a worker's tensors take and what it exchanges, from a model's config alone.

mod activations;
mod cache;
mod inventory;
mod publication;
mod tower;
mod traffic;

use std::collections::BTreeMap;

pub use ferl_kernels::BLOCK_TOKENS;
use ferl_kernels::cuda::Gpu;
use ferl_model::Model;
use ferl_protocol::{Load, Mesh, ModelSpec, Precision, Rank, SamplerLimits};
use tch::Kind;

pub use self::cache::CacheSizes;
pub(crate) use self::cache::pool_blocks;
pub use self::inventory::Inventory;
use self::inventory::{Class, LocalBucket, Place};
pub use self::publication::Publication;
pub use self::tower::{CALL_TOKENS, TowerSizes};
pub use self::traffic::{Collective, Exchange, Traffic};
use crate::logits::Logits;

/// The memory formula. Its sizes are in bytes, for the worker of a layout that holds the most.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub precision: Precision,
    pub mesh: Mesh,
    pub is_gpu: bool,
}

/// One worker's share of one model. Sizes are in bytes, and 0 for a part that the model lacks. A
/// size for each token is for each of a whole micro-batch, which context workers divide.
#[derive(Debug, Clone)]
pub struct ModelSizes {
    /// The parameters in the compute dtype, without those that it shares with another model.
    pub weights: u64,
    /// This worker's shard of the f32 master weights.
    pub masters: u64,
    /// This worker's shard of the f32 gradient.
    pub gradients: u64,
    /// This worker's shard of AdamW's two moments.
    pub moments: u64,
    /// This worker's f32 shard of the largest bucket.
    pub largest_bucket: u64,
    /// The f32 gradient that each backward pass makes, before it is sharded.
    pub whole_gradient: u64,
    /// The most of that gradient that exists at once, on its way to other peers.
    pub in_transit: u64,
    /// The whole weights that a pass has beside their shards: the embedding's, the head's and those
    /// of two layers.
    pub gathered: u64,
    /// The largest bucket of the backbone's weights, once any shards are gathered.
    pub whole_bucket: u64,
    /// Those of `weights` that are sharded and frozen. They stay while another layout samples.
    pub frozen_shards: u64,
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
    experts: Experts,
    pub traffic: Traffic,
    /// FLOPs of a forward pass's GEMMs with weights, of which a token meets only its own experts'.
    pub flops_per_token: u64,
    pub layers: usize,
    /// The longest sequence that the model is meant for, in tokens.
    pub max_positions: usize,
}

/// A worker's share of the experts of all layers.
#[derive(Debug, Clone, Copy, Default)]
struct Experts {
    /// The bytes of those that it holds.
    local: u64,
    /// The bytes of its slice of every expert, and of those that one token is routed to.
    all: u64,
    active: u64,
    /// The tokens that may choose its experts, for each of its own micro-batch.
    choosers: f64,
}

impl ModelSizes {
    /// The bytes of the model's parameters, gradients and optimiser state.
    pub fn resident(&self) -> u64 {
        self.weights + self.masters + self.gradients + self.moments
    }

    /// The bytes of weights that a pass of `tokens` reads, if those choose their experts at random.
    pub fn read_per_pass(&self, tokens: f64) -> f64 {
        let Experts { local, all, active, choosers } = self.experts;
        let unchosen = (1.0 - active as f64 / all.max(1) as f64).powf(tokens * choosers);
        self.readable as f64 - local as f64 * unchosen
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
        self.sizes_of(&Inventory::new(load), load.trained)
    }

    /// [`Self::sizes`] on a worker where the model is `trained`, or is not.
    pub fn sizes_of(self, inventory: &Inventory, trained: bool) -> ModelSizes {
        let (spec, mesh, bytes) = (&inventory.load.folder.spec, self.mesh, self.precision.bytes());
        let buckets = &inventory.local(mesh, trained)[..];
        let backbone = || buckets.iter().filter(|bucket| bucket.place != Place::Tower);
        let weights = |counts: fn(Class) -> bool| {
            bytes * shard(buckets, |it| (it.is_own && counts(it)).then(|| it.shards(mesh)))
        };
        let state = |class: Class| class.is_trained.then(|| class.peers(mesh));
        // In f32 the masters are a view of the weights, unless the two are cut differently.
        let has_masters = |class: &Class| {
            self.precision != Precision::Float32
                || ![1, class.peers(mesh)].contains(&class.shards(mesh))
        };
        let of_bucket = |bucket: &LocalBucket| {
            let shards = bucket.vectors.iter().map(|it| Some(it.values.div_ceil(state(it.class)?)));
            shards.flatten().sum()
        };
        let (activations, experts) = (self.activations(spec), self.experts(inventory));
        let readable = bytes * backbone().map(|it| it.count * it.values(|_| true)).sum::<u64>();
        let computed = (readable - experts.local + experts.active) / bytes;
        ModelSizes {
            weights: weights(|_| true),
            masters: 4 * shard(buckets, |class| state(class).filter(|_| has_masters(&class))),
            gradients: 4 * shard(buckets, state),
            moments: 8 * shard(buckets, state),
            largest_bucket: 4 * buckets.iter().map(of_bucket).max().unwrap_or(0u64),
            whole_gradient: 4 * shard(buckets, |class| class.is_trained.then_some(1)),
            in_transit: self.in_transit(buckets),
            gathered: bytes * at_once(buckets, Class::is_sharded),
            whole_bucket: bytes * backbone().map(|it| it.values(|_| true)).max().unwrap_or(0),
            frozen_shards: weights(|class| class.is_sharded() && !class.is_trained),
            forward_per_token: activations.forward,
            training_per_token: activations.training,
            recomputing_per_token: activations.recomputing,
            cache: self.cache(spec),
            tower: self.tower(spec),
            trains_tower: (buckets.iter())
                .any(|it| it.place == Place::Tower && it.values(|class| class.is_trained) > 0),
            readable,
            experts,
            traffic: self.traffic(inventory, buckets, trained),
            flops_per_token: 2 * computed / mesh.context as u64,
            layers: spec.layers(),
            max_positions: spec.max_positions,
        }
    }

    fn experts(self, inventory: &Inventory) -> Experts {
        let rank = Rank { mesh: self.mesh, global: 0 };
        let choosers = self.mesh.expert as f64 / self.mesh.context as f64;
        let mut sums = Experts { choosers, ..Experts::default() };
        for (shapes, count) in &inventory.buckets {
            let Some(routing) = shapes.routing else { continue };
            let params = shapes.params.iter().filter(|param| param.experts.is_some());
            let values = params.map(|param| param.local_len(rank) as u64).sum::<u64>();
            let local = count * values * self.precision.bytes();
            let of_one = local / rank.experts(routing.experts).len() as u64;
            sums.local += local;
            sums.all += of_one * routing.experts as u64;
            sums.active += of_one * routing.top_k as u64;
        }
        sums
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

    /// Gradients on their way to other peers, and a buffer for receiving the largest bucket's.
    fn in_transit(self, buckets: &[LocalBucket]) -> u64 {
        let is_reduced = |class: Class| class.is_trained && class.peers(self.mesh) > 1;
        let largest = buckets.iter().map(|bucket| bucket.values(is_reduced)).max().unwrap_or(0);
        4 * (at_once(buckets, is_reduced) + largest)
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

/// A worker's share of the values in all buckets. `divisor` gives the number of workers that divide
/// a class, or `None` to leave it out.
fn shard(buckets: &[LocalBucket], divisor: impl Fn(Class) -> Option<u64>) -> u64 {
    let mut by_divisor = BTreeMap::<u64, u64>::new();
    for LocalBucket { count, vectors, .. } in buckets {
        for (workers, it) in vectors.iter().filter_map(|it| Some((divisor(it.class)?, it))) {
            *by_divisor.entry(workers).or_default() += count * it.values;
        }
    }
    by_divisor.into_iter().map(|(workers, values)| values.div_ceil(workers)).sum()
}

/// The values of the accepted classes that a pass has whole at one time: in two layers, and in
/// every bucket that is no layer's.
fn at_once(buckets: &[LocalBucket], counts: impl Fn(Class) -> bool + Copy) -> u64 {
    let is_layer = |bucket: &&LocalBucket| matches!(bucket.place, Place::Layer { .. });
    let layer = buckets.iter().filter(is_layer).map(|it| it.values(counts)).max().unwrap_or(0);
    let others = buckets.iter().filter(|it| !is_layer(it)).map(|it| it.count * it.values(counts));
    2 * layer + others.sum::<u64>()
}

pub fn kv_blocks(tokens: usize) -> usize {
    tokens.div_ceil(BLOCK_TOKENS)
}

#[cfg(test)]
mod tests;
