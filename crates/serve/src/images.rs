//! The images in a request: what a client may send or name, and their way into the store.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use ferl_base::{Bytes, Error, Result, count};
use ferl_media::{Access, Content, Lease, MediaStore, Modality, Source, in_background};
use futures_util::future::try_join_all;
use tokio::sync::{Semaphore, oneshot};

use crate::openai::{ApiError, ImagePart, length};

/// The most bytes of a request with its images.
const MAX_REQUEST: Bytes = Bytes(32_000_000);
/// An agent in training is the user's own, and sends all of its images again with each call.
const MAX_AGENTS_REQUEST: Bytes = Bytes(256_000_000);
/// How many files and URLs are read at once.
const READERS: usize = 8;
/// The bounds on the images that are kept after their requests.
const RECENT_BYTES: Bytes = Bytes(256_000_000);
const RECENT_IMAGES: usize = 1024;

pub struct ImagePolicy {
    store: Arc<MediaStore>,
    sources: Access,
    max_images: usize,
    pub(crate) max_request: Bytes,
    readers: Arc<Semaphore>,
    /// The latest first. `None` in training, where each episode keeps its own.
    recent: Option<Mutex<VecDeque<Lease>>>,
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
        let (readers, recent) = (Arc::new(Semaphore::new(READERS)), Some(Mutex::default()));
        Ok(Self {
            store: store.clone(),
            sources,
            max_images,
            max_request: MAX_REQUEST,
            readers,
            recent,
        })
    }

    /// Only `data:` URIs. Each episode applies the run's own limits.
    pub(crate) fn for_agents(store: &Arc<MediaStore>) -> Result<Self> {
        Ok(Self {
            max_request: MAX_AGENTS_REQUEST,
            recent: None,
            ..Self::new(store, None, &[], usize::MAX)?
        })
    }

    /// Nothing is decoded unless all the images fit into `context` tokens. A file that one of
    /// `known` was made from is that item, with the options that its row gave it.
    pub(crate) async fn load(
        &self,
        parts: Vec<ImagePart>,
        context: usize,
        known: &[Lease],
    ) -> Result<Arc<[Lease]>, ApiError> {
        if parts.len() > self.max_images {
            let (sent, limit) = (count(parts.len(), "image"), self.max_images);
            let message = format!("this has {sent}; send at most {limit}, or raise --limit-images");
            return Err(ApiError::invalid("messages", message));
        }
        let (mut found, mut unmatched, mut tokens, mut bytes) = (Vec::new(), known.to_vec(), 0, 0);
        for ImagePart { field, url } in parts {
            let source = self.read(url).await.map_err(|error| unusable(&field, &error))?;
            bytes += file_bytes(&source);
            if bytes as u64 > self.max_request.0 {
                let message =
                    format!("its images are over {} in all; send fewer", self.max_request);
                return Err(ApiError::invalid("messages", message));
            }
            // A row may show one file twice, with different options.
            let is_same = |item: &Lease| item.source().content == source.content;
            let next = unmatched.iter().position(is_same).map(|index| unmatched.remove(index));
            let of_row = next.or_else(|| known.iter().find(|item| is_same(item)).cloned());
            let store = self.store.clone();
            let measured = in_background(move || measure(&store, source, of_row)).await;
            let (source, own_tokens) = measured.map_err(|error| unusable(&field, &error))?;
            tokens += own_tokens;
            if tokens > context {
                return Err(length::exceeded("messages", context, "more than that for its images"));
            }
            found.push((field, source));
        }
        let adding = found.into_iter().map(async |(field, source)| {
            self.store.add_in_background(source).await.map_err(|error| unusable(&field, &error))
        });
        let images = try_join_all(adding).await?;
        self.keep_recent(&images);
        Ok(images.into())
    }

    /// A disk or a network may keep it waiting, so it does not take a thread that decodes.
    async fn read(&self, url: String) -> Result<Source> {
        let (sources, is_inline) = (self.sources.clone(), url.starts_with("data:"));
        let read = move || Source::read(&url.into(), Modality::Image, &sources);
        if is_inline {
            return in_background(read).await;
        }
        let permit = self.readers.clone().acquire_owned().await;
        let (sender, source) = oneshot::channel();
        let work = move || drop((sender.send(read()), permit));
        thread::Builder::new().spawn(work).map_err(|error| Error::internal("image", error))?;
        source.await.map_err(|error| Error::internal("image", error))?
    }

    /// A chat sends its images again with each turn, and they are then neither decoded nor given new ids.
    fn keep_recent(&self, images: &[Lease]) {
        let Some(recent) = &self.recent else { return };
        let mut recent = recent.lock().unwrap_or_else(PoisonError::into_inner);
        for image in images {
            recent.retain(|kept| kept != image);
            recent.push_front(image.clone());
        }
        let mut bytes = 0;
        let fits = |image: &&Lease| {
            bytes +=
                (file_bytes(image.source()) + image.tensors.len() + image.preview().len()) as u64;
            bytes <= RECENT_BYTES.0
        };
        let kept = recent.iter().take(RECENT_IMAGES).take_while(fits).count();
        recent.truncate(kept);
    }
}

/// The source to add, and its visual tokens, which its header tells.
fn measure(store: &MediaStore, source: Source, of_row: Option<Lease>) -> Result<(Source, usize)> {
    let source = of_row.map_or_else(|| source.resized_once(), |item| item.source().clone());
    let tokens = match store.get(source.digest()) {
        Some(item) => item.layout.visual_tokens(),
        None => store.processor().measure(&source)?.visual_tokens(),
    };
    Ok((source, tokens as usize))
}

fn file_bytes(source: &Source) -> usize {
    match &source.content {
        Content::Image(file) | Content::Video(file) => file.len(),
        Content::Frames(files) => files.iter().map(Vec::len).sum(),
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
