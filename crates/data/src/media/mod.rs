//! The images and videos of a row, from its columns and from its messages' own parts.

mod summary;

use std::collections::HashMap;
use std::sync::Arc;

use ferl_base::{Error, Result};
use ferl_media::{
    Access, Digest, Layout, Lease, MediaStore, Modality, Source, fill_markers, no_audio,
};
use serde_json::Value;

pub use self::summary::MediaSummary;
use crate::columns::Record;
use crate::message::{content, modality_of, parts, text_part, words};
use crate::tokenizer::Token;
use crate::{Rendered, Tokenizer, json};

/// Where the `data.custom_cls` datasets of verl 0.6 and before put what they have loaded.
pub(crate) const PREPARED_MEDIA: &str = "multi_modal_data";

/// Completes the remedy for a row with media that is too long.
pub(crate) const SMALLER_IMAGES: &str =
    ", or make the images smaller, as with data.mm_processor_kwargs; none is ever cut";

/// How far the files of a row are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Decode {
    /// Enough to count tokens. The visual ids belong to no item.
    Headers,
    Pixels,
}

/// The names in `data.image_key`, `data.video_key` and `data.audio_key`.
#[derive(Clone, Copy)]
pub(crate) struct MediaColumns<'a> {
    pub images: &'a str,
    pub videos: &'a str,
    pub audios: &'a str,
}

impl<'a> MediaColumns<'a> {
    fn of(self, modality: Modality) -> &'a str {
        match modality {
            Modality::Image => self.images,
            Modality::Video => self.videos,
        }
    }
}

/// Reads the items of one row.
pub(crate) struct RowMedia<'a> {
    record: &'a Record,
    tokenizer: &'a Tokenizer,
    columns: MediaColumns<'a>,
    decode: Decode,
    layouts: HashMap<Digest, Layout>,
    /// One for each item that is shown, unless only headers are read.
    pub leases: Vec<Lease>,
    pub summary: MediaSummary,
}

/// A piece of a message's content.
enum Piece<'a> {
    /// Text whose markers take the items of the row's columns.
    Marked(&'a str),
    /// A part that names no file, and so takes the next of those items. It may state its index.
    Slot(Modality, Option<u64>),
    Whole(Value),
}

impl<'a> RowMedia<'a> {
    /// Refuses a row that has audio.
    pub fn new(
        record: &'a Record,
        tokenizer: &'a Tokenizer,
        columns: MediaColumns<'a>,
        decode: Decode,
    ) -> Result<Self> {
        if record.row.get(columns.audios).is_some_and(|audios| !is_nothing(audios)) {
            return Err(within(record, columns.audios, "is not empty", no_audio("audio")));
        }
        let (layouts, leases, summary) = Default::default();
        Ok(Self { record, tokenizer, columns, decode, layouts, leases, summary })
    }

    pub fn is_empty(&self) -> bool {
        self.summary.rows == 0
    }

    /// Reads the items that `messages` show, and leaves in their content parts that name digests.
    /// Messages that `are_prepared` by a dataset class may have taken the columns' items already.
    pub fn place(
        &mut self,
        column: &str,
        messages: &mut [Value],
        are_prepared: bool,
    ) -> Result<()> {
        let read = (1..).zip(&*messages).map(|(number, it)| self.pieces(column, number, it));
        let pieces = read.collect::<Result<Vec<_>>>()?;
        let items = if are_prepared && !self.is_empty() { Vec::new() } else { self.in_columns()? };
        let contents = self.fill(column, pieces, &items)?;
        for (message, content) in messages.iter_mut().zip(contents) {
            message["content"] = content;
        }
        if self.is_empty() && self.tokenizer.media().is_ok() {
            self.check_nothing_is_missed(column, messages)?;
        }
        Ok(())
    }

