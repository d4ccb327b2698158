//! The turn suffix: what a chat template writes after one of the assistant's messages.
//!
//! To render the whole conversation at every turn takes time that grows with the square of the
//! turns. Most templates give the same suffix for an excerpt: the opening and the last turns. One
//! that does not, because it numbers the turns for example, gets the whole conversation.

use ferl_base::Result;
use serde_json::{Value, json};

use crate::message::{calls, content, has_items, is_assistant, message, probe_call, reasoning};
use crate::tokenizer::{ProbedCalls, Token, probe_absent_from, unescape};
use crate::{Conversation, Speakers, Tokenizer};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TurnSuffix {
    /// The tokens from the end of the reply's words or calls through the generation prompt. `None` if the
    /// template leaves the reply out.
    pub ids: Option<Vec<u32>>,
    /// Whether the reply or its prompt is now shown otherwise, as when reasoning is dropped.
    /// Trimming does not count.
    pub rewrites: bool,
}

/// The tokens that end a turn of the model's.
#[derive(Debug, Clone, Copy, Default)]
pub struct Endings<'a> {
    pub ids: &'a [u32],
    /// Whether the reply ends with one of them, which then stands in for the template's.
    pub is_sampled: bool,
}

/// How a conversation has the results of tools.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Results {
    None,
    AfterText,
    AfterCalls,
}

impl Tokenizer {
    /// What follows the assistant's message number `reply`, from 0.
    pub fn turn_suffix(
        &self,
        conversation: Conversation,
        reply: usize,
        endings: Endings,
    ) -> Result<TurnSuffix> {
        let has_variables = conversation.variables.is_some_and(|variables| !variables.is_empty());
        let recent = &conversation.messages[reply.saturating_sub(1)..];
        let results = match recent.iter().any(|message| message["role"] == "tool") {
            false => Results::None,
            true if calls(&conversation.messages[reply]).is_empty() => Results::AfterText,
            true => Results::AfterCalls,
        };
        let numbers_items = recent.iter().any(has_items) && self.numbers_items();
        let allows_excerpts = !has_variables
            && !numbers_items
            && self.allows_excerpts(!conversation.tools.is_empty(), results);
        // A template that checks the order of the roles may refuse an excerpt and accept the whole.
        let short = allows_excerpts.then(|| self.suffix_in_excerpt(conversation, reply, endings));
        short.and_then(Result::ok).map_or_else(|| self.suffix_in(conversation, reply, endings), Ok)
    }

    pub(crate) fn suffix_in(
        &self,
        conversation: Conversation,
        reply: usize,
        endings: Endings,
    ) -> Result<TurnSuffix> {
        let messages = conversation.messages;
        let before = self.render_prompt(conversation.with(&messages[..reply]))?.0;
        let now = self.render_prompt(conversation)?.0;
        let rewrites = !continues(&unescape(&now), &unescape(&before), &messages[reply]);
        let probe = probe_absent_from(&now);
        let ids = match self.suffix_of_calls(conversation, reply, &probe, endings)? {
            None => self.suffix_of_words(conversation, reply, &probe, endings)?,
            ids => ids,
        };
        Ok(TurnSuffix { ids, rewrites })
    }

    fn suffix_of_words(
        &self,
        conversation: Conversation,
        reply: usize,
        probe: &str,
        endings: Endings,
    ) -> Result<Option<Vec<u32>>> {
        let mut probed = conversation.messages.to_vec();
        probed[reply] = message("assistant", probe);
        let text = self.render_prompt(conversation.with(&probed))?.0;
        let Some((_, after)) = text.split_once(probe) else {
            return Ok(None);
        };
        let tokens = self.encode_as_continuation(after)?;
        let first_word = tokens.iter().position(|(_, span)| {
            after.get(span.clone()).is_none_or(|piece| !piece.trim().is_empty())
        });
        let closing = first_word
            .filter(|&index| endings.is_sampled && endings.ids.contains(&tokens[index].0));
        Ok(Some(tokens[closing.map_or(0, |index| index + 1)..].iter().map(|(id, _)| *id).collect()))
    }

    /// Many templates show a result only after its call, and close a call with another token than
    /// words. The suffix begins at the ending that follows the calls, if there is one.
    fn suffix_of_calls(
        &self,
        conversation: Conversation,
        reply: usize,
        probe: &str,
        endings: Endings,
    ) -> Result<Option<Vec<u32>>> {
        let Some(ProbedCalls { after, closing, .. }) =
            self.probe_calls(conversation, reply, probe, true)
        else {
            return Ok(None);
        };
        let tokens = self.encode_as_continuation(&after)?;
        // GLM's turn has no end of its own: the model samples the token that opens the results.
        let mut own = tokens.iter().take_while(|(_, span)| span.start <= closing);
        let start = match own.position(|(id, _)| endings.ids.contains(id)) {
            Some(ending) => ending + usize::from(endings.is_sampled),
            None if self.results_need_calls() => {
                tokens.partition_point(|(_, span)| span.end <= closing)
            }
            None => return Ok(None),
        };
        Ok(Some(tokens[start..].iter().map(|(id, _)| *id).collect()))
    }

