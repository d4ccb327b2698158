//! Counts of the images and videos in a row or a dataset.

use std::ops::ControlFlow;

use crc32fast::Hasher;
use ferl_base::{Bytes, count};
use ferl_media::{Content, Digest, Layout, Modality, Source};
use serde_json::Value;

/// The check at start-up ends early, once it has read this many files or bytes.
const ITEMS_CHECKED: usize = 2000;
const BYTES_CHECKED: Bytes = Bytes(500_000_000);

/// The images and videos in some rows.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MediaSummary {
    /// The rows that have any.
    pub rows: usize,
    pub images: usize,
    pub videos: usize,
    pub visual_tokens: usize,
    /// The size of their files.
    bytes: u64,
    /// Sums of a checksum for each item: of how its row names it, and of that and its digest.
    names: u32,
    contents: u32,
    /// The first row that has none and mentions `<image>`, though the model reads images.
    pub(super) first_unfilled_marker: Option<String>,
    /// The first row that has none but has a column that looks like images, and that column.
    pub(super) first_unread_column: Option<(String, String)>,
}

impl MediaSummary {
    /// Counts one more item of a single row, which was read from the row's `value`.
    pub(super) fn add_item(
        &mut self,
        value: &Value,
        source: &Source,
        digest: Digest,
        layout: &Layout,
    ) {
        let mut hasher = Hasher::new();
        hash_texts(value, &mut hasher);
        self.names = self.names.wrapping_add(hasher.clone().finalize());
        hasher.update(&digest.bits().to_le_bytes());
        self.contents = self.contents.wrapping_add(hasher.finalize());
        self.rows = 1;
        self.visual_tokens += layout.visual_tokens() as usize;
        match source.modality() {
            Modality::Image => self.images += 1,
            Modality::Video => self.videos += 1,
        }
        self.bytes += match &source.content {
            Content::Image(file) | Content::Video(file) => file.len() as u64,
            Content::Frames(files) => files.iter().map(|file| file.len() as u64).sum(),
        };
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.images += other.images;
        self.videos += other.videos;
        self.visual_tokens += other.visual_tokens;
        self.bytes += other.bytes;
        self.names = self.names.wrapping_add(other.names);
        self.contents = self.contents.wrapping_add(other.contents);
        self.first_unfilled_marker =
            self.first_unfilled_marker.take().or(other.first_unfilled_marker);
        self.first_unread_column = self.first_unread_column.take().or(other.first_unread_column);
    }

    /// A checksum of the items' paths and URLs, and one of what they held. `None` without items.
    pub fn checksums(&self) -> Option<[u32; 2]> {
        (self.rows > 0).then_some([self.names, self.contents])
    }

    /// The `length` of one row in words, with the share of its images and videos.
    pub(crate) fn tokens(&self, length: usize) -> String {
        match self.visual_tokens {
            0 => format!("{length} tokens"),
            visual => format!("{length} tokens, {visual} of them for images or videos"),
        }
    }

    /// What the start-up summary adds to a dataset's line.
    pub fn describe(&self) -> String {
        let kinds = [(self.images, "image"), (self.videos, "video")].into_iter();
        let found = Vec::from_iter(kinds.filter(|it| it.0 > 0).map(|(n, name)| count(n, name)));
        match self.visual_tokens.checked_div(self.images + self.videos) {
            Some(tokens) => format!("; {} of {tokens} tokens on average", found.join(" and ")),
            None => String::new(),
        }
    }

    /// A warning, if rows seem to be meant to show an image and do not.
    pub fn warning(&self) -> Option<String> {
        if let Some(row) = &self.first_unfilled_marker {
            return Some(format!(
                "{row} mentions <image> but has no image, so the model reads it as text. If the \
                 row should show one, put it in the column that data.image_key names"
            ));
        }
        let (row, column) = self.first_unread_column.as_ref().filter(|_| self.rows == 0)?;
        Some(format!(
            "{row} seems to have an image in `{column}`, but no row that was checked shows one to \
             the model. To show it, set data.image_key={column} and write <image> in the text"
        ))
    }

    /// Breaks once a check of a dataset's first rows has read enough.
    pub(crate) fn check_on(&self) -> ControlFlow<()> {
        match self.images + self.videos < ITEMS_CHECKED && self.bytes < BYTES_CHECKED.0 {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        }
    }
}

/// Feeds `hasher` each text in `value`, without copying the whole file that one may hold.
fn hash_texts(value: &Value, hasher: &mut Hasher) {
    match value {
        Value::String(text) => hasher.update(text.as_bytes()),
        Value::Array(items) => items.iter().for_each(|item| hash_texts(item, hasher)),
        Value::Object(fields) => fields.values().for_each(|field| hash_texts(field, hasher)),
        _ => {}
    }
}
