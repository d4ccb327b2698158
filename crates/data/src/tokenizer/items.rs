//! Images and videos in a conversation: from a message's parts to visual ids.
//!
//! A template writes one placeholder for each item. The render keeps it, inside a mark that names
//! the item. Only when the text is encoded does the processor's text for the item replace the mark.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ferl_base::{Error, Result, count};
use ferl_media::{Digest, Layout, MediaStore, Modality, no_audio};
use serde_json::{Value, json};

use super::Tokenizer;
use super::chat::{Conversation, PROBE, Rendered, Speakers, Token};
use super::escape::{mark, marks};
use crate::message::{is_assistant, is_audio, message, modality_of, parts, text_part};

const ROLES: [&str; 4] = ["user", "system", "assistant", "tool"];

/// What has been found out about a template. Each fact is examined at its first use.
#[derive(Default)]
pub(super) struct PartFacts {
    /// For each of [`ROLES`].
    needs_parts: [OnceLock<bool>; ROLES.len()],
    numbers_items: OnceLock<bool>,
}

/// The items of one modality in a conversation, in order.
pub(super) struct Items<'a> {
    modality: Modality,
    /// What the template writes for each.
    pub placeholder: &'a str,
    digests: Vec<Digest>,
}

/// An item's layout, and the first of its visual ids.
type Placed = (Layout, u32);

/// The bytes that an item takes in a render, and in the text in which it is expanded.
struct Expansion {
    marked: Range<usize>,
    expanded: Range<usize>,
    placed: Placed,
}

impl Tokenizer {
    /// The store, if the model reads this modality.
    pub fn media_for(&self, modality: Modality) -> Result<&Arc<MediaStore>> {
        self.placeholder(modality).and_then(|_| self.media())
    }

    /// The tokens of a render whose items are not in the store. Their visual ids are only counted.
    pub(crate) fn encode_measured(
        &self,
        rendered: &Rendered,
        layouts: &HashMap<Digest, Layout>,
    ) -> Result<Vec<Token>> {
        let place = |digest| {
            let layout = layouts.get(&digest).ok_or_else(lost)?;
            Ok((layout.clone(), u32::MAX - layout.visual_tokens()))
        };
        Ok(self.begin(self.encode_items(&rendered.0, place)?))
    }

    /// Each id with the bytes that it stands for. All tokens of an item have the bytes of its mark.
    /// `escaped` is all or part of a [`Rendered`].
    pub(crate) fn encode_with_spans(&self, escaped: &str) -> Result<Vec<Token>> {
        self.encode_items(escaped, |digest| {
            let lease = self.media()?.get(digest).ok_or_else(lost)?;
            Ok((lease.layout.clone(), lease.ids.start))
        })
    }

    /// Whether the template writes an item otherwise after other items, as in `Picture 2: `.
    pub(crate) fn numbers_items(&self) -> bool {
        let numbers = |modality: Modality| {
            let part = modality.part("0".parse().expect("a digest"));
            let shown = json!({"role": "user", "content": [part]});
            let last_turn = |first: &Value| {
                let messages = [first.clone(), message("assistant", PROBE), shown.clone()];
                let text = self.render(&messages, &[], true).ok()?;
                Some(text.split_once(PROBE)?.1.to_owned())
            };
            last_turn(&shown) != last_turn(&message("user", "?"))
        };
        *self.part_facts.numbers_items.get_or_init(|| Modality::ALL.into_iter().any(numbers))
    }

    /// Makes a message's words a list of parts, if the template prints them only so.
    pub(super) fn place_words_in_parts(&self, message: &mut Value) {
        let role = ROLES.iter().position(|role| message["role"] == *role).unwrap_or(0);
        if let Some(words) = message["content"].as_str()
            && self.needs_parts(role)
        {
            message["content"] = json!([text_part(words)]);
        }
    }

