//! Messages from a column, in any of the forms in which datasets store them.

use std::sync::LazyLock;

use ferl_base::{Bytes, Result};
use regex::Regex;
use serde_json::{Map, Value, json};

use crate::Tokenizer;
use crate::columns::{Record, TEXT_ONLY, kind_of, object};
use crate::limits::MAX_CONVERSATION;

const FORM: &str = r#"store a list such as [{"role": "user", "content": "..."}]"#;

pub(crate) fn text_size(messages: &[Value]) -> Bytes {
    Bytes(messages.iter().map(|message| content(message).len() as u64).sum())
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

/// Reads at least one message. Each has a `role` and a `content` that are text, and no null field.
pub(crate) fn read_messages(record: &Record, column: &str, value: &Value) -> Result<Vec<Value>> {
    // Plain text may start with a bracket too, but hardly with a bracket and such a key.
    static SERIALISED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^\s*(\[\s*\]\s*$|(\[\s*)?\{\s*["'](role|content)["']\s*:)"#)
            .expect("a valid pattern")
    });
    let has_role = |json: &Value| json[0]["role"].is_string();
    match value {
        Value::String(text) => match serde_json::from_str(text) {
            Ok(json) if has_role(&json) || SERIALISED.is_match(text) => {
                read_messages(record, column, &json)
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
                read_message(item).map_err(|(cause, remedy)| {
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

/// Fails with a cause and a remedy.
fn read_message(item: &Value) -> Result<Value, (String, &'static str)> {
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
    let content = match fields.get("content") {
        Some(Value::String(_)) => return Ok(fields.into()),
        Some(Value::Array(parts)) => parts.iter().map(text_of_part).collect::<Result<_, _>>()?,
        Some(other) => {
            return Err((
                format!("whose `content` is {}", kind_of(other)),
                "store the content as text",
            ));
        }
        None if fields.contains_key("tool_calls") => String::new(),
        None => return Err(("with no `content`".to_owned(), FORM)),
    };
    fields.insert("content".to_owned(), content.into());
    Ok(fields.into())
}

/// Parts are joined because text-only templates print a list of them as nothing, or as code.
fn text_of_part(part: &Value) -> Result<&str, (String, &'static str)> {
    match (part["type"].as_str(), part["text"].as_str().or(part.as_str())) {
        (None | Some("text"), Some(text)) => Ok(text),
        (None | Some("text"), None) => Err(("with a part that has no `text`".to_owned(), FORM)),
        (Some(kind), _) => {
            Err((format!("with a part of type `{kind}`, but ferl trains on text only"), TEXT_ONLY))
        }
    }
}

pub(crate) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

pub(crate) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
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

    pub fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        self.tokenizer
            .render_with(messages, &self.tools, add_generation_prompt, &self.variables)
            .map_err(|error| self.record.blame(error))
    }

    /// Renders the messages of `column`, and refuses them if the last question leaves no trace.
    /// Many templates skip a role that they do not know.
    pub fn render_whole(
        &self,
        column: &str,
        messages: &[Value],
        add_generation_prompt: bool,
    ) -> Result<String> {
        let text = self.render(messages, add_generation_prompt)?;
        let asks = |message: &Value| {
            !matches!(message["role"].as_str(), Some("system" | "assistant" | "tool"))
        };
        let Some(index) = messages.iter().rposition(asks) else {
            return Ok(text);
        };
        // A search for the words would not do: a template may escape or edit them.
        let mut altered = messages.to_vec();
        altered[index]["content"] = format!("x{}", content(&messages[index])).into();
        if self.render(&altered, add_generation_prompt)? != text {
            return Ok(text);
        }
        Err(self.record.error(
            column,
            format!(
                "has a message with the role {} that the chat template leaves out",
                messages[index]["role"]
            ),
            "use the roles system, user, assistant and tool, or set model.custom_chat_template",
        ))
    }
}
