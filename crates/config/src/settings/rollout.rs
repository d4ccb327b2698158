use std::path::PathBuf;

use serde_json::{Map, Value};

use super::CheckpointEngineSettings;

settings! {
    pub struct RolloutSettings {
        /// Responses to each prompt: the size of a group.
        n: usize = 1 => Positive,
        /// Divides the logits, for sampling and for every log-prob. 0 samples greedily.
        temperature: f64 = 1.0 => NonNegative,
        /// Sample from the likeliest tokens that together reach this probability.
        top_p: f64 = 1.0 => PositiveFraction,
        /// Sample from this many of the likeliest tokens.
        top_k: Option<usize>,
        /// `false` samples greedily, whatever the temperature.
        do_sample: bool = true,
        /// Go on to the length limit after an end-of-sequence token.
        ignore_eos: bool,
        /// The most images in one prompt or episode.
        limit_images: Option<usize>,
        /// Record the experts of every sampled token, and not just of a few prompts. `R3` implies it.
        enable_rollout_routing_replay: bool,
        /// The seed of sampling.
        seed: u64 = 42,
        /// Hint: the precision of sampler and learner. Unset, it is bf16 on a GPU and f32 on a CPU.
        dtype: Option<Dtype>,
        /// Hint: the most sequences that are sampled at once.
        max_num_seqs: Option<usize>,
        /// Hint: the most prompt tokens in one forward pass of the sampler.
        max_num_batched_tokens: Option<usize>,
        /// Hint: the most of the device's memory that the KV cache may take.
        gpu_memory_utilization: Option<f64> => PositiveFraction,
        /// Hint: the workers that divide each of the sampler's matrices. Unset, it follows the
        /// learner's size where both share devices. See [layouts](parallelism.md#giving-a-layout).
        tensor_model_parallel_size: Option<usize>,
        /// Hint: the nodes of samplers that have [devices of their own](async.md).
        nnodes: Option<usize>,
        /// Hint: the GPUs of such samplers on each of their nodes.
        n_gpus_per_node: Option<usize>,
        /// Such samplers on each of their nodes. Unset, there is one for each GPU, or one on a CPU.
        n_workers_per_node: Option<usize>,
        /// In fully async training, stop after this many prompts, if the epochs last that long.
        total_rollout_steps: Option<usize> => Positive,
        checkpoint_engine: CheckpointEngineSettings,
        val_kwargs: ValidationSampling,
        agent: AgentSettings,
        multi_turn: MultiTurnSettings,
    }

    pub struct AgentSettings {
        /// The agent of rows with no `agent_name`: `single_turn_agent`, `tool_agent`, or one of your own.
        default_agent_loop: String = "single_turn_agent".into(),
        /// A YAML list of your own agents, each with a `name` and a `_target_`.
        agent_loop_config_path: Option<PathBuf>,
        /// A class with `reset` and `step`, as `FILE.py:NAME` or `MODULE:NAME`. It becomes the default agent.
        environment: Option<String>,
        /// An async function of a row and a base URL that returns a reward, as `FILE.py:NAME` or
        /// `MODULE:NAME`. It becomes the default agent.
        function: Option<String>,
        /// Keyword arguments for the `environment` class or the `function`.
        kwargs: Map<String, Value>,
        /// Seconds that a whole episode of a custom loop or a function may take, besides pauses for updates.
        timeout_s: f64 = 3600.0 => Positive,
        /// Hint: the most processes that run tools and agents.
        num_workers: Option<usize> => Positive,
        /// Hint: the most multi-turn episodes that are under way at once.
        max_episodes: usize = 512 => Positive,
    }

    pub struct MultiTurnSettings {
        /// A YAML file of `BaseTool` classes and MCP servers.
        tool_config_path: Option<PathBuf>,
        /// A Python file of `@function_tool` functions.
        function_tool_path: Option<PathBuf>,
        /// A YAML file of interactions, which answer the turns that call no tool.
        interaction_config_path: Option<PathBuf>,
        /// How the model writes tool calls and reasoning: `hermes`, `qwen3_coder` or another
        /// [format](agents.md#formats). Unset, the chat template decides.
        format: Option<String>,
        /// The most turns of the model in an episode.
        max_assistant_turns: Option<usize>,
        /// The most turns of tools, interactions or the environment in an episode.
        max_user_turns: Option<usize>,
        /// The most tokens in one turn of the model.
        max_turn_length: Option<usize> => Positive,
        /// In an environment, the model sees only this many earlier turns. Unset, it sees all.
        window_size: Option<u64>,
        /// Run only this many of a turn's tool calls, from the first.
        max_parallel_calls: usize = 1 => Positive,
        /// The most characters of a tool's result that the model sees.
        max_tool_response_length: usize = 256 => Positive,
        /// Which part of a tool's result is cut off if it is too long.
        tool_response_truncate_side: TruncatedSide,
        /// Seconds that a tool call, an interaction's turn or an environment's step may take.
        tool_timeout_s: f64 = 300.0 => Positive,
        /// Obey a chat template that rewrites earlier turns, instead of keeping them as they were sampled.
        use_inference_chat_template: bool,
    }

    pub struct ValidationSampling {
        /// Responses to each validation prompt.
        n: usize = 1 => Positive,
        /// The temperature in validation. 0 samples greedily.
        temperature: f64 => NonNegative,
        /// `top_p` in validation.
        top_p: f64 = 1.0 => PositiveFraction,
        /// `top_k` in validation.
        top_k: Option<usize>,
    }
}

choices! {
    pub enum TruncatedSide {
        Middle = "middle",
        Left = "left",
        Right = "right",
    }

    pub enum Dtype {
        Float32 = "float32" | "fp32",
        Bfloat16 = "bfloat16" | "bf16",
    }
}
