//! The images and videos that rollout files refer to by digest. Each is stored once, beside them.

use std::fs;
use std::path::Path;

use ferl_base::{IoContext, Result};
use ferl_data::Tokenizer;
use ferl_media::{Content, Lease};
use ferl_runs::{IMAGES, preview_file};

/// The items in a sequence, in order.
pub(super) fn items_in(ids: &[u32], tokenizer: &Tokenizer) -> Result<Vec<Lease>> {
    tokenizer.media().map_or(Ok(Vec::new()), |store| store.leases_in(ids))
}

/// Writes the item's files as they came, and its preview, unless `records` has them. They are not
/// synced to the disk: a step may have thousands, and no resume needs them.
pub(super) fn store(records: &Path, item: &Lease) -> Result<()> {
    let preview = preview_file(records, item.digest);
    if preview.metadata().is_ok_and(|file| file.len() == item.preview().len() as u64) {
        return Ok(());
    }
    // Never `records` itself, which is missing only if the run's folder has been moved.
    for folder in [&records.join(IMAGES), preview.parent().expect("a file in a folder")] {
        if !folder.is_dir() {
            fs::create_dir(folder).at(folder, "make the folder")?;
        }
    }
    let write = |name: String, bytes: &[u8]| {
        let extension = infer::get(bytes).map_or("bin", |kind| kind.extension());
        let path = records.join(IMAGES).join(format!("{name}.{extension}"));
        fs::write(&path, bytes).at(&path, "write the file")
    };
    match &item.source().content {
        Content::Image(file) | Content::Video(file) => write(item.digest.to_string(), file)?,
        Content::Frames(frames) => {
            for (index, frame) in frames.iter().enumerate() {
                write(format!("{}.{index}", item.digest), frame)?;
            }
        }
    }
    // Last, since it says that the rest is there.
    fs::write(&preview, item.preview()).at(&preview, "write the file")
}
