//! Which agent loop a row gets, and with which tools.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferl_base::Result;
use ferl_config::GYM_AGENT;
use serde_json::{Map, Value};

use crate::columns::Record;
use crate::json::kind_of;

pub const SINGLE_TURN: &str = "single_turn_agent";
pub const TOOL_AGENT: &str = "tool_agent";

/// The name in a tool's OpenAI schema.
pub fn tool_name(schema: &Value) -> Option<&str> {
    schema["function"]["name"].as_str()
}

/// What an agent needs of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reads {
    /// A prompt, and a scorer for its data source.
    PromptAndAnswer,
    /// A prompt. It may give the reward itself.
    Prompt,
    /// It makes its own prompts, and gives the reward.
    Nothing,
}

/// The agents, tools and interactions that a run has.
#[derive(Debug, Clone)]
pub struct Routing {
    /// The agent of rows with no `agent_name`.
    pub default_agent: String,
    pub agents: BTreeMap<String, Reads>,
    /// The tools' schemas, in OpenAI's form.
    pub tools: Arc<[Value]>,
    pub interactions: Vec<String>,
    /// `rollout.limit_images`.
    pub limit_images: Option<usize>,
}

impl Default for Routing {
    fn default() -> Self {
        Self {
            default_agent: SINGLE_TURN.into(),
            agents: [SINGLE_TURN, TOOL_AGENT]
                .map(|name| (name.into(), Reads::PromptAndAnswer))
                .into(),
            tools: [].into(),
            interactions: Vec::new(),
            limit_images: None,
        }
    }
}

impl Routing {
    pub(super) fn agent(&self, record: &Record) -> Result<(String, Reads)> {
        let name = match record.get("agent_name").filter(|name| *name != "") {
            None => &self.default_agent,
            Some(Value::String(name)) => name,
            Some(other) => {
                let cause = format!("is {}, not text", kind_of(other));
                return Err(record.error("agent_name", cause, "store a name such as tool_agent"));
            }
        };
        let reads = self.agents.get(name).ok_or_else(|| {
            let known = list(self.agents.keys());
            let remedy = match name == GYM_AGENT {
                true => "add --recipe vagen, with no other default agent".into(),
                false => {
                    format!("use one of {known}, or add it to rollout.agent.agent_loop_config_path")
                }
            };
            record.error("agent_name", format!("is `{name}`, and there is no such agent"), remedy)
        })?;
        Ok((name.clone(), *reads))
    }

    /// The schemas of the tools that the row selects, or of all tools if it selects none.
    pub(super) fn tools(
        &self,
        record: &Record,
        extra_info: &Map<String, Value>,
    ) -> Result<Arc<[Value]>> {
        let selection = match extra_info.get("tool_selection") {
            Some(Value::Array(names)) if !names.is_empty() && !self.tools.is_empty() => names,
            None | Some(Value::Null | Value::Array(_)) => return Ok(self.tools.clone()),
            Some(other) => {
                let cause = format!("has a `tool_selection` that is {}", kind_of(other));
                return Err(record.error("extra_info", cause, "store a list of tools' names"));
            }
        };
        let find =
            |name: &Value| self.tools.iter().find(|tool| tool_name(tool) == name.as_str()).cloned();
        let tools: Arc<[_]> = selection.iter().filter_map(find).collect();
        if tools.is_empty() {
            let known = list(self.tools.iter().filter_map(tool_name));
            let cause = "has a `tool_selection` that names none of the tools";
            return Err(record.error("extra_info", cause, format!("choose from {known}")));
        }
        Ok(tools)
    }

    /// The row's interaction. If the run has only one, the row need not name it.
    pub(super) fn interaction(
        &self,
        record: &Record,
        extra_info: &Map<String, Value>,
    ) -> Result<Option<String>> {
        let name = extra_info.get("interaction_kwargs").and_then(|kwargs| kwargs["name"].as_str());
        let cause = match (name, &self.interactions[..]) {
            (_, []) => return Ok(None),
            (None, [only]) => return Ok(Some(only.clone())),
            (Some(name), known) if known.iter().any(|known| known == name) => {
                return Ok(Some(name.into()));
            }
            (Some(name), _) => format!("names the interaction `{name}`, which is not configured"),
            (None, _) => "names no interaction".into(),
        };
        let remedy = format!("set interaction_kwargs.name to one of {}", list(&self.interactions));
        Err(record.error("extra_info", cause, remedy))
    }
}

fn list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    Vec::from_iter(names.into_iter().map(|name| format!("`{}`", name.as_ref()))).join(", ")
}
