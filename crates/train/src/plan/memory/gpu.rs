//! The plan for GPU workers, and what the summary says of it.

use ferl_base::{Bytes, Result, count};
use ferl_cluster::WorkerKind;
use ferl_protocol::{Offload, Parking, Role, SamplerLimits};

use ferl_worker::memory::BLOCK_TOKENS;

use super::limits::Limits;
use super::phases::Phases;
use super::refusal;
use super::search::best_parking;
use super::sizing::{Share, Sizing};
use super::step_time::{StepTime, rearranging};
use crate::Summary;
use crate::plan::OffloadHints;

pub(super) fn plan(sizing: &Sizing, summary: &mut Summary) -> Result<Limits> {
    let phases = best_parking(sizing);
    refusal::check_device(sizing, phases.needed())?;
    refusal::check_host(sizing, phases.parked())?;
    let limits = phases.limits();
    sizing.describe_adapted(&limits, summary);
    describe_hints(sizing, &limits, summary);
    describe_peaks(&phases, &limits, summary);
    describe_pool(sizing, limits.sampler, summary);
    describe_phases(&phases, &limits, summary);
    sizing.describe_images(limits.tapes, summary);
    describe_parked(&phases, summary);
    describe_time(sizing, &limits, summary);
    Ok(limits)
}

fn describe_time(sizing: &Sizing, limits: &Limits, summary: &mut Summary) {
    if sizing.hardware.is_alone() {
        return;
    }
    let moving = match sizing.hardware.layout.moves_weights() {
        true => format!(", {:.1} s to rearrange the weights", rearranging(sizing)),
        false => String::new(),
    };
    let time = StepTime::new(sizing, limits);
    summary.add("step", format!("calculated for responses at their limit: {time}{moving}"));
}

fn describe_hints(sizing: &Sizing, limits: &Limits, summary: &mut Summary) {
    let mut adapt = |line: String| summary.add("adapted", line);
    let staying = match sizing.hardware.kind {
        WorkerKind::Both => "the weights that the sampler computes with",
        WorkerKind::Learner => "the weights that it computes with",
        WorkerKind::Sampler => return,
    };
    if sizing.actor().planned.offload.params == Some(true) {
        adapt(format!("the actor's param_offload: {staying} stay on the GPU"));
    }
    for (model, &offload) in sizing.models.iter().zip(&limits.offloads) {
        if model.unmet_hints(offload) > 0 {
            adapt(format!("the {}'s offload keys: the host has no room for it all", name(model)));
        }
        let reason = match sizing.hardware.sizes_as_given {
            true => "the job fits only with parking",
            false => {
                "the plan parks what pays; with trainer.sizes_as_given=true, only what the job cannot fit without"
            }
        };
        for key in overridden_keys(model.planned.offload, offload) {
            adapt(format!("the {}'s {key}=false: {reason}", name(model)));
        }
    }
}

/// The offload keys that the user turned off, and whose tensors `offload` parks.
fn overridden_keys(hints: OffloadHints, offload: Offload) -> impl Iterator<Item = &'static str> {
    let keys = [
        ("param_offload", hints.params, offload.weights.max(offload.masters)),
        ("optimizer_offload", hints.optimiser, offload.moments),
    ];
    keys.into_iter().filter_map(|(key, hint, parking)| {
        (hint == Some(false) && parking != Parking::Never).then_some(key)
    })
}

