//! Shares out each worker's memory: weights first, and the rest to the KV pool and activations.

use ferl_base::{Bytes, Error, Result, count};
use ferl_protocol::{Device, Load, PassLimits, Place, SamplerLimits, WorkerSpec};
use ferl_worker::machine;
use ferl_worker::memory::{self, Footprint};

use super::models::Planned;
use super::{Hardware, Models};
use crate::Summary;

/// Python, torch and the tokenizer on a CPU; the CUDA context and its libraries on a GPU.
const RUNTIME_BYTES: u64 = 700_000_000;
/// The driver and Ray's own processes, which may be on any host of CPU workers.
const CLUSTER_BYTES: u64 = 1_500_000_000;
/// The least that the driver holds for a response: its tokens, text, reward and targets.
const RESPONSE_BYTES: u64 = 1000;
/// The share of the device's memory that a plan may use.
const USABLE: f64 = 0.9;

pub(crate) struct Workload {
    /// The most tokens that the settings allow in one sequence.
    pub longest: usize,
    /// The most tokens that the data seen so far would put in one group.
    pub group_tokens: usize,
    /// The fewest, which says how many whole groups could share a pass.
    pub least_group_tokens: usize,
    pub groups: usize,
    pub sampling: Option<SamplingLoad>,
}

pub(crate) struct SamplingLoad {
    pub longest_prompt: usize,
    pub response_tokens: usize,
    /// (prompts, responses to each) of training and of validation.
    pub batches: Vec<(usize, usize)>,
    pub max_sequences: Option<usize>,
    pub max_prefill_tokens: Option<usize>,
    pub memory_share: Option<f64>,
    /// Whether episodes keep their KV blocks between turns, when they are not being sampled.
    pub keeps_turns: bool,
}

impl SamplingLoad {
    /// The most responses that one replica samples at once.
    fn at_once(&self, device: Device) -> usize {
        self.max_sequences.unwrap_or(if device == Device::Cpu { 256 } else { 1024 }).max(1)
    }
}

impl Workload {
    fn longest_prompt(&self) -> usize {
        self.sampling.as_ref().map_or(0, |sampling| sampling.longest_prompt)
    }

    /// Whether a group's pass may be larger than the user asked for.
    fn outgrows(&self, limits: PassLimits) -> bool {
        let batch = self.sampling.as_ref().and_then(|sampling| sampling.batches.first());
        let (samples, prompt) = (batch.map_or(1, |&(_, samples)| samples), self.longest_prompt());
        let tokens = limits.tokens_with_prefix(prompt).min(self.group_tokens);
        samples > 1
            && prompt >= PassLimits::LONG_PREFIX
            && (limits.asked_sequences.is_some_and(|asked| asked < samples)
                || limits.asked_tokens.is_some_and(|asked| asked < tokens))
    }

    pub fn unsampled(longest: usize, sequences: usize) -> Self {
        Self {
            longest,
            group_tokens: longest,
            least_group_tokens: 1,
            groups: sequences,
            sampling: None,
        }
    }
}

impl Hardware {
    fn footprint(&self) -> Footprint {
        Footprint {
            precision: self.precision,
            layout: self.layout,
            is_gpu: self.device != Device::Cpu,
        }
    }

    /// What is not the workers' in the memory that they share.
    fn reserved(&self) -> u64 {
        if self.device == Device::Cpu && self.layout.workers() > 1 { CLUSTER_BYTES } else { 0 }
    }

    fn memory_of_each(&self) -> u64 {
        self.memory.saturating_sub(self.reserved()) / self.sharers as u64
    }
}

