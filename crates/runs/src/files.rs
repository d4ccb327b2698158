//! The names of a run's files, and writing that a kill or a power cut cannot leave half done.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use ferl_base::{IoContext, Result};
use serde_json::Value;

pub const METRICS: &str = "metrics.jsonl";
pub const SETTINGS: &str = "settings.yaml";
/// Why the latest start of the run failed.
pub const ERROR: &str = "error.txt";
/// One line for each lost worker.
pub const FAULTS: &str = "faults.jsonl";
pub const WORKERS: &str = "workers.json";

/// The file of a step's responses, in `trainer.rollout_data_dir` or `trainer.validation_data_dir`.
pub fn record_file(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("{step}.jsonl"))
}

/// The folder beside the [`record_file`]s with the images and videos that they refer to.
pub const IMAGES: &str = "images";

/// The small PNG or JPEG picture of the image or video with this digest.
pub fn preview_file(folder: &Path, digest: impl Display) -> PathBuf {
    folder.join(IMAGES).join("previews").join(digest.to_string())
}

/// The steps that have a [`record_file`] in `folder`, in ascending order.
pub fn recorded_steps(folder: &Path) -> io::Result<Vec<u64>> {
    numbered(folder, "", ".jsonl")
}

/// Each N for which `folder` has an entry named `prefix`, N, `suffix`, in ascending order.
pub(crate) fn numbered(folder: &Path, prefix: &str, suffix: &str) -> io::Result<Vec<u64>> {
    let number = |name: &str| name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok();
    let entries = fs::read_dir(folder)?.flatten();
    let mut numbers = Vec::from_iter(entries.filter_map(|it| number(it.file_name().to_str()?)));
    numbers.sort_unstable();
    Ok(numbers)
}

/// The hidden name under which `path` is written, until it is complete.
pub(crate) fn partial(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.partial", path.file_name().unwrap_or_default().display()))
}

/// Gives a file or folder its final name, durably.
pub(crate) fn publish(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    let parent = to.parent().filter(|parent| !parent.as_os_str().is_empty());
    sync_folder(parent.unwrap_or(Path::new(".")));
    Ok(())
}

/// Some network file systems cannot sync a folder, and need not.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// Appends a JSON line in one write, so that a kill or a full disk leaves it whole or absent.
pub fn append_line(path: &Path, record: &Value) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(path)?;
    let end = file.metadata()?.len();
    file.write_all(format!("{record}\n").as_bytes()).inspect_err(|_| drop(file.set_len(end)))
}

pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    stage(path, write)?;
    publish(&partial(path), path).at(path, "write the file")
}

/// Writes the [`partial`] of `path`, whole and durably or not at all. It makes no folder: one that
/// is missing has been moved during the run, and making it again would split the run's history.
pub(crate) fn stage(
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
