//! Messages from a column, in any of the forms in which datasets store them.

use std::sync::LazyLock;

use ferl_base::{Bytes, Result};
use regex::Regex;
use serde_json::{Map, Value};

use crate::columns::{Record, object};
use crate::json::kind_of;
use crate::limits::MAX_CONVERSATION;
use crate::message::{is_audio, message, modality_of, words};
use crate::{Conversation, Rendered, Speakers, Tokenizer, json};

/// What is wrong with a message, and the remedy.
type Fault = (String, &'static str);

const FORM: &str = r#"store a list such as [{"role": "user", "content": "..."}]"#;
const CALLS_FORM: &str =
    r#"store a list such as [{"function": {"name": "f", "arguments": {"x": 1}}}]"#;

pub(crate) fn text_size(messages: &[Value]) -> Bytes {
    Bytes(messages.iter().map(|message| words(message).len() as u64).sum())
}

/// Refuses what would take minutes and gigabytes to tokenise, only to be found too long.
pub(crate) fn check_size(record: &Record, column: &str, messages: &[Value]) -> Result<()> {
    let size = text_size(messages);
    if size > MAX_CONVERSATION {
        let cause = format!("holds {size} of text, and the limit is {MAX_CONVERSATION}");
        return Err(record.error(column, cause, "shorten or remove the row"));
    }
    Ok(())
}

/// Reads at least one message. Each has a `role` and no null field. Its `content` is text, or the
/// stored parts if one of them is an image or a video.
pub(crate) fn read_messages(
    record: &Record,
    column: &str,
    value: &Value,
    tokenizer: &Tokenizer,
) -> Result<Vec<Value>> {
    // Plain text may start with a bracket too, but hardly with a bracket and such a key.
    static SERIALISED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^\s*(\[\s*\]\s*$|(\[\s*)?\{\s*["'](role|content)["']\s*:)"#)
            .expect("a valid pattern")
    });
    let has_role = |json: &Value| json[0]["role"].is_string();
    match value {
        Value::String(text) => match serde_json::from_str(text) {
            Ok(json) if has_role(&json) || SERIALISED.is_match(text) => {
                read_messages(record, column, &json, tokenizer)
            }
            Err(error) if SERIALISED.is_match(text) => Err(record.error(
                column,
                format!("looks like messages but is not valid JSON: {error}"),
                "store the list itself, or text written by json.dumps rather than str",
            )),
            _ => Ok(vec![message("user", text)]),
        },
        Value::Array(items) if items.is_empty() => {
            Err(record.error(column, "has no messages", FORM))
        }
        Value::Array(items) => {
            let read = |(index, item)| {
                read_message(item, tokenizer).map_err(|(cause, remedy)| {
                    record.error(
                        column,
                        format!("has a message (number {}) {cause}", index + 1),
                        remedy,
                    )
                })
            };
            items.iter().enumerate().map(read).collect()
        }
        other => Err(record.error(
            column,
            format!("is {}, not a list of messages", kind_of(other)),
            FORM,
        )),
    }
}

fn read_message(item: &Value, tokenizer: &Tokenizer) -> Result<Value, Fault> {
    let mut fields = object(item).ok_or_else(|| (format!("that is {}", kind_of(item)), FORM))?;
    fields.retain(|_, value| !value.is_null());
    let Some(role) = fields.get("role").and_then(Value::as_str) else {
        return Err(("with no `role`".to_owned(), FORM));
    };
    // A template may print a misspelt role as it is, and its turn would then not be learned.
    let misspells = |usual: &str| role != usual && role.trim().eq_ignore_ascii_case(usual);
    if ["system", "user", "assistant", "tool"].into_iter().any(misspells) {
        return Err((
            format!("with the role {role:?}"),
            "write roles in lower case, without spaces",
        ));
    }
    let may_be_silent = fields.contains_key("tool_calls") || fields.contains_key("function_call");
    if let Some(calls) = fields.get_mut("tool_calls") {
        *calls = read_calls(calls, tokenizer)?.into();
    }
    // Llama's template takes any message that has the field for a call.
    fields.retain(|name, value| name != "tool_calls" || value[0].is_object());
    let content = match fields.get("content") {
        Some(Value::String(_)) => return Ok(fields.into()),
        Some(Value::Array(parts)) => {
            let texts = parts.iter().filter(|part| modality_of(part).is_none()).map(text_of_part);
            let texts: Vec<_> = texts.collect::<Result<_, _>>()?;
            if texts.len() < parts.len() {
                return Ok(fields.into());
            }
            texts.concat()
        }
        Some(other) => {
            return Err((
                format!("whose `content` is {}", kind_of(other)),
                "store the content as text",
            ));
        }
        None if may_be_silent => String::new(),
        None => return Err(("with no `content`".to_owned(), FORM)),
    };
    fields.insert("content".to_owned(), content.into());
    Ok(fields.into())
}

/// The list, each call and a call's arguments may all be JSON text.
fn read_calls(calls: &Value, tokenizer: &Tokenizer) -> Result<Vec<Value>, Fault> {
    let not_calls = || ("whose `tool_calls` is not a list of calls".to_owned(), CALLS_FORM);
    let calls = match calls {
        Value::String(text) if text.trim().is_empty() => return Ok(Vec::new()),
        Value::String(text) => &json::parse(text.as_bytes()).map_err(|_| not_calls())?,
        stored => stored,
    };
    let read = |call| {
        let mut call = Value::from(object(call).ok_or_else(not_calls)?);
        let function = if call["function"].is_object() { &mut call["function"] } else { &mut call };
        if let Some(text) = function["arguments"].as_str()
            && !tokenizer.takes_arguments_as_text()
        {
            function["arguments"] = read_arguments(text)?;
        }
        Ok(call)
    };
    calls.as_array().ok_or_else(not_calls)?.iter().map(read).collect()
}

/// OpenAI's API has arguments as JSON text, which a template would print as a quoted string.
fn read_arguments(text: &str) -> Result<Value, Fault> {
    let fault = match json::parse(text.as_bytes()) {
        Ok(arguments) if arguments.is_object() => return Ok(arguments),
        Ok(other) => format!("{}, not a mapping", kind_of(&other)),
        Err(_) if text.trim().is_empty() => return Ok(Map::new().into()),
        Err(fault) => fault,
    };
    Err((format!("with a tool call whose `arguments` is {fault}"), CALLS_FORM))
}

/// Parts are joined because text-only templates print a list of them as nothing, or as code.
fn text_of_part(part: &Value) -> Result<&str, Fault> {
    match (part["type"].as_str(), part["text"].as_str().or(part.as_str())) {
        (None | Some("text"), Some(text)) => Ok(text),
        (None | Some("text"), None) => Err(("with a part that has no `text`".to_owned(), FORM)),
        (Some(kind), _) => {
            let reason = if is_audio(part) { ", and ferl does not read audio" } else { "" };
            let cause = format!("with a part of type `{kind}`{reason}");
            Err((cause, "keep only parts of the types text, image and video"))
        }
    }
}

/// A chat template with everything but the messages filled in.
pub(crate) struct Chat<'a> {
    pub tokenizer: &'a Tokenizer,
    pub record: &'a Record,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
}

impl<'a> Chat<'a> {
    pub fn new(tokenizer: &'a Tokenizer, record: &'a Record) -> Self {
        Self { tokenizer, record, tools: Vec::new(), variables: Map::new() }
    }

    pub fn conversation<'b>(&'b self, messages: &'b [Value]) -> Conversation<'b> {
        let speakers = Speakers::Episode { from_dataset: messages.len() };
        Conversation { messages, tools: &self.tools, speakers, variables: Some(&self.variables) }
    }

    pub fn render_prompt(&self, messages: &[Value]) -> Result<Rendered> {
        let rendered = self.tokenizer.render_prompt(self.conversation(messages));
        rendered.map_err(|error| self.record.blame(error))
    }

    pub fn render_closed(&self, messages: &[Value]) -> Result<Rendered> {
        let rendered = self.tokenizer.render_closed(self.conversation(messages));
        rendered.map_err(|error| self.record.blame(error))
    }

    /// Many templates skip a role that they do not know, and some print no tool calls.
    pub fn require_all_shown(&self, column: &str, messages: &[Value]) -> Result<()> {
        let Some(omission) = self.tokenizer.left_out(self.conversation(messages)) else {
            return Ok(());
        };
        Err(self.record.error(
            column,
            format!("has {omission}"),
            "use the roles system, user, assistant and tool, with calls in `tool_calls`, \
             and a model or a model.custom_chat_template that prints them",
        ))
    }
}
