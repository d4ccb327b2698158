//! A message's `content`: a string or, if it has images, a list of parts in transformers' form.

use std::ops::Range;

use ferl_config::TruncatedSide;
use serde_json::{Value, json};

/// Two contents as one, with an empty line between them.
pub(super) fn join(first: Value, second: Value) -> Value {
    if let (Some(first), Some(second)) = (first.as_str(), second.as_str()) {
        return format!("{first}\n\n{second}").into();
    }
    let parts = |content| match content {
        Value::Array(parts) => parts,
        text => vec![json!({"type": "text", "text": text})],
    };
    [first, "\n\n".into(), second].into_iter().flat_map(parts).collect()
}

/// Cuts the text to `limit` characters in all. Images stay.
pub(super) fn truncate(mut content: Value, limit: usize, side: TruncatedSide) -> Value {
    let mut texts: Vec<&mut String> = match &mut content {
        Value::Array(parts) => parts.iter_mut().filter_map(text_of).collect(),
        Value::String(text) => vec![text],
        _ => Vec::new(),
    };
    let length: usize = texts.iter().map(|text| text.chars().count()).sum();
    if length > limit {
        let (cut, mark) = match side {
            TruncatedSide::Left => (0..length - limit, "(truncated)..."),
            TruncatedSide::Right => (limit..length, "...(truncated)"),
            TruncatedSide::Middle => (limit / 2..length - limit / 2, "...(truncated)..."),
        };
        replace_characters(&mut texts, cut, mark);
    }
    content
}

fn text_of(part: &mut Value) -> Option<&mut String> {
    match part.get_mut("text")? {
        Value::String(text) => Some(text),
        _ => None,
    }
}

/// `range` counts the characters of `texts`, laid end to end.
fn replace_characters(texts: &mut [&mut String], range: Range<usize>, mark: &str) {
    let mut positions = 0..;
    for text in texts {
        let mut kept = String::new();
        for (character, position) in text.chars().zip(&mut positions) {
            if position == range.start {
                kept.push_str(mark);
            } else if !range.contains(&position) {
                kept.push(character);
            }
        }
        **text = kept;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_cut_by_characters() {
        let cut = |limit, side| truncate("añb✓cdé".into(), limit, side);
        assert_eq!(cut(7, TruncatedSide::Middle), "añb✓cdé");
        assert_eq!(cut(5, TruncatedSide::Middle), "añ...(truncated)...dé");
        assert_eq!(cut(1, TruncatedSide::Middle), "...(truncated)...");
        assert_eq!(cut(4, TruncatedSide::Left), "(truncated)...✓cdé");
        assert_eq!(cut(4, TruncatedSide::Right), "añb✓...(truncated)");
    }

    #[test]
    fn a_cut_leaves_the_images_where_they_are() {
        let around_image = |[before, after]: [&str; 2]| {
            let image = json!({"type": "image", "image": "0".repeat(32)});
            json!([{"type": "text", "text": before}, image, {"type": "text", "text": after}])
        };
        let cut = |limit, side| truncate(around_image(["añb", "✓cdé"]), limit, side);
        assert_eq!(cut(7, TruncatedSide::Right), around_image(["añb", "✓cdé"]));
        assert_eq!(cut(4, TruncatedSide::Middle), around_image(["añ...(truncated)...", "dé"]));
        assert_eq!(cut(2, TruncatedSide::Right), around_image(["añ...(truncated)", ""]));
    }
}
