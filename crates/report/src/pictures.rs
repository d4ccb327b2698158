//! The previews of the images that a page shows, each held once.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ferl_media::Digest;
use ferl_runs::preview_file;
use serde::Serialize;

/// More than any preview that a run writes.
const MAX_PREVIEW_BYTES: u64 = 2_000_000;

/// Each digest's `data:` URI, or `None` if its preview is missing or damaged.
#[derive(Default, Serialize)]
#[serde(transparent)]
pub struct Pictures(BTreeMap<String, Option<String>>);

impl Pictures {
    /// Reads the previews that are new, as far as `budget` bytes allow. Returns the bytes used.
    pub fn add<'a>(
        &mut self,
        records: &Path,
        digests: impl Iterator<Item = &'a str>,
        budget: usize,
    ) -> usize {
        let mut used = 0;
        for name in digests {
            // Only a digest may name a file, since the records may have come from anyone.
            if used < budget
                && !self.0.contains_key(name)
                && let Ok(digest) = name.parse::<Digest>()
            {
                let uri = data_uri(&preview_file(records, digest)).ok().flatten();
                used += uri.as_ref().map_or(0, String::len);
                self.0.insert(name.to_owned(), uri);
            }
        }
        used
    }
}

fn data_uri(path: &Path) -> io::Result<Option<String>> {
    let metadata = path.symlink_metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_PREVIEW_BYTES {
        return Ok(None);
    }
    let bytes = fs::read(path)?;
    let kind = infer::get(&bytes).map(|kind| kind.mime_type());
    let kind = kind.filter(|kind| ["image/png", "image/jpeg"].contains(kind));
    Ok(kind.map(|kind| format!("data:{kind};base64,{}", BASE64_STANDARD.encode(bytes))))
}
