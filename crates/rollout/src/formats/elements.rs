//! The grammar in which each argument is an element, as in XML, and nothing is escaped.

use ferl_data::tool_name;
use serde_json::{Map, Value};

use super::values::Values;
use super::{Calls, Quotes, ToolCall};

/// Text between the elements is passed over.
pub(super) struct Elements {
    /// What comes before a call's name, and after its arguments. `None` if a block is one call
    /// that begins with the name.
    pub call: Option<(&'static str, &'static str)>,
    /// What comes before a key, and before its value.
    pub key: (&'static str, &'static str),
    pub value_end: &'static str,
    /// Whether a value with no closing tag runs to the end of the block.
    pub may_stay_open: bool,
    pub values: Values,
}

impl Elements {
    pub const fn quotes(&self) -> Quotes {
        Quotes::Between(self.key.0, self.value_end)
    }

    pub fn read(&self, mut block: &str, tools: &[Value]) -> Calls {
        let Some((open, _)) = self.call else {
            return Ok(vec![self.read_call(&mut block, tools)?]);
        };
        let mut calls = Vec::new();
        while let Some((_, rest)) = block.split_once(open) {
            block = rest;
            calls.push(self.read_call(&mut block, tools)?);
        }
        if calls.is_empty() { Err(format!("it has no {open}...>")) } else { Ok(calls) }
    }

    /// `rest` begins at the name, and is left after the arguments.
    fn read_call(&self, rest: &mut &str, tools: &[Value]) -> Result<ToolCall, String> {
        let name = label(&rest[..rest.find(['<', '>']).unwrap_or(rest.len())]);
        if name.is_empty() || name.contains(|letter: char| letter.is_whitespace() || letter == '{')
        {
            return Err("it does not begin with the name of a tool".into());
        }
        let tool = tools.iter().find(|tool| tool_name(tool) == Some(name));
        let schemas =
            tool.map_or(&Value::Null, |tool| &tool["function"]["parameters"]["properties"]);
        let (before_key, before_value) = self.key;
        let mut arguments = Map::new();
        loop {
            *rest = &rest[self.next_element(rest)..];
            let Some(element) = rest.strip_prefix(before_key) else {
                return Ok(ToolCall::new(name, arguments));
            };
            let (head, value) = (element.split_once(before_value))
                .ok_or_else(|| format!("a {before_key} has no {before_value}"))?;
            let (key, text);
            (key, (text, *rest)) = (label(head), self.split_value(value)?);
            arguments.insert(key.to_owned(), self.values.read(text, head, &schemas[key]));
        }
    }

    /// A value's text, and what follows its closing tag. That is the last such tag before the next
    /// element, so the text may hold the tag too.
    fn split_value<'a>(&self, text: &'a str) -> Result<(&'a str, &'a str), String> {
        let Some(first) = text.find(self.value_end) else {
            let before_end = self.call.and_then(|(_, close)| text.trim_end().strip_suffix(close));
            let open = self.may_stay_open.then_some((before_end.unwrap_or(text), ""));
            return open.ok_or_else(|| format!("a value has no {}", self.value_end));
        };
        let element = &text[..first + self.next_element(&text[first..])];
        let end = element.rfind(self.value_end).unwrap_or(first);
        Ok((&text[..end], &text[end + self.value_end.len()..]))
    }

    /// Where the next argument begins or the call ends.
    fn next_element(&self, text: &str) -> usize {
        let is_next = |rest: &str| {
            rest.starts_with(self.key.0)
                || self
                    .call
                    .is_some_and(|(open, close)| rest.starts_with(open) || rest.starts_with(close))
        };
        let mut tags = text.match_indices('<').map(|(at, _)| at);
        tags.find(|&at| is_next(&text[at..])).unwrap_or(text.len())
    }
}

/// The name or key at the start of `head`: in quotes, or else up to the next tag.
fn label(head: &str) -> &str {
    let head = head.trim_start();
    let (start, end) = match head.chars().next() {
        Some(quote @ ('"' | '\'')) => (&head[1..], quote),
        _ => (head, '<'),
    };
    start.split(end).next().unwrap_or_default().trim()
}
