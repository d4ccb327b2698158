//! An assistant's message, from its text to its content, reasoning and tool calls.

use std::mem::take;
use std::sync::Arc;

use ferl_protocol::Finish;
use ferl_rollout::formats::{Format, Parser, Part, ToolCall};
use serde_json::Value;

/// What a request wants to have found in its messages.
#[derive(Clone)]
pub struct ParseOptions {
    pub format: &'static Format,
    /// The schemas of the request's tools. With `None`, a call is only text.
    pub tools: Option<Arc<[Value]>>,
    /// The response ends with this many tool calls.
    pub max_calls: usize,
    /// Whether the prompt has opened the model's reasoning.
    pub in_reasoning: bool,
    /// Whether reasoning is taken out of the content.
    pub separates_reasoning: bool,
}

/// A message, or an addition to one.
#[derive(Default)]
pub struct Message {
    pub content: String,
    pub reasoning: String,
    /// Each tool call with its index in the response.
    pub calls: Vec<(usize, ToolCall)>,
}

impl Message {
    pub fn is_empty(&self) -> bool {
        self.content.is_empty() && self.reasoning.is_empty() && self.calls.is_empty()
    }

    pub fn append(&mut self, next: &Self) {
        self.content += &next.content;
        self.reasoning += &next.reasoning;
        self.calls.extend_from_slice(&next.calls);
    }
}

pub struct MessageParser {
    options: ParseOptions,
    parser: Parser,
    content: Trimmer,
    reasoning: Trimmer,
    calls: usize,
}

impl MessageParser {
    pub fn new(options: &ParseOptions) -> Self {
        let trims_start = options.separates_reasoning && options.in_reasoning;
        Self {
            parser: Parser::new(options.format, options.tools.clone(), options.in_reasoning),
            content: Trimmer { trims_start, ..Trimmer::default() },
            reasoning: Trimmer { trims_start: true, ..Trimmer::default() },
            calls: 0,
            options: options.clone(),
        }
    }

    pub fn has_calls(&self) -> bool {
        self.calls > 0
    }

    /// Whether the message has all the calls that it may have.
    pub fn is_full(&self) -> bool {
        self.calls == self.options.max_calls
    }

    /// What is now certain. `finish` comes with the last text.
    pub fn push(&mut self, text: &str, finish: Option<Finish>) -> Message {
        let (mut added, separates) = (Message::default(), self.options.separates_reasoning);
        for part in self.parser.push(text, finish) {
            match part {
                Part::Reasoning(text) if separates => {
                    self.reasoning.push(&text, &mut added.reasoning)
                }
                Part::ReasoningTag(_) if separates => {
                    self.content.trims_start |= !self.content.has_words
                }
                Part::Call(call) => {
                    self.content.gap.clear();
                    added.calls.push((self.calls, call));
                    self.calls += 1;
                    if self.is_full() {
                        return added;
                    }
                }
                Part::Text(text)
                | Part::Reasoning(text)
                | Part::ReasoningTag(text)
                | Part::Malformed { text, .. } => self.content.push(&text, &mut added.content),
            }
        }
        if finish.is_some() && !self.has_calls() && !self.content.trims_start {
            added.content += &self.content.gap;
        }
        added
    }
}

/// Passes text on, but holds white space back until words follow it.
#[derive(Default)]
struct Trimmer {
    /// Whether white space before the first words is dropped. Those words reset it.
    trims_start: bool,
    has_words: bool,
    gap: String,
}

impl Trimmer {
    fn push(&mut self, text: &str, out: &mut String) {
        let (words, gap) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            let whole = take(&mut self.gap) + words;
            *out += if take(&mut self.trims_start) { whole.trim_start() } else { &whole };
            self.has_words = true;
        }
        self.gap += gap;
    }
}