/// Sets each model's pass limits and the sampler's, or says why the run cannot fit. The spec is
/// that of rank 0.
pub(crate) fn fit(
    hardware: &Hardware,
    models: &mut Models,
    workload: &Workload,
    summary: &mut Summary,
) -> Result<WorkerSpec> {
    workload.sampling.iter().try_for_each(check_responses)?;
    let Hardware { device, precision, threads, layout, .. } = *hardware;
    let (footprint, memory) = (hardware.footprint(), hardware.memory_of_each());
    let architecture = models.actor().folder.architecture.clone();
    if workload.longest > architecture.max_positions {
        let (longest, meant) = (workload.longest, architecture.max_positions);
        summary.add(
            "length",
            format!("sequences may reach {longest} tokens, and the model is meant for {meant}"),
        );
    }
    let loads = || models.planned.iter().map(|planned| &planned.load);
    let weights: u64 = loads().map(|load| footprint.between_uses(load)).sum();
    let visiting =
        loads().map(|load| footprint.resident(load) - footprint.between_uses(load)).sum();
    let in_transit = loads().map(|load| footprint.in_transit(load)).max().unwrap_or(0);
    let sampled = workload.sampling.as_ref().map_or(0, |sampling| sampling.at_once(device));
    let fixed = weights + in_transit + footprint.logits(&architecture, sampled) + RUNTIME_BYTES;
    let spare = ((memory as f64 * USABLE) as u64).saturating_sub(fixed);
    // A GPU has the pool back before an update, and its worker looks at what is free before either.
    let budget = if device == Device::Cpu { spare / 2 } else { spare };

    let mut activations = 0;
    let mut least_activations = 0;
    for planned in &mut models.planned {
        let per_token = limit_passes(planned, hardware, workload, budget, summary);
        let limits @ PassLimits { preferred_tokens, bytes, .. } = planned.load.limits;
        let fitting = preferred_tokens / workload.least_group_tokens.max(1);
        let tokens = preferred_tokens
            .min(workload.group_tokens * fitting.min(workload.groups.div_ceil(layout.data)))
            .max(workload.group_tokens)
            .min(limits.tokens_with_prefix(workload.longest_prompt()))
            .min((bytes / per_token) as usize);
        activations = activations.max(tokens as u64 * per_token);
        least_activations = least_activations.max(workload.longest as u64 * per_token);
    }
    let block_bytes = footprint.kv_block(&architecture);
    let least_blocks =
        if workload.sampling.is_some() { memory::kv_blocks(workload.longest) + 1 } else { 0 };
    let mut sampler = limit_sampler(hardware, workload, least_blocks, block_bytes, budget, summary);
    sampler.repacks =
        workload.sampling.is_some() && repacks(hardware, models.actor(), sampler, activations);

    let least = fixed + least_activations.max(visiting) + least_blocks as u64 * block_bytes;
    if least > memory {
        return Err(too_large(hardware, models, least, weights, workload.longest));
    }
    let cache = sampler.kv_blocks as u64 * block_bytes;
    let estimate = fixed
        + if device == Device::Cpu {
            activations + cache
        } else {
            activations.max(cache).max(visiting)
        };
    let each = if layout.workers() > 1 { " for each worker" } else { "" };
    let in_transit = match in_transit {
        0 => String::new(),
        bytes => format!(", gradients in transit {}", Bytes(bytes)),
    };
    summary.add(
        "memory",
        format!(
            "up to about {} of {}{each}: weights and optimiser {}, activations {}, KV cache {}{in_transit}",
            Bytes(estimate),
            Bytes(memory),
            Bytes(weights),
            Bytes(activations),
            Bytes(cache),
        ),
    );
    if sampler.repacks {
        summary.add(
            "memory",
            "sampling keeps a packed copy of the weights in place of the activations",
        );
    }
    // Workers on other nodes have other memory.
    let is_all_here = device == Device::Cpu && hardware.sharers == layout.workers();
    let needed = estimate * hardware.sharers as u64 + hardware.reserved();
    if let Some(free) =
        machine::available_memory().filter(|&free| is_all_here && free + RUNTIME_BYTES < needed)
    {
        summary.add(
            "memory",
            format!("only {} is free now, so the system may end this run", Bytes(free)),
        );
    }
    Ok(WorkerSpec {
        place: Place { layout, rank: 0 },
        device,
        precision,
        threads,
        sampler,
        predicted: None,
    })
}

/// A batch's responses are all held at once, in the host's memory whatever the device.
fn check_responses(sampling: &SamplingLoad) -> Result<()> {
    let memory = machine::total_memory().unwrap_or(u64::MAX);
    let is_too_many = |&&(prompts, samples): &&(usize, usize)| {
        prompts.saturating_mul(samples) as u64 > memory / RESPONSE_BYTES
    };
    match sampling.batches.iter().find(is_too_many) {
        Some(&(prompts, samples)) => Err(Error::new(
            "batch",
            format!(
                "{} x {} would not fit in this machine's {} of memory",
                count(prompts, "prompt"),
                count(samples, "response"),
                Bytes(memory)
            ),
            "lower rollout.n, rollout.val_kwargs.n, data.train_batch_size or data.gen_batch_size",
        )),
        None => Ok(()),
    }
}

/// Returns the bytes that each token of a pass takes.
fn limit_passes(
    planned: &mut Planned,
    hardware: &Hardware,
    workload: &Workload,
    budget: u64,
    summary: &mut Summary,
) -> u64 {
    let Planned { load, hints, key, .. } = planned;
    let (architecture, footprint) = (&load.folder.architecture, hardware.footprint());
    let bytes = |recompute| match load.trained {
        true => footprint.training_per_token(architecture, recompute),
        false => footprint.forward_per_token(architecture),
    };
    let must_recompute = load.trained && workload.longest as u64 * bytes(false) > budget;
    if must_recompute && hints.recompute == Some(false) {
        summary.add(
            "adapted",
            format!(
                "{key}.enable_gradient_checkpointing=false: the longest sequence fits only with it"
            ),
        );
    }
    let recompute = must_recompute || hints.recompute == Some(true);
    let per_token = bytes(recompute);
    let fitting = (budget / per_token) as usize;
    // Passes of the preferred size already multiply at full speed.
    let preferred_tokens = if hardware.device == Device::Cpu { 2048 } else { 16_384 };
    if let Some(asked) =
        hints.tokens.filter(|&asked| load.trained && asked > fitting.max(workload.longest))
    {
        summary.add(
            "adapted",
            format!(
                "{asked} tokens in a pass of the {}: memory allows {}",
                load.role.name(),
                fitting.max(workload.longest)
            ),
        );
    }
    load.limits = PassLimits {
        preferred_tokens,
        bytes: budget.max(workload.longest as u64 * per_token),
        asked_tokens: hints.tokens,
        asked_sequences: hints.sequences.filter(|_| hints.by_tokens != Some(true)),
        recompute: must_recompute.then_some(true).or(hints.recompute),
        ..PassLimits::NONE
    };
    if load.trained && workload.outgrows(load.limits) {
        summary.add(
            "adapted",
            format!(
                "a micro-batch of the {} may be larger than asked, so that a prompt of {} tokens or more is not computed for each sample",
                load.role.name(),
                PassLimits::LONG_PREFIX
            ),
        );
    }
    per_token
}

