//! An episode's images and videos, on their way from plug-ins to messages and back.
//!
//! A plug-in sends files, as `data:` URIs. A message names its items by their digests.

use std::sync::{Arc, Mutex};

use ferl_base::{Error, Result};
use ferl_media::{Access, Lease, MediaStore, Modality, Source, in_background};
use ferl_plugins::{Failure, FailureKind, lock};
use futures_util::future::try_join_all;
use serde_json::{Map, Value, json};

/// Leases the items of a row, and all that the episode's plug-ins have given since.
pub(crate) struct EpisodeMedia {
    /// Or why the model reads no images.
    store: Result<Arc<MediaStore>>,
    /// Each item once. They are only ever appended.
    leases: Mutex<Vec<Lease>>,
}

impl Default for EpisodeMedia {
    fn default() -> Self {
        let remedy = "use a vision-language model";
        Self::new(Err(Error::new("model", "it reads only text", remedy)), &[])
    }
}

impl EpisodeMedia {
    pub fn new(store: Result<Arc<MediaStore>>, of_row: &[Lease]) -> Self {
        let media = Self { store, leases: Mutex::default() };
        of_row.iter().for_each(|lease| media.keep(lease));
        media
    }

    /// Processes the files in a plug-in's `content`, and puts their digests in their place.
    pub async fn load(&self, content: &mut Value) -> Result<(), Failure> {
        let parts = content.as_array_mut().into_iter().flatten();
        let loading = parts.filter(|part| part["type"] != "text").map(|part| async {
            *part = self.add(part.take()).await?.part();
            Ok(())
        });
        try_join_all(loading).await.map(drop)
    }

    /// A custom loop's images, each a part with its file or the `digest` of one that it gave before.
    pub async fn find_or_add(&self, images: Vec<Value>) -> Result<Vec<Lease>, Failure> {
        let find =
            |image: &Value| self.store.as_ref().ok()?.get(image["digest"].as_str()?.parse().ok()?);
        let loading = images.into_iter().map(async |image| match find(&image) {
            Some(lease) => Ok(lease),
            None => self.add(image).await,
        });
        try_join_all(loading).await
    }

    /// Processes the file in an image's part, on another thread.
    async fn add(&self, part: Value) -> Result<Lease, Failure> {
        let store = self.store.clone();
        let added = in_background(move || {
            let store = store?;
            let source = Source::read(&part, Modality::Image, &Access::open(&store, "."))?;
            store.add(&source.resized_once())
        });
        let lease = added.await.map_err(|error| {
            let problem = &error.problems()[0];
            let detail = format!("the image is unusable: {}; {}", problem.cause, problem.remedy);
            Failure::new(FailureKind::Invalid, detail)
        })?;
        self.keep(&lease);
        Ok(lease)
    }

    /// The items after the first `known`.
    pub(super) fn items_after(&self, known: usize) -> Vec<Lease> {
        lock(&self.leases)[known..].to_vec()
    }

    fn keep(&self, lease: &Lease) {
        let mut leases = lock(&self.leases);
        if !leases.contains(lease) {
            leases.push(lease.clone());
        }
    }
}

/// What a plug-in process is told of the items, by their digests.
pub(super) fn files_of(items: &[Lease]) -> Map<String, Value> {
    let file = |item: &Lease| {
        (item.digest.to_string(), json!({"source": item.source().to_json(), "size": item.size()}))
    };
    items.iter().map(file).collect()
}
