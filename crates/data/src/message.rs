//! The fields of a chat message, in OpenAI's form.

use std::borrow::Cow;

use ferl_media::Modality;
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

/// The parts of a message whose content is a list.
pub(crate) fn parts(message: &Value) -> &[Value] {
    message["content"].as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// The text of a message, or of all its parts.
pub(crate) fn words(message: &Value) -> Cow<'_, str> {
    match parts(message) {
        [] => content(message).into(),
        parts => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
    }
}

/// What a part shows, by its `type` in transformers' or OpenAI's form. Without one, its field says.
pub(crate) fn modality_of(part: &Value) -> Option<Modality> {
    Modality::ALL.into_iter().find(|modality| match part["type"].as_str() {
        Some(kind) => kind.strip_suffix("_url").unwrap_or(kind) == modality.name(),
        None => !part[modality.name()].is_null(),
    })
}

/// Whether a message shows an image or a video.
pub(crate) fn has_items(message: &Value) -> bool {
    parts(message).iter().any(|part| modality_of(part).is_some())
}

pub(crate) fn is_audio(part: &Value) -> bool {
    part["type"].as_str().is_some_and(|kind| kind.contains("audio"))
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
