//! How a chat template treats tool calls, found by giving it calls with a probe for arguments.

use std::sync::OnceLock;

use serde_json::{Value, json};

use super::Tokenizer;
use super::chat::{Conversation, PROBE, Speakers, common_prefix};
use super::escape::unescape;
use crate::message::{REASONING_FIELDS, calls, content, message, probe_call, reasoning};

/// What has been found out about a template. Each fact is examined at its first use.
#[derive(Default)]
pub(super) struct CallFacts {
    takes_arguments_as_text: OnceLock<bool>,
    results_need_calls: OnceLock<bool>,
    calls_need_null_content: OnceLock<bool>,
    calls_take_one_text: OnceLock<bool>,
}

/// A render in which the arguments of one message's calls are a probe.
pub(crate) struct ProbedCalls {
    /// Up to the first call's arguments.
    pub before: String,
    /// From the last call's arguments on.
    pub after: String,
    /// The bytes of `after` that the template also writes if the conversation ends with the calls.
    pub closing: usize,
}

impl Tokenizer {
    /// What the template has the model write to make `call`, which is in OpenAI's form, without
    /// the marker that ends a turn. `None` if the template prints no calls.
    pub fn spell_call(&self, tools: &[Value], call: Value) -> Option<String> {
        let name = call["function"]["name"].as_str()?.to_owned();
        let reply = json!({"role": "assistant", "content": "", "tool_calls": [call]});
        let messages = [message("user", "?"), reply];
        let conversation = Conversation::new(&messages, tools, Speakers::Client);
        let prompt = self.render_prompt(conversation.with(&messages[..1])).ok()?.0;
        let closed = self.render_closed(conversation).ok()?.0;
        // The prompt may open reasoning that the reply lacks, so the two may part inside a marker.
        let shared = &closed[..common_prefix(&prompt, &closed)];
        let whole_markers = shared.trim_end_matches(|letter| !">]\n".contains(letter));
        let turn = &closed[if shared == prompt { shared.len() } else { whole_markers.len() }..];
        let (named, closing) = (turn.find(&name)?, self.closing(conversation).ok()?.text);
        let end = turn[named..].find(closing.trim_start()).filter(|_| !closing.is_empty());
        Some(unescape(&turn[..end.map_or(turn.len(), |end| named + end)]).into_owned())
    }

    /// Whether the template wants a call's arguments as JSON text, as DeepSeek's does.
    pub(crate) fn takes_arguments_as_text(&self) -> bool {
        *self.call_facts.takes_arguments_as_text.get_or_init(|| {
            let text = format!(r#"{{"{PROBE}": 1}}"#);
            let render = |arguments: Value| {
                let messages = [message("user", "?"), probe_call(arguments)];
                self.render(&messages, &[], false).unwrap_or_default()
            };
            // A template that is made for text fails on a mapping, or prints it as Python does.
            let of_mapping = render(json!({PROBE: 1})).replace(&text.replace('"', "'"), "");
            render(text.as_str().into()).contains(&text) && !of_mapping.contains(PROBE)
        })
    }

    /// Whether the template shows a tool's result only after a call, as gpt-oss's and Gemma 4's do.
    pub(crate) fn results_need_calls(&self) -> bool {
        *self.call_facts.results_need_calls.get_or_init(|| {
            let shows_result = |reply: Value| {
                let mut result = message("tool", PROBE);
                result["tool_call_id"] = probe_call(json!({}))["tool_calls"][0]["id"].take();
                let messages = [message("user", "?"), reply, result, message("assistant", "!")];
                self.render(&messages, &[], false).is_ok_and(|render| render.contains(PROBE))
            };
            !shows_result(message("assistant", "!")) && shows_result(probe_call(json!({})))
        })
    }

    /// Moves or drops the content of a message with calls, if the template cannot take it.
    pub(super) fn place_words_beside_calls(&self, message: &mut Value) {
        if calls(message).is_empty() {
            return;
        }
        if self.calls_need_null_content() {
            message["content"] = Value::Null;
        } else if let Some(thought) = reasoning(message).filter(|thought| !thought.is_empty())
            && !content(message).is_empty()
            && self.calls_take_one_text()
        {
            let joined = format!("{thought}\n\n{}", content(message));
            REASONING_FIELDS.iter().for_each(|name| message[name] = joined.as_str().into());
            message["content"] = "".into();
        }
    }

    /// Whether the template prints calls only if the content is null, as DeepSeek-V3's does.
    fn calls_need_null_content(&self) -> bool {
        let find = || !self.prints_call(json!(""), "") && self.prints_call(Value::Null, "");
        *self.call_facts.calls_need_null_content.get_or_init(find)
    }

    /// Whether the template refuses content and reasoning together beside calls, as gpt-oss's does.
    fn calls_take_one_text(&self) -> bool {
        let find = || !self.prints_call(json!("!"), "Hm") && self.prints_call(json!(""), "Hm");
        *self.call_facts.calls_take_one_text.get_or_init(find)
    }

    /// Whether the template prints a call that has this content and reasoning beside it.
    fn prints_call(&self, content: Value, thought: &str) -> bool {
        [json!({}), json!("{}")].into_iter().any(|arguments| {
            let mut reply = probe_call(arguments);
            reply["tool_calls"][0]["function"]["name"] = PROBE.into();
            reply["content"] = content.clone();
            REASONING_FIELDS.iter().for_each(|name| reply[name] = thought.into());
            let setting = Conversation::new(&[], &[], Speakers::Client);
            let mut messages = vec![message("user", "?"), reply];
            messages.iter_mut().for_each(|message| self.place_words_in_parts(message));
            let render = self.fill_template(setting, messages, false, &[]);
            render.is_ok_and(|text| text.contains(PROBE))
        })
    }

    /// A message with only the calls of `reply`, if it has any, and `probe` in their arguments.
    pub(crate) fn with_probed_calls(&self, reply: &Value, probe: &str) -> Option<Value> {
        let mut calls = calls(reply).to_vec();
        if calls.is_empty() {
            return None;
        }
        let mut arguments = json!({"x": probe});
        if self.takes_arguments_as_text() {
            arguments = arguments.to_string().into();
        }
        for call in &mut calls {
            let function = if call["function"].is_object() { &mut call["function"] } else { call };
            function.as_object_mut()?.insert("arguments".to_owned(), arguments.clone());
        }
        Some(json!({"role": "assistant", "content": "", "tool_calls": calls}))
    }

    /// Renders the conversation with `probe` in the calls of message number `reply`, from 0.
    /// `None` if that message has no calls, or the template does not print them.
    pub(crate) fn probe_calls(
        &self,
        conversation: Conversation,
        reply: usize,
        probe: &str,
        add_generation_prompt: bool,
    ) -> Option<ProbedCalls> {
        let probed = self.with_probed_calls(&conversation.messages[reply], probe)?;
        let mut messages = conversation.messages.to_vec();
        messages[reply] = probed;
        let text = self.apply_template(conversation.with(&messages), add_generation_prompt).ok()?;
        let closed = self.render_closed(conversation.with(&messages[..=reply])).ok()?.0;
        let (before, after) = (text.split_once(probe)?.0, text.rsplit_once(probe)?.1);
        let closing = common_prefix(after, closed.rsplit_once(probe)?.1);
        Some(ProbedCalls { before: before.to_owned(), after: after.to_owned(), closing })
    }
}
