//! The predicted time of a step on GPUs, by which plans are compared.
//!
//! Every response runs to its limit. The rates are assumed, for H100s with NVLink, and none has been
//! measured. Only their ratios matter to a choice. The manual's page on memory states the model.

use ferl_protocol::{Mesh, Offload, Parking};
use ferl_worker::memory::ModelSizes;

use super::limits::{Limits, Passes};
use super::sizing::{Share, Sizing};

/// 40% of the bf16 peak.
const FLOPS_PER_S: f64 = 400e12;
/// 70% of the GPU memory's bandwidth.
const MEMORY_BYTES_PER_S: f64 = 2.3e12;
/// Between the GPUs of a node.
const NVLINK_BYTES_PER_S: f64 = 200e9;
/// Between nodes, for each GPU.
const NETWORK_BYTES_PER_S: f64 = 25e9;
/// Between a GPU and pinned host memory.
const PCIE_BYTES_PER_S: f64 = 25e9;
/// The host's time to launch a layer's kernels and its two all-reduces, with no graph to replay.
const LAYER_LAUNCH_S: f64 = 250e-6;
/// What each doubling of the workers that divide a pass adds to its time: products narrow, shares
/// are uneven, and workers wait for each other. Replicas in lock-step count as one more doubling.
const SPLIT_SLOWDOWN: f64 = 0.05;

/// The seconds that a step spends on each of its jobs.
#[derive(Clone, Copy)]
pub(super) struct StepTime {
    pub sampling: f64,
    pub scoring: f64,
    pub updating: f64,
    pub offloading: f64,
}

impl StepTime {
    pub fn new(sizing: &Sizing, limits: &Limits) -> Self {
        let models = || {
            let models = sizing.models.iter().zip(&limits.passes).zip(&limits.offloads);
            models.filter(|((model, _), _)| sizing.scores(model))
        };
        let layout = sizing.hardware.layout;
        let sum = |seconds: &dyn Fn(&Share, Passes, Offload) -> f64| {
            let each = models().map(|((model, &passes), &offload)| seconds(model, passes, offload));
            slowdown(layout.mesh) * each.sum::<f64>()
        };
        Self {
            sampling: slowdown(layout.sampling) * sampling(sizing, limits.sampler.kv_blocks),
            scoring: sum(&|model, _, _| scoring(sizing, model)),
            updating: sum(&|model, passes, _| updating(sizing, model, passes)),
            offloading: sum(&|model, _, offload| copying(sizing, model, offload)),
        }
    }

    pub fn total(self) -> f64 {
        self.sampling + self.scoring + self.updating + self.offloading
    }
}

fn slowdown(mesh: Mesh) -> f64 {
    let doublings = ((mesh.replica_size() * mesh.expert) as f64).log2();
    1.0 + SPLIT_SLOWDOWN * (doublings + f64::from(mesh.expert > 1 || mesh.shards > 1))
}

/// A smaller pool runs fewer responses at once, so the weights are read in more passes.
fn sampling(sizing: &Sizing, kv_blocks: usize) -> f64 {
    let Some(sampling) = sizing.sampling() else { return 0.0 };
    let Some(&batch @ (prompts, samples)) = sampling.batches.first() else { return 0.0 };
    let (sizes, mesh) = (&*sizing.sampled, sizing.hardware.layout.sampling);
    let prompts = prompts.div_ceil(mesh.data) as f64;
    let responses = (prompts * samples as f64).max(1.0);
    let pool_share = (kv_blocks as f64 / sizing.blocks_of(sampling, batch) as f64).min(1.0);
    let rows = responses.min(sizing.sampled_at_once() as f64) * pool_share;

    let (prompt, response) = (sampling.longest_prompt as f64, sampling.response_tokens as f64);
    let cached = sizes.cache.traffic(prompt + response / 2.0);
    let on_gpu = (sizes.read_per_pass(rows) + rows * cached) / MEMORY_BYTES_PER_S
        + rows * forward(sizes, 0.0);
    let on_host = if mesh.tensor > 1 { sizes.layers as f64 * LAYER_LAUNCH_S } else { 0.0 };
    let prefill = prompts * prompt * forward(sizes, prompt / 2.0);
    // What is sampled ahead fills the passes, but belongs to other steps.
    let own_share = sizing.workload.groups as f64 / sizing.workload.held_groups as f64;
    own_share * (prefill + responses * response / rows * on_gpu.max(on_host))
}

/// One forward pass over a replica's share of the batch.
fn scoring(sizing: &Sizing, model: &Share) -> f64 {
    replica_tokens(sizing) * forward(&model.sizes, sizing.workload.longest as f64 / 2.0)
}

/// Each pass reduce-scatters the whole gradient beside its arithmetic.
pub(super) fn updating(sizing: &Sizing, model: &Share, passes: Passes) -> f64 {
    if !model.trained {
        return 0.0;
    }
    let (sizes, limits) = (&model.sizes, passes.limits);
    let tokens = passes.tokens(passes.per_token).max(1) as f64;
    let count = replica_tokens(sizing) / tokens;
    // A backward pass is two forward passes' work.
    let forwards = if limits.recompute == Some(true) { 4.0 } else { 3.0 };
    let memory = forwards * (sizes.read_per_pass(tokens) + sizes.whole_gradient as f64);
    let on_gpu = forwards * scoring(sizing, model) + count * memory / MEMORY_BYTES_PER_S;
    on_gpu.max(count * reduce_scatter(sizing, sizes.whole_gradient))
}

/// Copies to and from the host, counted as if no other work hid them. Little does hide a download,
/// since the next phase waits for the memory that it frees.
fn copying(sizing: &Sizing, Share { trained, sizes, .. }: &Share, offload: Offload) -> f64 {
    let of_weights = match offload.weights {
        Parking::Never => 0.0,
        _ if !trained => 1.0,
        Parking::WhileSampling => 2.0,
        _ => 3.0,
    };
    let of_state = |parking| match parking {
        Parking::Never => 0.0,
        Parking::Streamed => 2.0 * sizing.workload.optimiser_steps as f64,
        _ => 2.0,
    };
    let bytes = sizes.weights as f64 * of_weights
        + sizes.masters as f64 * of_state(offload.masters)
        + sizes.moments as f64 * of_state(offload.moments);
    bytes / PCIE_BYTES_PER_S
}

/// The seconds for one token that attends to `context` others, with a split's all-reduces.
fn forward(sizes: &ModelSizes, context: f64) -> f64 {
    (sizes.flops_per_token as f64 + sizes.cache.flops(context)) / FLOPS_PER_S
        + sizes.all_reduced_per_token as f64 / NVLINK_BYTES_PER_S
}

fn reduce_scatter(sizing: &Sizing, bytes: u64) -> f64 {
    let (shape, mesh) = (sizing.hardware.shape, sizing.mesh());
    let replicas_on_node = (shape.workers_per_node / mesh.tensor) as f64;
    let between_nodes = (replicas_on_node * NETWORK_BYTES_PER_S).min(NVLINK_BYTES_PER_S);
    let rate = if shape.nodes > 1 { between_nodes } else { NVLINK_BYTES_PER_S };
    bytes as f64 * (1.0 - 1.0 / mesh.peers() as f64) / rate
}

fn replica_tokens(sizing: &Sizing) -> f64 {
    let groups = sizing.workload.groups.div_ceil(sizing.mesh().data);
    groups as f64 * sizing.workload.group_tokens as f64
}
