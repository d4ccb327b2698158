use super::Settings;

/// The agent that plays, for each row, the environment of `env_registry` that the row names.
pub const GYM_AGENT: &str = "gym_agent";

impl Settings {
    /// Whether the run has [`GYM_AGENT`].
    pub fn plays_vagen(&self) -> bool {
        self.rollout.agent.default_agent_loop == GYM_AGENT || !self.env_registry.is_empty()
    }

    /// How many earlier turns the model sees in an environment, if not all.
    pub fn window_size(&self) -> Option<usize> {
        let window = self.rollout.multi_turn.window_size.map(|turns| turns as usize);
        if self.trainer.concat_multi_turn { window } else { Some(0) }
    }
}

settings! {
    pub struct VarianceFilterSettings {
        /// Train only on the groups whose scores vary the most. Advantages come from all groups.
        enable: bool,
        /// `reward_variance` keeps a share of the groups, and `reward_variance_top_p` a share of
        /// their summed variance.
        name: VarianceFilter,
        filter_kwargs: VarianceFilterOptions,
    }

    pub struct VarianceFilterOptions {
        /// `reward_variance`: the share of the groups to keep, rounded up.
        topk: f64 = 0.2 => PositiveFraction,
        /// `reward_variance_top_p`: keep the fewest groups that hold this share of the variance.
        top_p: f64 = 0.9 => PositiveFraction,
        /// A group's variance is divided by its size less this.
        ddof: usize,
    }

    pub struct RolloutManagerSettings {
        /// VAGEN Classic's group size. It replaces `rollout.n`, and `ppo_mini_batch_size` then counts
        /// episodes.
        n_trajectory: Option<usize> => Positive,
    }
}

choices! {
    pub enum VarianceFilter {
        TopP = "reward_variance_top_p",
        TopK = "reward_variance",
    }
}
