//! The images in a request: what a client may send or name, and their way into the store.

use std::path::Path;
use std::sync::Arc;

use ferl_base::{Bytes, Error, Result, count};
use ferl_media::{Access, Lease, MediaStore, Modality, Source, in_background};
use futures_util::future::try_join_all;
use serde_json::Value;

use crate::openai::{ApiError, ImagePart, length};

/// The most bytes of a request with its images.
const MAX_REQUEST: Bytes = Bytes(32_000_000);
/// An agent in training is the user's own, and sends all of its images again with each call.
const MAX_AGENTS_REQUEST: Bytes = Bytes(256_000_000);

#[derive(Clone)]
pub struct ImagePolicy {
    store: Arc<MediaStore>,
    sources: Access,
    max_images: usize,
    pub(crate) max_request: Bytes,
}

impl ImagePolicy {
    /// Besides `data:` URIs, clients may name the files inside `folder` and the URLs of `domains`.
    pub fn new(
        store: &Arc<MediaStore>,
        folder: Option<&Path>,
        domains: &[String],
        max_images: usize,
    ) -> Result<Self> {
        let sources = Access::restricted(store, folder, domains)?;
        Ok(Self { store: store.clone(), sources, max_images, max_request: MAX_REQUEST })
    }

    /// Only `data:` URIs. Each episode applies the run's own limits.
    pub(crate) fn for_agents(store: &Arc<MediaStore>) -> Result<Self> {
        Ok(Self { max_request: MAX_AGENTS_REQUEST, ..Self::new(store, None, &[], usize::MAX)? })
    }

    /// Nothing is decoded unless all the images fit into `context` tokens. A file that one of
    /// `known` was made from is that item, with the options that its row gave it.
    pub(crate) async fn load(
        &self,
        parts: Vec<ImagePart>,
        context: usize,
        known: &Arc<[Lease]>,
    ) -> Result<Arc<[Lease]>, ApiError> {
        if parts.len() > self.max_images {
            let (sent, limit) = (count(parts.len(), "image"), self.max_images);
            let message = format!("this has {sent}; send at most {limit}, or raise --limit-images");
            return Err(ApiError::invalid("messages", message));
        }
        let (mut measured, mut tokens) = (Vec::new(), 0);
        for ImagePart { field, url } in parts {
            let (policy, known) = (self.clone(), known.clone());
            let read = in_background(move || policy.measure(url.into(), &known)).await;
            let (source, own_tokens) = read.map_err(|error| unusable(&field, &error))?;
            tokens += own_tokens;
            if tokens > context {
                return Err(length::exceeded("messages", context, "more than that for its images"));
            }
            measured.push((field, source));
        }
        let adding = measured.into_iter().map(async |(field, source)| {
            self.store.add_in_background(source).await.map_err(|error| unusable(&field, &error))
        });
        Ok(try_join_all(adding).await?.into())
    }

    /// Reads a file, and counts its visual tokens from its header.
    fn measure(&self, url: Value, known: &[Lease]) -> Result<(Source, usize)> {
        let source = Source::read(&url, Modality::Image, &self.sources)?;
        let of_row = known.iter().map(Lease::source).find(|it| it.content == source.content);
        let source = of_row.cloned().unwrap_or_else(|| source.resized_once());
        let tokens = match self.store.get(source.digest()) {
            Some(item) => item.layout.visual_tokens(),
            None => self.store.processor().measure(&source)?.visual_tokens(),
        };
        Ok((source, tokens as usize))
    }
}

fn unusable(field: &str, error: &Error) -> ApiError {
    let problem = &error.problems()[0];
    ApiError::invalid(
        field,
        format!("the image is unusable: {}; {}", problem.cause, problem.remedy),
    )
}

/// The bytes of a JSON text that are not in `data:` URIs. Parsed, they take many times their size.
pub(crate) fn bytes_besides_files(json: &[u8]) -> usize {
    let files = json.split(|&byte| byte == b'"').filter(|piece| piece.starts_with(b"data:"));
    json.len() - files.map(<[u8]>::len).sum::<usize>()
}