    /// Llama 2's tokenizer puts a space before the start of a text, so `escaped` is given a word
    /// to follow, unless the two would share a token.
    fn encode_as_continuation(&self, escaped: &str) -> Result<Vec<Token>> {
        const WORD: &str = "a";
        let word = self.encode_with_spans(WORD).unwrap_or_default();
        let both = self.encode_with_spans(&format!("{WORD}{escaped}")).unwrap_or_default();
        match both.strip_prefix(&word[..]).filter(|_| !word.is_empty()) {
            Some(rest) => {
                let shift = |at: usize| at.saturating_sub(WORD.len());
                Ok(rest
                    .iter()
                    .map(|(id, span)| (*id, shift(span.start)..shift(span.end)))
                    .collect())
            }
            None => self.encode_with_spans(escaped),
        }
    }

    /// The suffix, from an excerpt: the messages before the assistant's first, and those from its
    /// previous one on. A new user message may make the template rewrite everything since the
    /// user's previous one, so the excerpt then reaches back beyond that.
    fn suffix_in_excerpt(
        &self,
        conversation: Conversation,
        reply: usize,
        endings: Endings,
    ) -> Result<TurnSuffix> {
        let messages = conversation.messages;
        let is_user = |message: &Value| message["role"] == "user";
        let mut needed = reply;
        if messages[reply..].iter().any(is_user) {
            needed = messages[..reply].iter().rposition(is_user).unwrap_or(0);
        }
        let opening = messages[..reply].iter().position(is_assistant).unwrap_or(reply);
        let resumed = messages[..needed].iter().rposition(is_assistant).unwrap_or(opening);
        let excerpt = [&messages[..opening], &messages[resumed..]].concat();

        let moved = |index: usize| index.min(opening) + index.saturating_sub(resumed);
        let speakers = match conversation.speakers {
            Speakers::Episode { from_dataset } => {
                Speakers::Episode { from_dataset: moved(from_dataset) }
            }
            Speakers::Client => Speakers::Client,
        };
        let conversation = Conversation { speakers, ..conversation.with(&excerpt) };
        self.suffix_in(conversation, moved(reply), endings)
    }

    /// Whether an excerpt gives the whole conversation's suffix. The template is tried once on a
    /// long conversation, with a system message and without.
    fn allows_excerpts(&self, has_tools: bool, results: Results) -> bool {
        const TURNS: usize = 64;
        const MIXED: [&str; 8] = ["tool", "user", "user", "user", "tool", "tool", "tool", "user"];
        let roles: &[&str] = if results != Results::None { &MIXED } else { &["user", "user"] };
        *self.allows_excerpts[usize::from(has_tools)][results as usize].get_or_init(|| {
            let parameters = json!({"type": "object", "properties": {}, "required": []});
            let function = json!({"name": "f", "description": "F.", "parameters": parameters});
            let tool = json!({"type": "function", "function": function});
            let tools = Vec::from_iter(has_tools.then_some(tool));
            let agrees = |opening: &[&str]| {
                let mut messages = Vec::from_iter(opening.iter().map(|role| message(role, role)));
                roles.iter().cycle().take(TURNS).enumerate().all(|(turn, role)| {
                    let reply = messages.len();
                    let mut said = message("assistant", &format!("<think>t{turn}</think>a{turn}"));
                    let mut answer = message(role, &format!("{role} {turn}"));
                    if results == Results::AfterCalls && *role == "tool" {
                        said["tool_calls"] = probe_call(json!({}))["tool_calls"].take();
                        answer["tool_call_id"] = said["tool_calls"][0]["id"].clone();
                    }
                    messages.extend([said, answer]);
                    if turn + roles.len() < TURNS {
                        return true;
                    }
                    let conversation = Conversation::new(&messages, &tools, Speakers::Client);
                    let whole = self.suffix_in(conversation, reply, Endings::default()).ok();
                    let short =
                        self.suffix_in_excerpt(conversation, reply, Endings::default()).ok();
                    whole.zip(short).is_none_or(|(whole, short)| whole == short)
                })
            };
            agrees(&["user"]) && agrees(&["system", "user"])
        })
    }
}

/// Whether `text` begins with `prompt` and then `reply`, if white space is ignored. Markers may
/// stand around reasoning that has a field of its own.
fn continues(text: &str, prompt: &str, reply: &Value) -> bool {
    let visible = |text: &str| String::from_iter(text.split_whitespace());
    let (text, words) = (visible(text), visible(content(reply)));
    text.strip_prefix(&visible(prompt)).is_some_and(|rest| match reasoning(reply) {
        Some(thought) => {
            rest.split_once(&visible(thought)).is_some_and(|(_, rest)| rest.contains(&words))
        }
        None => rest.starts_with(&words),
    })
}
