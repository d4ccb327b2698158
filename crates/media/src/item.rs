//! An image or a video as a model reads it.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Digest, Modality};

/// Visual ids are the upper half of all ids, far beyond any vocabulary.
pub const FIRST_VISUAL: u32 = 1 << 31;

pub fn is_visual(id: u32) -> bool {
    id >= FIRST_VISUAL
}

/// A run of placeholders with no text between them, by frame, then row, then column.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    pub frames: u32,
    pub rows: u32,
    pub columns: u32,
    /// The seconds that one of `frames` covers. 0 in an image.
    pub seconds: f32,
}

impl Grid {
    pub fn tokens(self) -> u32 {
        self.frames * self.rows * self.columns
    }
}

/// What an item becomes in a sequence.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The processor's text in place of the one placeholder that the chat template wrote.
    pub text: String,
    /// The id of the placeholder.
    pub placeholder: u32,
    /// The runs of placeholders in `text`. A model without M-RoPE has each as one row.
    pub grids: Vec<Grid>,
}

impl Layout {
    /// The number of placeholders, each of which takes one row of the tower's output.
    pub fn visual_tokens(&self) -> u32 {
        self.grids.iter().map(|grid| grid.tokens()).sum()
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub digest: Digest,
    pub modality: Modality,
    /// One for each placeholder. They depend on what else the store has held, so they are never
    /// stored, shown or used to key a random stream.
    pub ids: Range<u32>,
    pub layout: Layout,
    /// The tower's inputs, as a safetensors file.
    #[serde(with = "in_pieces")]
    pub tensors: Vec<u8>,
}

/// MessagePack's byte strings end at 4 GiB, and a long video's pixels need not.
mod in_pieces {
    use serde::{Deserialize, Deserializer, Serializer};
    use serde_bytes::Bytes;

    const PIECE_BYTES: usize = 1 << 20;

    pub fn serialize<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(bytes.chunks(PIECE_BYTES).map(Bytes::new))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        Vec::<&[u8]>::deserialize(from).map(|pieces| pieces.concat())
    }
}

impl fmt::Debug for Item {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {} at {:?}", self.modality.name(), self.digest, self.ids)
    }
}
