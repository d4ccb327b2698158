//! Finds a chat template's format: it writes a call, and each format tries to read that back.

use ferl_base::Result;
use ferl_data::{Conversation, Speakers, Tokenizer};
use ferl_protocol::Finish;
use serde_json::{Map, Value, json};

use super::reply::ParsedReply;
use super::table::FORMATS;
use super::{Format, ToolCall};

/// The format that a run or a server uses.
#[derive(Debug, Clone)]
pub struct ChosenFormat {
    pub format: &'static Format,
    /// Its name and why it was chosen, for the start-up summary.
    pub description: String,
    /// Set if the chat template teaches the model to write calls that the format cannot read.
    pub warning: Option<String>,
}

impl ChosenFormat {
    /// `name` is the value of the setting or option `subject`. With none, the template decides.
    pub fn new(name: Option<&str>, subject: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let named = name.map(|name| Format::named(name, subject)).transpose()?;
        let (tools, call) = probe();
        let written = tokenizer.spell_call(&tools, call.clone().numbered(0));
        let reads = |format: &'static Format| {
            written.clone().is_some_and(|text| {
                let tools = Some(tools.clone().into());
                let reply = ParsedReply::new(format, text, tools, false, Finish::StopToken);
                let read = reply.calls().map(|read| read.map(|read| (&read.name, &read.arguments)));
                read.eq([Ok((&call.name, &call.arguments))])
            })
        };
        let own = match written {
            Some(_) => FORMATS.iter().find(|format| reads(format)),
            None => asked_for(tokenizer, &tools),
        };
        let (format, reason) = match (named, own) {
            (Some(named), _) => (named, format!("as {subject} says")),
            (None, Some(own)) => (own, "as in the chat template".to_owned()),
            (None, None) => (Format::hermes(), "by default".to_owned()),
        };
        let name = format.name;
        let warning = match own {
            Some(own) if own.name != name && !reads(format) => Some(format!(
                "{subject} is {name}, but the chat template has tool calls in the format {}, \
                 so the model's calls may be missed; remove it to follow the template",
                own.name
            )),
            None if written.is_some() && named.is_none() => Some(format!(
                "the chat template writes tool calls in a format that ferl does not know, \
                 so only calls in the format {name} are found; parse others in an agent of your own"
            )),
            _ => None,
        };
        Ok(Self { format, description: format!("{name}, {reason}"), warning })
    }
}

/// Whether the template shows the model the result of a call, as the tool loop gives it the two.
pub fn shows_results(format: &Format, tokenizer: &Tokenizer, tools: &[Value]) -> Result<bool> {
    let reply = match format.is_verbatim {
        true => json!({"role": "assistant", "content": "!"}),
        false => json!({"role": "assistant", "content": "", "tool_calls": [probe().1.numbered(0)]}),
    };
    let render = |result| {
        let messages = [question(), reply.clone(), ParsedReply::result(&reply, 0, result)];
        tokenizer.render_prompt(Conversation::new(&messages, tools, Speakers::Client))
    };
    Ok(render("1")? != render("2")?)
}

/// A template that prints no calls, as Granite 3's, may still tell the model how to open one.
fn asked_for(tokenizer: &Tokenizer, tools: &[Value]) -> Option<&'static Format> {
    let prompt = tokenizer.render(&[question()], tools, true).ok()?;
    let is_mentioned = |format: &&Format| {
        let plain = || tokenizer.render(&[question()], &[], true).unwrap_or_default();
        prompt.contains(format.opens[0]) && !plain().contains(format.opens[0])
    };
    FORMATS.iter().find(is_mentioned)
}

fn question() -> Value {
    json!({"role": "user", "content": "?"})
}

/// A list of one tool, and a call of it.
fn probe() -> (Vec<Value>, ToolCall) {
    // It is the id too: Kimi's template prints only that, and Mistral's needs nine letters.
    let name = "dictentry";
    let properties = json!({"word": {"type": "string", "description": "Any word."}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["word"]});
    let function = json!({"name": name, "description": "Defines it.", "parameters": parameters});
    let arguments = Map::from_iter([("word".to_owned(), json!("fern"))]);
    (
        vec![json!({"type": "function", "function": function})],
        ToolCall { id: Some(name.into()), ..ToolCall::new(name, arguments) },
    )
}
