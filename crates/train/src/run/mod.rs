//! A run under way: its folder, its loggers, and the step that it has reached.

mod divergence;
mod plan;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use ferl_base::{Error, Result};
use ferl_data::Tokenizer;
use ferl_protocol::{Digests, Role, Worker};
use ferl_runs::{Alerts, Checkpoint, Fingerprints, GROUPS, RunFolder, Schedule, Snapshot};
use serde_json::Value;

use self::divergence::SkippedUpdates;
pub(crate) use self::plan::{RunPlan, announce, passed, resumed_epochs};
use crate::checkpoint::saved_roles;
use crate::loggers::Loggers;
use crate::origins::fingerprints;
use crate::plan::Epochs;
use crate::supervisor::Supervisor;
use crate::{Ending, Metrics, Outcome, Progress, Reporter, ValidationSample};

const GOES_ON: &str = "With trainer.resume_mode=auto, the default, the same command goes on.";

/// What a checkpoint takes from a trainer.
pub(crate) trait TrainerState {
    /// It has the models.
    fn worker(&mut self) -> &mut dyn Worker;

    /// The driver's own state.
    fn state(&self) -> Value;

    /// Makes `folder`, if there are finished groups to keep in it.
    fn store_groups(&self, _folder: &Path) -> Result<()> {
        Ok(())
    }
}

/// Why a run ends early.
pub(crate) enum Halt {
    Interrupted,
    /// The state is still that of the last completed step, so it is worth saving.
    Stopped(Error),
    /// The error came in the middle of an update, so the state is not saved.
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(crate) struct Run<'a> {
    pub reporter: &'a dyn Reporter,
    pub schedule: Schedule,
    /// The last step that is complete.
    pub step: u64,
    /// Whether that step's validation is due and has not ended.
    pub owes_validation: bool,
    pub skipped: SkippedUpdates,
    pub supervisor: &'a Supervisor<'a>,
    /// `None` for an evaluation, which leaves nothing behind.
    folder: Option<RunFolder>,
    writer: Option<CheckpointWriter>,
    is_profiled: bool,
    /// When the run began, or last saved.
    saved_at: Instant,
    metrics: Metrics,
    alerts: Alerts,
}

/// What is the same in all of a run's checkpoints.
struct CheckpointWriter {
    roles: Vec<Role>,
    tokenizer: Arc<Tokenizer>,
    epochs: Option<Epochs>,
    origins: Fingerprints,
}

impl CheckpointWriter {
    /// Returns the digests of the files that the workers wrote.
    fn write_models(&self, worker: &mut dyn Worker, folder: &Path) -> Result<Digests> {
        let mut written = Digests::new();
        for &role in &self.roles {
            let saved = worker.save(role, folder.join(role.name()))?;
            self.tokenizer.save(&saved.weights)?;
            written.extend(saved.digests);
        }
        Ok(written)
    }
}

impl<'a> Run<'a> {
    /// Takes the folder for this run. `load` reads the weights, and only if that works is anything
    /// in the folder changed.
    pub fn start<T>(
        plan: RunPlan,
        supervisor: &'a Supervisor<'a>,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let &Supervisor { host, reporter, .. } = supervisor;
        supervisor.lock_folder()?;
        let loaded = load()?;
        // Weights from the hub may have arrived only now.
        plan.check_origins(|_| ())?;
        let RunPlan { spec, epochs, loggers, profile, tokenizer, origins } = plan;
        let mut run = Self::evaluation(supervisor);
        (run.schedule, run.is_profiled) = (spec.schedule, profile);
        run.step = spec.resume.as_ref().map_or(0, |checkpoint| checkpoint.step);
        run.owes_validation = spec.owes_validation()?;
        let (roles, origins) =
            (saved_roles(&spec.saved), fingerprints(&origins, spec.resume.as_ref()));
        run.writer = Some(CheckpointWriter { roles, tokenizer, epochs, origins });
        let folder = run.folder.insert(RunFolder::open(spec, &reporter)?);
        run.alerts = folder.alerts()?;
        let start = || Loggers::start(&loggers, &folder.spec.info, host, reporter);
        supervisor.loggers.borrow_mut().get_or_insert_with(start);
        Ok((run, loaded))
    }

