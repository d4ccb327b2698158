//! Finds the messages and tool calls that a chat template leaves out.
//!
//! A search for their words would not do, since a template may escape or edit them. So one render
//! has a numbered probe in place of each. Only where a probe is missing does a second render, with
//! just that part changed, decide: a template may print a call only if it knows the name.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::message::{calls, has_items, words};
use crate::tokenizer::PROBE;
use crate::{Conversation, Tokenizer};

#[derive(Clone, Copy)]
enum Part {
    Content,
    Call(usize),
    /// OpenAI's older field for a single call.
    FunctionCall,
}

impl Tokenizer {
    /// The first message or call that leaves no trace, in words that complete "has ...".
    pub fn left_out(&self, conversation: Conversation) -> Option<String> {
        self.left_out_after(conversation, 0)
    }

    /// The same, where the first `excused` messages need not be shown.
    pub fn left_out_after(&self, conversation: Conversation, excused: usize) -> Option<String> {
        static NUMBERED: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(&format!("{PROBE}([0-9]+)q")).expect("a valid pattern"));
        let messages = conversation.messages;
        let render = |messages: &[Value]| {
            let conversation = conversation.with(messages);
            if conversation.ends_with_assistant() {
                self.render_closed(conversation).ok()
            } else {
                self.render_prompt(conversation).ok()
            }
        };
        let parts = (messages.iter().enumerate().skip(excused))
            .flat_map(|(index, message)| Part::all_of(message).map(move |part| (index, part)));
        let parts = Vec::from_iter(parts);

        let mut probed = messages.to_vec();
        for (number, &(index, part)) in parts.iter().enumerate() {
            part.replace(&mut probed[index], format!("{PROBE}{number}q"));
        }
        let probed = render(&probed).map(|text| text.0).unwrap_or_default();
        let shown: HashSet<usize> =
            NUMBERED.captures_iter(&probed).filter_map(|found| found[1].parse().ok()).collect();

        let mut whole = None;
        let (_, &(index, part)) = parts.iter().enumerate().find(|&(number, &(index, part))| {
            !shown.contains(&number) && {
                let mut altered = messages.to_vec();
                part.alter(&mut altered[index]);
                let whole = whole.get_or_insert_with(|| render(messages));
                whole.is_some() && render(&altered) == *whole
            }
        })?;
        let what = match part {
            Part::Content => format!("a message with the role {}", messages[index]["role"]),
            Part::Call(_) => "a tool call".to_owned(),
            Part::FunctionCall => "a `function_call`".to_owned(),
        };
        Some(format!("{what} that the chat template leaves out (message {})", index + 1))
    }
}

impl Part {
    /// Words beside a call are not among them: like earlier reasoning, many templates drop those.
    fn all_of(message: &Value) -> impl Iterator<Item = Self> {
        let calls = calls(message).len();
        let may_be_empty =
            matches!(message["role"].as_str(), Some("system" | "assistant")) || has_items(message);
        let has_content = calls == 0 && !(may_be_empty && words(message).trim().is_empty());
        let function_call = message["function_call"].is_object().then_some(Self::FunctionCall);
        let content = has_content.then_some(Self::Content);
        content.into_iter().chain((0..calls).map(Self::Call)).chain(function_call)
    }

    fn replace(self, message: &mut Value, probe: String) {
        let place = match self {
            Self::Content => first_words(message),
            Self::FunctionCall => message["function_call"].get_mut("name"),
            Self::Call(index) => match &mut message["tool_calls"][index] {
                call if call["function"].is_object() => call["function"].get_mut("name"),
                call => call.get_mut("name"),
            },
        };
        if let Some(place) = place {
            *place = probe.into();
        }
    }

    fn alter(self, message: &mut Value) {
        match self {
            Self::Content => match first_words(message) {
                Some(words) => *words = format!("x{}x", words.as_str().unwrap_or_default()).into(),
                None => message["content"] = "xx".into(),
            },
            Self::FunctionCall => message["function_call"] = Value::Null,
            Self::Call(index) => {
                message["tool_calls"].as_array_mut().expect("a list of calls").remove(index);
            }
        }
    }
}

/// The content or, beside an image or a video, its first text.
fn first_words(message: &mut Value) -> Option<&mut Value> {
    if !has_items(message) {
        return message.get_mut("content");
    }
    message["content"].as_array_mut()?.iter_mut().find_map(|part| part.get_mut("text"))
}
