//! The plan for CPU workers. Their heap keeps what one phase has freed, so all parts add up.
//! Only a change of layout hands that memory back.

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
    let free = sizing.hardware.usable_memory().saturating_sub(beside_pool(sizing, 0));
    let mut limits = limits(sizing, free);
    sizing.describe_adapted(&limits, summary);
    refusal::check_device(sizing, least(sizing, &limits))?;

    let estimate =
        beside_pool(sizing, sizing.activations(&limits)) + sizing.pool_bytes(limits.sampler);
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

/// The bytes of all but the KV pool, if the largest pass has so many of `activations`.
fn beside_pool(sizing: &Sizing, activations: u64) -> u64 {
    let logits = sizing.sampled_logits().max(sizing.logits());
    let buffers = sizing.transfer_bucket() + logits + sizing.feature_cache();
    let learning = sizing.in_transit() + sizing.gathered() + activations;
    sizing.weights_and_optimiser() + buffers + learning.max(second_layout(sizing)) + RUNTIME_BYTES
}

/// The bytes that sampling adds to the resident state, if the actor's weights are rearranged for it.
fn second_layout(sizing: &Sizing) -> u64 {
    let Hardware { layout, bucket_bytes, .. } = sizing.hardware;
    if !layout.moves_weights() {
        return 0;
    }
    let (learned, sampled) = (&sizing.actor().sizes, &sizing.sampled);
    let moving = learned.whole_bucket + bucket_bytes.min(sampled.whole_bucket);
    (sizing.lent_weights() + moving.max(sizing.sampler_pass)).saturating_sub(learned.weights)
}

/// The bytes that take the longest sequence through a step.
fn least(sizing: &Sizing, limits: &Limits) -> u64 {
    let per_token = limits.passes.iter().map(|passes| passes.per_token).max().unwrap_or(0);
    let longest = sizing.workload.longest_row() as u64 * per_token;
    beside_pool(sizing, longest) + sizing.pool_bytes(sizing.least_sampler)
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
