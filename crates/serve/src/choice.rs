//! One response, from its tokens to its message and log-probs.

use std::sync::Arc;

use ferl_base::Result;
use ferl_data::Tokenizer;
use ferl_protocol::{Finish, Token};

use crate::detokenizer::Detokenizer;
use crate::message::{Message, MessageParser, ParseOptions};
use crate::token_bytes::{is_special, token_bytes};

/// How a request wants its tokens turned into a response.
#[derive(Clone)]
pub struct OutputOptions {
    pub stops: Arc<[String]>,
    /// Whether to report log-probs, and with how many alternatives.
    pub log_probs: Option<usize>,
    /// `None` if all of the text is content.
    pub parsing: Option<ParseOptions>,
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
    pub message: Message,
    pub log_probs: Vec<LogProbs>,
    pub finish_reason: Option<FinishReason>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.message.is_empty() && self.log_probs.is_empty() && self.finish_reason.is_none()
    }

    pub fn append(&mut self, next: Self) {
        self.message.append(&next.message);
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
    parser: Option<MessageParser>,
}

impl Choice {
    pub fn new(options: &OutputOptions) -> Self {
        Self {
            is_first: options.is_message,
            text: Detokenizer::new(options.stops.clone()),
            log_probs: Vec::new(),
            parser: options.parsing.as_ref().map(MessageParser::new),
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
        let Some(parser) = &mut self.parser else {
            delta.message.content = text;
            return Ok(delta);
        };
        let is_cut_off = |reason| reason == FinishReason::Length;
        let finish =
            finish_reason.map(|it| if is_cut_off(it) { Finish::Length } else { Finish::StopToken });
        delta.message = parser.push(&text, finish);
        if parser.is_full() || parser.has_calls() && finish == Some(Finish::StopToken) {
            delta.finish_reason = Some(FinishReason::ToolCalls);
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
        // Most vocabularies mark the markers of calls and reasoning as special.
        let is_marker = |parsing: &ParseOptions| {
            str::from_utf8(&sampled.bytes).is_ok_and(|token| parsing.format.needs_token(token))
        };
        let is_text = !is_special(tokenizer, token.id)?
            || self.options.parsing.as_ref().is_some_and(is_marker);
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
}
