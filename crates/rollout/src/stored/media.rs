//! The images and videos of stored groups.

use std::collections::HashMap;

use ferl_base::Result;
use ferl_data::Tokenizer;
use ferl_media::{Access, Lease, Modality, Source};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::unfit;

/// A line of `media.jsonl`: an item's files as they came, as `data:` URIs, with its options.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredSource {
    digest: String,
    modality: Modality,
    source: Value,
}

impl StoredSource {
    pub fn new(item: &Lease) -> Self {
        let (digest, source) = (item.digest.to_string(), item.source().to_json());
        Self { digest, modality: item.modality, source }
    }
}

/// An item as a group names it.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredItem {
    digest: String,
    /// The number of its placeholders.
    tokens: usize,
}

impl StoredItem {
    pub fn new(item: &Lease) -> Self {
        Self { digest: item.digest.to_string(), tokens: item.ids.len() }
    }
}

/// The lines of `media.jsonl`, by digest.
#[derive(Default)]
pub(super) struct StoredMedia(HashMap<String, StoredSource>);

impl StoredMedia {
    pub fn new(lines: Vec<StoredSource>) -> Self {
        Self(lines.into_iter().map(|line| (line.digest.clone(), line)).collect())
    }

    /// Leases `item` again. That of a prompt must be in the store already.
    pub fn lease(&self, item: &StoredItem, tokenizer: &Tokenizer) -> Result<Lease> {
        let (store, StoredItem { digest, tokens }) = (tokenizer.media()?, item);
        let mut lease = digest.parse().ok().and_then(|digest| store.get(digest));
        if let (None, Some(line)) = (&lease, self.0.get(digest)) {
            // A checkpoint may come from anyone, so it can name no file and no URL.
            let access = Access::restricted(store, None, &[])?;
            lease = Some(store.add(&Source::read(&line.source, line.modality, &access)?)?);
        }
        let is_same = |it: &Lease| it.digest.to_string() == *digest && it.ids.len() == *tokens;
        let changed = || unfit(format!("the image or video {digest} is not what the model saw"));
        lease.filter(is_same).ok_or_else(changed)
    }
}
