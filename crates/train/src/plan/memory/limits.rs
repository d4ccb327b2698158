//! The limits of passes and of the sampler that follow from a number of free bytes.

use ferl_cluster::WorkerKind;
use ferl_protocol::{Offload, PassLimits, PhaseBytes, SamplerLimits};
use ferl_worker::memory::kv_blocks;

use super::sizing::{Share, Sizing};
use crate::plan::SamplingLoad;

/// The snapshots that are planned for starts that prompts share, such as a system prompt.
const SHARED_PREFIXES: usize = 4;

/// What a plan tells the workers. The lists have an entry for each model.
pub(super) struct Limits {
    pub passes: Vec<Passes>,
    pub offloads: Vec<Offload>,
    pub sampler: SamplerLimits,
    /// The bytes for the tower's tapes that a worker keeps between passes.
    pub tapes: u64,
    pub predicted: Option<PhaseBytes>,
}

/// How one model's sequences are cut into passes.
#[derive(Clone, Copy)]
pub(super) struct Passes {
    pub limits: PassLimits,
    /// The bytes of activations for each token: of an update, if the model is trained.
    pub per_token: u64,
    /// The tokens of the largest pass, if memory were no limit.
    wanted_tokens: usize,
    /// The bytes of activations that a call of the vision tower needs.
    tower_call: u64,
    /// The bytes of the tower's tapes, as far as the backbone leaves room for them.
    tower_tapes: u64,
}

impl Passes {
    /// The tokens of the largest pass, at `per_token` bytes each.
    pub fn tokens(self, per_token: u64) -> usize {
        self.wanted_tokens.min((self.limits.bytes / per_token) as usize)
    }

    pub fn activations(self) -> u64 {
        self.with_tower(self.tokens(self.per_token) as u64 * self.per_token)
    }

    /// The peak of a pass whose `backbone` has activations of so many bytes.
    pub fn with_tower(self, backbone: u64) -> u64 {
        let spare = self.limits.bytes.saturating_sub(backbone);
        (backbone + self.tower_tapes.min(spare)).max(self.tower_call)
    }
}

