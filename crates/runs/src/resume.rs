//! Which checkpoint a run goes on from. Nothing here writes.

use std::fs;
use std::path::Path;

use ferl_base::{Error, Result};
use ferl_config::ResumeMode;

use crate::Console;
use crate::checkpoint::{Checkpoint, MANIFEST, Unusable, latest_step, step_folder, steps_in};

pub struct ResumeSettings<'a> {
    pub command: &'static str,
    pub folder: &'a Path,
    pub mode: ResumeMode,
    pub from: Option<&'a Path>,
    /// Whether to verify checksums, which reads the weights.
    pub read_files: bool,
    /// After a restart, the checkpoints in `folder` are this run's own, whatever `mode` says.
    pub owns_folder: bool,
}

const START_AFRESH: &str =
    "choose another trainer.default_local_dir, or start afresh with trainer.resume_mode=disable";

pub fn find_resume(settings: &ResumeSettings, console: &dyn Console) -> Result<Option<Checkpoint>> {
    let ResumeSettings { command, folder, mode, from, read_files, owns_folder } = *settings;
    let steps = steps_in(folder);
    let mode = if owns_folder && !steps.is_empty() { ResumeMode::Auto } else { mode };
    steps.iter().try_for_each(|&step| refuse_verl_checkpoint(&step_folder(folder, step)))?;
    let checkpoint = match (mode, from) {
        (ResumeMode::Auto, _) => newest_usable(folder, &steps, read_files, console)?,
        (ResumeMode::ResumePath, Some(path)) => {
            refuse_verl_checkpoint(path)?;
            Some(Checkpoint::open(path, read_files).map_err(|unusable| match unusable {
                Unusable::TooNew(error) => error,
                Unusable::Damaged(cause) => Error::new(
                    "trainer.resume_from_path",
                    format!("{} is not a whole checkpoint ({cause})", path.display()),
                    "check the path, or name an earlier checkpoint",
                ),
            })?)
        }
        _ => None,
    };
    match checkpoint {
        Some(other) if other.command != command => Err(Error::new(
            other.path.display(),
            format!(
                "`ferl {}` wrote this checkpoint, so `ferl {command}` cannot resume it",
                other.command
            ),
            "to start from its weights, give it as model.path and choose another trainer.default_local_dir",
        )),
        checkpoint => Ok(checkpoint),
    }
}

/// As in verl, `latest_checkpointed_iteration.txt` decides, so editing it rolls a run back.
fn newest_usable(
    folder: &Path,
    steps: &[u64],
    read_files: bool,
    console: &dyn Console,
) -> Result<Option<Checkpoint>> {
    let latest = latest_step(folder);
    let mut damage = Vec::new();
    if let Some(latest) = latest.filter(|latest| !steps.contains(latest)) {
        damage.push(format!("{} is missing", step_folder(folder, latest).display()));
    }
    for &step in steps.iter().filter(|&&step| latest.is_none_or(|latest| step <= latest)) {
        let path = step_folder(folder, step);
        match Checkpoint::open(&path, read_files) {
            Ok(checkpoint) => {
                for damage in damage {
                    console.warn(&format!("{damage}; going on from step {step} instead"));
                }
                return Ok(Some(checkpoint));
            }
            Err(Unusable::TooNew(error)) => return Err(error),
            Err(Unusable::Damaged(cause)) => {
                damage.push(format!("{} is damaged ({cause})", path.display()))
            }
        }
    }
    let Some(damage) = damage.first() else { return Ok(None) };
    let cause = format!("no checkpoint can be resumed: {damage}");
    Err(Error::new(folder.display(), cause, START_AFRESH))
}

fn refuse_verl_checkpoint(checkpoint: &Path) -> Result<()> {
    let folders = [checkpoint.to_owned(), checkpoint.join("actor")];
    let mut entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    let is_verls =
        |name: &str| name.ends_with(".pt") || name == "fsdp_config.json" || name == "dist_ckpt";
    if checkpoint.join(MANIFEST).exists()
        || !entries.any(|entry| is_verls(&entry.file_name().to_string_lossy()))
    {
        return Ok(());
    }
    Err(Error::new(
        checkpoint.display(),
        "this is one of verl's checkpoints, which ferl neither resumes nor changes",
        format!(
            "merge its weights with `python -m verl.model_merger merge --backend fsdp --local_dir {} --target_dir MERGED`, \
             then set model.path=MERGED and another trainer.default_local_dir",
            checkpoint.join("actor").display()
        ),
    ))
}
