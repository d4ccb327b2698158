//! The fields of a chat message, in OpenAI's form.

use serde_json::{Value, json};

/// What datasets, clients and templates call the field with an assistant's reasoning.
pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(crate) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// A message of the assistant's with one call. Its id has the nine characters that Mistral needs.
pub(crate) fn probe_call(arguments: Value) -> Value {
    let function = json!({"name": "f", "arguments": arguments});
    let call = json!({"id": "123456789", "type": "function", "function": function});
    json!({"role": "assistant", "content": "", "tool_calls": [call]})
}

pub(crate) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub(crate) fn reasoning(message: &Value) -> Option<&str> {
    REASONING_FIELDS.iter().find_map(|name| message[name].as_str())
}

pub(crate) fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn is_assistant(message: &Value) -> bool {
    message["role"] == "assistant"
}
