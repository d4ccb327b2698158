//! The errors for a run that does not fit. A summary has the word `needs` only where it quotes one.

use ferl_base::{Bytes, Error, Result, count};
use ferl_cluster::WorkerKind;

use super::sizing::Sizing;
use crate::plan::Hardware;

/// `least` is what a worker's device must hold to get through the longest sequence.
pub(super) fn check_device(sizing: &Sizing, least: u64) -> Result<()> {
    if least <= sizing.hardware.memory {
        return Ok(());
    }
    let (weights, longest) = (sizing.weights_and_optimiser(), sizing.workload.longest);
    let (lack, more_memory) = lack(&sizing.hardware, Bytes(least));
    let cause = format!(
        "{lack}: {} take {}, and a sequence may have {longest} tokens",
        sizing.state_name(),
        Bytes(weights)
    );
    let remedy = if weights < least / 2 {
        "lower the length limits (data.max_prompt_length and data.max_response_length, or data.max_length)"
    } else {
        fewer_weights(sizing)
    };
    Err(Error::new("model.path", cause, format!("{more_memory}{remedy}{}", without_tower(sizing))))
}

/// `parked` is the least that each worker must keep on the host for the rest to fit on its GPU.
pub(super) fn check_host(sizing: &Sizing, parked: u64) -> Result<()> {
    let hardware = sizing.hardware;
    if parked <= hardware.room_to_park() {
        return Ok(());
    }
    let workers = hardware.shape.workers_per_node;
    let cause = format!(
        "each node needs {} of host memory for what does not fit on its {}, and can spare {} of its {}",
        Bytes(parked * workers as u64),
        count(workers, "GPU"),
        Bytes(hardware.room_to_park() * workers as u64),
        Bytes(hardware.host_memory),
    );
    let remedy = format!(
        "use more nodes or more host memory, or {}{}",
        fewer_weights(sizing),
        without_tower(sizing)
    );
    Err(Error::new("model.path", cause, remedy))
}

/// What is missing, and the start of a remedy that gives each worker more memory.
fn lack(hardware: &Hardware, least: Bytes) -> (String, &'static str) {
    let (device, memory) = (hardware.device, Bytes(hardware.memory));
    let worker = hardware.kind.noun();
    let each = format!("each {worker} needs at least {least} of memory, and has {memory}");
    let (sharers, host) = (hardware.node_workers, Bytes(hardware.host_memory));
    match (hardware.kind, sharers) {
        _ if hardware.is_alone() => {
            (format!("this run needs at least {least} of memory, and {device} has {memory}"), "")
        }
        (WorkerKind::Both, 2..) if !hardware.is_gpu => (
            format!("{each}, since {sharers} share a host's {host}"),
            "lower trainer.n_workers_per_node, or ",
        ),
        (_, 2..) if !hardware.is_gpu => (
            format!("{each}, since {sharers} learners and samplers share a host's {host}"),
            "use fewer of them, or one worker for both (trainer.v1.trainer_mode=colocate_async), or ",
        ),
        (WorkerKind::Learner, _) if hardware.sizes_as_given => {
            (each, "use more learners, or shard the weights (actor.fsdp_config.fsdp_size), or ")
        }
        (WorkerKind::Sampler, _) => (
            each,
            "split the model over more samplers (rollout.n_gpus_per_node and rollout.tensor_model_parallel_size), or ",
        ),
        _ if hardware.sizes_as_given => (
            each,
            "use more workers, shard the weights (actor.fsdp_config.fsdp_size) or split them (rollout.tensor_model_parallel_size; in sft both keys are under engine), or ",
        ),
        _ => (each, "use more or larger GPUs, or "),
    }
}

/// The end of a remedy, for a run that holds a vision tower.
fn without_tower(sizing: &Sizing) -> &'static str {
    if sizing.models.iter().any(|model| model.planned.load.folder.spec.tower.is_some()) {
        "; on text alone, +model.language_model_only=true leaves out the vision tower"
    } else {
        ""
    }
}

fn fewer_weights(sizing: &Sizing) -> &'static str {
    if sizing.models.iter().any(|model| model.trained && model.planned.load.lora.is_none()) {
        "train a LoRA adapter instead (model.lora_rank=16), or choose a smaller model"
    } else {
        "choose a smaller model, or compute in bfloat16 (rollout.dtype, or engine.dtype in sft)"
    }
}
