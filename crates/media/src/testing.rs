//! A processor for the tests of this crate and of those above it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ferl_base::{Error, Result};

use crate::{Content, Fetched, Grid, Layout, Modality, Processed, Processor, Source};

pub const PLACEHOLDER: u32 = 9;

/// Reads any file that is not empty as an image of one row, with a token for each byte.
pub struct StandIn {
    /// The placeholder's text and id.
    pub placeholder: (&'static str, u32),
    /// The number of sources that it has processed.
    pub processed: Arc<AtomicUsize>,
}

impl Default for StandIn {
    fn default() -> Self {
        Self { placeholder: ("<|image_pad|>", PLACEHOLDER), processed: Arc::default() }
    }
}

fn file(source: &Source) -> Result<&[u8]> {
    match &source.content {
        Content::Image(file) if !file.is_empty() => Ok(file),
        _ => Err(Error::new(source.modality().name(), "cannot be decoded", "replace it")),
    }
}

impl Processor for StandIn {
    fn placeholder(&self, modality: Modality) -> Result<Option<&str>> {
        Ok((modality == Modality::Image).then_some(self.placeholder.0))
    }

    fn measure(&self, source: &Source) -> Result<Layout> {
        let ((text, placeholder), tokens) = (self.placeholder, file(source)?.len());
        let grid = Grid { frames: 1, rows: 1, columns: tokens as u32, seconds: 0.0 };
        Ok(Layout { text: text.repeat(tokens), placeholder, grids: vec![grid] })
    }

    fn process(&self, source: &Source) -> Result<Processed> {
        self.processed.fetch_add(1, Ordering::Relaxed);
        let (layout, file) = (self.measure(source)?, file(source)?);
        Ok(Processed {
            layout,
            size: [file.len() as u32, 1],
            tensors: file.into(),
            preview: file.into(),
        })
    }

    /// Opens no socket: a URL with `?to=` redirects to what follows, and any other is its own body.
    fn fetch(&self, url: &str, _: u64, _: Duration) -> Result<Fetched> {
        let redirect = url.split_once("?to=").map(|(_, next)| Fetched::Redirect(next.into()));
        Ok(redirect.unwrap_or_else(|| Fetched::Body(url.into())))
    }
}
