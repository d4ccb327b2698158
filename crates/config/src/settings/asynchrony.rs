//! The keys of verl's five trainers, and the one value that they all come down to.

use super::Settings;

settings! {
    pub struct TrainerV1Settings {
        /// `colocate_async` and `separate_async` [sample ahead of training](async.md), on the
        /// learners' devices or on others.
        trainer_mode: TrainerMode,
        sampler: OffPolicySettings,
        colocate_async: ColocateAsyncSettings,
        separate_async: SeparateAsyncSettings,
    }

    pub struct OffPolicySettings {
        /// A token's staleness stays below this many steps, or publications in fully async
        /// training. 1 is on-policy, and `null` sets no bound.
        max_off_policy_threshold: Option<usize> = Some(8) => Positive,
        /// Hint: ferl waits for a group that has reached the bound, even under `drop`.
        max_off_policy_strategy: OffPolicyStrategy,
    }

    pub struct ColocateAsyncSettings {
        /// Batches of prompts that are sampled ahead of the step that is being collected.
        num_warmup_batches: f64 = 1.0 => NonNegative,
    }

    pub struct SeparateAsyncSettings {
        /// Batches of prompts that are sampled ahead of the step that is being collected.
        num_warmup_batches: f64 = 1.0 => NonNegative,
        /// Mini-batches in a step. If given, it must agree with the sizes of batch and mini-batch.
        parameter_sync_step: Option<usize> => Positive,
    }

    /// Each key is optional, since giving any of them chooses the mode.
    pub struct AsyncTrainingSettings {
        /// Mini-batches in a step, 1 if unset. Any key of this section chooses
        /// [fully async training](async.md).
        require_batches: Option<usize> => Positive,
        /// Steps from one publication of the weights to the next, 4 if unset. `trainer.test_freq`
        /// and `trainer.save_freq` count publications.
        trigger_parameter_sync_step: Option<usize> => Positive,
        /// Prompts that are sampled ahead, as a share of those between two publications, 0.1 if unset.
        staleness_threshold: Option<f64> => NonNegative,
        /// `false` lets the running responses end before new weights are published.
        partial_rollout: Option<bool>,
        /// An older form of `algorithm.rollout_correction.bypass_mode`.
        use_rollout_log_probs: Option<bool>,
        /// The opposite of `use_rollout_log_probs`. `true` wins over that key.
        compute_prox_log_prob: Option<bool>,
    }

    pub struct CheckpointEngineSettings {
        /// Hint: the most weights that move to a sampler with another layout or device at once, in MiB.
        update_weights_bucket_megabytes: Option<usize>,
    }
}

choices! {
    pub enum TrainerMode {
        Sync = "sync",
        ColocateAsync = "colocate_async",
        SeparateAsync = "separate_async",
    }

    pub enum OffPolicyStrategy {
        Wait = "wait",
        Drop = "drop",
    }
}

/// Which of verl's trainers the settings describe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TrainingMode {
    Sync,
    ColocateAsync,
    SeparateAsync,
    OneStepOff,
    FullyAsync,
}

impl TrainingMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sync => "sync",
            Self::ColocateAsync => "colocate_async",
            Self::SeparateAsync => "separate_async",
            Self::OneStepOff => "one step off",
            Self::FullyAsync => "fully async",
        }
    }
}

/// How far sampling may run ahead of training, and where.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Asynchrony {
    /// The most steps by which a token's weights may lag. 0 is on-policy, and `u64::MAX` no bound.
    pub max_staleness: u64,
    /// Prompts that may be started beyond those of the steps up to the next publication. They are
    /// never more than can be trained within the bound.
    pub ahead: usize,
    /// Steps from one publication of the weights to the next: at most `max_staleness` + 1.
    pub publish_every: u64,
    /// If false, running responses end before new weights are published.
    pub partial_rollouts: bool,
    /// Whether the samplers have devices of their own, if the machines allow.
    pub is_separate: bool,
}

impl Asynchrony {
    pub const SYNCHRONOUS: Self = Self {
        max_staleness: 0,
        ahead: 0,
        publish_every: 1,
        partial_rollouts: false,
        is_separate: false,
    };

