//! Splits a response into text, reasoning and calls, as it arrives.

use std::sync::Arc;

use ferl_protocol::Finish;
use serde_json::Value;

use super::json::{HARMONY_BODY, harmony_recipient, resembles_call};
use super::{Format, Layout, Quotes, ToolCall};

/// How many blocks of a response may be read twice. Later ones are read once, as if they had no
/// quotes, which keeps the work linear.
pub(super) const MAX_REREADS: usize = 8;

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Text(String),
    Reasoning(String),
    /// A marker that opens or closes reasoning.
    ReasoningTag(String),
    Call(ToolCall),
    /// A block that holds no call. `text` is all of it, with its markers.
    Malformed {
        text: String,
        cause: String,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Text,
    Reasoning,
    /// In the header of one of harmony's messages.
    Header,
    /// In a block, and outside its quotes.
    Block,
    Quoted,
    /// After a backslash in a JSON string.
    Escaped,
    /// In a block whose quotes do not pair up, so that it ends at its first closing marker.
    Broken,
}

/// Gives the same parts however the text is cut, but for where text and reasoning are divided.
/// Reasoning holds no calls, and a marker inside a call's string is part of that string.
#[derive(Debug)]
pub struct Parser {
    format: &'static Format,
    markers: Vec<&'static str>,
    /// The tools' schemas. With `None`, a call is only text.
    tools: Option<Arc<[Value]>>,
    state: State,
    /// Whether all text so far, besides reasoning, is white space.
    is_blank: bool,
    rereads: usize,
    /// An open block or header, or what may be the start of a marker.
    held: String,
    /// The byte of `held` at which the next part begins.
    start: usize,
    /// The length of the marker that opened the block.
    opening: usize,
    /// The next byte of `held` to read.
    at: usize,
    parts: Vec<Part>,
}

impl Parser {
    /// `in_reasoning` is what [`Format::opens_reasoning`] says of the prompt.
    pub fn new(format: &'static Format, tools: Option<Arc<[Value]>>, in_reasoning: bool) -> Self {
        let state = match format.layout {
            _ if in_reasoning => State::Reasoning,
            Layout::Harmony => State::Header,
            _ => State::Text,
        };
        let (held, parts, markers) = (String::new(), Vec::new(), format.markers().collect());
        let (rereads, start, opening, at) = (0, 0, 0, 0);
        Self {
            format,
            markers,
            tools,
            state,
            is_blank: true,
            rereads,
            held,
            start,
            opening,
            at,
            parts,
        }
    }

    /// Returns the parts that are now certain. `finish` comes with the last text, which leaves
    /// out the stop token, and makes all parts certain.
    pub fn push(&mut self, text: &str, finish: Option<Finish>) -> Vec<Part> {
        self.held += text;
        while self.step(finish) {}
        self.release();
        self.held.drain(..self.start);
        (self.start, self.at) = (0, self.at - self.start);
        std::mem::take(&mut self.parts)
    }

    /// The number of steps that it takes to read a whole response.
    #[cfg(test)]
    pub(super) fn count_steps(mut self, text: &str) -> usize {
        self.held += text;
        (0..).take_while(|_| self.step(Some(Finish::StopToken))).count()
    }

    /// Reads one byte or marker, or ends a part. False if it needs more text.
    fn step(&mut self, finish: Option<Finish>) -> bool {
        let rest = self.rest();
        let is_cut =
            |marker: &&str| rest.len() < marker.len() && marker.as_bytes().starts_with(rest);
        if finish.is_none() && self.markers.iter().any(is_cut) {
            return false;
        }
        match (self.state, rest.first().copied()) {
            (State::Text | State::Reasoning, None) => return false,
            (State::Header, None) => self.end_in_header(),
            (_, None) => self.end_block(None, finish == Some(Finish::Length)),
            (State::Text, Some(byte)) => self.step_in_text(byte),
            (State::Reasoning, _) => match self.marker(&[self.format.reasoning.1]) {
                Some(length) => self.pass_reasoning_tag(length, State::Text),
                None => self.at += 1,
            },
            (State::Header, _) => self.step_in_header(),
            (State::Block | State::Broken, _) => self.step_in_block(),
            (State::Quoted | State::Escaped, Some(byte)) => self.step_in_quotes(byte),
        }
        true
    }

    fn step_in_text(&mut self, byte: u8) {
        let Format { opens, skipped, reasoning, layout, .. } = *self.format;
        let finds_calls = self.tools.is_some();
        let is_bare = layout == Layout::BareJson && self.is_blank && byte == b'{';
        let opening = self.marker(opens).or(is_bare.then_some(0));
        if let Some(length) = self.marker(&[reasoning.0]) {
            self.pass_reasoning_tag(length, State::Reasoning);
        } else if let Some(length) = opening.filter(|_| finds_calls || layout == Layout::Harmony) {
            self.release();
            (self.opening, self.is_blank) = (length, false);
            self.at += length;
            self.state = if layout == Layout::Harmony { State::Header } else { self.new_block() };
        } else if let Some(length) = self.marker(skipped) {
            self.release();
            self.at += length;
            self.start = self.at;
        } else {
            self.is_blank &= byte.is_ascii_whitespace();
            self.at += 1;
        }
    }

