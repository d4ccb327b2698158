//! What is settled about a run before it starts.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ferl_base::{Bytes, Error, Result};
use ferl_config::ResumeMode;
use ferl_data::Tokenizer;
use ferl_protocol::Role;
use ferl_worker::machine;
use serde_json::Value;

use super::checkpoint::{Checkpoint, step_folder};
use super::{Inputs, Origin, history, origins, ownership};
use crate::cursor::Cursor;
use crate::plan::{Epochs, Models};
use crate::supervisor::Supervisor;
use crate::{Ending, Metrics, Outcome, Reporter, RunInfo, Summary};

/// When things happen. A period also falls on the last step.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Schedule {
    pub total_steps: u64,
    pub validate_first: bool,
    pub only_validate: bool,
    pub validate_every: Option<usize>,
    pub save_every: Option<usize>,
    /// Seconds between rolling checkpoints, or 0.
    pub roll_every_s: f64,
    pub save_last: bool,
    pub log_every: usize,
}

impl Schedule {
    pub fn validates(&self, step: u64) -> bool {
        self.validate_every
            .is_some_and(|period| step.is_multiple_of(period as u64) || step == self.total_steps)
    }

    pub fn saves(&self, step: u64) -> bool {
        let is_due = self.save_every.is_some_and(|period| step.is_multiple_of(period as u64));
        is_due || (self.save_last && step == self.total_steps)
    }

    /// Whether a rolling checkpoint is due, `unsaved` after the last save.
    pub(super) fn rolls(&self, step: u64, unsaved: Duration) -> bool {
        let is_on = self.save_every.is_none() && self.roll_every_s > 0.0;
        is_on && step < self.total_steps && unsaved.as_secs_f64() >= self.roll_every_s
    }

    pub(super) fn logs(&self, step: u64) -> bool {
        step.is_multiple_of(self.log_every as u64)
            || step == self.total_steps
            || self.validates(step)
            || self.only_validate
    }
}

/// What RL and SFT both say about a run.
pub(crate) struct RunPlan {
    /// `train` or `sft`. A checkpoint resumes only under the command that wrote it.
    pub command: &'static str,
    pub info: RunInfo,
    pub settings_yaml: String,
    /// Whether the user chose the folder, and so any checkpoint that is in it.
    pub is_folder_named: bool,
    pub inputs: Inputs,
    /// `None` if the run only validates.
    pub epochs: Option<Epochs>,
    pub loggers: Vec<String>,
    pub schedule: Schedule,
    /// The models to save, each with how many of its checkpoints to keep.
    pub saved: Vec<(Role, Option<usize>)>,
    /// Where it writes `STEP.jsonl`.
    pub record_folders: Vec<PathBuf>,
    pub profile: bool,
    pub tokenizer: Arc<Tokenizer>,
    pub origins: Vec<Origin>,
    pub resume_mode: ResumeMode,
    pub resume: Option<Checkpoint>,
}

impl RunInfo {
    pub(crate) fn new(
        project: &str,
        experiment: &str,
        folder: &Path,
        settings: Value,
        resume: Option<&Checkpoint>,
    ) -> Self {
        // Either path may go through a link.
        let is_resumed = resume.is_some_and(|checkpoint| {
            let ours = step_folder(folder, checkpoint.step).canonicalize();
            ours.is_ok_and(|ours| checkpoint.path.canonicalize().is_ok_and(|its| its == ours))
        });
        Self {
            project: project.into(),
            experiment: experiment.into(),
            folder: folder.into(),
            settings,
            is_resumed,
        }
    }
}

impl RunPlan {
    pub fn describe(&self, summary: &mut Summary) {
        summary.add("folder", self.info.folder.display().to_string());
        if let Some(checkpoint) = &self.resume {
            let (step, path) = (checkpoint.step, checkpoint.path.display());
            summary.add("resume", format!("after step {step}, from {path}"));
            for difference in self.differences(checkpoint) {
                summary.add("changed", difference.text);
            }
            if self.is_reordered() {
                summary.add("changed", "the rows have another order, so a new epoch begins");
            }
        }
    }

    fn is_reordered(&self) -> bool {
        let saved = self.resume.as_ref().and_then(|checkpoint| checkpoint.epochs);
        self.epochs.zip(saved).is_some_and(|(epochs, saved)| epochs.is_reordered(saved))
    }