fn describe_peaks(phases: &Phases, limits: &Limits, summary: &mut Summary) {
    let (sizing, peaks) = (phases.sizing, limits.predicted.unwrap_or_default());
    let occurring = peaks.named().into_iter().filter(|&(_, bytes)| bytes > 0);
    let each = occurring.map(|(name, it)| format!("{name} {}", Bytes(phases.with_context(it))));
    let estimate = sizing.estimate(phases.in_use(peaks));
    summary.add("memory", format!("{estimate}: {}", Vec::from_iter(each).join(", ")));
    if phases.in_use(peaks) > sizing.hardware.usable_memory() {
        let usable = Bytes(sizing.hardware.usable_memory());
        summary.add("memory", format!("a tight fit: the longest sequence takes a GPU past {usable}, into the margin for the allocator's gaps, and may run out of memory; lower the length limits or use more GPUs"));
    }
    let when = if sizing.hardware.kind == WorkerKind::Sampler { "" } else { "not all at once: " };
    summary.add("memory", format!("{when}{}", sizing.parts(limits, phases.parked())));
}

/// Each phase's peak by part, and the micro-batches of an update.
fn describe_phases(phases: &Phases, limits: &Limits, summary: &mut Summary) {
    let peaks = phases.peaks(&limits.passes, limits.sampler);
    for (when, parts) in ["while sampling", "while scoring", "in an update"].into_iter().zip(peaks)
    {
        if parts.total() > 0 {
            summary.add("memory", format!("{when}: {parts}"));
        }
    }
    let models = phases.sizing.models.iter().zip(&limits.passes);
    for (model, passes) in models.filter(|(model, _)| model.trained) {
        let tokens = phases.pass_tokens(*passes, passes.per_token);
        let how = if passes.limits.recompute == Some(true) { ", with recomputation" } else { "" };
        summary.add(
            "memory",
            format!("the {}'s micro-batches have up to {tokens} tokens{how}", name(model)),
        );
    }
}

fn describe_pool(sizing: &Sizing, sampler: SamplerLimits, summary: &mut Summary) {
    let blocks = sampler.kv_blocks;
    if blocks == 0 {
        return;
    }
    let (sizes, replicas) = (&sizing.sampled, sizing.samplers());
    let tokens = blocks * BLOCK_TOKENS * replicas;
    let residents = match sizes.cache.is_bounded() {
        true => format!(
            " and the windows or states of {}",
            count(sampler.resident_sequences * replicas, "sequence")
        ),
        false => String::new(),
    };
    let replicas = count(replicas, "replica");
    let bound = if blocks >= sizing.wanted_blocks() {
        ", which is all that a batch can fill"
    } else if blocks == sizing.sampler(u64::MAX).kv_blocks {
        ", which is all that rollout.gpu_memory_utilization allows; leave it unset on a GPU that is not shared"
    } else {
        ""
    };
    summary.add("memory", format!("{tokens} tokens of KV cache{residents} over {replicas}{bound}"));
}

fn describe_parked(phases: &Phases, summary: &mut Summary) {
    let hardware = phases.sizing.hardware;
    if phases.parked() == 0 {
        return;
    }
    let on_node = Bytes(phases.parked() * hardware.shape.workers_per_node as u64);
    let host = Bytes(hardware.host_memory);
    summary.add("offload", format!("{on_node} of a node's {host} of host memory is pinned"));
    for (model, &offload) in phases.sizing.models.iter().zip(&phases.offloads) {
        if offload != Offload::NONE {
            summary.add("offload", format!("the {} parks {}", name(model), parked_parts(offload)));
        }
    }
}

/// As in `weights when idle, moments while sampling`.
fn parked_parts(Offload { weights, masters, moments }: Offload) -> String {
    let parts = [("weights", weights), ("master weights", masters), ("moments", moments)];
    let parked = parts.into_iter().filter_map(|(part, parking)| match parking {
        Parking::Never => None,
        Parking::WhileSampling => Some(format!("{part} while sampling")),
        Parking::WhenIdle => Some(format!("{part} when idle")),
        Parking::Streamed => Some(format!("{part} between optimiser steps")),
    });
    Vec::from_iter(parked).join(", ")
}

fn name(model: &Share) -> &'static str {
    match model.planned.load.role {
        Role::Reference => "reference",
        Role::RewardModel => "reward model",
        role => role.name(),
    }
}
