//! Shortens long text by its middle, since a response's answer is at its end.

use ferl_config::scrub;
use serde::Serialize;
use serde_json::Value;

/// The characters that are kept of each end of a prompt or a response.
const END: usize = 5000;
/// The characters that are kept of each end of a setting or a reward's field.
const SHORT_END: usize = 200;

/// A stretch of shown text. A gap is a variant of its own, so that a model cannot forge one.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Piece {
    Own(String),
    /// In an episode: what tools, users and the template put between the model's turns.
    Other(String),
    /// This many characters are left out.
    Gap(usize),
}

/// Each part is a text, and whether it is the model's own.
pub fn pieces(parts: &[(&str, bool)]) -> Vec<Piece> {
    keep_ends(parts, END)
}

fn keep_ends(parts: &[(&str, bool)], end: usize) -> Vec<Piece> {
    let total: usize = parts.iter().map(|(text, _)| text.chars().count()).sum();
    let between = |from: usize, to: usize| {
        let mut start = 0;
        parts.iter().filter_map(move |&(text, is_own)| {
            let wanted = text.chars().take(to.saturating_sub(start));
            let kept = String::from_iter(wanted.skip(from.saturating_sub(start)));
            start += text.chars().count();
            (!kept.is_empty()).then_some(if is_own { Piece::Own(kept) } else { Piece::Other(kept) })
        })
    };
    if total <= 2 * end {
        return between(0, total).collect();
    }
    let gap = Piece::Gap(total - 2 * end);
    between(0, end).chain([gap]).chain(between(total - end, total)).collect()
}

/// A string as it is, and any other value as JSON. A reward's error or field may quote a secret.
pub fn abridge(value: &Value) -> String {
    let text = scrub(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    let render = |piece| match piece {
        Piece::Own(text) | Piece::Other(text) => text,
        Piece::Gap(characters) => format!(" [{characters} characters left out] "),
    };
    keep_ends(&[(&text, true)], SHORT_END).into_iter().map(render).collect()
}

#[cfg(test)]
mod tests {
    use super::Piece::*;
    use super::*;

    #[test]
    fn the_middle_goes_whichever_turns_it_spans() {
        let parts = [("äb", true), ("", true), ("cdé", false), ("f", true), ("g😀ij", false)];
        let whole = [Own("äb".into()), Other("cdé".into()), Own("f".into()), Other("g😀ij".into())];
        assert_eq!(keep_ends(&parts, 5), whole);
        let ends = [Own("äb".into()), Other("c".into()), Gap(4), Other("😀ij".into())];
        assert_eq!(keep_ends(&parts, 3), ends);
    }
}
