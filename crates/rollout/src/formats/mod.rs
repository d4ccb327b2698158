//! How models write tool calls and reasoning.
//!
//! Each format is a row of `table`. One `parser` splits a response at that row's markers, and the
//! row's grammar (`json`, `elements` or `literal`) reads the calls out of each block.

mod detect;
mod elements;
mod host;
mod json;
mod literal;
mod parser;
mod reply;
mod table;
#[cfg(test)]
mod tests;
mod values;

use ferl_base::{Error, Result};
use ferl_data::Tokenizer;
use serde_json::{Map, Value};

pub use self::detect::{ChosenFormat, shows_results};
pub use self::host::{call_host_function, host_functions};
pub use self::parser::{Parser, Part};
pub(crate) use self::reply::ParsedReply;
use self::table::FORMATS;

/// How far back in a prompt to look for the marker that opens reasoning.
const GENERATION_PROMPT_TOKENS: usize = 256;
const THINK: (&str, &str) = ("<think>", "</think>");

#[derive(Debug, Clone, PartialEq)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
    /// The id, in the formats in which the model writes one. The call's result must repeat it.
    pub id: Option<String>,
}

/// The calls in one block, or why it has none, in words for the model.
type Calls = Result<Vec<ToolCall>, String>;

/// The markers and the grammar of one family of models.
#[derive(Debug)]
pub struct Format {
    /// verl's name, or else vLLM's.
    pub name: &'static str,
    /// Each of these opens a block of calls.
    opens: &'static [&'static str],
    closes: &'static [&'static str],
    /// Whether a block also ends where the next one opens, or where the model ends its turn.
    may_stay_open: bool,
    /// What a whole call ends with, if the grammar also reads one that stops short of it.
    call_end: &'static str,
    layout: Layout,
    quotes: Quotes,
    /// Reads the text between a block's markers, given the tools' schemas.
    grammar: fn(&str, &[Value]) -> Calls,
    /// The grammar's own markers, which a vocabulary may have as special tokens.
    inner: &'static [&'static str],
    /// Markers between blocks that mean nothing, such as those around a list of blocks.
    skipped: &'static [&'static str],
    /// The markers that open and close reasoning.
    reasoning: (&'static str, &'static str),
    /// Tokens that end a turn with calls, whether or not the model's configs declare them.
    stops: &'static [&'static str],
    /// What the template writes, in earlier turns, in place of the stop token that was sampled.
    rewritten_stop: Option<&'static str>,
    /// Whether the tool loop gives the template a reply's text as it is. Otherwise the template
    /// gets its content, reasoning and calls apart, and results that name their calls.
    is_verbatim: bool,
}

/// Where a block may begin, besides after an opening marker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Layout {
    Tagged,
    /// At a brace that begins the response, as in Llama 3.
    BareJson,
    /// gpt-oss's harmony: a response is a list of messages, and the header of each says whether it
    /// is a call, reasoning or text. The prompt has opened the first header.
    Harmony,
}

/// What encloses the text in a block, in which no marker counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Quotes {
    Json,
    Between(&'static str, &'static str),
}

impl ToolCall {
    fn new(name: &str, arguments: Map<String, Value>) -> Self {
        Self { name: name.to_owned(), arguments, id: None }
    }
}

impl Format {
    /// `subject` is the setting or option that gave the name.
    pub fn named(name: &str, subject: &str) -> Result<&'static Self> {
        FORMATS.iter().find(|format| format.name == name).ok_or_else(|| {
            let names = FORMATS.each_ref().map(|format| format.name).join(", ");
            Error::new(
                subject,
                format!("there is no format of tool calls named `{name}`"),
                format!("choose one of {names}"),
            )
        })
    }

    /// The format of a chat template that shows no other.
    pub fn hermes() -> &'static Self {
        &FORMATS[0]
    }

    /// The ids of the format's stop tokens, as far as the vocabulary has them.
    pub fn stop_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        self.stops.iter().filter_map(|stop| tokenizer.token_id(stop)).collect()
    }

    pub(crate) fn rewritten_stop_token(&self, tokenizer: &Tokenizer) -> Option<u32> {
        tokenizer.token_id(self.rewritten_stop?)
    }

    /// Whether reasoning is in `<think>` tags, which prompts ask for and programs read as text.
    pub fn has_think_tags(&self) -> bool {
        self.reasoning == THINK
    }

    /// Whether the parser must be given this special token, as it is all or part of a marker.
    pub fn needs_token(&self, token: &str) -> bool {
        self.markers().any(|marker| marker.contains(token))
    }

    /// Whether the response to `prompt` begins as reasoning, because the template has opened it.
    pub fn opens_reasoning(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> Result<bool> {
        let (open, close) = self.reasoning;
        let tail = &prompt[prompt.len().saturating_sub(GENERATION_PROMPT_TOKENS)..];
        let spelling = tokenizer.decode(tail, false)?;
        let last = spelling.rsplit_once(open).filter(|(_, thought)| !thought.contains(close));
        let Some((before, thought)) = last else {
            return Ok(false);
        };
        // A template may also write the first words. A tag that a message only mentions is in the
        // middle of a line, or is followed by the special token that ends the message.
        let begins_turn = before.ends_with(['\n', '>', ']']) || self.layout == Layout::Harmony;
        Ok(thought.trim().is_empty()
            || (begins_turn && tokenizer.decode(tail, true)?.ends_with(thought)))
    }

    fn markers(&self) -> impl Iterator<Item = &'static str> {
        let quotes = match self.quotes {
            Quotes::Json => None,
            Quotes::Between(open, close) => Some([open, close]),
        };
        let listed = [self.opens, self.closes, self.inner, self.skipped].into_iter().flatten();
        let (think, end_think) = self.reasoning;
        listed.copied().chain([think, end_think]).chain(quotes.into_iter().flatten())
    }
}
