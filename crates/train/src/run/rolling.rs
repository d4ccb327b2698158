//! The one checkpoint that a run keeps by the clock when `trainer.save_freq` is off.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::checkpoint::{step_folder, steps_in};

const MARK: &str = "rolling.txt";

pub(super) fn mark(checkpoint: &Path) -> io::Result<()> {
    let text = "The run's next checkpoint will replace this one. To keep it, delete this file.\n";
    fs::write(checkpoint.join(MARK), text)
}

/// The rolling checkpoints from before `newest`.
pub(super) fn older(run: &Path, newest: u64) -> impl Iterator<Item = PathBuf> {
    let older = steps_in(run).into_iter().filter(move |&step| step < newest);
    older.map(|step| step_folder(run, step)).filter(|folder| folder.join(MARK).exists())
}
