//! Finds the assistant's turns in a rendered conversation.
//!
//! Rendering turn by turn goes wrong for templates that treat earlier turns differently from
//! the last. So the conversation is always rendered whole, and once more with a probe in place of
//! each assistant message. What lies between the probes is not the assistant's, and is looked up
//! in the real text. Only if that is ambiguous does each message get a render of its own.

use std::ops::Range;

use ferl_base::Result;
use serde_json::Value;

use crate::conversation::Chat;
use crate::message::{calls, content, is_assistant, message, reasoning};
use crate::tokenizer::{ProbedCalls, common_prefix, probe_absent_from, unescape};

pub(crate) struct Turn<'a> {
    /// The message's place in the conversation, from 1.
    pub number: usize,
    pub message: &'a Value,
    /// The bytes that the model would generate: from after the header through the end marker.
    pub span: Range<usize>,
}

impl Turn<'_> {
    /// Whether the render holds all of the message's reasoning and content.
    pub fn is_whole(&self, text: &str) -> bool {
        let pieces = content(self.message).split("<think>").flat_map(|part| part.split("</think>"));
        let shown = unescape(&text[self.span.clone()]);
        pieces.chain(reasoning(self.message)).all(|piece| shown.contains(piece.trim()))
    }
}

/// `text` is the render of `messages`, which came from `column`.
pub(crate) fn assistant_turns<'a>(
    chat: &Chat,
    column: &str,
    messages: &'a [Value],
    text: &str,
) -> Result<Vec<Turn<'a>>> {
    let frame = Frame::of(chat, text)?;
    let indices =
        Vec::from_iter((0..messages.len()).filter(|&index| is_assistant(&messages[index])));
    let render_probed = |index: usize| {
        let mut probed = messages.to_vec();
        probed[index] = message("assistant", &frame.probe);
        chat.render_closed(&probed).map(|rendered| rendered.0)
    };
    let all_probed = frame.probe_all(chat, messages, &indices);
    let at_once = all_probed.and_then(|probed| frame.locate_all(text, &probed));
    let mut spans = at_once.filter(|spans| spans.len() == indices.len()).unwrap_or_default();
    for &index in &indices[spans.len()..] {
        let floor = spans.last().map_or(0, |span| span.end);
        let number = index + 1;
        let span = match needs_its_calls(chat, &messages[index]) {
            true => frame.locate_calls(chat, messages, index, text, floor),
            false => frame.locate(text, &render_probed(index)?, floor),
        };
        spans.push(span.ok_or_else(|| {
            chat.record.error(
                column,
                format!("has an assistant message (number {number}) that cannot be found in the chat template's output"),
                "set model.custom_chat_template to one that prints each message once, in order",
            )
        })?);
    }
    let turn =
        |(index, span): (usize, _)| Turn { number: index + 1, message: &messages[index], span };
    Ok(indices.into_iter().zip(spans).map(turn).collect())
}

/// Whether words in place of the message would hide the results that follow it.
fn needs_its_calls(chat: &Chat, message: &Value) -> bool {
    !calls(message).is_empty() && chat.tokenizer.results_need_calls()
}

/// What a template writes around an assistant's words.
struct Frame {
    /// A question, through the generation prompt.
    prompt: String,
    /// The generation prompt, such as `<|im_start|>assistant\n`.
    header: String,
    /// Up to and including the end marker, such as `<|im_end|>`.
    closing: String,
    probe: String,
}

impl Frame {
    fn of(chat: &Chat, text: &str) -> Result<Self> {
        let question = [message("user", "?")];
        let (closed, prompt) = (chat.render_closed(&question)?.0, chat.render_prompt(&question)?.0);
        let closing = chat.tokenizer.closing(chat.conversation(&[]));
        Ok(Self {
            header: prompt[common_prefix(&closed, &prompt)..].to_owned(),
            prompt,
            closing: closing.map_err(|error| chat.record.blame(error))?.text,
            probe: probe_absent_from(text),
        })
    }

