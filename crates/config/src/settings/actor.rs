use super::{KlEstimator, KlKind, ModelSettings, OptimSettings};

settings! {
    pub struct ActorSettings {
        /// Prompts, with all their responses, in one optimiser step. Unless given, it is at most
        /// `data.train_batch_size`. If it does not divide the batch, the last mini-batch is smaller
        /// and is normalised by its own size; verl pads it with empty rows.
        ppo_mini_batch_size: usize = 256 => Positive,
        /// The actor's epochs over each batch.
        ppo_epochs: usize = 1 => Positive,
        /// Shuffle the batch before each PPO epoch cuts it into mini-batches.
        shuffle: bool,
        /// The seed of `actor.shuffle`.
        data_loader_seed: u64 = 42,
        /// The default of both `clip_ratio_low` and `clip_ratio_high`.
        clip_ratio: f64 = 0.2 => NonNegative,
        /// The probability ratio is clipped below at 1 minus this.
        clip_ratio_low: f64 = 0.2 => NonNegative,
        /// The probability ratio is clipped above at 1 plus this.
        clip_ratio_high: f64 = 0.2 => NonNegative,
        /// The dual clip: the ratio's bound where the advantage is negative.
        clip_ratio_c: f64 = 3.0 => AboveOne,
        /// How token losses add up to the loss of a mini-batch.
        loss_agg_mode: LossAggMode,
        /// The divisor of `seq-mean-token-sum-norm`. Unset, it is `data.max_response_length`.
        loss_scale_factor: Option<f64> => Positive,
        /// The coefficient of the entropy bonus.
        entropy_coeff: f64,
        /// Add the KL divergence from the reference model to the loss.
        use_kl_loss: bool,
        /// The coefficient of the KL loss.
        kl_loss_coef: f64 = 0.001 => NonNegative,
        /// The estimator of the KL loss.
        kl_loss_type: KlEstimator = KlKind::K3.into(),
        /// `sapo`: the gate's temperature where the advantage is positive.
        tau_pos: f64 = 1.0 => Positive,
        /// `sapo`: the gate's temperature elsewhere.
        tau_neg: f64 = 1.05 => Positive,
        /// `dpo`: how strongly the policy is tied to the reference.
        dpo_beta: f64 = 0.1 => Positive,
        /// Hint: sequences in one micro-batch.
        ppo_micro_batch_size_per_gpu: Option<usize>,
        /// Hint: size each micro-batch by tokens rather than by sequences.
        use_dynamic_bsz: Option<bool>,
        /// Hint: the most tokens in one micro-batch.
        ppo_max_token_len_per_gpu: Option<usize>,
        /// Hint: the workers that divide each of the learner's matrices. Unset, it follows the
        /// sampler's size where both share devices. See [layouts](parallelism.md#giving-a-layout).
        tensor_model_parallel_size: Option<usize>,
        /// Hint: the workers that divide a micro-batch's tokens.
        ulysses_sequence_parallel_size: Option<usize> = Some(1),
        /// Hint: the workers that divide each layer's experts.
        expert_model_parallel_size: Option<usize> = Some(1),
        /// Hint: ferl has no pipeline, and shards the weights this many times further instead.
        pipeline_model_parallel_size: Option<usize> = Some(1),
        policy_loss: PolicyLossSettings,
        router_replay: RouterReplaySettings,
        optim: OptimSettings,
        fsdp_config: FsdpSettings,
    }

    pub struct RouterReplaySettings {
        /// For a mixture of experts, whose routes the updates use: with `R2` those of the pass for
        /// old log-probs, and with `R3` the sampler's. See [experts](experts.md).
        mode: RouterReplay,
    }

    pub struct FsdpSettings {
        /// Hint: the workers that hold one copy of the weights between them. -1 is the same as
        /// unset: the weights are sharded only where the plan for GPUs chooses to.
        fsdp_size: Option<usize>,
        /// Hint: on a GPU, keep AdamW's two moments in the host's memory.
        optimizer_offload: bool,
        /// Hint: on a GPU, keep the model's parameters in the host's memory while it is not in use.
        param_offload: bool,
    }

    pub struct ReferenceSettings {
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        tensor_model_parallel_size: Option<usize>,
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        ulysses_sequence_parallel_size: Option<usize> = Some(1),
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        expert_model_parallel_size: Option<usize> = Some(1),
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        pipeline_model_parallel_size: Option<usize> = Some(1),
        fsdp_config: ReferenceFsdpSettings,
    }

    pub struct ReferenceFsdpSettings {
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        fsdp_size: Option<usize>,
        /// Hint: on a GPU, keep the reference model in the host's memory except while it scores.
        param_offload: bool,
    }

    pub struct PolicyLossSettings {
        /// A policy loss from [algorithms](algorithms.md), or one that you registered. `dpo`
        /// selects online DPO.
        loss_mode: String = "vanilla".into(),
        /// `clip_cov`: the share of tokens whose loss is zeroed.
        clip_cov_ratio: f64 = 0.0002 => PositiveFraction,
        /// `clip_cov`: only tokens with a covariance above this are candidates.
        clip_cov_lb: f64 = 1.0,
        /// `clip_cov`: only tokens with a covariance below this are candidates.
        clip_cov_ub: f64 = 5.0,
        /// `kl_cov`: the share of tokens that are penalised.
        kl_cov_ratio: f64 = 0.0002 => PositiveFraction,
        /// `kl_cov`: the coefficient of the KL penalty.
        ppo_kl_coef: f64 = 0.1 => NonNegative,
        /// `dro`: the coefficient of the quadratic penalty, which must be given.
        dro_beta: Option<f64> => Positive,
    }

    pub struct CriticSettings {
        /// Whether there is a critic. Unset, there is one if the estimator needs values.
        enable: Option<bool>,
        /// Prompts in one optimiser step of the critic.
        ppo_mini_batch_size: usize = 256 => Positive,
        /// The critic's epochs over each batch.
        ppo_epochs: usize = 1 => Positive,
        /// Shuffle the batch before each of the critic's epochs cuts it into mini-batches.
        shuffle: bool,
        /// The seed of `critic.shuffle`.
        data_loader_seed: u64 = 42,
        /// How token losses add up to the value loss.
        loss_agg_mode: LossAggMode,
        /// The divisor of `seq-mean-token-sum-norm`.
        loss_scale_factor: Option<f64> => Positive,
        /// How far a value may move from its value before the update, unclipped.
        cliprange_value: f64 = 0.5 => NonNegative,
        /// Train the critic only on the last token of each turn.
        use_reward_mask: bool,
        /// Hint: sequences in one micro-batch.
        ppo_micro_batch_size_per_gpu: Option<usize>,
        /// Hint: size each micro-batch by tokens rather than by sequences.
        use_dynamic_bsz: Option<bool>,
        /// Hint: the most tokens in one micro-batch.
        ppo_max_token_len_per_gpu: Option<usize>,
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        tensor_model_parallel_size: Option<usize>,
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        ulysses_sequence_parallel_size: Option<usize> = Some(1),
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        expert_model_parallel_size: Option<usize> = Some(1),
        /// Hint: stands in for the actor's, if that is unset or 1. All models share one layout.
        pipeline_model_parallel_size: Option<usize> = Some(1),
        /// The critic reads the actor's tokens, so its tokenizer and template are always unset.
        model: ModelSettings,
        optim: OptimSettings = OptimSettings { lr: 1e-5, ..Default::default() },
        fsdp: FsdpSettings,
    }
}

choices! {
    pub enum RouterReplay {
        Disabled = "disabled",
        R2 = "R2",
        R3 = "R3",
    }

    pub enum LossAggMode {
        TokenMean = "token-mean",
        TokenSum = "token-sum",
        SeqMeanTokenSum = "seq-mean-token-sum",
        SeqMeanTokenMean = "seq-mean-token-mean",
        SeqMeanTokenSumNorm = "seq-mean-token-sum-norm",
    }
}
