//! Shortens long text by its middle, since a response's answer is at its end.

use ferl_config::scrub;
use serde::{Deserialize, Serialize};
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
    /// The digests of the pictures that go with the text before.
    Images(Vec<String>),
}

/// A prompt, a response, or one turn of an episode.
#[derive(Deserialize)]
pub struct Turn {
    pub own: bool,
    pub text: String,
    #[serde(default)]
    pub images: Vec<String>,
}

pub fn pieces(turns: &[Turn]) -> Vec<Piece> {
    keep_ends(turns, END)
}

/// A turn's pictures are kept if its end is.
fn keep_ends(turns: &[Turn], end: usize) -> Vec<Piece> {
    let total: usize = turns.iter().map(|turn| turn.text.chars().count()).sum();
    let between = |from: usize, to: usize| {
        let mut start = 0;
        turns.iter().flat_map(move |Turn { own, text, images }| {
            let wanted = text.chars().take(to.saturating_sub(start));
            let kept = String::from_iter(wanted.skip(from.saturating_sub(start)));
            start += text.chars().count();
            let piece = if *own { Piece::Own } else { Piece::Other };
            let has_images = !images.is_empty() && (from..=to).contains(&start);
            let images = has_images.then(|| Piece::Images(images.clone()));
            (!kept.is_empty()).then(|| piece(kept)).into_iter().chain(images)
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
        Piece::Images(_) => String::new(),
    };
    keep_ends(&[Turn { own: true, text, images: Vec::new() }], SHORT_END)
        .into_iter()
        .map(render)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::Piece::*;
    use super::*;

    #[test]
    fn the_middle_goes_whichever_turns_it_spans() {
        let parts = [("äb", true), ("", true), ("cdé", false), ("f", true), ("g😀ij", false)];
        let mut parts =
            parts.map(|(text, own)| Turn { own, text: text.into(), images: Vec::new() });
        let whole = [Own("äb".into()), Other("cdé".into()), Own("f".into()), Other("g😀ij".into())];
        assert_eq!(keep_ends(&parts, 5), whole);
        let ends = [Own("äb".into()), Other("c".into()), Gap(4), Other("😀ij".into())];
        assert_eq!(keep_ends(&parts, 3), ends);

        parts.iter_mut().for_each(|turn| turn.images = vec![turn.text.clone()]);
        let mut kept = keep_ends(&parts, 3);
        kept.retain(|piece| matches!(piece, Images(_)));
        assert_eq!(kept, ["äb", "", "g😀ij"].map(|name| Images(vec![name.into()])));
    }
}
