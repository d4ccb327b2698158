//! Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token.
//!
//! A template joins its own markers and the messages into one string, in which the two look alike.
//! So an escape character goes into each spelling before the template runs. It comes out again
//! after the tokenizer has found the markers, and before it splits the rest into words.
//!
//! The same character marks the place of an image or a video, in a way that no text can spell.

use std::borrow::Cow;
use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::HashSet;
use std::mem::take;
use std::ops::Range;
use std::sync::LazyLock;

use ferl_media::Digest;
use regex::{Captures, Regex, RegexBuilder};
use serde_json::Value;
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Result, Token, Tokenizer};

/// Says that the next character is text, as a backslash does. It is printable, has no case and no
/// decomposition, so neither a template's filters nor a normaliser change it.
pub(super) const ESCAPE: char = '\u{2BFF}';

/// After an escape, it opens or closes the mark of an item.
const OBJECT: char = '\u{FFFC}';

/// A mark, with the item's digest and its placeholder, or else an escaped escape.
static MARK: LazyLock<Regex> = LazyLock::new(|| {
    let mark = format!("{ESCAPE}{OBJECT}([0-9a-f]{{32}})([^{ESCAPE}]*){ESCAPE}{OBJECT}");
    Regex::new(&format!("{ESCAPE}{ESCAPE}|{mark}")).expect("a valid pattern")
});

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
        edit_strings(value, &|text| self.escape_text(text, allowed));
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

/// Keeps every string in `value`, which is escaped already, from spelling `placeholder`.
pub(super) fn escape_placeholder(value: &mut Value, placeholder: &str) {
    let (first, rest) = placeholder.split_at(placeholder.chars().next().map_or(0, char::len_utf8));
    let escaped = format!("{first}{ESCAPE}{rest}");
    edit_strings(value, &|text| *text = text.replace(placeholder, &escaped));
}

/// Keeps a message's parts, which a template joins, from spelling a token between them.
pub(super) fn escape_joints(parts: &mut [Value]) {
    for part in parts.iter_mut().filter(|part| part["text"].is_string()).skip(1) {
        if let Value::String(text) = &mut part["text"]
            && let Some(start) = text.find(|letter: char| !letter.is_whitespace())
            && !text[start..].starts_with([ESCAPE, OBJECT])
        {
            text.insert(start, ESCAPE);
        }
    }
}

fn edit_strings(value: &mut Value, edit: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => edit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| edit_strings(item, edit)),
        Value::Object(fields) => {
            for (mut key, mut item) in take(fields) {
                edit(&mut key);
                edit_strings(&mut item, edit);
                fields.insert(key, item);
            }
        }
        _ => {}
    }
}

/// What stands in a render for the placeholder that the template wrote for an item.
pub(super) fn mark(digest: Digest, placeholder: &str) -> String {
    format!("{ESCAPE}{OBJECT}{digest}{placeholder}{ESCAPE}{OBJECT}")
}

/// The bytes of each mark, and its item.
pub(super) fn marks(escaped: &str) -> impl Iterator<Item = (Range<usize>, Digest)> {
    let item =
        |found: Captures| Some((found.get(0)?.range(), found.get(1)?.as_str().parse().ok()?));
    MARK.captures_iter(escaped).filter_map(item)
}

/// The text as the template wrote it, with a placeholder for each mark.
pub(crate) fn unescape(text: &str) -> Cow<'_, str> {
    if !text.contains(ESCAPE) {
        return text.into();
    }
    let unmarked = |found: &Captures| found.get(2).map_or(&found[0], |it| it.as_str()).to_owned();
    let (text, is_kept) = (MARK.replace_all(text, unmarked), unescaper());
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
