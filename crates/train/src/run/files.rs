//! Files named by step, and writing that a kill or a power cut cannot leave half done.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use ferl_base::{IoContext, Result};
use serde_json::Value;

/// A step's responses, in `trainer.rollout_data_dir` or `trainer.validation_data_dir`.
pub(crate) fn record_file(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("{step}.jsonl"))
}

/// Each N for which `folder` has an entry named `prefix`, N, `suffix`.
pub(super) fn numbered(folder: &Path, prefix: &str, suffix: &str) -> impl Iterator<Item = u64> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(move |entry| {
        let name = entry.file_name();
        name.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()
    })
}

/// Where `path` is written before it gets its name.
pub(super) fn partial(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.partial", path.file_name().unwrap_or_default().display()))
}

/// Gives a file or folder its final name, durably.
pub(super) fn publish(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    let parent = to.parent().filter(|parent| !parent.as_os_str().is_empty());
    sync_folder(parent.unwrap_or(Path::new(".")));
    Ok(())
}

/// Some network file systems cannot sync a folder, and need not.
pub(super) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// In one write, so that a kill leaves the line whole or absent. So does a full disk.
pub(crate) fn append_line(path: &Path, record: &Value) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(path)?;
    let end = file.metadata()?.len();
    file.write_all(format!("{record}\n").as_bytes()).inspect_err(|_| drop(file.set_len(end)))
}

pub(crate) fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    stage(path, write)?;
    publish(&partial(path), path).at(path, "write the file")
}

/// Writes the [`partial`] of `path`, whole and durably or not at all. It makes no folder: one that
/// is missing has been moved during the run, and making it again would split the run's history.
pub(super) fn stage(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let partial = partial(path);
    let attempt = || {
        let mut file = BufWriter::new(File::create(&partial)?);
        write(&mut file)?;
        file.into_inner()?.sync_all()
    };
    attempt().inspect_err(|_| drop(fs::remove_file(&partial))).at(path, "write the file")
}