    /// A row that shows nothing may have lost its items, or have them in a column that is not
    /// read, and the model would train blind. Refuses the clear cases and notes the doubtful ones.
    fn check_nothing_is_missed(&mut self, column: &str, messages: &[Value]) -> Result<()> {
        let record = self.record;
        let is_marked = |modality: Modality| {
            messages.iter().any(|message| words(message).contains(modality.marker()))
        };
        let mut unread = record.columns_like_images().filter(|(_, cell)| !is_nothing(cell));
        for modality in Modality::ALL {
            let (key, name, marker) =
                (self.columns.of(modality), modality.name(), modality.marker());
            if record.has(key) && is_marked(modality) {
                let cause =
                    format!("does not match `{key}`: the text has `{marker}` for 0 {name}s");
                let remedy = format!("fill in `{key}`, or remove the marker or the row");
                return Err(record.error(column, cause, remedy));
            }
        }
        if !is_marked(Modality::Image) {
            // Images in these are meant for tools and reward functions.
            let other = unread.find(|(name, _)| !["extra_info", "reward_model"].contains(name));
            self.summary.first_unread_column =
                other.map(|(name, _)| (record.location.clone(), name.to_owned()));
        } else if let Some((other, _)) = unread.next() {
            let key = self.columns.images;
            let cause = format!("has <image>, but the row has `{other}` and no column `{key}`");
            let remedy = format!(
                "set data.image_key={other} or, if the row shows no image, remove the marker"
            );
            return Err(record.error(column, cause, remedy));
        } else {
            self.summary.first_unfilled_marker = Some(record.location.clone());
        }
        Ok(())
    }

    /// The tokens of a render of the messages that were [placed](Self::place).
    pub fn encode(&self, rendered: &Rendered) -> Result<Vec<Token>> {
        let tokens = match self.decode {
            Decode::Headers => self.tokenizer.encode_measured(rendered, &self.layouts),
            Decode::Pixels => self.tokenizer.encode_whole(rendered),
        };
        tokens.map_err(|error| self.record.blame(error))
    }