fn limit_sampler(
    hardware: &Hardware,
    workload: &Workload,
    least_blocks: usize,
    block_bytes: u64,
    budget: u64,
    summary: &mut Summary,
) -> SamplerLimits {
    let Some(sampling) = &workload.sampling else {
        return SamplerLimits {
            max_sequences: 1,
            max_prefill_tokens: 1,
            kv_blocks: 0,
            repacks: false,
        };
    };
    let max_sequences = sampling.at_once(hardware.device);
    let with_blocks = if sampling.keeps_turns { usize::MAX } else { max_sequences };
    // A response also has the block that it starts in, and one in hand.
    let wanted = sampling.batches.iter().map(|&(prompts, samples)| {
        let prompts = prompts.div_ceil(hardware.layout.data);
        prompts.min(with_blocks) * memory::kv_blocks(sampling.longest_prompt)
            + (prompts * samples).min(with_blocks)
                * (memory::kv_blocks(sampling.response_tokens) + 1)
    });
    let wanted = wanted.max().unwrap_or(0);
    let share = sampling
        .memory_share
        .map_or(budget, |share| budget.min((share * hardware.memory_of_each() as f64) as u64));
    let kv_blocks = wanted.min((share / block_bytes) as usize).max(least_blocks);
    if kv_blocks < wanted {
        let sequences = count(kv_blocks / least_blocks, "sequence");
        summary.add("adapted", format!("the KV cache holds {sequences} of full length; more run at once while they are shorter"));
    }
    let usual_prefill = if hardware.device == Device::Cpu { 2048 } else { 8192 };
    SamplerLimits {
        max_sequences,
        max_prefill_tokens: sampling.max_prefill_tokens.unwrap_or(usual_prefill).max(1),
        kv_blocks,
        repacks: false,
    }
}

/// Whether to sample from a packed copy of the weights. With the sampler's largest pass, it must fit
/// in the room of the `activations`, which nothing else uses then.
fn repacks(hardware: &Hardware, actor: &Load, sampler: SamplerLimits, activations: u64) -> bool {
    let footprint = hardware.footprint();
    let pass = footprint.sampler_pass(&actor.folder.architecture, sampler);
    hardware.has_fast_products
        && footprint.repacked(actor).is_some_and(|copy| pass.saturating_add(copy) <= activations)
}

fn too_large(
    hardware: &Hardware,
    models: &Models,
    needed: u64,
    weights: u64,
    longest: usize,
) -> Error {
    let trains_all =
        models.planned.iter().any(|planned| planned.load.trained && planned.load.lora.is_none());
    let remedy = match (weights < needed / 2, trains_all) {
        (true, _) => {
            "lower the length limits (data.max_prompt_length and data.max_response_length, or data.max_length)"
        }
        (false, true) => {
            "train a LoRA adapter instead (model.lora_rank=16), or choose a smaller model"
        }
        (false, false) => {
            "choose a smaller model, or compute in bfloat16 (rollout.dtype, or engine.dtype in sft)"
        }
    };
    let (needed, weights, memory) =
        (Bytes(needed), Bytes(weights), Bytes(hardware.memory_of_each()));
    let (lack, other_remedy) = match (hardware.layout.workers(), hardware.sharers) {
        (1, _) => (
            format!(
                "this run needs at least {needed} of memory, and {} has {memory}",
                hardware.device
            ),
            "",
        ),
        (_, 1) => (
            format!("each worker needs at least {needed} of memory, and has {memory}"),
            "use more workers or a larger rollout.tensor_model_parallel_size (engine.tensor_model_parallel_size in sft), or ",
        ),
        (_, sharers) => (
            format!(
                "each worker needs at least {needed} of memory, and has {memory}, since {sharers} share a host's {}",
                Bytes(hardware.memory)
            ),
            "lower trainer.n_workers_per_node, or ",
        ),
    };
    let cause = format!(
        "{lack}: weights and optimiser take {weights}, and a sequence may have {longest} tokens"
    );
    Error::new("model.path", cause, format!("{other_remedy}{remedy}"))
}