    /// As a run has it, whose samplers may have been given no devices of their own. On shared ones
    /// each update changes the sampler's weights.
    pub fn placed(self, is_separate: bool) -> Self {
        let publish_every = if is_separate { self.publish_every } else { 1 };
        Self { is_separate, publish_every, ..self }
    }

    /// How many prompts may be started for the steps after `step`, each of which takes `batch`.
    pub fn prompts_ahead(self, step: u64, total_steps: u64, batch: usize) -> usize {
        let prompts_until = |last: u64| ((last - step) as usize).saturating_mul(batch);
        let before_publication = prompts_until(step.next_multiple_of(self.publish_every));
        before_publication.saturating_add(self.ahead).min(prompts_until(total_steps))
    }
}

impl AsyncTrainingSettings {
    pub(crate) fn mini_batches(&self) -> usize {
        self.require_batches.unwrap_or(1)
    }

    pub(crate) fn publish_every(&self) -> usize {
        self.trigger_parameter_sync_step.unwrap_or(4)
    }

    pub(crate) fn share_ahead(&self) -> f64 {
        self.staleness_threshold.unwrap_or(0.1)
    }

    pub(crate) fn partial_rollouts(&self) -> bool {
        self.partial_rollout.unwrap_or(true)
    }
}

impl Settings {
    pub fn training_mode(&self) -> TrainingMode {
        match self.trainer.v1.trainer_mode {
            TrainerMode::ColocateAsync => TrainingMode::ColocateAsync,
            TrainerMode::SeparateAsync => TrainingMode::SeparateAsync,
            _ if self.async_training != Default::default() => TrainingMode::FullyAsync,
            _ if !self.hybrid_engine => TrainingMode::OneStepOff,
            TrainerMode::Sync => TrainingMode::Sync,
        }
    }

    pub fn asynchrony(&self) -> Asynchrony {
        let (v1, fully, mode) = (&self.trainer.v1, &self.async_training, self.training_mode());
        let threshold = v1.sampler.max_off_policy_threshold;
        // `periods` is the prompts ahead, in units of those from one publication to the next.
        let (threshold, periods, publish_every, partial_rollouts) = match mode {
            TrainingMode::Sync => return Asynchrony::SYNCHRONOUS,
            TrainingMode::ColocateAsync => {
                (threshold, v1.colocate_async.num_warmup_batches, 1, true)
            }
            TrainingMode::SeparateAsync => {
                (threshold, v1.separate_async.num_warmup_batches, 1, true)
            }
            TrainingMode::OneStepOff => (Some(2), 1.0, 1, false),
            TrainingMode::FullyAsync => {
                let threshold = if fully.share_ahead() == 0.0 { Some(1) } else { threshold };
                (threshold, fully.share_ahead(), fully.publish_every(), fully.partial_rollouts())
            }
        };
        let periods = threshold.map_or(periods, |threshold| periods.min((threshold - 1) as f64));
        let prompts = periods * (publish_every * self.data.train_batch_size) as f64;
        Asynchrony {
            max_staleness: threshold.map_or(u64::MAX, |it| (it * publish_every - 1) as u64),
            // The cast saturates at the limit of every other size.
            ahead: prompts as u32 as usize,
            publish_every: publish_every as u64,
            partial_rollouts,
            is_separate: mode != TrainingMode::ColocateAsync,
        }
    }

    /// Steps from one validation to the next. `trainer.test_freq` counts publications.
    pub fn validate_every(&self) -> Option<usize> {
        self.trainer.test_freq.map(|period| period * self.asynchrony().publish_every as usize)
    }

    /// Steps from one checkpoint to the next. `trainer.save_freq` counts publications.
    pub fn save_every(&self) -> Option<usize> {
        self.trainer.save_freq.map(|period| period * self.asynchrony().publish_every as usize)
    }

    /// The steps that `rollout.total_rollout_steps` has prompts for, in the mode that reads it.
    pub fn steps_of_prompt_limit(&self) -> Option<usize> {
        let is_read = self.training_mode() == TrainingMode::FullyAsync;
        Some(self.rollout.total_rollout_steps.filter(|_| is_read)? / self.data.train_batch_size)
    }

    /// The most steps that the run takes, if the epochs last that long.
    pub fn step_limit(&self) -> Option<usize> {
        self.trainer.total_training_steps.into_iter().chain(self.steps_of_prompt_limit()).min()
    }
}
