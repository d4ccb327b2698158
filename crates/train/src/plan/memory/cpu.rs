//! The plan for CPU workers. Their heap keeps what one phase has freed, so all parts add up.

use ferl_base::{Bytes, Result};
use ferl_cluster::WorkerKind;
use ferl_protocol::Offload;
use ferl_worker::machine;

use super::limits::Limits;
use super::refusal;
use super::sizing::{Sizer, Sizing};
use crate::Summary;
use crate::plan::{Hardware, Models, Workload};

/// Python, torch and the tokenizer.
const RUNTIME_BYTES: u64 = 700_000_000;

pub(super) fn plan(sizing: &Sizing, summary: &mut Summary) -> Result<Limits> {
    let fixed = fixed(sizing);
    let mut limits = limits(sizing, sizing.hardware.usable_memory().saturating_sub(fixed));
    sizing.describe_adapted(&limits, summary);
    refusal::check_device(sizing, least(sizing, &limits))?;

    let estimate = fixed + sizing.activations(&limits) + sizing.pool_bytes(limits.sampler);
    summary.add("memory", format!("{}: {}", sizing.estimate(estimate), sizing.parts(&limits, 0)));
    limits.tapes = sizing.tape_cache(spare(&sizing.hardware, estimate));
    sizing.describe_images(limits.tapes, summary);
    warn_if_busy(&sizing.hardware, estimate, summary);
    Ok(limits)
}

/// Divides a host between the CPU workers of both `sides`. Each gets the least that it must have,
/// and an equal share of what is left or lacking.
pub(in crate::plan) fn share_host(sides: &mut [Hardware; 2], models: &Models, workload: &Workload) {
    let each = sides.each_ref().map(|hardware| {
        let sizing = Sizer::new(hardware, models, workload).sizing();
        least(&sizing, &limits(&sizing, 0))
    });
    let on_node =
        [0, 1].map(|side| each[side].saturating_mul(sides[side].shape.workers_per_node as u64));
    let mean = on_node[0].saturating_add(on_node[1]) / sides[0].node_workers as u64;
    for (side, hardware) in sides.iter_mut().enumerate() {
        hardware.memory = (hardware.memory + each[side]).saturating_sub(mean);
        hardware.neighbours_bytes = on_node[1 - side];
    }
}

/// The bytes of all but the activations and the KV pool.
fn fixed(sizing: &Sizing) -> u64 {
    let logits = sizing.sampled_logits().max(sizing.logits());
    let buffers = sizing.in_transit() + sizing.transfer_bucket() + logits + sizing.feature_cache();
    sizing.weights_and_optimiser() + buffers + whole_weights(sizing) + RUNTIME_BYTES
}

/// The most bytes of weights beyond the learner's own: those that a pass gathers, or those of the
/// sampler's layout. The heap is trimmed when the layout changes, so these two do not add up.
fn whole_weights(sizing: &Sizing) -> u64 {
    let gathered = sizing.models.iter().map(|model| model.sizes.gathered).max().unwrap_or(0);
    if !sizing.hardware.layout.moves_weights() {
        return gathered;
    }
    let more_as_sampler = sizing.lent_weights().saturating_sub(sizing.actor().sizes.weights);
    gathered.max(more_as_sampler + sizing.rearranged_bucket())
}

/// The bytes that take the longest sequence through a step.
fn least(sizing: &Sizing, limits: &Limits) -> u64 {
    let per_token = limits.passes.iter().map(|passes| passes.per_token).max().unwrap_or(0);
    let longest = sizing.workload.longest_row() as u64 * per_token;
    fixed(sizing) + longest + sizing.pool_bytes(sizing.least_sampler)
}

/// The activations and the KV pool each get half of the `free` bytes, if a worker has both.
fn limits(sizing: &Sizing, free: u64) -> Limits {
    let budget = match sizing.hardware.kind {
        WorkerKind::Learner => free,
        WorkerKind::Sampler if sizing.models.len() == 1 => free.saturating_sub(sizing.sampler_pass),
        _ => free / 2,
    };
    Limits {
        passes: sizing.models.iter().map(|model| sizing.passes(model, budget)).collect(),
        offloads: vec![Offload::NONE; sizing.models.len()],
        sampler: sizing.sampler(budget),
        tapes: 0,
        predicted: None,
    }
}

/// The memory that is free now, unless workers on other nodes have other memory.
fn free_memory(hardware: &Hardware) -> Option<u64> {
    machine::available_memory().filter(|_| hardware.shape.nodes == 1)
}

/// The bytes that each worker could take beyond its `estimate`.
fn spare(hardware: &Hardware, estimate: u64) -> u64 {
    let free = free_memory(hardware).unwrap_or(u64::MAX) / hardware.node_workers as u64;
    free.min(hardware.usable_memory()).saturating_sub(estimate)
}

fn warn_if_busy(hardware: &Hardware, estimate: u64, summary: &mut Summary) {
    let needed = estimate * hardware.shape.workers_per_node as u64 + hardware.others_bytes();
    if let Some(free) = free_memory(hardware).filter(|&free| free + RUNTIME_BYTES < needed) {
        let line = format!("only {} is free now, so the system may end this run", Bytes(free));
        summary.add("memory", line);
    }
}
