//! The predicted time of a step on GPUs, by which plans are compared.
//!
//! Every response runs to its limit. The rates are assumed, for H100s with NVLink, and none has been
//! measured. Only their ratios matter to a choice. The manual's page on memory states the model.

use std::fmt;

use ferl_protocol::{Axis, Mesh, Offload, Parking};
use ferl_worker::memory::{Collective, ModelSizes};

use super::limits::{Limits, Passes};
use super::links::Links;
use super::sizing::{Share, Sizing};

/// 40% of the bf16 peak.
const FLOPS_PER_S: f64 = 400e12;
/// 70% of the GPU memory's bandwidth.
const MEMORY_BYTES_PER_S: f64 = 2.3e12;
/// Between a GPU and pinned host memory.
const PCIE_BYTES_PER_S: f64 = 25e9;
/// The host's time to launch a layer's kernels and its two all-reduces, with no graph to replay.
const LAYER_LAUNCH_S: f64 = 250e-6;
/// What each doubling of the workers that divide a pass adds to its time: products narrow, shares
/// are uneven, and workers wait for each other. Replicas in lock-step count as one more doubling.
const SPLIT_SLOWDOWN: f64 = 0.05;

/// The seconds that a step spends on each of its jobs, but for [`rearranging`].
#[derive(Clone, Copy)]
pub(super) struct StepTime {
    sampling: f64,
    scoring: f64,
    updating: f64,
    pub offloading: f64,
}

impl StepTime {
    pub fn new(sizing: &Sizing, limits: &Limits) -> Self {
        let sum = |seconds: &dyn Fn(&Share, Passes, Offload) -> f64| {
            let models = sizing.models.iter().zip(&limits.passes).zip(&limits.offloads);
            let models = models.filter(|((model, _), _)| sizing.scores(model));
            models.map(|((model, &passes), &offload)| seconds(model, passes, offload)).sum()
        };
        Self {
            sampling: sampling(sizing, limits.sampler.kv_blocks),
            scoring: sum(&|model, passes, _| scoring(sizing, model, passes)),
            updating: sum(&|model, passes, _| updating(sizing, model, passes)),
            offloading: sum(&|model, _, offload| copying(sizing, model, offload)),
        }
    }

    pub fn total(self) -> f64 {
        self.sampling + self.scoring + self.updating + self.offloading
    }
}

impl fmt::Display for StepTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let jobs = [
            (self.sampling, "sample"),
            (self.scoring, "score"),
            (self.updating, "update"),
            (self.offloading, "copy to and from the host"),
        ];
        let jobs = jobs.into_iter().filter(|&(seconds, _)| seconds > 0.0);
        let jobs = Vec::from_iter(jobs.map(|(seconds, job)| format!("{seconds:.1} s to {job}")));
        f.write_str(&jobs.join(", "))
    }
}

/// The seconds in which the actor's weights go to the sampler's mesh and back, on shared devices.
pub(super) fn rearranging(sizing: &Sizing) -> f64 {
    let (hardware, links) = (&sizing.hardware, links(sizing, sizing.mesh()));
    let footprint = hardware.footprint(sizing.mesh());
    let publication = footprint.publication(&sizing.actor().inventory, hardware.side());
    links.transit(&publication.gathers, 0.0).alone() + links.point_to_point(publication.received)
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

    let links = links(sizing, mesh);
    let pass = |tokens: f64, context| {
        let computing = tokens * arithmetic(sizes, mesh, context);
        links.transit(&sizes.traffic.forward, tokens).around(computing)
    };
    let (prompt, response) = (sampling.longest_prompt as f64, sampling.response_tokens as f64);
    let cached = sizes.cache.traffic(prompt + response / 2.0);
    let others_logits =
        4.0 * sizing.actor_spec().vocabulary as f64 * (1.0 - 1.0 / mesh.tensor as f64);
    let on_gpu = (sizes.read_per_pass(rows) + rows * cached) / MEMORY_BYTES_PER_S
        + pass(rows, 0.0)
        + links.seconds(Axis::Tensor, Collective::AllGather, 1, rows * others_logits);
    let on_host = if mesh.tensor > 1 { sizes.layers as f64 * LAYER_LAUNCH_S } else { 0.0 };
    let prefill = pass(prompts * prompt, prompt / 2.0);
    // What is sampled ahead fills the passes, but belongs to other steps.
    let own_share = sizing.workload.groups as f64 / sizing.workload.held_groups as f64;
    slowdown(mesh) * own_share * (prefill + responses * response / rows * on_gpu.max(on_host))
}

