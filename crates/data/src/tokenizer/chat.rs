//! From messages to ids. Every conversation that a model reads comes through here.

use std::borrow::Cow;
use std::ops::Range;

use ferl_base::{Error, Result};
use minijinja::value::Serde;
use serde_json::{Map, Value};

use super::Tokenizer;
use super::escape::{Allowed, ESCAPE, TAGS, escape_joints, escape_placeholder, unescape};
use super::files::{DEFAULT_TEMPLATE, TOOL_TEMPLATE};
use super::jinja::describe;
use super::python_json::JsonStyle;
use crate::message::{REASONING_FIELDS, calls, content, is_assistant, message};

/// Stands in for a message's words, to show where a template puts them.
pub(crate) const PROBE: &str = "Qz7probe4ferl9Zq";

/// An id, and the bytes of a text that it stands for.
pub(crate) type Token = (u32, Range<usize>);

/// A probe that `text` does not hold, even if it quotes probes.
pub(crate) fn probe_absent_from(text: &str) -> String {
    let padding = |rest: &str| rest.bytes().take_while(|&byte| byte == b'q').count() + 1;
    let longest = text.split(PROBE).skip(1).map(padding).max().unwrap_or(0);
    format!("{PROBE}{}", "q".repeat(longest))
}

/// The bytes that two renders begin with alike. They end on a character's boundary.
pub(crate) fn common_prefix(a: &str, b: &str) -> usize {
    let shared = a.chars().zip(b.chars()).take_while(|(a, b)| a == b);
    shared.map(|(character, _)| character.len_utf8()).sum()
}

/// Who wrote a conversation, which decides where a spelled control token is that token.
/// In a tool's result or schema it never is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Speakers {
    /// The first messages are a dataset's, and are encoded as in transformers. After them, the
    /// assistant and the user may write tags such as `<think>`, and all else is text.
    Episode { from_dataset: usize },
    /// A client of the HTTP API, which may write tags such as `<think>` and no other control token.
    Client,
}

/// What a chat template is applied to.
#[derive(Debug, Clone, Copy)]
pub struct Conversation<'a> {
    /// Each message is a JSON object in OpenAI's form.
    pub messages: &'a [Value],
    pub tools: &'a [Value],
    pub speakers: Speakers,
    /// Template arguments for this conversation only. They override the tokenizer's.
    pub variables: Option<&'a Map<String, Value>>,
}

impl<'a> Conversation<'a> {
    pub fn new(messages: &'a [Value], tools: &'a [Value], speakers: Speakers) -> Self {
        Self { messages, tools, speakers, variables: None }
    }

    /// The same conversation with other messages.
    pub(crate) fn with<'b>(self, messages: &'b [Value]) -> Conversation<'b>
    where
        'a: 'b,
    {
        Conversation { messages, ..self }
    }

    pub(crate) fn ends_with_assistant(&self) -> bool {
        self.messages.last().is_some_and(is_assistant)
    }

    fn dataset_messages(&self) -> usize {
        match self.speakers {
            Speakers::Episode { from_dataset } => from_dataset,
            Speakers::Client => 0,
        }
    }

    fn allowed(&self, index: usize) -> Allowed {
        match self.messages[index]["role"].as_str().unwrap_or_default() {
            "system" | "developer" | "user" | "assistant" if index < self.dataset_messages() => {
                Allowed::All
            }
            "assistant" => Allowed::Tags,
            "system" | "developer" | "user" => Allowed::PlainTags,
            _ => Allowed::Nothing,
        }
    }
}

/// A chat template's output, in which the template's markers can be told from text that spells them,
/// and each placeholder names its image or video.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rendered(pub(crate) String);

impl Rendered {
    /// The plain text, to read or measure. Ids come from [`Tokenizer::encode_rendered`].
    pub fn text(&self) -> Cow<'_, str> {
        unescape(&self.0)
    }
}

/// What a template writes after the words of the assistant's last message.
pub(crate) struct Closing {
    /// Up to and including the end marker.
    pub text: String,
    /// `None` if the turn ends with ordinary text.
    pub marker: Option<u32>,
}

impl Tokenizer {
    /// The conversation up to where the model goes on: through the generation prompt or, with
    /// `continue_final_message`, through the words of a last message that is the assistant's.
    pub fn render_prompt(&self, conversation: Conversation) -> Result<Rendered> {
        if self.continues_final_message && conversation.ends_with_assistant() {
            return self.render_unfinished(conversation);
        }
        self.apply_template(conversation, true).map(Rendered)
    }

    /// The conversation with its last turn closed, and no generation prompt.
    pub fn render_closed(&self, conversation: Conversation) -> Result<Rendered> {
        self.apply_template(conversation, false).map(Rendered)
    }

