//! An image or a video as it is stored, and the digest that identifies it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest as _, Sha256};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Modality {
    Image,
    Video,
}

impl Modality {
    pub const ALL: [Self; 2] = [Self::Image, Self::Video];

    /// The `type` of a message's part that holds one.
    pub fn name(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Video => "video",
        }
    }

    /// What marks the place of one in the text of a dataset or an environment.
    pub fn marker(self) -> &'static str {
        match self {
            Self::Image => "<image>",
            Self::Video => "<video>",
        }
    }

    /// The part of a message's `content` that shows the item with this digest.
    pub fn part(self, digest: Digest) -> Value {
        serde_json::json!({"type": self.name(), self.name(): digest.to_string()})
    }
}

/// Files that have been read, but not decoded.
#[derive(Clone, PartialEq, Eq)]
pub enum Content {
    Image(Vec<u8>),
    Video(Vec<u8>),
    /// A video as one image for each frame.
    Frames(Vec<Vec<u8>>),
}

#[derive(Clone, PartialEq, Eq)]
pub struct Source {
    pub content: Content,
    /// How this item alone is resized or sampled, such as `max_pixels` or `fps`.
    pub options: Map<String, Value>,
}

impl Source {
    pub fn image(file: Vec<u8>) -> Self {
        Self { content: Content::Image(file), options: Map::new() }
    }

    pub fn modality(&self) -> Modality {
        match self.content {
            Content::Image(_) => Modality::Image,
            Content::Video(_) | Content::Frames(_) => Modality::Video,
        }
    }

    pub fn files(&self) -> &[Vec<u8>] {
        match &self.content {
            Content::Image(file) | Content::Video(file) => std::slice::from_ref(file),
            Content::Frames(files) => files,
        }
    }

    pub fn digest(&self) -> Digest {
        let form = match self.content {
            Content::Image(_) => 0,
            Content::Video(_) => 1,
            Content::Frames(_) => 2,
        };
        let options = serde_json::to_vec(&self.options).expect("options are JSON");
        let mut hash = Sha256::new_with_prefix([form]);
        for bytes in [&options].into_iter().chain(self.files()) {
            hash.update((bytes.len() as u64).to_le_bytes());
            hash.update(bytes);
        }
        Digest(hash.finalize()[..16].try_into().expect("SHA-256 has 32 bytes"))
    }
}

/// The first half of a source's SHA-256. As text it is 32 hexadecimal digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest([u8; 16]);

impl Digest {
    /// Half of it, to key a random stream.
    pub fn bits(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl FromStr for Digest {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(u128::from_str_radix(text, 16)?.to_be_bytes()))
    }
}
