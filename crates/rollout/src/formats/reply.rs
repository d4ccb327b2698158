//! A whole response, and the messages in which a chat template is given it and its results.

use std::sync::Arc;

use ferl_protocol::Finish;
use serde_json::{Map, Value, json};

use super::parser::{Parser, Part};
use super::{Format, ToolCall};

/// Stands for the name of a malformed call, since templates show a result only after its call.
const INVALID_CALL: &str = "invalid_call";

pub(crate) struct ParsedReply {
    format: &'static Format,
    text: String,
    pub(super) parts: Vec<Part>,
}

impl ParsedReply {
    /// `text` is decoded with its special tokens, but for the stop token. With no `tools`, a call
    /// is only text.
    pub fn new(
        format: &'static Format,
        text: String,
        tools: Option<Arc<[Value]>>,
        in_reasoning: bool,
        finish: Finish,
    ) -> Self {
        let parse = |in_reasoning| {
            Parser::new(format, tools.clone(), in_reasoning).push(&text, Some(finish))
        };
        let mut parts = parse(in_reasoning);
        // Some models begin to reason with no tag, and only close their reasoning.
        let mut untagged = parts.iter().take_while(|part| !matches!(part, Part::ReasoningTag(_)));
        if untagged
            .any(|part| matches!(part, Part::Text(text) if text.contains(format.reasoning.1)))
        {
            parts = parse(true);
        }
        Self { format, text, parts }
    }

    /// Each call, or the reason that a block is none.
    pub fn calls(&self) -> impl Iterator<Item = Result<&ToolCall, &str>> {
        self.parts.iter().filter_map(|part| match part {
            Part::Call(call) => Some(Ok(call)),
            Part::Malformed { cause, .. } => Some(Err(cause.as_str())),
            _ => None,
        })
    }

    /// The assistant's message, with the first `max_calls` of its calls. Those that have no id get
    /// one from `position`, the message's index in the conversation.
    pub fn message(&self, position: usize, max_calls: usize) -> Value {
        if self.format.is_verbatim {
            return json!({"role": "assistant", "content": self.text});
        }
        let (mut content, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
        for part in &self.parts {
            match part {
                Part::Text(text) => content += text,
                Part::Reasoning(text) => reasoning += text,
                Part::ReasoningTag(_) => {}
                Part::Call(call) => calls.push(call.clone()),
                Part::Malformed { text, .. } => {
                    let arguments = Map::from_iter([("text".to_owned(), json!(text))]);
                    calls.push(ToolCall::new(INVALID_CALL, arguments));
                }
            }
        }
        let mut message = json!({"role": "assistant", "content": content.trim()});
        // Even an empty thought has markers, which the template may write again before the content.
        let has_thought = self.parts.iter().any(|part| matches!(part, Part::ReasoningTag(_)));
        if has_thought || !reasoning.trim().is_empty() {
            message["reasoning_content"] = reasoning.trim().into();
        }
        if !calls.is_empty() {
            let numbered = calls.into_iter().take(max_calls).zip(position..);
            message["tool_calls"] = numbered.map(|(call, number)| call.numbered(number)).collect();
        }
        message
    }

    /// The message with the result of call number `index` of `reply`, which is a [`Self::message`].
    pub fn result(reply: &Value, index: usize, content: impl Into<Value>) -> Value {
        let mut message = json!({"role": "tool", "content": content.into()});
        if let Some(call) = reply["tool_calls"].get(index) {
            message["tool_call_id"] = call["id"].clone();
            message["name"] = call["function"]["name"].clone();
        }
        message
    }
}

impl ToolCall {
    /// In OpenAI's form. The id that `number` gives has the nine characters that Mistral needs.
    pub(super) fn numbered(self, number: usize) -> Value {
        let id = self.id.unwrap_or_else(|| format!("call{:05}", number % 100_000));
        let function = json!({"name": self.name, "arguments": self.arguments});
        json!({"id": id, "type": "function", "function": function})
    }
}