    /// The ids, with visual ids for each image and video. The caller holds leases on those.
    pub fn encode_rendered(&self, rendered: &Rendered) -> Result<Vec<u32>> {
        if !rendered.0.contains(ESCAPE) && self.first_id.is_none() {
            return self.encode(&rendered.0);
        }
        Ok(self.encode_whole(rendered)?.into_iter().map(|(id, _)| id).collect())
    }

    /// The same ids, each with its bytes in `rendered`.
    pub(crate) fn encode_whole(&self, rendered: &Rendered) -> Result<Vec<Token>> {
        Ok(self.begin(self.encode_with_spans(&rendered.0)?))
    }

    /// Adds the token that a processor puts before a render, unless the template wrote it.
    pub(super) fn begin(&self, mut tokens: Vec<Token>) -> Vec<Token> {
        let is_missing = |id: &u32| tokens.first().is_none_or(|(first, _)| first != id);
        if let Some(id) = self.first_id.filter(is_missing) {
            tokens.insert(0, (id, 0..0));
        }
        tokens
    }

    /// A template's output as plain text, to read or compare. Ids come from
    /// [`encode_rendered`](Self::encode_rendered).
    pub fn render(
        &self,
        messages: &[Value],
        tools: &[Value],
        add_generation_prompt: bool,
    ) -> Result<String> {
        let speakers = Speakers::Episode { from_dataset: messages.len() };
        let conversation = Conversation::new(messages, tools, speakers);
        Ok(unescape(&self.apply_template(conversation, add_generation_prompt)?).into_owned())
    }

    pub(crate) fn require_template(&self) -> Result<()> {
        self.template(false).map(drop)
    }

    /// The tokens of escaped text that has no marks of items.
    pub(super) fn encode_text(&self, escaped: &str) -> Result<Vec<Token>> {
        let encoding = if escaped.contains(ESCAPE) {
            self.control_tokens.encode(&self.vocabulary, escaped)
        } else {
            self.vocabulary.encode(escaped, false)
        };
        let encoding = encoding.map_err(|error| self.failure(error))?;
        self.require_embeddings(encoding.get_ids())?;
        let spans = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok(encoding.get_ids().iter().copied().zip(spans).collect())
    }

    /// The messages of `setting` do not matter, only its tools and variables.
    pub(crate) fn closing(&self, setting: Conversation) -> Result<Closing> {
        let exchange = [message("user", "?"), message("assistant", PROBE)];
        let answered = self.apply_template(setting.with(&exchange), false)?;
        let tail = answered.split_once(PROBE).map_or("", |(_, tail)| tail);
        let added = self.vocabulary.get_added_vocabulary().get_added_tokens_decoder();
        let mut markers = self.encode_with_spans(tail)?;
        markers
            .retain(|(id, _)| added.get(id).is_some_and(|token| !token.content.trim().is_empty()));
        // A tag such as `</answer>` may come first. What follows on a later line ends the whole text.
        let ends_turn = |(id, span): &&Token| {
            let token = &added[id];
            let is_on_same_line = !tail[markers[0].1.start..span.start].contains('\n');
            token.special && !TAGS.contains(&token.content.as_str()) && is_on_same_line
        };
        let marker = markers.iter().find(ends_turn).or(markers.first());
        let text = marker.map_or(tail, |(_, span)| &tail[..span.end]).trim_end().to_owned();
        Ok(Closing { text, marker: marker.map(|(id, _)| *id) })
    }

    fn render_unfinished(&self, conversation: Conversation) -> Result<Rendered> {
        let mut messages = conversation.messages.to_vec();
        let last = messages.last_mut().expect("the assistant's message");
        let (words, has_calls) = (content(last).to_owned(), !calls(last).is_empty());
        // The space shows whether the template trims a message.
        last["content"] = format!("{words}{PROBE} ").into();
        let text = self.apply_template(conversation.with(&messages), false)?;
        match text.rsplit_once(PROBE) {
            Some((start, rest)) if !has_calls && unescape(start).contains(words.trim()) => {
                let start = if rest.starts_with(' ') { start } else { start.trim_end() };
                Ok(Rendered(start.to_owned()))
            }
            _ => Err(Error::new(
                "data.apply_chat_template_kwargs.continue_final_message",
                "the last message cannot be continued: it has tool calls, \
                 or the chat template does not print its words as they are",
                "end with plain words of the assistant's, or set model.custom_chat_template",
            )),
        }
    }

    pub(super) fn apply_template(
        &self,
        conversation: Conversation,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut messages = self.escaped_messages(conversation);
        for message in &mut messages {
            self.place_words_beside_calls(message);
            self.place_words_in_parts(message);
        }
        let items = self.items_in(conversation.messages)?;
        let placeholders = Vec::from_iter(items.iter().map(|items| items.placeholder));
        let text =
            self.fill_template(conversation, messages, add_generation_prompt, &placeholders)?;
        self.mark_items(text, &items)
    }

