//! The JSON messages between the driver and `ferl._host.agents`, and the values that they carry.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use ferl_base::Error;
use ferl_plugins::{Failure, Protocol};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The protocol of a host that serves tools, interactions, environments and agents.
pub struct AgentProtocol;

impl Protocol for AgentProtocol {
    /// An encoded [`Request`], which may then borrow what it sends.
    type Request = String;
    type Ready = Catalogue;
    type Callback = GenerateRequest;
    type Output = Result<Value, Failure>;

    const MODULE: &str = "ferl._host.agents";
    const WORKERS_KEY: &str = "rollout.agent.num_workers";
    const EXIT_GRACE: Duration = Duration::from_secs(3);
    const REPORTS_BEGUN: bool = true;

    fn start_error(how: &str) -> Error {
        Error::new(
            "rollout.multi_turn and rollout.agent",
            format!("the Python process {how} while it loaded the plug-ins"),
            "see its output above, and check that their files import by themselves",
        )
    }
}

/// What every host loads.
#[derive(Debug, Clone, Default, Serialize)]
pub struct AgentSetup {
    pub tool_config_path: Option<PathBuf>,
    pub function_tool_path: Option<PathBuf>,
    pub interaction_config_path: Option<PathBuf>,
    pub agent_loop_config_path: Option<PathBuf>,
    /// `FILE.py:NAME` or `package.module:NAME`. Its name in the catalogue is `environment`.
    pub environment: Option<String>,
    /// Written like `environment`. Its name in the catalogue is `function`.
    pub function: Option<String>,
    /// Whether to add `gym_agent`, and the `vagen.*` imports.
    pub plays_vagen: bool,
    /// Keyword arguments for the environment's constructor, or for the function.
    pub kwargs: Map<String, Value>,
    pub tokenizer_folder: PathBuf,
    /// What the driver gives the chat template, so that a custom loop renders as it does.
    pub template_arguments: Map<String, Value>,
    /// The date and time that the chat template is given, in RFC 3339's form.
    pub template_date: Option<String>,
    /// `None` if the model reads only text.
    pub vision: Option<VisionSetup>,
    /// The resolved settings, which custom loops are given in verl's shape.
    pub settings: Value,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct VisionSetup {
    /// The subject of errors.
    pub model: String,
    /// The texts of the files from which a custom loop's `processor` is built, by their names.
    pub processor_files: Map<String, Value>,
}

/// The plug-ins that a host has loaded.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Catalogue {
    /// OpenAI's schemas, as the chat template takes them.
    pub tools: Vec<Value>,
    /// The names of those that are given the conversation, with its images.
    pub(crate) seeing_tools: Vec<String>,
    pub interactions: Vec<String>,
    pub agents: Vec<(String, AgentKind)>,
    /// The id that stands for each token of an image in a custom loop's sequences.
    pub(crate) image_placeholder: Option<u32>,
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
pub enum AgentKind {
    Loop,
    Environment,
    Function,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct ToolResult {
    /// As in a message: a string, or a list of parts.
    pub content: Value,
    pub reward: Option<f64>,
    /// What the episode's tools have put in `agent_data.extra_fields` so far.
    pub extra_fields: Map<String, Value>,
}

/// How an environment begins. Its contents are as in a message, and empty where there is none.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct ResetResult {
    pub content: Value,
    pub system_prompt: Value,
    /// The most tokens in one of the model's turns.
    pub max_turn_length: Option<NonZero<usize>>,
    /// Whether it is `gym_agent`. No other has a system prompt, that limit or a final reward.
    pub is_vagen: bool,
}

/// What an environment or a simulated user answers.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct StepResult {
    /// As in a message: a string, or a list of parts.
    pub content: Value,
    pub reward: f64,
    pub done: bool,
    pub info: Map<String, Value>,
}

/// A custom loop's call of `server_manager.generate`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct GenerateRequest {
    /// Unique within the loop's call.
    pub request_id: u64,
    pub prompt_ids: Vec<u32>,
    pub sampling_params: Map<String, Value>,
    /// Those whose placeholders are in `prompt_ids`: each as a part with its file or, if the episode
    /// has it already, as `{"digest": DIGEST}`.
    pub images: Vec<Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct TokenOutput {
    pub token_ids: Vec<u32>,
    pub log_probs: Vec<f32>,
    pub is_cut_off: bool,
    /// Of the request's images.
    pub digests: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct LoopOutput {
    pub prompt_ids: Vec<u32>,
    pub response_ids: Vec<u32>,
    /// As long as `response_ids`.
    pub response_mask: Vec<bool>,
    /// As in a [`GenerateRequest`].
    pub images: Vec<Value>,
    pub reward_score: Option<f64>,
    pub num_turns: usize,
    pub extra_fields: Map<String, Value>,
}

/// `Extend` adds to an episode's conversation, and `Files` gives the items that its row and its
/// messages name. A `Call` always gets a reply, even if it is cancelled. `Pause` stops or
/// restarts a call's clock.
#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Request<'a> {
    SetUp(&'a AgentSetup),
    Begin { episode: u64, row: &'a Map<String, Value>, seed: Option<u64> },
    Extend { episode: u64, messages: &'a [Value] },
    Files { episode: u64, files: &'a Map<String, Value> },
    Call { id: u64, episode: u64, limit_s: f64, method: &'a Method },
    Cancel(u64),
    Pause { id: u64, is_paused: bool },
    Generated { id: u64, request_id: u64, output: &'a Result<TokenOutput, String> },
}

/// A method of the host's `Episode`, with its arguments.
///
/// `messages` is how many of the conversation's first messages the call sees.
#[derive(Debug, Clone, Serialize)]
#[serde(tag = "method_name", rename_all = "snake_case")]
pub enum Method {
    Tool { name: String, arguments: Map<String, Value>, messages: usize },
    Interact { name: String, messages: usize },
    Reset { agent: String, seed: u64 },
    Step { action: String },
    FinalReward,
    RunFunction { agent: String, base_url: String },
    RunLoop { agent: String, sampling_params: Value },
    End,
}

impl Request<'_> {
    /// One line of JSON, without its line break.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("requests hold only JSON values")
    }
}

impl Method {
    /// Whether later calls of the episode depend on this one.
    pub fn leaves_state(&self) -> bool {
        matches!(
            self,
            Self::Interact { .. } | Self::Reset { .. } | Self::Step { .. } | Self::FinalReward
        )
    }

    /// Whether it samples from the policy, which cannot be undone.
    pub fn is_whole_episode(&self) -> bool {
        matches!(self, Self::RunFunction { .. } | Self::RunLoop { .. })
    }
}