    /// The items that the messages show, for each modality that has any.
    pub(super) fn items_in(&self, messages: &[Value]) -> Result<Vec<Items<'_>>> {
        let mut found: Vec<Items> = Vec::new();
        for (number, message) in (1..).zip(messages) {
            let refuse = |cause: &str, remedy| {
                Err(Error::new("messages", format!("message {number} {cause}"), remedy))
            };
            for part in parts(message) {
                if is_audio(part) {
                    return Err(no_audio("messages"));
                }
                let Some(modality) = modality_of(part) else { continue };
                let kind = modality.name();
                let Some(digest) = part[kind].as_str().and_then(|digest| digest.parse().ok())
                else {
                    let cause = format!("has a part of type `{kind}` that ferl has not read");
                    return refuse(&cause, "give an image or a video in a part of that type");
                };
                if is_assistant(message) {
                    let cause = format!("is the assistant's, and holds {}", count(1, kind));
                    return refuse(&cause, "move it to a user's or a tool's message");
                }
                match found.iter_mut().find(|items| items.modality == modality) {
                    Some(items) => items.digests.push(digest),
                    None => {
                        let placeholder = self.placeholder(modality)?;
                        found.push(Items { modality, placeholder, digests: vec![digest] });
                    }
                }
            }
        }
        Ok(found)
    }

    /// Gives the placeholders in a template's output their items, in order, as the processor does.
    pub(super) fn mark_items(&self, mut text: String, all: &[Items]) -> Result<String> {
        for Items { modality, placeholder, digests } in all {
            let (name, written) = (modality.name(), text.matches(placeholder).count());
            if written != digests.len() {
                let is_printed = digests.iter().any(|digest| text.contains(&digest.to_string()));
                let (given, written) = (count(digests.len(), name), count(written, "placeholder"));
                let how = if is_printed { ": it prints a list of parts as code" } else { "" };
                return Err(Error::new(
                    self.folder.display(),
                    format!("the chat template writes {written} for {given}{how}"),
                    format!(
                        "put each {name} in a user's message, or set model.custom_chat_template \
                         to one that writes `{placeholder}` once for each part of that type"
                    ),
                ));
            }
            let marks = digests.iter().map(|&digest| mark(digest, placeholder));
            let pieces = text.split(placeholder).zip(marks.chain([String::new()]));
            text = pieces.map(|(words, mark)| words.to_owned() + &mark).collect();
        }
        Ok(text)
    }

    fn placeholder(&self, modality: Modality) -> Result<&str> {
        self.media()?.processor().placeholder(modality)?.ok_or_else(|| {
            let name = modality.name();
            let remedy = format!("use a model that does, or remove the {name}s");
            Error::new(self.folder.display(), format!("the model reads no {name}s"), remedy)
        })
    }

    fn needs_parts(&self, role: usize) -> bool {
        let prints = |content: Value| {
            let probe = json!({"role": ROLES[role], "content": content});
            let other = |role| {
                let mut message = message(role, "?");
                self.place_words_in_parts(&mut message);
                message
            };
            let messages = match ROLES[role] {
                "user" => vec![probe],
                "system" => vec![probe, other("user")],
                "assistant" => vec![other("user"), probe],
                _ => vec![other("user"), other("assistant"), probe],
            };
            let setting = Conversation::new(&[], &[], Speakers::Client);
            self.fill_template(setting, messages, false, &[]).is_ok_and(|text| text.contains(PROBE))
        };
        let find = || !prints(PROBE.into()) && prints(json!([text_part(PROBE)]));
        *self.part_facts.needs_parts[role].get_or_init(find)
    }

    fn encode_items(
        &self,
        escaped: &str,
        place: impl Fn(Digest) -> Result<Placed>,
    ) -> Result<Vec<Token>> {
        let (mut text, mut expansions, mut copied) = (String::new(), Vec::new(), 0);
        for (marked, digest) in marks(escaped) {
            let placed = place(digest)?;
            let marked = self.with_replaced_delimiters(escaped, copied, marked, &placed.0);
            text.push_str(&escaped[copied..marked.start]);
            let expanded = text.len()..text.len() + placed.0.text.len();
            text.push_str(&placed.0.text);
            copied = marked.end;
            expansions.push(Expansion { marked, expanded, placed });
        }
        if expansions.is_empty() {
            return self.encode_text(escaped);
        }
        text.push_str(&escaped[copied..]);
        let mut tokens = self.encode_text(&text)?;
        for expansion in &expansions {
            self.give_visual_ids(&mut tokens, expansion)?;
        }
        for (_, span) in &mut tokens {
            *span = in_render(span, &expansions);
        }
        Ok(tokens)
    }

    /// Qwen3-VL's text for a video has the tokens that open and close an item around each frame,
    /// and replaces the template's own pair too. No byte before `floor` is taken.
    fn with_replaced_delimiters(
        &self,
        escaped: &str,
        floor: usize,
        marked: Range<usize>,
        layout: &Layout,
    ) -> Range<usize> {
        let widened = || {
            let placeholder = self.piece(layout.placeholder)?;
            let before = layout.text.split_once(&placeholder)?.0;
            let after = layout.text.rsplit_once(&placeholder)?.1;
            let (open, close) = (&before[before.rfind('<')?..], &after[..=after.find('>')?]);
            let is_delimited = escaped[floor..marked.start].ends_with(open)
                && escaped[marked.end..].starts_with(close);
            is_delimited.then(|| marked.start - open.len()..marked.end + close.len())
        };
        widened().unwrap_or(marked)
    }

    fn give_visual_ids(&self, tokens: &mut [Token], expansion: &Expansion) -> Result<()> {
        let Expansion { expanded, placed: (layout, first_id), .. } = expansion;
        let start = tokens.partition_point(|(_, span)| span.end <= expanded.start);
        let own = tokens[start..].iter_mut().take_while(|(_, span)| span.start < expanded.end);
        let mut found = 0;
        for (id, _) in own.filter(|(id, _)| *id == layout.placeholder) {
            *id = first_id.wrapping_add(found);
            found += 1;
        }
        let needed = layout.visual_tokens();
        if found == needed {
            return Ok(());
        }
        Err(Error::new(
            self.folder.display(),
            format!(
                "the tokenizer finds {found} of the {needed} placeholders that the processor writes"
            ),
            "use the tokenizer that came with the model, or remove model.tokenizer_path",
        ))
    }
}

fn lost() -> Error {
    Error::internal("images", "a message has outlived its image")
}

/// The bytes of the render that these bytes of the expanded text came from.
fn in_render(span: &Range<usize>, expansions: &[Expansion]) -> Range<usize> {
    // The last item that begins before `bound`.
    let last_before = |bound: usize| {
        expansions[..expansions.partition_point(|it| it.expanded.start < bound)].last()
    };
    let beyond = |at: usize, it: &Expansion| it.marked.end + at.saturating_sub(it.expanded.end);
    let start = last_before(span.start + 1).map_or(span.start, |it| {
        if span.start < it.expanded.end { it.marked.start } else { beyond(span.start, it) }
    });
    start..last_before(span.end).map_or(span.end, |it| beyond(span.end, it))
}
