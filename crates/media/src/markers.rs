//! Text in which `<image>` and `<video>` mark the places of items, as datasets and environments
//! write it.

use ferl_base::{Error, Result, count};
use serde_json::{Value, json};

use crate::{Digest, Lease, Modality};

/// A message's content in which each marker of `text` takes the next lease of its modality.
/// Without leases it is `text`, whatever that mentions.
pub fn parts(text: &str, leases: &[Lease]) -> Result<Value> {
    let items = Vec::from_iter(leases.iter().map(|lease| (lease.modality, lease.digest)));
    Ok(fill_markers(&[text], &items)?.remove(0))
}

/// The same for several messages' texts, which share the items. A text without markers stays text.
pub fn fill_markers(texts: &[&str], items: &[(Modality, Digest)]) -> Result<Vec<Value>> {
    if items.is_empty() {
        return Ok(texts.iter().map(|&text| text.into()).collect());
    }
    let mut unplaced =
        Modality::ALL.map(|modality| items.iter().filter(move |it| it.0 == modality));
    for (modality, items) in Modality::ALL.into_iter().zip(unplaced.clone()) {
        let marker = modality.marker();
        let marked: usize = texts.iter().map(|text| text.matches(marker).count()).sum();
        let (name, given) = (modality.name(), items.count());
        if marked != given {
            let markers = count(marked, &format!("`{marker}` marker"));
            return Err(Error::new(
                name,
                format!("the text has {markers} for {}", count(given, name)),
                format!("write `{marker}` once for each {name}, where the model is to see it"),
            ));
        }
    }
    let mut fill = |text: &str| {
        let (mut parts, mut copied) = (Vec::new(), 0);
        let words = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        for (at, _) in text.match_indices('<') {
            if let Some(kind) =
                Modality::ALL.iter().position(|it| text[at..].starts_with(it.marker()))
            {
                let &(modality, digest) = unplaced[kind].next().expect("they were counted");
                parts.extend(words(&text[copied..at]));
                parts.push(modality.part(digest));
                copied = at + modality.marker().len();
            }
        }
        if parts.is_empty() {
            return text.into();
        }
        parts.extend(words(&text[copied..]));
        Value::Array(parts)
    };
    Ok(texts.iter().map(|text| fill(text)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_marker_takes_the_next_item_of_its_modality() {
        let item = |modality, digits: &str| (modality, digits.parse().unwrap());
        let items =
            [item(Modality::Image, "1"), item(Modality::Image, "2"), item(Modality::Video, "3")];
        let [first, second, video] = items.map(|(modality, digest)| modality.part(digest));
        let words = |text| json!({"type": "text", "text": text});
        assert_eq!(
            fill_markers(&["<video><image> é <", "none", "<<image>"], &items).unwrap(),
            [json!([video, first, words(" é <")]), json!("none"), json!([words("<"), second])]
        );
        assert_eq!(parts("an <image> tag", &[]).unwrap(), "an <image> tag");

        let cause = |text| fill_markers(&[text], &items[..2]).unwrap_err().to_string();
        assert!(cause("<image>").contains("has 1 `<image>` marker for 2 images"));
        assert!(cause("<image><image><video>").contains("has 1 `<video>` marker for 0 videos"));
    }
}