    /// Where the run draws next, given the checkpoint's cursor. In another order of the rows, the
    /// rest of an epoch would repeat some and miss others.
    pub fn resumed_cursor(&self, saved: Cursor) -> Cursor {
        if self.is_reordered() { saved.at_new_epoch() } else { saved }
    }

    /// Refuses a checkpoint of other models. One that the user has named goes to `warn` instead.
    pub(super) fn check_origins(&self, warn: impl FnOnce(Error)) -> Result<()> {
        match self.resume.as_ref().map(|checkpoint| origins::check(&self.origins, checkpoint)) {
            Some(Err(error)) if self.resume_mode == ResumeMode::ResumePath => warn(error),
            Some(Err(error)) => return Err(error),
            _ => {}
        }
        Ok(())
    }

    /// Whether the run was stopped in a validation, which it has yet to repeat.
    pub(super) fn owes_validation(&self) -> Result<bool> {
        let can_validate = self.info.is_resumed && self.schedule.validate_every.is_some();
        match self.resume.as_ref().filter(|saved| saved.owes_validation && can_validate) {
            Some(saved) => Ok(!history::has_validation(&self.info.folder, saved.step)?),
            None => Ok(false),
        }
    }

    /// Better now than at the first save, which may be the last step.
    fn warn_of_a_full_disk(&self, models: &Models, reporter: &dyn Reporter) {
        let Schedule { only_validate, save_last, save_every, .. } = self.schedule;
        let needed = self.saved.iter().map(|&(role, _)| models.saved_bytes(role)).sum();
        let saves = !only_validate && (save_last || save_every.is_some());
        if let Some(free) =
            machine::free_disk(&self.info.folder).filter(|&free| saves && free < needed)
        {
            reporter.warn(&format!(
                "a checkpoint takes {}, and the disk of {} has {} free; make room before the first save, or choose another trainer.default_local_dir",
                Bytes(needed), self.info.folder.display(), Bytes(free),
            ));
        }
    }

    /// Says so, if the checkpoint is of the last step. That is an error unless it is the result of
    /// this very command, since a script would take it for one.
    fn already_finished(&self, reporter: &dyn Reporter) -> Result<Option<Outcome>> {
        let is_last = |checkpoint: &&Checkpoint| {
            checkpoint.step >= self.schedule.total_steps && !self.schedule.only_validate
        };
        let Some(checkpoint) = self.resume.as_ref().filter(is_last) else { return Ok(None) };
        let (path, step, total) =
            (checkpoint.path.display(), checkpoint.step, self.schedule.total_steps);
        let ways = "To go on, raise trainer.total_training_steps or trainer.total_epochs.\n\
             To start afresh, choose another trainer.default_local_dir, or set trainer.resume_mode=disable.";
        let differences = self.differences(checkpoint);
        if !differences.is_empty() {
            let cause = format!(
                "it holds step {step} of {total}, so there is nothing to train with these changes:{}",
                ownership::list(&differences)
            );
            return Err(Error::new(path, cause, ways));
        }
        reporter.note(&format!(
            "This run has already finished: {path} holds step {step} of {total}.\n{ways}"
        ));
        Ok(Some(Outcome {
            ending: Ending::AlreadyFinished,
            step,
            folder: Some(self.info.folder.clone()),
            checkpoint: Some(checkpoint.path.clone()),
            metrics: checkpoint.metrics(),
        }))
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
        reporter.note(&match run.and_then(|run| run.resume.as_ref()) {
            Some(Checkpoint { step, path, .. }) => {
                format!("Going on after step {step}, from {}.", path.display())
            }
            None => "There is no checkpoint, so this goes back to the start.".into(),
        });
        return Ok(None);
    }
    if let Some(run) = run {
        run.check_ownership()?;
        if !is_dry_run
            && !run.owes_validation()?
            && let Some(outcome) = run.already_finished(reporter)?
        {
            return Ok(Some(outcome));
        }
        run.check_origins(|error| {
            for problem in error.problems() {
                reporter.warn(&format!("{}: {}", problem.subject, problem.cause));
            }
        })?;
    }
    reporter.summary(summary);
    if let Some(run) = run {
        run.warn_of_a_full_disk(models, reporter);
    }
    Ok(is_dry_run.then(|| {
        models.warn_of_bad_files(reporter);
        Outcome {
            ending: Ending::DryRun,
            step: 0,
            folder: None,
            checkpoint: None,
            metrics: Metrics::new(),
        }
    }))
}
