//! What is settled about a run and its folder before it starts.

use std::path::PathBuf;
use std::time::Duration;

use ferl_base::Result;
use ferl_config::{Command, Resolved, ResumeMode};
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, step_folder};
use crate::inputs::Inputs;
use crate::metrics::has_validation;
use crate::retention::SavedModel;

/// When a run validates, saves and logs. Periods are in steps, and also fall on the last step.
#[derive(Debug, Clone, Copy, Default)]
pub struct Schedule {
    pub total_steps: u64,
    pub validate_first: bool,
    pub only_validate: bool,
    pub validate_every: Option<usize>,
    pub save_every: Option<usize>,
    /// Seconds between rolling checkpoints, or 0.
    pub rolling_save_s: f64,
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

    /// Whether a rolling checkpoint is due, when the last save was `unsaved` ago.
    pub fn saves_rolling(&self, step: u64, unsaved: Duration) -> bool {
        let is_on = self.save_every.is_none() && self.rolling_save_s > 0.0;
        is_on && step < self.total_steps && unsaved.as_secs_f64() >= self.rolling_save_s
    }

    pub fn logs(&self, step: u64) -> bool {
        step.is_multiple_of(self.log_every as u64)
            || step == self.total_steps
            || self.validates(step)
            || self.only_validate
    }
}

/// What loggers are told about a run.
#[derive(Debug, Clone)]
pub struct RunInfo {
    pub project: String,
    pub experiment: String,
    pub folder: PathBuf,
    /// The resolved settings, without their secrets.
    pub settings: Value,
    /// Whether the run goes on from a checkpoint in `folder`.
    pub is_resumed: bool,
}

/// What RL and SFT both say about a run's folder.
pub struct RunSpec {
    /// `train` or `sft`. A checkpoint resumes only under the command that wrote it.
    pub command: &'static str,
    pub info: RunInfo,
    pub settings_yaml: String,
    /// Whether the user chose the folder, by its path or by the experiment's name. A file that
    /// only spells out the default, as saved settings do, chooses nothing.
    pub is_folder_named: bool,
    pub resume_mode: ResumeMode,
    pub resume: Option<Checkpoint>,
    pub inputs: Inputs,
    pub schedule: Schedule,
    pub saved: Vec<SavedModel>,
    /// The folders in which the run writes `STEP.jsonl`.
    pub record_folders: Vec<PathBuf>,
}

impl RunSpec {
    /// Fills in what both commands' settings say alike. The fields after `resume` are left empty.
    pub fn new<T: Command>(
        command: &'static str,
        resolved: &Resolved<T>,
        resume_mode: ResumeMode,
        resume: Option<Checkpoint>,
    ) -> Self {
        let (ours, usual) = (json!(resolved.settings), json!(T::default()));
        let text = |tree: &Value, key| tree["trainer"][key].as_str().unwrap_or_default().to_owned();
        let [project, experiment, folder] =
            ["project_name", "experiment_name", "default_local_dir"].map(|key| text(&ours, key));
        let keys = ["trainer.default_local_dir", "trainer.experiment_name"];
        let is_folder_named = keys.iter().any(|key| resolved.is_given_by_caller(key))
            || folder != format!("checkpoints/{project}/{}", text(&usual, "experiment_name"));
        let (folder, settings) = (PathBuf::from(folder), resolved.shown());
        // Either path may go through a symbolic link.
        let is_resumed = resume.as_ref().is_some_and(|checkpoint| {
            let ours = step_folder(&folder, checkpoint.step).canonicalize();
            ours.is_ok_and(|ours| checkpoint.path.canonicalize().is_ok_and(|its| its == ours))
        });
        Self {
            command,
            info: RunInfo { project, experiment, folder, settings, is_resumed },
            settings_yaml: resolved.to_yaml(),
            is_folder_named,
            resume_mode,
            resume,
            inputs: Inputs::default(),
            schedule: Schedule::default(),
            saved: Vec::new(),
            record_folders: Vec::new(),
        }
    }

    /// Whether the run was stopped in a validation, which it has yet to repeat.
    pub fn owes_validation(&self) -> Result<bool> {
        let can_validate = self.info.is_resumed && self.schedule.validate_every.is_some();
        let stopped = self.resume.as_ref().filter(|saved| saved.owes_validation && can_validate);
        stopped.map_or(Ok(false), |saved| Ok(!has_validation(&self.info.folder, saved.step)?))
    }
}
