//! Images and videos, from the bytes of a file to the tokens that stand for them.
//!
//! A model's [`Processor`] turns a [`Source`] into an [`Item`]. In a sequence, each of the item's
//! placeholder tokens is replaced by a *visual id*, which the [`MediaStore`] gives to that one token
//! of that one item. Two sequences therefore have equal ids only if they show equal pictures, and
//! whatever compares, shares or caches ids needs to know nothing of images. A placeholder that the
//! model samples keeps its own id, and is an ordinary token.

mod access;
mod background;
mod configs;
mod item;
mod markers;
mod processor;
mod read;
mod source;
mod store;
#[doc(hidden)]
pub mod testing;
#[cfg(test)]
mod tests;
mod uri;

pub use access::Access;
pub use background::in_background;
pub use configs::{OPTIONS_KEY, ProcessorConfigs};
pub use item::{FIRST_VISUAL, Grid, Item, Layout, is_visual};
pub use markers::{fill_markers, parts};
pub use processor::{Fetched, Processed, Processor, ProcessorFiles};
pub use read::{MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, no_audio};
pub use source::{Content, Digest, Modality, Source};
pub use store::{Lease, MediaStore};
pub use uri::data_uri;
