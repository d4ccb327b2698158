//! The fields of a chat message, in OpenAI's form.

use serde_json::{Value, json};

pub(crate) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

pub(crate) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub(crate) fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn is_assistant(message: &Value) -> bool {
    message["role"] == "assistant"
}
