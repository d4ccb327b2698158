//! The parser as a function that plug-ins' processes can call, behind verl's `ToolParser`.

use std::sync::Arc;

use ferl_base::Result;
use ferl_config::RewardSettings;
use ferl_plugins::BuiltinScorers;
use ferl_protocol::Finish;
use ferl_reward::{builtin_scorers, call_builtin};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Format;
use super::parser::Part;
use super::reply::ParsedReply;

const PARSE: &str = "parse_tool_calls";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    format: String,
    text: String,
    /// The end of `text`, if its last token is a special one.
    ending: String,
    /// Any prompt from the chat template, since the response's own is not known.
    prompt: String,
    tools: Vec<Value>,
}

/// All that a launcher serves to its processes: the built-in scorers and the parser.
pub fn host_functions(settings: &RewardSettings) -> Result<BuiltinScorers> {
    let scorers = builtin_scorers(settings)?;
    Ok(Arc::new(
        move |name, arguments| {
            if name == PARSE { answer(arguments) } else { scorers(name, arguments) }
        },
    ))
}

/// The same functions with the default settings, for plug-ins in the driver's process.
pub fn call_host_function(name: &str, arguments: &str) -> String {
    if name == PARSE { answer(arguments) } else { call_builtin(name, arguments) }
}

/// Arguments and answer have the form of a built-in scorer's.
fn answer(arguments: &str) -> String {
    let request = serde_json::from_str(arguments).map_err(|error| error.to_string());
    match request.and_then(|[request]: [Request; 1]| parse(request).map_err(|e| e.to_string())) {
        Ok(value) => json!({"value": value}).to_string(),
        Err(cause) => json!({"invalid": cause}).to_string(),
    }
}

/// The well-formed calls, the text around the blocks, and the format's stop tokens.
fn parse(Request { format, text, ending, prompt, tools }: Request) -> Result<Value> {
    let format = Format::named(&format, "ToolParser")?;
    // A loop may have removed the stop token, so a call that is whole needs none.
    let is_whole = |end: &&str| text.trim_end().ends_with(end);
    let has_ended =
        !ending.is_empty() || format.closes.iter().chain([&format.call_end]).any(is_whole);
    let finish = if has_ended { Finish::StopToken } else { Finish::Length };
    let ending = if format.closes.contains(&ending.as_str()) { "" } else { &ending };
    let text = text.strip_suffix(ending).unwrap_or(&text).to_owned();
    let in_reasoning = prompt.trim_end().ends_with(format.reasoning.0);
    let reply = ParsedReply::new(format, text, Some(tools.into()), in_reasoning, finish);
    let (mut around, mut calls) = (String::new(), Vec::new());
    for part in reply.parts {
        match part {
            Part::Call(call) => {
                calls.push(json!({"name": call.name, "arguments": call.arguments, "id": call.id}));
            }
            Part::Malformed { text, .. }
                if format.closes.iter().any(|close| text.ends_with(close)) => {}
            Part::Text(text)
            | Part::Reasoning(text)
            | Part::ReasoningTag(text)
            | Part::Malformed { text, .. } => around += &text,
        }
    }
    Ok(json!({"text": around + ending, "calls": calls, "stops": format.stops}))
}
