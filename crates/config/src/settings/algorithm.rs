use super::{KlEstimator, Threshold};

settings! {
    pub struct AlgorithmSettings {
        /// An advantage estimator from [algorithms](algorithms.md), or one that you registered.
        adv_estimator: String = "gae".into(),
        /// The discount for each token.
        gamma: f64 = 1.0 => Fraction,
        /// `gae`: 0 trusts the critic, 1 the sampled return.
        lam: f64 = 1.0 => Fraction,
        /// `turn_wise_gae` and `bi_level_gae`: the discount for each turn.
        high_level_gamma: f64 = 0.99 => Fraction,
        /// Put each reward of an environment on the last token of its turn, and not their sum on
        /// the episode's last.
        use_multi_turn_reward: bool = true,
        /// Divide a group's advantages by its standard deviation.
        norm_adv_by_std_in_grpo: bool = true,
        /// Subtract the KL divergence from the reference model from each token's reward.
        use_kl_in_reward: bool,
        /// The estimator of the KL penalty in the reward.
        kl_penalty: KlEstimator,
        /// `gae`: resample the batch by score after estimating advantages.
        use_pf_ppo: bool,
        /// `gdpo`: the fields of the reward that are normalised apart.
        gdpo_reward_keys: Vec<String>,
        /// `gdpo`: a weight for each of `gdpo_reward_keys`. With none, all weigh 1.
        gdpo_reward_weights: Vec<f64>,
        /// `dpo`: the loss on a pair.
        dpo_loss_type: DpoLossType,
        /// `dpo`: the assumed share of pairs whose order is wrong, for `sigmoid`.
        dpo_label_smoothing: f64 => Fraction,
        kl_ctrl: KlControlSettings,
        pf_ppo: PfPpoSettings,
        filter_groups: FilterGroupsSettings,
        rollout_correction: RolloutCorrectionSettings,
    }

    pub struct KlControlSettings {
        /// Whether the coefficient of the KL penalty in the reward adapts to `target_kl`.
        r#type: KlControl,
        /// The coefficient of the KL penalty in the reward, or its starting value if it adapts.
        kl_coef: f64 = 0.001 => NonNegative,
        /// `adaptive`: the number of sequences over which the coefficient adapts.
        horizon: usize = 10000 => Positive,
        /// `adaptive`: the KL divergence to aim for.
        target_kl: f64 = 0.1 => Positive,
    }

    pub struct PfPpoSettings {
        /// How a score becomes a resampling weight.
        reweight_method: ReweightMethod,
        /// The exponent of `pow`.
        weight_pow: f64 = 2.0,
    }

    pub struct FilterGroupsSettings {
        /// Dynamic sampling: replace the groups whose responses all have the same `metric`.
        enable: bool,
        /// A field of the reward such as `acc`, or `reward` or `seq_reward` for the score.
        /// `seq_final_reward` is the score too, and is refused with `use_kl_in_reward`.
        metric: String = "reward".into(),
        /// The most rounds of `data.gen_batch_size` prompts for one step.
        max_num_gen_batches: Option<usize>,
        /// When too few groups survive `max_num_gen_batches` rounds: save and stop, or train on the
        /// survivors.
        on_shortfall: Shortfall,
    }

    pub struct RolloutCorrectionSettings {
        /// Weight the loss by the ratio of the learner's probability to the sampler's.
        rollout_is: Option<ImportanceLevel>,
        /// A number caps the importance weights, `a_b` zeroes those outside it, and `null` turns
        /// them off.
        rollout_is_threshold: Option<Threshold> = Some(Threshold { lower: None, upper: 2.0 }),
        /// Divide the importance weights by their mean.
        rollout_is_batch_normalize: bool,
        /// Mask the tokens or sequences on which sampler and learner disagree by any of these
        /// criteria.
        rollout_rs: Vec<RejectionCriterion>,
        /// One threshold for all criteria of `rollout_rs`, or one for each. Only `k1` takes `a_b`.
        rollout_rs_threshold: Vec<Threshold>,
        /// Take the sampler's log-probs as the old ones, which saves a forward pass.
        bypass_mode: bool,
        /// The loss in bypass mode.
        loss_type: BypassLoss,
    }
}

/// The estimators in which a turn is one step of GAE. Only they follow an episode across its rows.
pub(crate) const TURN_ESTIMATORS: [&str; 4] =
    ["no_concat_gae", "no_concat_gae_last", "turn_wise_gae", "bi_level_gae"];

/// Whether the built-in estimator of this name reads a critic's values.
pub fn reads_values(estimator: &str) -> bool {
    ["gae", "masked_gae"].contains(&estimator) || TURN_ESTIMATORS.contains(&estimator)
}

impl FilterGroupsSettings {
    /// The field of the reward that `metric` names. `None` if it names the score itself.
    pub fn field(&self) -> Option<&str> {
        let is_score = ["reward", "seq_reward", "seq_final_reward"].contains(&self.metric.as_str());
        (!is_score).then_some(&self.metric)
    }
}

choices! {
    pub enum KlControl {
        Fixed = "fixed",
        Adaptive = "adaptive",
    }

    pub enum ReweightMethod {
        Pow = "pow",
        MaxMin = "max_min",
        MaxRandom = "max_random",
    }

    pub enum DpoLossType {
        Sigmoid = "sigmoid",
        Ipo = "ipo",
    }

    pub enum Shortfall {
        Stop = "stop",
        ShortBatch = "short_batch",
    }

    pub enum ImportanceLevel {
        Token = "token",
        Sequence = "sequence",
    }

    pub enum RejectionCriterion {
        TokenK1 = "token_k1",
        TokenK2 = "token_k2",
        TokenK3 = "token_k3",
        SeqSumK1 = "seq_sum_k1",
        SeqSumK2 = "seq_sum_k2",
        SeqSumK3 = "seq_sum_k3",
        SeqMeanK1 = "seq_mean_k1",
        SeqMeanK2 = "seq_mean_k2",
        SeqMeanK3 = "seq_mean_k3",
        SeqMaxK2 = "seq_max_k2",
        SeqMaxK3 = "seq_max_k3",
    }

    pub enum BypassLoss {
        PpoClip = "ppo_clip",
        Reinforce = "reinforce",
    }
}
