//! One response, from its tokens to its content, tool calls and log-probs.

use std::sync::Arc;

use ferl_base::Result;
use ferl_data::Tokenizer;
use ferl_protocol::{Finish, Token};
use ferl_rollout::hermes::{self, Part, ToolCall};

use crate::spelling::{is_special, spell};
use crate::text::Text;

/// How a request wants its responses read.
#[derive(Clone)]
pub struct Reading {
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
pub enum Ending {
    Stop,
    Length,
    ToolCalls,
}

pub struct Candidate {
    pub bytes: Vec<u8>,
    pub log_prob: f32,
}

pub struct Position {
    /// The character of the response in which the token begins.
    pub offset: usize,
    pub drawn: Candidate,
    pub alternatives: Vec<Candidate>,
}

/// An addition to a response. A whole response is the sum of its deltas.
#[derive(Default)]
pub struct Delta {
    pub content: String,
    /// Each with its number in the response.
    pub calls: Vec<(usize, ToolCall)>,
    pub positions: Vec<Position>,
    pub ending: Option<Ending>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.content.is_empty()
            && self.calls.is_empty()
            && self.positions.is_empty()
            && self.ending.is_none()
    }

    pub fn append(&mut self, next: Self) {
        self.content += &next.content;
        self.calls.extend(next.calls);
        self.positions.extend(next.positions);
        self.ending = next.ending;
    }
}

pub struct Choice {
    reading: Reading,
    is_first: bool,
    text: Text,
    /// They wait for their text, or they would give away a stop string.
    positions: Vec<Position>,
    parser: hermes::Parser,
    calls: usize,
    /// White space, which is content unless it only sets off a call.
    gap: String,
}

impl Choice {
    pub fn new(reading: &Reading) -> Self {
        Self {
            is_first: reading.is_message,
            text: Text::new(reading.stops.clone()),
            positions: Vec::new(),
            parser: hermes::Parser::new(reading.in_reasoning),
            calls: 0,
            gap: String::new(),
            reading: reading.clone(),
        }
    }

    /// No token may follow a delta that has an ending.
    pub fn push(&mut self, token: &Token, tokenizer: &Tokenizer) -> Result<Delta> {
        let bytes = match token.finish {
            Some(Finish::StopToken) => Vec::new(),
            _ => self.read(token, tokenizer)?,
        };
        let text = self.text.push(&bytes, token.finish.is_some());
        let ending = match token.finish {
            _ if self.text.has_stopped() => Some(Ending::Stop),
            Some(Finish::StopToken) => Some(Ending::Stop),
            Some(Finish::Length) => Some(Ending::Length),
            None => None,
        };
        let shown = if ending.is_some() && !self.text.has_stopped() {
            self.positions.len()
        } else {
            (self.positions).partition_point(|position| position.offset < self.text.released())
        };
        let mut delta = Delta {
            positions: self.positions.drain(..shown).collect(),
            ending,
            ..Delta::default()
        };
        if self.reading.max_calls == 0 {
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
            spell(tokenizer, id, is_first).map(|bytes| Candidate { bytes, log_prob })
        };
        let drawn = candidate(&(token.id, token.log_prob))?;
        // Some vocabularies mark the tags of calls and reasoning as special.
        let is_tag = hermes::TAGS.iter().any(|tag| tag.as_bytes() == drawn.bytes);
        let is_text = (is_tag && self.reading.max_calls > 0) || !is_special(tokenizer, token.id)?;
        let bytes = if is_text { drawn.bytes.clone() } else { Vec::new() };
        if self.reading.log_probs.is_some() {
            self.positions.push(Position {
                offset: self.text.position_of(&bytes),
                drawn,
                alternatives: token.alternatives.iter().map(candidate).collect::<Result<_>>()?,
            });
        }
        Ok(bytes)
    }

    fn find_calls(&mut self, text: &str, delta: &mut Delta) {
        for part in self.parser.push(text, delta.ending.is_some()) {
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
                    if self.calls == self.reading.max_calls {
                        delta.ending = Some(Ending::ToolCalls);
                        return;
                    }
                }
            }
        }
        match (delta.ending, self.calls) {
            (Some(_), 0) => delta.content += &self.gap,
            (Some(Ending::Stop), _) => delta.ending = Some(Ending::ToolCalls),
            _ => {}
        }
    }
}
