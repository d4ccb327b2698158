//! The secret parts of a text, and the text without them.

use std::cmp::Reverse;
use std::ops::Range;

use super::heuristics::{LONG, inline_credentials, url_credentials};
use crate::syntax::escapes::escaped;

/// Stands in saved settings for a secret that no environment variable holds.
pub const UNSAVED: &str = "${secret:unsaved}";
const FROM_ENVIRONMENT: &str = "${oc.env:";

#[derive(Clone, PartialEq)]
pub struct Secret {
    pub text: String,
    /// The environment variable that holds it.
    pub variable: Option<String>,
}

/// Where a secret lies in a text, in bytes.
#[derive(Clone, PartialEq)]
pub struct Span {
    pub range: Range<usize>,
    pub variable: Option<String>,
}

impl Span {
    pub fn unnamed(range: Range<usize>) -> Self {
        Self { range, variable: None }
    }

    pub fn moved(&self, by: usize) -> Self {
        Self { range: self.range.start + by..self.range.end + by, ..self.clone() }
    }
}

/// Where `secrets` and evident credentials lie in `text`. A short secret must stand as a word.
pub fn find(text: &str, secrets: &[Secret]) -> Vec<Span> {
    let mut spans = Vec::new();
    for secret in secrets {
        let places = text.match_indices(&secret.text).map(|(at, found)| at..at + found.len());
        let is_word = |range: &Range<usize>| {
            !text[..range.start].ends_with(char::is_alphanumeric)
                && !text[range.end..].starts_with(char::is_alphanumeric)
        };
        let places = places.filter(|range| range.len() >= LONG || is_word(range));
        spans.extend(places.map(|range| Span { range, variable: secret.variable.clone() }));
    }
    let in_urls = url_credentials(text).into_iter().filter(|it| !is_masked(&text[it.clone()]));
    spans.extend(in_urls.chain(inline_credentials(text)).map(Span::unnamed));
    spans
}

/// Each stretch of open text, and the secret that follows it. The last has none.
pub fn split<'t>(text: &'t str, spans: &[Span]) -> Vec<(&'t str, Option<Span>)> {
    let mut spans = spans.to_vec();
    spans.sort_by_key(|span| (span.range.start, Reverse(span.range.end), span.variable.is_none()));
    let (mut parts, mut done) = (Vec::new(), 0);
    for span in spans {
        let end = span.range.end;
        if span.range.start >= done {
            parts.push((&text[done..span.range.start], Some(span)));
        } else if end > done {
            parts.push(("", Some(Span::unnamed(done..end))));
        }
        done = done.max(end);
    }
    parts.push((&text[done..], None));
    parts
}

/// `text` as a settings file writes it, with a reference in place of each secret.
pub fn mask(text: &str, spans: &[Span]) -> String {
    let write = |(open, span): (&str, Option<Span>)| match span {
        Some(span) => {
            // Backslashes in front of a reference are read in pairs.
            let backslashes = &open[open.trim_end_matches('\\').len()..];
            let reference = span.variable.as_deref().map_or(UNSAVED.into(), reference);
            format!("{}{backslashes}{reference}", escaped(open))
        }
        None => escaped(open),
    };
    split(text, spans).into_iter().map(write).collect()
}

pub fn reference(variable: &str) -> String {
    format!("{FROM_ENVIRONMENT}{variable}}}")
}

/// The text around the references that [`mask`] wrote.
pub fn open_parts(masked: &str) -> Vec<&str> {
    let (mut parts, mut rest) = (Vec::new(), masked);
    while let Some(at) = [UNSAVED, FROM_ENVIRONMENT].iter().filter_map(|it| rest.find(it)).min() {
        parts.push(&rest[..at]);
        rest = rest[at..].split_once('}').map_or("", |(_, after)| after);
    }
    parts.push(rest);
    parts
}

pub fn is_masked(text: &str) -> bool {
    open_parts(text).len() > 1
}
