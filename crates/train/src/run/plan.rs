//! The part of a plan that RL and SFT share, and what is shown of it before a run starts.

use std::sync::Arc;

use ferl_base::{Bytes, Error, Problem, Result};
use ferl_config::ResumeMode;
use ferl_data::Tokenizer;
use ferl_runs::{Checkpoint, Cursor, RunSpec, Schedule};
use ferl_worker::machine;

use crate::checkpoint::saved_roles;
use crate::origins::{self, Origin};
use crate::plan::{Epochs, Models};
use crate::supervisor::Supervisor;
use crate::{Ending, Outcome, Reporter, Summary};

pub(crate) struct RunPlan {
    pub spec: RunSpec,
    /// `None` if the run only validates.
    pub epochs: Option<Epochs>,
    pub loggers: Vec<String>,
    pub profile: bool,
    pub tokenizer: Arc<Tokenizer>,
    pub origins: Vec<Origin>,
}

/// The result of a check, which must be there once no problem has been found.
pub(crate) fn passed<T>(result: Option<T>) -> Result<T> {
    result.ok_or_else(|| Error::internal("plan", "a check failed without a problem"))
}

/// `epochs`, counting the rows that were trained on up to the checkpoint.
pub(crate) fn resumed_epochs(mut epochs: Epochs, resume: Option<&Checkpoint>) -> Epochs {
    if let Some(checkpoint) = resume {
        let batch = checkpoint.settings["data"]["train_batch_size"].as_u64().unwrap_or(0);
        epochs.resume(checkpoint.step, checkpoint.epochs, batch as usize);
    }
    epochs
}

impl RunPlan {
    pub fn describe(&self, summary: &mut Summary) {
        summary.add("folder", self.spec.info.folder.display().to_string());
        let Some(checkpoint) = &self.spec.resume else { return };
        let (step, path) = (checkpoint.step, checkpoint.path.display());
        summary.add("resume", format!("after step {step}, from {path}"));
        for difference in self.spec.differences(checkpoint) {
            summary.add("changed", difference.text);
        }
        if self.is_reordered() {
            summary.add("changed", "the rows have another order, so a new epoch begins");
        }
    }

    pub fn is_reordered(&self) -> bool {
        let saved = self.spec.resume.as_ref().and_then(|checkpoint| checkpoint.epochs);
        self.epochs.zip(saved).is_some_and(|(epochs, saved)| epochs.is_reordered(saved))
    }

    /// Where the run draws next, given the checkpoint's cursor. In another order of the rows, the
    /// rest of an epoch would repeat some and miss others.
    pub fn resumed_cursor(&self, saved: Cursor) -> Cursor {
        if self.is_reordered() { saved.at_new_epoch() } else { saved }
    }

    /// Refuses a checkpoint of other models. One that the user has named goes to `warn` instead.
    pub(super) fn check_origins(&self, warn: impl FnOnce(Error)) -> Result<()> {
        let Some(checkpoint) = &self.spec.resume else { return Ok(()) };
        let checked = origins::check(&self.origins, checkpoint);
        if self.spec.resume_mode != ResumeMode::ResumePath {
            return checked;
        }
        checked.unwrap_or_else(warn);
        Ok(())
    }

    /// Warns at start-up, since the first save may come only after the last step.
    fn warn_of_a_full_disk(&self, models: &Models, reporter: &dyn Reporter) {
        let Schedule { only_validate, save_last, save_every, .. } = self.spec.schedule;
        let needed = saved_roles(&self.spec.saved).iter().map(|&it| models.saved_bytes(it)).sum();
        let (saves, folder) =
            (!only_validate && (save_last || save_every.is_some()), &self.spec.info.folder);
        if let Some(free) = machine::free_disk(folder).filter(|&free| saves && free < needed) {
            reporter.warn(&format!(
                "a checkpoint takes {}, and the disk of {} has {} free; make room before the first save, or choose another trainer.default_local_dir",
                Bytes(needed), folder.display(), Bytes(free),
            ));
        }
    }
}

/// Shows the plan. Returns the outcome if that is all there is to do.
pub(crate) fn announce(
    run: Option<&RunPlan>,
    summary: &Summary,
    models: &Models,
    is_dry_run: bool,
    supervisor: &Supervisor,
) -> Result<Option<Outcome>> {
    let reporter = supervisor.reporter;
    if supervisor.is_restart() {
        let resume = run.and_then(|run| run.spec.resume.as_ref());
        let note = resume
            .map(|it| format!("Going on after step {}, from {}.", it.step, it.path.display()));
        reporter.note(
            note.as_deref().unwrap_or("There is no checkpoint, so this goes back to the start."),
        );
        return Ok(None);
    }
    if let Some(run) = run {
        run.spec.check_ownership()?;
        if !is_dry_run
            && !run.spec.owes_validation()?
            && let Some(checkpoint) = run.spec.finished(&reporter)?
        {
            return Ok(Some(Outcome {
                ending: Ending::AlreadyFinished,
                step: checkpoint.step,
                folder: Some(run.spec.info.folder.clone()),
                checkpoint: Some(checkpoint.path.clone()),
                metrics: checkpoint.metrics(),
            }));
        }
        let warn = |it: &Problem| reporter.warn(&format!("{}: {}", it.subject, it.cause));
        run.check_origins(|error| error.problems().iter().for_each(warn))?;
    }
    reporter.summary(summary);
    run.inspect(|run| run.warn_of_a_full_disk(models, reporter));
    Ok(is_dry_run.then(|| {
        models.warn_of_bad_files(reporter);
        Outcome::empty(Ending::DryRun)
    }))
}