    fn pieces<'m>(
        &mut self,
        column: &str,
        number: usize,
        message: &'m Value,
    ) -> Result<Vec<Piece<'m>>> {
        if message["content"].is_string() {
            return Ok(vec![Piece::Marked(content(message))]);
        }
        let read = |part: &'m Value| {
            let Some(modality) = modality_of(part) else {
                let text = part["text"].as_str().or(part.as_str()).unwrap_or_default();
                return Ok(Piece::Whole(text_part(text)));
            };
            // The parts of one column have the same fields, so those of the other types are blank.
            let mut fields = part.as_object().cloned().unwrap_or_default();
            fields.retain(|name, value| name != "type" && !is_nothing(value));
            if fields.keys().all(|name| name == "index") {
                let index = fields.get("index").and_then(Value::as_u64);
                return Ok(Piece::Slot(modality, index));
            }
            let place = format!("{} in message {number}", modality.name());
            let digest = self.add(&fields.into(), modality, column, &place)?;
            Ok(Piece::Whole(modality.part(digest)))
        };
        parts(message).iter().map(read).collect()
    }

    /// The items in the row's columns, those of each modality in order.
    fn in_columns(&mut self) -> Result<Vec<(Modality, Digest)>> {
        let (record, mut items) = (self.record, Vec::new());
        for modality in Modality::ALL {
            let column = self.columns.of(modality);
            let prepared = || {
                let (loaded, name) = (record.row.get(PREPARED_MEDIA)?, modality.name());
                Some((PREPARED_MEDIA, loaded.get(name).or(loaded.get(format!("{name}s")))?))
            };
            // For a model that reads only text, a column such as `Images` may mean anything.
            let alike = || record.get(column).filter(|_| self.tokenizer.media().is_ok());
            let own = record.row.get(column).or_else(alike).map(|cell| (column, cell));
            let Some((column, cell)) = own.or_else(prepared).filter(|it| !is_nothing(it.1)) else {
                continue;
            };
            let parsed = parse_cell(record, column, cell)?;
            let cell = parsed.as_ref().unwrap_or(cell);
            let list = cell.as_array().map_or(std::slice::from_ref(cell), Vec::as_slice);
            for (number, item) in (1..).zip(list) {
                let place = format!("{} {number}", modality.name());
                items.push((modality, self.add(item, modality, column, &place)?));
            }
        }
        Ok(items)
    }

    /// The content of each message, once its markers and slots have taken `items`.
    fn fill(
        &self,
        column: &str,
        messages: Vec<Vec<Piece>>,
        items: &[(Modality, Digest)],
    ) -> Result<Vec<Value>> {
        let texts = Vec::from_iter(messages.iter().flatten().filter_map(|piece| match piece {
            Piece::Marked(text) => Some(*text),
            Piece::Slot(modality, _) => Some(modality.marker()),
            Piece::Whole(_) => None,
        }));
        let MediaColumns { images, videos, .. } = self.columns;
        let mismatch = format!("does not match `{images}` and `{videos}`");
        let filled = fill_markers(&texts, items);
        let mut filled =
            filled.map_err(|error| within(self.record, column, &mismatch, error))?.into_iter();
        let mut next = || filled.next().expect("a content for each text");
        let mut content = |pieces: Vec<Piece>| {
            let mut parts = Vec::new();
            for piece in pieces {
                parts.push(match piece {
                    Piece::Marked(_) => return Ok(next()),
                    Piece::Slot(modality, index) => {
                        let part = next().get_mut(0).map(Value::take);
                        self.check_slot(column, modality, index, part, items)?
                    }
                    Piece::Whole(part) => part,
                });
            }
            Ok(parts.into())
        };
        messages.into_iter().map(&mut content).collect()
    }

    /// The `part` that a slot has taken. It must be the one at the slot's `index`, if it has any.
    fn check_slot(
        &self,
        column: &str,
        modality: Modality,
        index: Option<u64>,
        part: Option<Value>,
        items: &[(Modality, Digest)],
    ) -> Result<Value> {
        let name = modality.name();
        let part = part.ok_or_else(|| {
            let cause =
                format!("has a part of type `{name}` with no file, and the row has no {name}s");
            let remedy =
                format!("set data.{name}_key to their column, or give the part its `{name}`");
            self.record.error(column, cause, remedy)
        })?;
        let mut listed = items.iter().filter(|(kind, _)| *kind == modality);
        match index.map(|index| listed.nth(index as usize)) {
            Some(named) if named.is_none_or(|&(_, digest)| modality.part(digest) != part) => {
                let cause = format!("has a part of type `{name}` whose `index` is out of order");
                Err(self.record.error(column, cause, format!("list the {name}s as they are shown")))
            }
            _ => Ok(part),
        }
    }

    /// `place` says where in `column` the value lies.
    fn add(
        &mut self,
        value: &Value,
        modality: Modality,
        column: &str,
        place: &str,
    ) -> Result<Digest> {
        let (record, tokenizer) = (self.record, self.tokenizer);
        let added =
            tokenizer.media_for(modality).and_then(|store| self.load(store, value, modality));
        added.map_err(|error| within(record, column, &format!("has an unusable {place}"), error))
    }

    fn load(
        &mut self,
        store: &Arc<MediaStore>,
        value: &Value,
        modality: Modality,
    ) -> Result<Digest> {
        let source = Source::read(value, modality, &Access::open(store, &self.record.folder))?;
        let (digest, layout) = match self.decode {
            Decode::Headers => (source.digest(), store.processor().measure(&source)?),
            Decode::Pixels => {
                let lease = store.add(&source)?;
                self.leases.push(lease.clone());
                (lease.digest, lease.layout.clone())
            }
        };
        self.summary.add_item(value, &source, digest, &layout);
        self.layouts.insert(digest, layout);
        Ok(digest)
    }
}

/// Whether a cell or a field is blank, in any of the ways in which files store that.
fn is_nothing(value: &Value) -> bool {
    match value {
        Value::String(text) => matches!(text.trim(), "" | "[]"),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(Value::is_null),
        other => other.is_null(),
    }
}

/// The list or mapping in a cell that holds it as JSON text, as CSV must. A path may start with a
/// bracket too, but hardly with a bracket and a quote.
fn parse_cell(record: &Record, column: &str, cell: &Value) -> Result<Option<Value>> {
    let text = cell.as_str().unwrap_or_default().trim_start();
    let inside =
        text.trim_start_matches(|letter: char| "[{".contains(letter) || letter.is_whitespace());
    if inside.len() == text.len() || !inside.starts_with(['"', '\'']) {
        return Ok(None);
    }
    json::parse(text.as_bytes()).map(Some).map_err(|fault| {
        let remedy = "store the list itself, or text written by json.dumps rather than str";
        record.error(column, format!("looks like a list but is {fault}"), remedy)
    })
}

/// Moves an error to a column of a row. `context` comes before its cause.
fn within(record: &Record, column: &str, context: &str, error: Error) -> Error {
    let problem = &error.problems()[0];
    record.error(column, format!("{context}: {}", problem.cause), &problem.remedy)
}

#[cfg(test)]
mod tests;