    /// The template gets `messages` as they are, and the tools and variables of `setting`. None of
    /// them may spell one of the `placeholders`.
    pub(super) fn fill_template(
        &self,
        setting: Conversation,
        messages: Vec<Value>,
        add_generation_prompt: bool,
        placeholders: &[&str],
    ) -> Result<String> {
        let without_placeholders = |mut value: Value| {
            placeholders.iter().for_each(|placeholder| escape_placeholder(&mut value, placeholder));
            value
        };
        let mut context = Map::from_iter([
            ("tools".to_owned(), Value::Null),
            ("documents".to_owned(), Value::Null),
        ]);
        let escaped = |mut value: Value, allowed| {
            self.control_tokens.escape(&mut value, allowed);
            value
        };
        for (name, value) in self.files.special_tokens.iter().chain(&self.arguments) {
            context.insert(name.clone(), escaped(value.clone(), Allowed::All));
        }
        for (name, value) in setting.variables.into_iter().flatten() {
            let value = escaped(value.clone(), Allowed::PlainTags);
            context.insert(name.clone(), without_placeholders(value));
        }
        if !setting.tools.is_empty() {
            let tools = escaped(setting.tools.into(), Allowed::Nothing);
            context.insert("tools".to_owned(), without_placeholders(tools));
        }
        self.saved.require_secrets(&context, &self.folder)?;
        context.insert("messages".to_owned(), without_placeholders(messages.into()));
        context.insert("add_generation_prompt".to_owned(), add_generation_prompt.into());
        let template = self.template(!context["tools"].is_null())?;
        template.render(Serde(&context)).map_err(|error| {
            Error::new(
                self.folder.display(),
                format!("the chat template failed: {}", unescape(&describe(&error))),
                "give the messages the form that the template expects, \
                 or set model.custom_chat_template",
            )
        })
    }

    fn escaped_messages(&self, conversation: Conversation) -> Vec<Value> {
        let mut messages: Vec<Value> = Vec::new();
        let from_dataset = conversation.dataset_messages();
        for (index, original) in conversation.messages.iter().enumerate() {
            let mut message = normalised(original);
            // A dataset's calls were given their form when its row was read.
            if index >= from_dataset
                && !calls(&message).is_empty()
                && self.takes_arguments_as_text()
            {
                write_arguments_as_text(&mut message);
            }
            // The model's reply to an unfinished message is the rest of that message.
            let may_continue =
                index == from_dataset || (index > from_dataset && self.continues_final_message);
            let continues = may_continue && is_assistant(&message);
            let start = messages.pop_if(|last| continues && is_assistant(last));

            let allowed = conversation.allowed(index);
            for (name, value) in message.as_object_mut().into_iter().flatten() {
                // A tag in an argument is text, even where the assistant may write it.
                let is_argument = name == "tool_calls" && index >= from_dataset;
                let allowed = if is_argument { Allowed::Nothing } else { allowed };
                self.control_tokens.escape(value, allowed);
            }
            if let Some(Value::Array(parts)) = message.get_mut("content") {
                escape_joints(parts);
            }
            if let Some(Value::Object(mut joined)) = start {
                let words = joined.get("content").and_then(Value::as_str).unwrap_or_default();
                message["content"] = format!("{words}{}", content(&message)).into();
                joined.append(message.as_object_mut().expect("it has a role"));
                message = joined.into();
            }
            messages.push(message);
        }
        messages
    }

    fn template(&self, with_tools: bool) -> Result<minijinja::Template<'_, '_>> {
        let for_tools = with_tools.then(|| self.templates.get_template(TOOL_TEMPLATE).ok());
        let template =
            for_tools.flatten().or_else(|| self.templates.get_template(DEFAULT_TEMPLATE).ok());
        template.ok_or_else(|| {
            Error::new(
                self.folder.display(),
                "the model has no chat template",
                "set model.custom_chat_template; in RL, data.prompt_format=raw needs none",
            )
        })
    }
}

fn write_arguments_as_text(message: &mut Value) {
    let calls = message["tool_calls"].as_array_mut().into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if arguments.is_object() {
            *arguments = JsonStyle::default().dumps(arguments).into();
        }
    }
}

/// A message as transformers shows it to a template: without null fields, which Parquet adds
/// when messages differ in shape, and with its reasoning under both of the usual names.
fn normalised(message: &Value) -> Value {
    let mut message = message.clone();
    if let Some(fields) = message.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
        if let Some(reasoning) = REASONING_FIELDS.iter().find_map(|name| fields.get(*name)).cloned()
        {
            fields.entry("thinking").or_insert(reasoning.clone());
            fields.insert("reasoning_content".to_owned(), reasoning);
        }
    }
    message
}
