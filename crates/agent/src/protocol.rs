//! The JSON messages between the driver and `ferl._host.agents`, and the values that they carry.

use std::path::PathBuf;

use ferl_base::Problem;
use ferl_reward::Failure;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What every host loads.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Setup {
    pub tool_config_path: Option<PathBuf>,
    pub function_tool_path: Option<PathBuf>,
    pub interaction_config_path: Option<PathBuf>,
    pub agent_loop_config_path: Option<PathBuf>,
    /// `FILE.py:NAME` or `package.module:NAME`. Its name in the catalogue is `environment`.
    pub environment: Option<String>,
    /// Named in the same way. Its name in the catalogue is `function`.
    pub function: Option<String>,
    /// For that environment's constructor or that function.
    pub kwargs: Map<String, Value>,
    pub tokenizer_folder: PathBuf,
    /// What the driver gives the chat template, so that a custom loop renders as it does.
    pub template_arguments: Map<String, Value>,
    /// What the template takes for the present, in RFC 3339's form.
    pub template_date: Option<String>,
    /// The resolved settings, which custom loops are given in verl's shape.
    pub settings: Value,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Catalogue {
    /// OpenAI's schemas, as the chat template takes them.
    pub tools: Vec<Value>,
    pub interactions: Vec<String>,
    pub agents: Vec<(String, Kind)>,
    pub idempotent: Idempotent,
}

/// The names of the plug-ins which say that it is safe to repeat their calls.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Idempotent {
    pub tools: Vec<String>,
    pub interactions: Vec<String>,
    pub environments: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Loop,
    Environment,
    Function,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct ToolResult {
    pub text: String,
    pub reward: Option<f64>,
    /// What the episode's tools have put in `agent_data.extra_fields` so far.
    pub extra_fields: Map<String, Value>,
}

/// What an environment or a simulated user answers.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Turn {
    pub text: String,
    pub reward: f64,
    pub done: bool,
    pub info: Map<String, Value>,
}

/// A custom loop's call of `server_manager.generate`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Ask {
    pub prompt_ids: Vec<u32>,
    pub sampling_params: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Answer {
    pub token_ids: Vec<u32>,
    pub log_probs: Vec<f32>,
    pub is_cut_off: bool,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct LoopOutput {
    pub prompt_ids: Vec<u32>,
    pub response_ids: Vec<u32>,
    /// As long as `response_ids`.
    pub response_mask: Vec<bool>,
    pub reward_score: Option<f64>,
    pub num_turns: usize,
    pub extra_fields: Map<String, Value>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Request<'a> {
    SetUp(&'a Setup),
    Begin {
        episode: u64,
        row: &'a Map<String, Value>,
        seed: Option<u64>,
    },
    /// Adds to the episode's conversation.
    Extend {
        episode: u64,
        messages: &'a [Value],
    },
    /// Always answered by [`Reply::Finished`], even if it is cancelled.
    Call {
        id: u64,
        episode: u64,
        limit_s: f64,
        work: &'a Work,
    },
    Cancel(u64),
    Generated {
        id: u64,
        ask: u64,
        answer: &'a Result<Answer, String>,
    },
}

/// A method of the host's `Episode`, with its arguments.
///
/// `messages` counts those of the conversation, from its start, that the call sees.
#[derive(Debug, Clone, Serialize)]
#[serde(tag = "method", rename_all = "snake_case")]
pub enum Work {
    Tool { name: String, arguments: Map<String, Value>, messages: usize },
    Interact { name: String, messages: usize },
    Reset { agent: String, seed: u64 },
    Step { action: String },
    RunFunction { agent: String, base_url: String },
    RunLoop { agent: String, sampling_params: Value },
    End,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Ready(Catalogue),
    Refused(Vec<Problem>),
    /// The user's code is about to run for this call.
    Begun(u64),
    Generate {
        id: u64,
        ask: u64,
        content: Ask,
    },
    Finished {
        id: u64,
        outcome: Result<Value, Failure>,
    },
    /// Sent twice a second while calls run.
    Alive,
    /// A thread cannot be stopped, so the process should get no new episodes.
    Spoilt,
    /// The event loop cannot be freed from this call, or from code that belongs to none.
    Stuck(Option<u64>),
}

impl Request<'_> {
    /// One line of JSON, without its line break.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("requests hold only JSON values")
    }
}

impl Work {
    /// Whether later calls of the episode depend on this one.
    pub fn leaves_state(&self) -> bool {
        matches!(self, Self::Interact { .. } | Self::Reset { .. } | Self::Step { .. })
    }

    /// Whether it samples from the policy, which cannot be undone.
    pub fn is_whole_episode(&self) -> bool {
        matches!(self, Self::RunFunction { .. } | Self::RunLoop { .. })
    }
}
