//! The images and videos that rollout files refer to by digest. Each is stored once, beside them.

use std::fs;
use std::path::Path;

use ferl_base::{IoContext, Result};
use ferl_data::Tokenizer;
use ferl_media::{Content, Lease};
use ferl_runs::{IMAGES, preview_file, write_atomically};

/// The items in a sequence, in order.
pub(super) fn items_in(ids: &[u32], tokenizer: &Tokenizer) -> Result<Vec<Lease>> {
    tokenizer.media().map_or(Ok(Vec::new()), |store| store.leases_in(ids))
}

/// Writes the item's files as they came, and its preview, unless `records` has them.
pub(super) fn store(records: &Path, item: &Lease) -> Result<()> {
    let preview = preview_file(records, item.digest);
    if preview.exists() {
        return Ok(());
    }
    let previews = preview.parent().expect("a file in a folder");
    fs::create_dir_all(previews).at(previews, "make the folder")?;
    let write = |name: String, bytes: &[u8]| {
        let extension = infer::get(bytes).map_or("bin", |kind| kind.extension());
        let path = records.join(IMAGES).join(format!("{name}.{extension}"));
        write_atomically(&path, |file| file.write_all(bytes))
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
    write_atomically(&preview, |file| file.write_all(item.preview()))
}