    /// Whether no step follows the one that is under way.
    pub fn is_at_last_step(&self) -> bool {
        self.step + 1 >= self.schedule.total_steps
    }

    /// The run's folder, if it is to get a profile.
    pub fn profiled_folder(&self) -> Option<&Path> {
        self.folder.as_ref().filter(|_| self.is_profiled).map(RunFolder::path)
    }

    pub fn evaluation(supervisor: &'a Supervisor<'a>) -> Self {
        Self {
            reporter: supervisor.reporter,
            schedule: Schedule { only_validate: true, ..Schedule::default() },
            step: 0,
            owes_validation: false,
            skipped: SkippedUpdates::default(),
            supervisor,
            folder: None,
            writer: None,
            is_profiled: false,
            saved_at: Instant::now(),
            metrics: Metrics::new(),
            alerts: Alerts::default(),
        }
    }

    /// Returns the number of the step that begins.
    pub fn begin_step(&self) -> u64 {
        self.supervisor.begin_step(self.step + 1);
        self.step + 1
    }

    pub fn show(&self, phase: &'static str, part: Option<(usize, usize)>) {
        let total_steps = self.schedule.total_steps;
        self.supervisor.show(Progress { step: self.step, total_steps, phase, part });
    }

    /// Shows progress, and says whether to go on. A wait for rewards must not hide a lost worker.
    pub fn poll(&self, phase: &'static str, done: usize, of: usize) -> ControlFlow<()> {
        self.show(phase, Some((done, of)));
        if self.supervisor.host.is_interrupted() || self.supervisor.check_workers().is_err() {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }

    pub fn check_interrupt(&self) -> Result<(), Halt> {
        if self.supervisor.host.is_interrupted() { Err(Halt::Interrupted) } else { Ok(()) }
    }

    /// Finds the run's folder again if it has been moved. Fails if it has been removed.
    fn follow_folder(&mut self) -> Result<()> {
        match (&mut self.folder, self.supervisor.locate_folder()) {
            (Some(folder), Some(path)) => folder.follow(path),
            (Some(_), None) => self.supervisor.check_folder()?,
            (None, _) => {}
        }
        Ok(())
    }

    /// Takes `step` as complete. If it shows that the newest checkpoint is good, older ones may go.
    pub fn complete(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        self.step = step;
        let confirms =
            self.folder.as_mut().is_some_and(|folder| folder.confirms_newest(step, metrics));
        if confirms { self.prune() } else { Ok(()) }
    }

    /// Records the metrics of the step just completed.
    pub fn log(&mut self, metrics: Metrics) -> Result<()> {
        if metrics.is_empty() {
            return Ok(());
        }
        let followed = self.follow_folder();
        let log = |folder: &RunFolder| folder.log(self.step, &metrics);
        let written = followed.and_then(|()| self.folder.iter().try_for_each(log));
        if let Some(loggers) = &mut *self.supervisor.loggers.borrow_mut()
            && self.schedule.logs(self.step)
            // If the folder has moved, a logger would make the old one again.
            && self.supervisor.check_folder().is_ok()
        {
            loggers.log(self.step, &metrics, self.reporter);
        }
        for alert in self.alerts.observe(self.step, &metrics) {
            self.reporter.warn(&alert.to_string());
        }
        self.metrics = metrics;
        written
    }

    /// After a validation has failed, leaves it for the resumed run.
    pub fn defer_validation(&mut self) -> Result<()> {
        self.supervisor.check_workers()?;
        self.owes_validation = true;
        let step = self.step;
        self.reporter.note(&format!("Step {step} will be validated when the run is resumed."));
        Ok(())
    }

    /// Records the validation that the checkpoint of this step went without.
    pub fn log_owed_validation(&mut self, metrics: Metrics) -> Result<()> {
        self.log(metrics)?;
        self.owes_validation = false;
        let resume = self.folder.as_ref().and_then(|folder| folder.spec.resume.as_ref());
        self.metrics.extend(resume.into_iter().flat_map(Checkpoint::metrics));
        Ok(())
    }

    pub fn log_samples(&mut self, step: u64, samples: &[ValidationSample]) {
        if let Some(loggers) = &mut *self.supervisor.loggers.borrow_mut() {
            loggers.log_samples(step, samples, self.reporter);
        }
    }

    /// Saves the step just completed. The next checkpoint replaces a rolling one.
    pub fn save(
        &mut self,
        trainer: &mut dyn TrainerState,
        metrics: &Metrics,
        is_rolling: bool,
    ) -> Result<()> {
        self.show("saving", None);
        self.follow_folder()?;
        let (Some(folder), Some(writer)) = (&mut self.folder, &self.writer) else { return Ok(()) };
        let snapshot = Snapshot {
            step: self.step,
            state: trainer.state(),
            metrics,
            owes_validation: self.owes_validation,
            origins: writer.origins.clone(),
            epochs: writer.epochs.map(|epochs| epochs.saved(self.step)),
            template_date: writer.tokenizer.date(),
        };
        let saved = folder.save(snapshot, is_rolling, |path| {
            let written = writer.write_models(trainer.worker(), path)?;
            // Last, since more groups may finish while the models are written.
            trainer.store_groups(&path.join(GROUPS)).map(|()| written)
        });
        self.saved_at = Instant::now();
        saved
    }

    pub fn is_rolling_save_due(&self) -> bool {
        self.schedule.saves_rolling(self.step, self.saved_at.elapsed())
    }

    pub fn prune(&mut self) -> Result<()> {
        self.follow_folder()?;
        self.folder.iter().try_for_each(RunFolder::prune)
    }

    fn checkpoint(&self) -> Option<&(u64, PathBuf)> {
        self.folder.as_ref()?.newest.as_ref()
    }

    /// Saves the last completed step, unless it is saved or is the start.
    pub fn save_progress(&mut self, trainer: &mut dyn TrainerState) -> Result<()> {
        if self.step > self.checkpoint().map_or(0, |(step, _)| *step) {
            self.save(trainer, &self.metrics.clone(), false)?;
        }
        if let Some((step, path)) = self.checkpoint() {
            self.reporter.note(&format!("Step {step} is saved in {}.", path.display()));
        }
        Ok(())
    }

    /// Names the last checkpoint of a run that ends with steps that could not be saved.
    pub fn report_last_checkpoint(&self) {
        match self.checkpoint() {
            _ if self.schedule.only_validate => {}
            Some((step, path)) => {
                let earlier = self.folder.as_ref().and_then(RunFolder::earlier_good_checkpoint);
                let kind = if earlier.is_some() { "" } else { " good" };
                let last = format!("The last{kind} checkpoint is of step {step}");
                self.reporter.note(&format!("{last}, in {}. {GOES_ON}", path.display()));
                self.suggest_rollback();
            }
            None if self.step > 0 => self.reporter.note("No step has been saved."),
            None => {}
        }
    }

    /// Names the last good checkpoint of a failed run, whose newest one may hold diverged weights.
    pub fn suggest_rollback(&self) {
        if let Some((step, path)) =
            self.folder.as_ref().and_then(RunFolder::earlier_good_checkpoint)
        {
            self.reporter.note(&format!(
                "If the weights have diverged, go back to step {step}, the last that went on to give a \
                 finite step: trainer.resume_mode=resume_path trainer.resume_from_path={}",
                path.display()
            ));
        }
    }

    pub fn finish(self, ending: Ending) -> Outcome {
        let checkpoint = self.checkpoint().cloned();
        match (ending, &checkpoint) {
            _ if self.schedule.only_validate => {}
            (Ending::Interrupted, None) => self.reporter.note("Interrupted before the first step ended, so there is nothing to save."),
            (Ending::Interrupted, _) if self.step == self.schedule.total_steps => self.reporter.note("Interrupted in the last validation. Training is complete, and the same command validates again."),
            (Ending::Interrupted, Some(_)) => self.reporter.note(&format!("Interrupted. {GOES_ON}")),
            (_, Some((step, path))) if *step == self.step => self.reporter.note(&format!("Finished. Step {step} is saved in {}.", path.display())),
            _ => self.reporter.note("Finished."),
        }
        Outcome {
            ending,
            step: self.step,
            folder: self.folder.map(|folder| folder.spec.info.folder),
            checkpoint: checkpoint.map(|(_, path)| path),
            metrics: self.metrics,
        }
    }
}