impl Sizing<'_> {
    /// The bytes of activations in the largest pass of any model. Beside a learner's passes, the
    /// sampler's are too small to count.
    pub(super) fn activations(&self, limits: &Limits) -> u64 {
        let only_samples = self.hardware.kind == WorkerKind::Sampler;
        let least = if only_samples { self.sampler_pass } else { 0 };
        limits.passes.iter().map(|passes| passes.activations()).fold(least, u64::max)
    }

    /// For activations of at most `budget` bytes, or else those of the longest sequence.
    pub(super) fn passes(&self, model: &Share, budget: u64) -> Passes {
        self.passes_with(model, budget, model.planned.hints.recompute)
    }

    /// As [`Self::passes`], with `recompute` in place of what the user asked for.
    pub(super) fn passes_with(
        &self,
        model: &Share,
        budget: u64,
        recompute: Option<bool>,
    ) -> Passes {
        let (Share { planned, trained, sizes, .. }, (tower_call, tower_tapes)) =
            (model, self.tower_call(model));
        let (hints, longest) = (planned.hints, self.workload.longest_row() as u64);
        let must_recompute = *trained && longest * sizes.training_per_token > budget;
        let recompute = must_recompute.then_some(true).or(recompute);
        let per_token = match (trained, recompute) {
            (false, _) => sizes.forward_per_token,
            (true, Some(true)) => sizes.recomputing_per_token,
            (true, _) => sizes.training_per_token,
        };
        // These sizes are for one GPU, as in verl, and context workers divide a pass.
        let of_replica = |tokens: usize| tokens.saturating_mul(self.mesh().context);
        let limits = PassLimits {
            preferred_tokens: of_replica(self.preferred_tokens()),
            bytes: budget.max(longest * per_token),
            asked_tokens: hints.tokens.map(of_replica),
            asked_sequences: hints.sequences.filter(|_| hints.by_tokens != Some(true)),
            recompute,
            ..PassLimits::NONE
        };
        Passes {
            limits,
            per_token,
            wanted_tokens: if self.scores(model) { self.wanted_tokens(limits) } else { 0 },
            tower_call,
            tower_tapes: if recompute == Some(true) { 0 } else { tower_tapes },
        }
    }

    /// Passes of this size already multiply at full speed. With sharded weights a GPU's are larger,
    /// since each must last long enough to hide the gathering of all weights.
    fn preferred_tokens(&self) -> usize {
        match (self.hardware.is_gpu, self.mesh().shards) {
            (false, _) => 2048,
            (true, 1) => 16_384,
            (true, _) => 65_536,
        }
    }

    /// Whole groups up to the preferred size, or one larger group, within the user's bound.
    fn wanted_tokens(&self, limits: PassLimits) -> usize {
        let workload = self.workload;
        let fitting = limits.preferred_tokens / workload.least_group_tokens.max(1);
        let groups = fitting.min(workload.groups.div_ceil(self.mesh().data));
        (limits.preferred_tokens.min(workload.group_tokens * groups))
            .max(workload.group_tokens)
            .min(limits.tokens_with_prefix(workload.longest_prompt()))
            .min(self.micro_batch_tokens(limits).unwrap_or(usize::MAX))
    }

    /// On a GPU, the tokens of as many sequences as the user allows in a pass. A group with a long
    /// prompt stays whole.
    fn micro_batch_tokens(&self, limits: PassLimits) -> Option<usize> {
        let sequences = limits.asked_sequences.filter(|_| self.hardware.is_gpu)?;
        let is_whole = self.workload.longest_prompt() >= PassLimits::LONG_PREFIX;
        let least = if is_whole { self.workload.group_tokens } else { 0 };
        Some(sequences.saturating_mul(self.workload.longest).max(least))
    }

    /// The most responses that one replica samples at once.
    pub(super) fn sampled_at_once(&self) -> usize {
        let usual = if self.hardware.is_gpu { 1024 } else { 256 };
        let sampling = self.sampling();
        sampling.map_or(0, |sampling| sampling.max_sequences.unwrap_or(usual).max(1))
    }

    /// The KV blocks of the longest sequence, and one more.
    pub(super) fn least_blocks(&self) -> usize {
        self.sampling().map_or(0, |_| kv_blocks(self.workload.longest) + 1)
    }

    /// The KV blocks that one replica's share of a batch can fill.
    pub(super) fn blocks_of(&self, sampling: &SamplingLoad, batch: (usize, usize)) -> usize {
        let (prompts, samples) = (batch.0.div_ceil(self.samplers()), batch.1);
        let with_blocks = if sampling.keeps_turns { usize::MAX } else { self.sampled_at_once() };
        // A response also has the block that it starts in, and one in hand.
        prompts.min(with_blocks) * kv_blocks(sampling.longest_prompt)
            + (prompts * samples).min(with_blocks) * (kv_blocks(sampling.response_tokens) + 1)
    }

    /// The KV blocks that the largest batch can fill.
    pub(super) fn wanted_blocks(&self) -> usize {
        let Some(sampling) = self.sampling() else { return 0 };
        sampling.batches.iter().map(|&batch| self.blocks_of(sampling, batch)).max().unwrap_or(0)
    }

    /// The bytes to which `rollout.gpu_memory_utilization` holds the KV pool.
    pub(super) fn asked_pool_bytes(&self) -> Option<u64> {
        let share = self.sampling()?.memory_share?;
        Some((share * self.hardware.memory as f64) as u64)
    }

    /// The sequences whose windows and states the largest batch can keep in the cache.
    fn wanted_residents(&self) -> usize {
        let Some(sampling) = self.sampling() else { return 0 };
        let of_batch = |&(prompts, samples): &(usize, usize)| {
            let prompts = prompts.div_ceil(self.samplers());
            match sampling.keeps_turns {
                // A group has a snapshot of its prompt, and an episode those of two turns.
                true => prompts * (1 + 3 * samples),
                false => (prompts * samples).min(self.sampled_at_once()),
            }
        };
        SHARED_PREFIXES + sampling.batches.iter().map(of_batch).max().unwrap_or(0)
    }

    /// With a cache of at most `budget` bytes, or else that of the longest sequence.
    pub(super) fn sampler(&self, budget: u64) -> SamplerLimits {
        let usual_prefill = if self.hardware.is_gpu { 8192 } else { 2048 };
        let sampling = self.sampling();
        let prefill = sampling.map_or(1, |it| it.max_prefill_tokens.unwrap_or(usual_prefill));
        let wanted = SamplerLimits {
            max_sequences: self.sampled_at_once().max(1),
            max_prefill_tokens: prefill.max(1),
            kv_blocks: self.wanted_blocks(),
            resident_sequences: self.wanted_residents(),
        };
        let budget = budget.min(self.asked_pool_bytes().unwrap_or(u64::MAX));
        self.sampled.cache.fit(wanted, self.least_blocks(), budget)
    }

    pub(super) fn pool_bytes(&self, limits: SamplerLimits) -> u64 {
        self.sampled.cache.bytes(limits)
    }
}
