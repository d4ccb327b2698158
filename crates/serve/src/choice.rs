//! One response, from its tokens to its content, tool calls and log-probs.

use std::sync::Arc;

use ferl_base::Result;
use ferl_data::Tokenizer;
use ferl_protocol::{Finish, Token};
use ferl_rollout::hermes::{self, Part, ToolCall};

use crate::detokenizer::Detokenizer;
use crate::token_bytes::{is_special, token_bytes};

/// How a request wants its tokens turned into a response.
#[derive(Clone)]
pub struct OutputOptions {
    pub stops: Arc<[String]>,
    /// Whether to report log-probs, and with how many alternatives.
    pub log_probs: Option<usize>,
    /// The response ends with this many tool calls. With 0, a call is only text.
    pub max_calls: usize,
    /// Whether the prompt has opened the model's reasoning, which holds no calls.
    pub in_reasoning: bool,
    /// Whether the response is a text of its own, as opposed to the rest of the prompt.
    pub is_message: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

pub struct TokenLogProb {
    pub bytes: Vec<u8>,
    pub log_prob: f32,
}

/// The log-probs at one position of a response.
pub struct LogProbs {
    /// The character of the response in which the token begins.
    pub offset: usize,
    pub sampled: TokenLogProb,
    pub alternatives: Vec<TokenLogProb>,
}

/// An addition to a response. A whole response is the sum of its deltas.
#[derive(Default)]
pub struct Delta {
    pub content: String,
    /// Each tool call with its index in the response.
    pub calls: Vec<(usize, ToolCall)>,
    pub log_probs: Vec<LogProbs>,
    pub finish_reason: Option<FinishReason>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.content.is_empty()
            && self.calls.is_empty()
            && self.log_probs.is_empty()
            && self.finish_reason.is_none()
    }

    pub fn append(&mut self, next: Self) {
        self.content += &next.content;
        self.calls.extend(next.calls);
        self.log_probs.extend(next.log_probs);
        self.finish_reason = next.finish_reason;
    }
}

pub struct Choice {
    options: OutputOptions,
    is_first: bool,
    text: Detokenizer,
    /// Held back until their text is released, since they would give away a stop string.
    log_probs: Vec<LogProbs>,
    parser: hermes::Parser,
    calls: usize,
    /// Trailing white space, which is content unless a tool call follows it.
    gap: String,
}

impl Choice {
    pub fn new(options: &OutputOptions) -> Self {
        Self {
            is_first: options.is_message,
            text: Detokenizer::new(options.stops.clone()),
            log_probs: Vec::new(),
            parser: hermes::Parser::new(options.in_reasoning),
            calls: 0,
            gap: String::new(),
            options: options.clone(),
        }
    }

    /// No token may follow a delta that has a finish reason.
    pub fn push(&mut self, token: &Token, tokenizer: &Tokenizer) -> Result<Delta> {
        let bytes = match token.finish {
            Some(Finish::StopToken) => Vec::new(),
            _ => self.read(token, tokenizer)?,
        };
        let text = self.text.push(&bytes, token.finish.is_some());
        let finish_reason = match token.finish {
            _ if self.text.has_stopped() => Some(FinishReason::Stop),
            Some(Finish::StopToken) => Some(FinishReason::Stop),
            Some(Finish::Length) => Some(FinishReason::Length),
            None => None,
        };
        let shown = if finish_reason.is_some() && !self.text.has_stopped() {
            self.log_probs.len()
        } else {
            (self.log_probs).partition_point(|entry| entry.offset < self.text.released())
        };
        let log_probs = self.log_probs.drain(..shown).collect();
        let mut delta = Delta { log_probs, finish_reason, ..Delta::default() };
        if self.options.max_calls == 0 {
            delta.content = text;
        } else {
            self.find_calls(&text, &mut delta);
        }
        Ok(delta)
    }

    /// Notes the token's log-probs, and returns what it adds to the text.
    fn read(&mut self, token: &Token, tokenizer: &Tokenizer) -> Result<Vec<u8>> {
        let is_first = std::mem::take(&mut self.is_first);
        let candidate = |&(id, log_prob): &(u32, f32)| {
            token_bytes(tokenizer, id, is_first).map(|bytes| TokenLogProb { bytes, log_prob })
        };
        let sampled = candidate(&(token.id, token.log_prob))?;
        // Some vocabularies mark the tags of calls and reasoning as special.
        let is_tag = hermes::TAGS.iter().any(|tag| tag.as_bytes() == sampled.bytes);
        let is_text = (is_tag && self.options.max_calls > 0) || !is_special(tokenizer, token.id)?;
        let bytes = if is_text { sampled.bytes.clone() } else { Vec::new() };
        if self.options.log_probs.is_some() {
            self.log_probs.push(LogProbs {
                offset: self.text.position_of(&bytes),
                sampled,
                alternatives: token.alternatives.iter().map(candidate).collect::<Result<_>>()?,
            });
        }
        Ok(bytes)
    }

    fn find_calls(&mut self, text: &str, delta: &mut Delta) {
        for part in self.parser.push(text, delta.finish_reason.is_some()) {
            match part {
                Part::Text(text) | Part::Malformed { text, .. } => {
                    let (words, gap) = text.split_at(text.trim_end().len());
                    if !words.is_empty() {
                        delta.content.extend([&std::mem::take(&mut self.gap)[..], words]);
                    }
                    self.gap += gap;
                }
                Part::Call(call) => {
                    self.gap.clear();
                    delta.calls.push((self.calls, call));
                    self.calls += 1;
                    if self.calls == self.options.max_calls {
                        delta.finish_reason = Some(FinishReason::ToolCalls);
                        return;
                    }
                }
            }
        }
        match (delta.finish_reason, self.calls) {
            (Some(_), 0) => delta.content += &self.gap,
            (Some(FinishReason::Stop), _) => delta.finish_reason = Some(FinishReason::ToolCalls),
            _ => {}
        }
    }
}
