//! Search-R1's question answering: an exact match with any target, up to case and punctuation.

use regex::Captures;
use serde_json::Value;

use super::answer::{clean, is_number, spelling};
use super::text::{collapse_spaces, last_capture};
use super::truth;

/// With more tags than this, a match earns only a quarter.
const MOST_TAGS: usize = 10;

pub fn score(solution: &str, stored: &Value) -> Result<f64, String> {
    let mut targets = Vec::from_iter(truth::texts(stored)?.iter().map(|target| normalise(target)));
    targets.retain(|target| !target.is_empty());
    if targets.is_empty() {
        return Err(truth::empty(stored));
    }
    let answer = last_capture(regex!("(?s)<answer>(.*?)</answer>"), solution).map(normalise);
    if !answer.is_some_and(|answer| targets.contains(&answer)) {
        return Ok(0.0);
    }
    let too_many = |tag| solution.matches(tag).count() > MOST_TAGS;
    Ok(if too_many("<answer>") || too_many("</answer>") { 0.25 } else { 1.0 })
}

fn normalise(text: &str) -> String {
    let number = clean(text);
    if is_number(&number) {
        return spelling(&number);
    }
    let lowered = text.to_lowercase().replace(['–', '−'], "-");
    // The sign and the punctuation inside a number stay, so that 3.5 m is not 35 m.
    let pattern = regex!(r"((?:\B-)?[0-9]+(?:[-.,/:][0-9]+)*)|[[\p{P}[:punct:]]--\+]");
    let bare = pattern.replace_all(&lowered, |found: &Captures<'_>| {
        let number = found.get(1).map_or("", |number| number.as_str());
        if is_number(number) { spelling(number) } else { number.to_owned() }
    });
    // Python's words are letters and numbers; those of `\b` here would take in combining marks.
    let words = regex!(r"[\p{L}\p{N}]+").replace_all(&bare, |word: &Captures<'_>| match &word[0] {
        "a" | "an" | "the" => " ".to_owned(),
        other => other.to_owned(),
    });
    // An answer that is nothing but an article or punctuation stays, as the letter A does.
    let forms = [&*words, &*bare, &lowered].map(collapse_spaces);
    forms.into_iter().find(|form| !form.is_empty()).unwrap_or_default()
}
