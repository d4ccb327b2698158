use std::path::PathBuf;

use serde_json::{Map, Value};

use super::BackboneChoice;

settings! {
    pub struct RewardSettings {
        /// The most processes that run Python rewards at once. Unset, it suits the machine.
        num_workers: Option<usize>,
        /// Seconds that one call of a reward function may take.
        timeout_s: f64 = 60.0 => Positive,
        /// Stop when more than this share of a step's samples cannot be scored.
        max_failure_fraction: f64 = 0.5 => Fraction,
        /// What becomes of a response on which the reward or the agent fails: it gets the lowest
        /// score of its group and at most 0, or it is left out.
        on_failure: OnFailure,
        /// Give the scorer the prompt and the response, special tokens included, as `solution_str`.
        score_prompt: bool,
        custom_reward_function: CustomRewardSettings,
        reward_manager: RewardManagerSettings,
        reward_kwargs: RewardManagerOptions,
        reward_model: RewardModelSettings,
        sql: SqlSettings,
    }

    pub struct CustomRewardSettings {
        /// A Python file whose function replaces the built-in scorers.
        path: Option<PathBuf>,
        /// The name of the reward function.
        name: String = "compute_score".into(),
        /// Extra keyword arguments for the reward function.
        reward_kwargs: Map<String, Value>,
    }

    pub struct RewardManagerSettings {
        /// How the reward function is called: see [rewards](rewards.md).
        name: RewardManager,
    }

    pub struct RewardManagerOptions {
        /// The length at which the overlong penalty is full.
        max_resp_len: usize = 512 => Positive,
        overlong_buffer_cfg: OverlongBufferSettings,
    }

    pub struct OverlongBufferSettings {
        /// Penalise the responses that come near the length limit, with any manager.
        enable: bool,
        /// The penalty grows over this many tokens before `max_resp_len`. Unless given, it
        /// is a fifth of `max_resp_len`.
        len: usize = 512usize.div_ceil(5),
        /// The overlong penalty at `max_resp_len`.
        penalty_factor: f64 = 1.0 => NonNegative,
        /// Add `overlong_reward` and `overlong` to the reward's fields.
        log: bool,
    }

    pub struct RewardModelSettings {
        /// Score responses with a sequence classifier.
        enable: bool,
        /// The reward model's folder, or its name on the hub.
        model_path: Option<String>,
        /// Whose code computes the reward model, as for `model.backbone`.
        backbone: BackboneChoice,
    }

    pub struct SqlSettings {
        /// The SQL reward finds a database at `ID/ID.sqlite` in this folder.
        database_dir: PathBuf = "data/NL2SQL/SynSQL-2.5M/databases".into(),
        /// Seconds that one query may take.
        timeout_s: f64 = 30.0 => Positive,
        /// The most rows that one query may return.
        max_rows: usize = 1_000_000 => Positive,
        /// The most memory that one query may take, in megabytes.
        max_memory_mb: usize = 1024 => Positive,
    }
}

choices! {
    pub enum OnFailure {
        LowestScore = "lowest_score",
        LeaveOut = "leave_out",
    }

    pub enum RewardManager {
        Naive = "naive",
        Dapo = "dapo",
        Gdpo = "gdpo",
        Prime = "prime",
        Batch = "batch",
        RateLimited = "rate_limited",
    }
}
