//! `superseded/K`: where files go that a run would otherwise overwrite.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use ferl_base::{IoContext, Result};

use crate::Console;

/// Puts each file or folder in a `superseded/K` beside it, with one new K for them all. So nothing
/// crosses from one file system to another. Paths that do not exist are skipped.
pub fn set_aside(copied: &[PathBuf], moved: &[PathBuf], console: &dyn Console) -> Result<()> {
    let present = || copied.iter().chain(moved).filter(|path| path.exists());
    let destinations =
        |number| BTreeSet::from_iter(present().map(|path| destination(path, number)));
    let (number, folders) = (1..)
        .map(|number| (number, destinations(number)))
        .find(|(_, folders)| !folders.iter().any(|folder| folder.exists()))
        .expect("an unused number");
    for folder in &folders {
        fs::create_dir_all(folder).at(folder, "make the folder")?;
    }
    for path in present() {
        let to = destination(path, number).join(path.file_name().unwrap_or_default());
        let kept =
            if copied.contains(path) { fs::copy(path, to).map(drop) } else { fs::rename(path, to) };
        kept.at(path, "set this aside")?;
    }
    if !folders.is_empty() {
        let folders = Vec::from_iter(folders.iter().map(|folder| folder.display().to_string()));
        let folders = folders.join(", ");
        console.note(&format!("What this run would have overwritten is now in {folders}."));
    }
    Ok(())
}

fn destination(path: &Path, number: u64) -> PathBuf {
    path.with_file_name("superseded").join(number.to_string())
}
