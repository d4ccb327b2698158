//! Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token.
//!
//! A template joins its own markers and the messages into one string, in which the two look alike.
//! So an escape character goes into each spelling before the template runs. It comes out again
//! after the tokenizer has found the markers, and before it splits the rest into words.

use std::borrow::Cow;
use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::HashSet;
use std::mem::take;

use regex::{Regex, RegexBuilder};
use serde_json::Value;
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Result, Token, Tokenizer};

/// Says that the next character is text, as a backslash does. It is printable, has no case and no
/// decomposition, so neither a template's filters nor a normaliser change it.
pub(super) const ESCAPE: char = '\u{2BFF}';

/// Control tokens that lie within a turn, and that models and prompts write themselves.
pub(super) const TAGS: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];

/// Which control tokens a piece of text may spell.
#[derive(Clone, Copy)]
pub(super) enum Allowed {
    All,
    Tags,
    /// The tags that the vocabulary does not mark as special.
    PlainTags,
    Nothing,
}

/// A vocabulary's control tokens: the special ones, and the added ones that give a chat structure.
pub(super) struct ControlTokens {
    ids: HashSet<u32>,
    special: HashSet<String>,
    /// `None` if there are no control tokens.
    spellings: Option<Regex>,
}

impl ControlTokens {
    /// Other added tokens, such as new words or HTML's tags, are ordinary text.
    pub(super) fn of(vocabulary: &Tokenizer, in_template: impl Fn(&str) -> bool) -> Result<Self> {
        let is_structure = |text: &str| {
            let is_bracketed = text.starts_with(['<', '[']) && text.ends_with(['>', ']']);
            let has_bars = text.starts_with("<|") || text.starts_with("<｜");
            is_bracketed && (has_bars || TAGS.contains(&text) || in_template(text))
        };
        let added = vocabulary.get_added_vocabulary().get_added_tokens_decoder();
        let mut tokens = Vec::from_iter(added.iter().filter(|(_, token)| {
            // A single character has no other encoding.
            let has_parts = token.content.trim().chars().count() > 1;
            has_parts && (token.special || is_structure(token.content.trim()))
        }));
        tokens.sort_by_key(|(id, token)| (Reverse(token.content.len()), **id));
        let spellings = tokens.iter().map(|(_, token)| regex::escape(&token.content));
        let pattern = Vec::from_iter(spellings).join("|");
        let compile = || RegexBuilder::new(&pattern).size_limit(usize::MAX).build();
        let special = tokens.iter().filter(|(_, token)| token.special);
        Ok(Self {
            ids: tokens.iter().map(|(id, _)| **id).collect(),
            special: special.map(|(_, token)| token.content.clone()).collect(),
            spellings: (!tokens.is_empty()).then(compile).transpose()?,
        })
    }

    /// Escapes every string in `value`, keys included.
    pub(super) fn escape(&self, value: &mut Value, allowed: Allowed) {
        match value {
            Value::String(text) => self.escape_text(text, allowed),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item, allowed)),
            Value::Object(fields) => {
                for (mut key, mut item) in take(fields) {
                    self.escape_text(&mut key, allowed);
                    self.escape(&mut item, allowed);
                    fields.insert(key, item);
                }
            }
            _ => {}
        }
    }

    fn escape_text(&self, text: &mut String, allowed: Allowed) {
        if text.contains(ESCAPE) {
            *text = text.replace(ESCAPE, &String::from_iter([ESCAPE; 2]));
        }
        let Some(spellings) = self.spellings.as_ref().filter(|_| !matches!(allowed, Allowed::All))
        else {
            return;
        };
        let is_allowed = |token: &str| match allowed {
            Allowed::All => true,
            Allowed::Tags => TAGS.contains(&token),
            Allowed::PlainTags => TAGS.contains(&token) && !self.special.contains(token),
            Allowed::Nothing => false,
        };
        let (mut escaped, mut copied, mut searched) = (String::new(), 0, 0);
        // The search goes on from the second character, since spellings may overlap.
        while let Some(found) = spellings.find_at(text, searched) {
            searched = found.start() + found.as_str().chars().next().map_or(1, char::len_utf8);
            if !is_allowed(found.as_str()) {
                escaped.push_str(&text[copied..searched]);
                escaped.push(ESCAPE);
                copied = searched;
            }
        }
        if copied > 0 {
            *text = escaped + &text[copied..];
        }
    }

    /// The stages of `Tokenizer::encode`, with the escapes removed after the first of them.
    /// Offsets count bytes of `escaped`.
    pub(super) fn encode(&self, vocabulary: &Tokenizer, escaped: &str) -> Result<Encoding> {
        let added = vocabulary.get_added_vocabulary();
        let mut pieces = added.extract_and_normalize(vocabulary.get_normalizer(), escaped);
        pieces.normalize(|piece| {
            if piece.get().contains(ESCAPE) {
                piece.filter(unescaper());
            }
            Ok(())
        })?;
        if let Some(splitter) = vocabulary.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| self.text_tokens(vocabulary.get_model(), word.get()))?;
        pieces.into_encoding(None, 0, OffsetType::Byte)
    }

    /// Some models reach a control token from its letters. Those are then encoded one by one.
    fn text_tokens(&self, model: &impl Model, word: &str) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            if !self.ids.contains(&token.id) || word.get(start..end) != Some(&token.value) {
                tokens.push(token);
                continue;
            }
            for (at, letter) in token.value.char_indices() {
                let offsets = (start + at, start + at + letter.len_utf8());
                let parts = model.tokenize(&letter.to_string())?;
                tokens.extend(parts.into_iter().map(|part| Token { offsets, ..part }));
            }
        }
        Ok(tokens)
    }
}

pub(crate) fn unescape(text: &str) -> Cow<'_, str> {
    if !text.contains(ESCAPE) {
        return text.into();
    }
    let is_kept = unescaper();
    text.chars().filter(|&character| is_kept(character)).collect()
}

/// A filter that is given a text's characters in order, and drops the escapes.
fn unescaper() -> impl Fn(char) -> bool {
    let follows_escape = Cell::new(false);
    move |character| {
        follows_escape.set(character == ESCAPE && !follows_escape.get());
        !follows_escape.get()
    }
}