    /// A message with a recipient is a call. Of the others, only the final channel is for the user.
    fn step_in_header(&mut self) {
        let Some(length) = self.marker(&[HARMONY_BODY]) else {
            self.at += 1;
            return;
        };
        let header = &self.held[self.start..self.at];
        self.at += length;
        if harmony_recipient(header).is_some() && self.tools.is_some() {
            self.state = self.new_block();
        } else if header.contains("analysis") || header.contains("commentary") {
            let tag = self.take();
            self.parts.push(Part::ReasoningTag(tag));
            self.state = State::Reasoning;
        } else {
            (self.start, self.state) = (self.at, State::Text);
        }
    }

    /// A response with no marker at all continues a message that the prompt began.
    fn end_in_header(&mut self) {
        let header = &self.held[self.start..self.at];
        self.state = State::Text;
        if harmony_recipient(header).is_some() && self.tools.is_some() {
            self.state = State::Broken;
        } else if header.contains("<|") {
            self.start = self.at;
        }
    }

    fn step_in_block(&mut self) {
        let Format { opens, closes, may_stay_open, reasoning, .. } = *self.format;
        // The first of harmony's messages has no opening marker, and may begin with a channel.
        let is_inside = self.at > self.start;
        let quote = self.marker(&[self.quotes().0]).filter(|_| self.state == State::Block);
        if let Some(length) = self.marker(closes) {
            self.end_block(Some(length), false);
        } else if is_inside
            && (self.marker(&[reasoning.0]).is_some()
                || may_stay_open && self.marker(opens).is_some())
        {
            self.end_block(None, false);
        } else if let Some(length) = quote {
            self.at += length;
            self.state = State::Quoted;
        } else {
            self.at += 1;
        }
    }

    fn step_in_quotes(&mut self, byte: u8) {
        let (state, length) = match (self.state, self.marker(&[self.quotes().1])) {
            (State::Escaped, _) => (State::Quoted, 1),
            (_, Some(length)) => (State::Block, length),
            _ if byte == b'\\' && self.format.quotes == Quotes::Json => (State::Escaped, 1),
            _ => (State::Quoted, 1),
        };
        self.state = state;
        self.at += length;
    }

    /// `closing` is the length of the closing marker, if there is one.
    fn end_block(&mut self, closing: Option<usize>, is_cut_off: bool) {
        let Format { opens, closes, may_stay_open, grammar, layout, reasoning, .. } = *self.format;
        let block = &self.held[self.start + self.opening..self.at];
        let calls = match closing {
            None if !may_stay_open => Err(format!("it has no {}", closes[0])),
            None if is_cut_off => Err("it was cut off".to_owned()),
            _ => grammar(block, self.tools.as_deref().unwrap_or_default()),
        };
        // A stray quote may have made a string of the block's end, or of the next one's start.
        let holds = |markers: &[&str]| markers.iter().any(|marker| block.contains(marker));
        let has_overrun =
            holds(opens) || closing.is_none() && (holds(closes) || holds(&[reasoning.0]));
        let is_sound = calls.is_ok() && self.state == State::Block;
        // Read again, a value that was cut off would pass for one that the model left open.
        let may_reread = self.state != State::Broken && !(is_cut_off && may_stay_open);
        if has_overrun && !is_sound && may_reread {
            self.rereads += 1;
            (self.at, self.state) = (self.start + self.opening, State::Broken);
            return;
        }
        let is_answer = layout == Layout::BareJson && self.opening == 0 && !resembles_call(block);
        if is_answer {
            // It is text after all, and may be followed by a call that has a marker.
            (self.at, self.state) = (self.start + 1, State::Text);
            return;
        }
        self.at += closing.unwrap_or(0);
        let text = self.take();
        match calls {
            Ok(calls) => self.parts.extend(calls.into_iter().map(Part::Call)),
            Err(cause) => self.parts.push(Part::Malformed { text, cause }),
        }
        self.state = State::Text;
    }

    fn new_block(&self) -> State {
        if self.rereads < MAX_REREADS { State::Block } else { State::Broken }
    }

    fn quotes(&self) -> (&'static str, &'static str) {
        match self.format.quotes {
            Quotes::Json => ("\"", "\""),
            Quotes::Between(open, close) => (open, close),
        }
    }

    /// The length of the one of `markers` that comes next.
    fn marker(&self, markers: &[&str]) -> Option<usize> {
        let next = markers.iter().find(|marker| self.rest().starts_with(marker.as_bytes()));
        next.map(|marker| marker.len())
    }

    fn rest(&self) -> &[u8] {
        &self.held.as_bytes()[self.at..]
    }

    fn pass_reasoning_tag(&mut self, length: usize, next: State) {
        self.release();
        self.at += length;
        let tag = self.take();
        self.parts.push(Part::ReasoningTag(tag));
        self.state = next;
    }

    /// Gives out the text or reasoning that has been read.
    fn release(&mut self) {
        let part = match self.state {
            State::Text if self.at > self.start => Part::Text(self.take()),
            State::Reasoning if self.at > self.start => Part::Reasoning(self.take()),
            _ => return,
        };
        self.parts.push(part);
    }

    fn take(&mut self) -> String {
        let start = std::mem::replace(&mut self.start, self.at);
        self.held[start..self.at].to_owned()
    }
}