/// One forward pass over a replica's share of the batch.
fn scoring(sizing: &Sizing, Share { sizes, .. }: &Share, passes: Passes) -> f64 {
    let (mesh, share) = (sizing.mesh(), replica_tokens(sizing, 1));
    let tokens = (passes.tokens(sizes.forward_per_token).max(1) as f64).min(share);
    let computing = tokens * arithmetic(sizes, mesh, sizing.workload.longest as f64 / 2.0);
    let links = links(sizing, mesh);
    let pass = links.transit(&sizes.traffic.forward, tokens).around(computing);
    slowdown(mesh) * (share / tokens * pass + links.transit(&sizes.traffic.request, 0.0).alone())
}

/// Each micro-batch gathers any sharded weights, and reduce-scatters the whole gradient.
pub(super) fn updating(sizing: &Sizing, model: &Share, passes: Passes) -> f64 {
    if !model.trained {
        return 0.0;
    }
    let (sizes, traffic, mesh) = (&model.sizes, &model.sizes.traffic, sizing.mesh());
    let steps = sizing.workload.optimiser_steps.clamp(1, sizing.workload.groups.max(1));
    let share = replica_tokens(sizing, steps);
    let tokens = (passes.tokens(passes.per_token).max(1) as f64).min(share);
    // A backward pass is two forward passes' work.
    let (forwards, again) = match passes.limits.recompute {
        Some(true) => (4.0, &traffic.recomputation[..]),
        _ => (3.0, &[][..]),
    };
    let memory = sizes.read_per_pass(tokens) + sizes.whole_gradient as f64;
    let forward = tokens * arithmetic(sizes, mesh, sizing.workload.longest as f64 / 2.0)
        + memory / MEMORY_BYTES_PER_S;
    let links = links(sizing, mesh);
    let of_pass = traffic.forward.iter().chain(&traffic.backward).chain(again);
    let pass = links.transit(of_pass, tokens).around(forwards * forward);
    let of_step = links.transit(traffic.request.iter().chain(&traffic.step), 0.0).alone();
    slowdown(mesh) * steps as f64 * (share / tokens * pass + of_step)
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

/// The seconds of a worker's kernels for each token of a forward pass that attends to `seen` others.
fn arithmetic(sizes: &ModelSizes, mesh: Mesh, seen: f64) -> f64 {
    (sizes.flops_per_token as f64 + sizes.cache.flops(seen) / mesh.context as f64) / FLOPS_PER_S
}

fn slowdown(mesh: Mesh) -> f64 {
    let doublings = ((mesh.replica_size() * mesh.expert) as f64).log2();
    1.0 + SPLIT_SLOWDOWN * (doublings + f64::from(mesh.expert > 1 || mesh.shards > 1))
}

fn links(sizing: &Sizing, mesh: Mesh) -> Links {
    Links { shape: sizing.hardware.shape, mesh }
}

/// The tokens of the busiest replica in one of a batch's `parts`. Replicas get whole groups while
/// there are enough, and then whole sequences.
fn replica_tokens(sizing: &Sizing, parts: usize) -> f64 {
    let (workload, replicas) = (sizing.workload, sizing.mesh().data);
    let (groups, tokens) = (workload.groups.div_ceil(parts), workload.group_tokens as f64);
    let least = tokens.min(workload.longest as f64).max(1.0);
    match groups >= replicas {
        true => (groups.div_ceil(replicas) as f64 * tokens).max(least),
        false => (groups as f64 * tokens / replicas as f64).max(least),
    }
}