    /// The render with one probe in place of each message at `indices`. Calls that must stay are
    /// rendered with probes for arguments, and then cut out.
    fn probe_all(&self, chat: &Chat, messages: &[Value], indices: &[usize]) -> Option<String> {
        let mut probed = messages.to_vec();
        for &index in indices {
            probed[index] = match needs_its_calls(chat, &messages[index]) {
                true => chat.tokenizer.with_probed_calls(&messages[index], &self.probe)?,
                false => message("assistant", &self.probe),
            };
        }
        let text = chat.render_closed(&probed).ok()?.0;
        let (mut gaps, mut rest) = (Vec::new(), text.as_str());
        for &index in indices {
            let turn = self.spell(chat, &probed[index])?;
            let lead = turn.split_once(&self.probe)?.0;
            let gap = rest.split_once(&self.probe)?.0.strip_suffix(lead)?;
            rest = &rest[gap.len()..];
            rest = &rest[rest[..common_prefix(rest, &turn)].trim_end().len()..];
            gaps.push(gap);
        }
        gaps.push(rest);
        Some(gaps.join(&self.probe))
    }

    /// The words of `reply`, or all that the template has the model write to make its calls.
    fn spell(&self, chat: &Chat, reply: &Value) -> Option<String> {
        if calls(reply).is_empty() {
            return Some(content(reply).to_owned());
        }
        let closed = chat.render_closed(&[message("user", "?"), reply.clone()]).ok()?.0;
        Some(closed[common_prefix(&self.prompt, &closed)..].to_owned())
    }

    /// The bytes of `text` that stand where `probed` has probes, if they can lie in only one way.
    fn locate_all(&self, text: &str, probed: &str) -> Option<Vec<Range<usize>>> {
        let gaps = Vec::from_iter(probed.split(&self.probe));
        let [first, middle @ .., last] = &gaps[..] else { return None };
        let middle = middle.iter().map(|gap| self.through_header(self.after_closing(gap)));
        let mut start = text.len() - text.strip_prefix(self.through_header(first))?.len();
        let end = text.strip_suffix(self.after_closing(last))?.len();

        let mut spans = Vec::new();
        for gap in middle.clone() {
            let length = text.get(start..end)?.find(gap)?;
            spans.push(start..start + length);
            start += length + gap.len();
        }
        // The earliest place of each gap must also be its latest.
        let mut limit = end;
        for (gap, before) in middle.rev().zip(spans.iter().rev()) {
            limit = text[..limit].rfind(gap).filter(|&at| at == before.end)?;
        }
        spans.push(start..end);
        (start <= end).then_some(spans)
    }

    /// The bytes of `text`, at or after `floor`, that belong to the message that `probed` lacks.
    fn locate(&self, text: &str, probed: &str, floor: usize) -> Option<Range<usize>> {
        let (before, after) = probed.split_once(&self.probe)?;
        let header_end = floor + self.through_header(before.get(floor..)?).len();
        let start = header_end.min(common_prefix(text, before));
        let end = text.strip_suffix(self.after_closing(after))?.len();
        (floor <= start && start <= end && !after.contains(&self.probe)).then_some(start..end)
    }

    /// The same for message number `index`, whose calls must stay for their results to be shown.
    fn locate_calls(
        &self,
        chat: &Chat,
        messages: &[Value],
        index: usize,
        text: &str,
        floor: usize,
    ) -> Option<Range<usize>> {
        let ProbedCalls { before, after, closing } =
            chat.tokenizer.probe_calls(chat.conversation(messages), index, &self.probe, false)?;
        let end = text.strip_suffix(&after[after[..closing].trim_end().len()..])?.len();
        let start = if !self.header.is_empty() && before.get(floor..)?.contains(&self.header) {
            common_prefix(text, self.through_header(&before))
        } else {
            // The generation prompt may go on to open reasoning that the message lacks.
            let earlier = &messages[..index];
            let start = common_prefix(text, &chat.render_prompt(earlier).ok()?.0);
            text.starts_with(chat.render_closed(earlier).ok()?.0.trim_end()).then_some(start)?
        };
        (floor <= start && start <= end).then_some(start..end)
    }

    /// What the template adds after the header, such as an empty reasoning block, is learned.
    fn through_header<'t>(&self, before: &'t str) -> &'t str {
        before.rfind(&self.header).map_or(before, |at| &before[..at + self.header.len()])
    }

    /// A template may close its last turn with more lines than the others.
    fn after_closing<'t>(&self, after: &'t str) -> &'t str {
        let mut closings = [self.closing.as_str()].into_iter().chain(self.closing.lines().take(1));
        closings.find_map(|closing| after.strip_prefix(closing)).unwrap_or(after)
    }
}
