//! The grammars whose arguments are JSON. A call is one object, or a name and then an object.

use ferl_data::tool_name;
use serde_json::{Deserializer, Map, Value};

use super::{Calls, ToolCall};

pub(super) const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";
pub(super) const HARMONY_BODY: &str = "<|message|>";
pub(super) const KIMI_SEPARATOR: &str = "<|tool_call_argument_begin|>";
pub(super) const MISTRAL_ID: &str = "[CALL_ID]";
pub(super) const MISTRAL_SEPARATOR: &str = "[ARGS]";

/// `{"name": N, "arguments": {...}}`
pub(super) fn object(block: &str) -> Calls {
    let object = serde_json::from_str(block);
    let object = object.map_err(|error| format!("it is not a JSON object: {error}"))?;
    Ok(vec![ToolCall { id: None, ..from_object(object)? }])
}

/// Such objects or lists of them, perhaps with semicolons between. `parameters` may stand for
/// `arguments`.
pub(super) fn objects(block: &str) -> Calls {
    let (mut calls, mut rest) = (Vec::new(), block);
    loop {
        let mut stream = Deserializer::from_str(rest).into_iter();
        let Some(value) = stream.next() else { break };
        let items = match value.map_err(|error| format!("it is not JSON: {error}"))? {
            Value::Array(items) => items,
            single => vec![single],
        };
        for item in items {
            let Value::Object(mut object) = item else {
                return Err("it is not a JSON object".into());
            };
            if let Some(parameters) = object.remove("parameters") {
                object.entry("arguments").or_insert(parameters);
            }
            calls.push(from_object(object)?);
        }
        rest = rest[stream.byte_offset()..].trim_start().trim_start_matches(';');
    }
    if calls.is_empty() { Err("it is empty".into()) } else { Ok(calls) }
}

/// Whether JSON with no marker before it is meant as a call, and not as an answer.
pub(super) fn resembles_call(text: &str) -> bool {
    text.contains(r#""name""#)
        && [r#""parameters""#, r#""arguments""#].iter().any(|key| text.contains(key))
}

/// A list of objects in older models, and `N[CALL_ID]ID[ARGS]{...}` in newer ones, whose id is optional.
pub(super) fn mistral(block: &str) -> Calls {
    if block.trim_start().starts_with(['[', '{']) {
        return objects(block);
    }
    let (head, json) = split(block, MISTRAL_SEPARATOR)?;
    let (name, id) = head.split_once(MISTRAL_ID).unwrap_or((head, ""));
    Ok(vec![ToolCall { id: mistral_id(id), ..named(name, json)? }])
}

/// `function<sep>N`, a line break and a code fence, or from V3.1 on `N<sep>{...}`.
pub(super) fn deepseek(block: &str) -> Calls {
    let (head, rest) = split(block, DEEPSEEK_SEPARATOR)?;
    let (name, json) = match rest.split_once("```json") {
        Some((name, fenced)) if !name.contains('{') => {
            (name, fenced.trim_end().trim_end_matches('`'))
        }
        _ => (head, rest),
    };
    Ok(vec![named(name, json)?])
}

/// A header with `to=functions.N`, and the arguments as the message.
pub(super) fn harmony(block: &str) -> Calls {
    let (header, json) = split(block, HARMONY_BODY)?;
    let recipient = harmony_recipient(header).ok_or("it has no recipient")?;
    Ok(vec![named(recipient.strip_prefix("functions.").unwrap_or(recipient), json)?])
}

/// The recipient may come before the channel or after it.
pub(super) fn harmony_recipient(header: &str) -> Option<&str> {
    let words = header.split(|letter: char| letter.is_whitespace() || "<>".contains(letter));
    words.filter_map(|word| word.strip_prefix("to=")).next()
}

/// `functions.N:INDEX<sep>{...}`. A model may imitate other ids that it has been shown.
pub(super) fn kimi(block: &str, tools: &[Value]) -> Calls {
    let (id, json) = split(block, KIMI_SEPARATOR)?;
    let (id, mut call) = (id.trim(), named(id, json)?);
    let unnumbered = id.rsplit_once(':').map_or(id, |(start, _)| start);
    let only = |fits: &dyn Fn(&Value) -> bool| match tools
        .iter()
        .filter(|tool| fits(tool))
        .collect::<Vec<_>>()[..]
    {
        [tool] => tool_name(tool),
        _ => None,
    };
    let has_required = |tool: &Value| {
        let mut required =
            tool["function"]["parameters"]["required"].as_array().into_iter().flatten();
        required.all(|key| key.as_str().is_some_and(|key| call.arguments.contains_key(key)))
    };
    let name = (unnumbered.strip_prefix("functions."))
        .or_else(|| only(&|tool| tool_name(tool) == Some(unnumbered)))
        .or_else(|| only(&|tool| tool_name(tool).is_some_and(|name| id.contains(name))))
        .or_else(|| only(&has_required));
    call.name = name.unwrap_or(unnumbered).to_owned();
    call.id = Some(id.to_owned());
    Ok(vec![call])
}

fn split<'a>(block: &'a str, separator: &str) -> Result<(&'a str, &'a str), String> {
    block.split_once(separator).ok_or_else(|| format!("it has no {separator}"))
}

fn named(name: &str, json: &str) -> Result<ToolCall, String> {
    let arguments = serde_json::from_str(json)
        .map_err(|error| format!("its arguments are not a JSON object: {error}"))?;
    Ok(ToolCall::new(name.trim(), arguments))
}

fn from_object(mut object: Map<String, Value>) -> Result<ToolCall, String> {
    let id = object.get("id").and_then(Value::as_str).and_then(mistral_id);
    match (object.remove("name"), object.remove("arguments")) {
        (Some(Value::String(name)), Some(Value::Object(arguments))) => {
            Ok(ToolCall { name, arguments, id })
        }
        (Some(Value::String(_)), _) => Err("it needs an object as `arguments`".into()),
        _ => Err("it needs a string as `name`".into()),
    }
}

/// Mistral's templates refuse any id but nine letters and digits.
fn mistral_id(id: &str) -> Option<String> {
    (id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())).then(|| id.to_owned())
}
