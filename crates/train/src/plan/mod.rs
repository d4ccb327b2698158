//! Checks and choices that RL and SFT share. They are all made before any weights are read.

mod data;
mod hardware;
mod layout;
mod locate;
mod lora;
mod memory;
mod models;
mod placement;
mod routers;
mod sides;
mod sizes;
mod tower;
mod worker_settings;
mod workload;

use std::io::ErrorKind;
use std::path::Path;

use ferl_base::{Error, IoContext, Result, count};
use ferl_config::{Command, Resolved};

pub(crate) use self::data::{Epochs, Rows};
pub(crate) use self::hardware::{Hardware, HardwareHints, precision};
pub(crate) use self::locate::{Located, Reading};
pub(crate) use self::memory::fit;
pub(crate) use self::models::{Models, OffloadHints, PassHints};
pub(crate) use self::placement::{Joined, Placement, Placer, WorkerSpecs};
pub(crate) use self::routers::check_has_routers;
pub(crate) use self::worker_settings::WorkerSettings;
pub(crate) use self::workload::{SamplingLoad, Workload};
use crate::Summary;

impl Summary {
    pub(crate) fn add(&mut self, topic: &'static str, line: impl Into<String>) {
        self.lines.push((topic, line.into()));
    }

    /// As in verl, the epochs can end a run before `trainer.total_training_steps`.
    pub(crate) fn add_epoch_limit(&mut self, total_steps: u64, asked: Option<usize>) {
        if let Some(asked) = asked.filter(|&asked| asked as u64 > total_steps) {
            self.add(
                "steps",
                format!(
                    "trainer.total_epochs ends the run before trainer.total_training_steps={asked}"
                ),
            );
        }
    }

    /// Lists the keys that were renamed or change nothing, and for a dry run all the settings.
    pub(crate) fn add_settings<T: Command>(&mut self, resolved: &Resolved<T>, is_dry_run: bool) {
        const SHOWN: usize = 12;
        for renamed in &resolved.renamed {
            self.add("renamed", renamed.to_string());
        }
        if !resolved.inert.is_empty() {
            let (shown, hidden) = resolved.inert.split_at(if is_dry_run {
                resolved.inert.len()
            } else {
                SHOWN.min(resolved.inert.len())
            });
            let more = if hidden.is_empty() {
                String::new()
            } else {
                format!(" and {} that --dry-run lists", count(hidden.len(), "other"))
            };
            self.add("no effect", format!("{}{more}", shown.join(", ")));
        }
        self.settings = is_dry_run.then(|| resolved.to_yaml());
    }
}

/// Checks, without writing, that `folder` can be made and written to.
pub(crate) fn check_writable(folder: &Path, key: &str) -> Result<()> {
    let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let cause = if !existing.is_dir() {
        "is a file"
    } else if let Err(error) = tempfile::tempfile_in(existing) {
        if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
            return Err(error).at(existing, "write to the folder");
        }
        "cannot be written to"
    } else {
        return Ok(());
    };
    Err(Error::new(key, format!("{} {cause}", existing.display()), "choose another folder"))
}
