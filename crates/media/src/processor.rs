//! What the store needs of a model's processor. The bindings implement it on transformers'.

use std::time::Duration;

use ferl_base::Result;

use crate::{Layout, Modality, Source};

/// Any thread may call it. An error's subject is the modality's name, for the caller to replace with
/// where the source came from.
pub trait Processor: Send + Sync {
    /// The text that the chat template writes for an item, if the model reads that modality.
    fn placeholder(&self, modality: Modality) -> Result<Option<&str>>;

    /// The layout that [`Self::process`] would give, from the file's header.
    fn measure(&self, source: &Source) -> Result<Layout>;

    /// Decodes and resizes.
    fn process(&self, source: &Source) -> Result<Processed>;

    /// One GET request, which follows no redirect. It may stop reading after `limit` + 1 bytes.
    fn fetch(&self, url: &str, limit: u64, timeout: Duration) -> Result<Fetched>;
}

/// All that a processor is built from. It is held in memory, since the model's folder may be a
/// checkpoint that is pruned before the first image comes.
pub struct ProcessorFiles {
    /// The subject of errors.
    pub model: String,
    /// By their names in a model's folder.
    pub files: Vec<(&'static str, Vec<u8>)>,
    /// The names of the options that have been written into them.
    pub options: Vec<String>,
}

pub enum Fetched {
    Body(Vec<u8>),
    /// To this absolute URL.
    Redirect(String),
}

pub struct Processed {
    pub layout: Layout,
    /// The width and height after the first resize: of an image, or of a video's frames.
    pub size: [u32; 2],
    /// The tower's inputs, as a safetensors file.
    pub tensors: Vec<u8>,
    /// For people: the upright picture, or some of a video's frames side by side, as a PNG or JPEG
    /// file of at most 512 pixels a side.
    pub preview: Vec<u8>,
}
