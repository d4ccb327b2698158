//! A run under way: its folder, its loggers, and the step that it has reached.

mod checkpoint;
mod files;
mod folder;
mod history;
mod inputs;
mod lock;
mod loggers;
mod origins;
mod ownership;
mod plan;
mod resume;
mod retention;
mod superseded;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use ferl_base::{IoContext, Result};

use self::checkpoint::Snapshot;
pub(crate) use self::checkpoint::{Checkpoint, latest_in};
pub(crate) use self::files::{append_line, record_file, write_atomically};
use self::folder::RunFolder;
pub(crate) use self::folder::{ERROR, SETTINGS};
pub use self::history::{METRICS, MetricsLine};
pub(crate) use self::inputs::{Inputs, REWARD_FUNCTION, TRAINING_DATA, VALIDATION_DATA};
pub(crate) use self::lock::Lock;
pub(crate) use self::loggers::Loggers;
pub(crate) use self::origins::Origin;
pub(crate) use self::ownership::is_folder_named;
pub(crate) use self::plan::{RunPlan, Schedule, announce};
pub(crate) use self::resume::{ResumeSettings, find_resume, latest_checkpoint};
pub(crate) use self::superseded::set_aside;
use crate::drive::{Halt, Method};
use crate::learn::SkippedUpdates;
use crate::supervisor::Supervisor;
use crate::{Ending, Metrics, Outcome, Progress, Reporter, ValidationSample, Watch};

const GOES_ON: &str = "With trainer.resume_mode=auto, the default, the same command goes on.";

pub(crate) struct Run<'a> {
    pub reporter: &'a dyn Reporter,
    pub schedule: Schedule,
    /// The last step that is complete.
    pub step: u64,
    /// Whether that step's validation is due and has not ended.
    pub owes_validation: bool,
    pub skipped: SkippedUpdates,
    supervisor: &'a Supervisor<'a>,
    /// `None` for an evaluation, which leaves nothing behind.
    folder: Option<RunFolder>,
    /// When the run began, or last saved.
    saved_at: Instant,
    metrics: Metrics,
    watch: Watch,
}

impl<'a> Run<'a> {
    /// Takes the folder for this run. `load` reads the weights, and only if that works is anything
    /// in the folder changed.
    pub fn start<T>(
        plan: RunPlan,
        supervisor: &'a Supervisor<'a>,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let Supervisor { host, reporter, loggers, .. } = supervisor;
        let (schedule, step) =
            (plan.schedule, plan.resume.as_ref().map_or(0, |checkpoint| checkpoint.step));
        supervisor.lock_folder()?;
        let loaded = load()?;
        // Weights from the hub may have arrived only now.
        plan.check_origins(|_| ())?;
        let owes_validation = plan.owes_validation()?;
        let folder = RunFolder::open(plan, *reporter)?;
        let mut watch = Watch::new(&folder.plan.info.settings);
        history::read(&folder.plan.info.folder, |_, line| {
            if let Some((step, metrics)) = line {
                watch.observe(step, &metrics);
            }
        })?;
        watch.forget_warnings();
        let start = || Loggers::start(&folder.plan.loggers, &folder.plan.info, *host, *reporter);
        loggers.borrow_mut().get_or_insert_with(start);
        Ok((
            Self {
                schedule,
                step,
                owes_validation,
                watch,
                folder: Some(folder),
                ..Self::evaluation(supervisor)
            },
            loaded,
        ))
    }

    /// The run's folder, if it is to get a profile.
    pub fn profiled_folder(&self) -> Option<&Path> {
        let plan = &self.folder.as_ref()?.plan;
        plan.profile.then_some(&plan.info.folder)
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
            saved_at: Instant::now(),
            metrics: Metrics::new(),
            watch: Watch::default(),
        }
    }

    /// Returns its number.
    pub fn begin_step(&self) -> u64 {
        self.supervisor.begin_step(self.step + 1);
        self.step + 1
    }

    pub fn show(&self, phase: &'static str, part: Option<(usize, usize)>) {
        let total_steps = self.schedule.total_steps;
        self.supervisor.show(Progress { step: self.step, total_steps, phase, part });
    }

    /// Shows progress, and says whether to go on. A wait for rewards must not hide a lost worker.
    pub fn watch(&self, phase: &'static str, done: usize, of: usize) -> ControlFlow<()> {
        self.show(phase, Some((done, of)));
        if self.supervisor.host.is_interrupted() || self.check_workers().is_err() {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }

    pub fn check_interrupt(&self) -> Result<(), Halt> {
        if self.supervisor.host.is_interrupted() { Err(Halt::Interrupted) } else { Ok(()) }
    }

    /// Once a worker is lost, nothing can be saved.
    pub fn check_workers(&self) -> Result<()> {
        self.supervisor.check_workers()
    }

    /// Fails if the run's folder has been moved or removed.
    pub fn check_folder(&self) -> Result<()> {
        self.supervisor.check_folder()
    }

    /// The run's folder, wherever it is by now.
    fn folder(&mut self) -> Result<Option<&mut RunFolder>> {
        let Some(folder) = &mut self.folder else { return Ok(None) };
        match self.supervisor.locate_folder() {
            Some(path) => folder.follow(path),
            None => self.supervisor.check_folder()?,
        }
        Ok(Some(folder))
    }

    /// Takes `step` as complete. If it vouches for the newest checkpoint, older ones may go.
    pub fn complete(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        self.step = step;
        let vouches = self.folder.as_mut().is_some_and(|folder| folder.vouches(step, metrics));
        if vouches { self.prune() } else { Ok(()) }
    }

    /// Records the figures of the step just completed.
    pub fn log(&mut self, metrics: Metrics) -> Result<()> {
        if metrics.is_empty() {
            return Ok(());
        }
        let step = self.step;
        let written = self.folder().and_then(|folder| {
            folder
                .map_or(Ok(()), |folder| history::append(&folder.plan.info.folder, step, &metrics))
        });
        if let Some(loggers) = &mut *self.supervisor.loggers.borrow_mut()
            && self.schedule.logs(self.step)
            // A logger would make the old folder again.
            && self.supervisor.check_folder().is_ok()
        {
            loggers.log(self.step, &metrics, self.reporter);
        }
        for warning in self.watch.observe(self.step, &metrics) {
            self.reporter.warn(&warning.to_string());
        }
        self.metrics = metrics;
        written
    }

    /// Records the validation that the checkpoint of this step went without.
    pub fn log_owed_validation(&mut self, metrics: Metrics) -> Result<()> {
        self.log(metrics)?;
        self.owes_validation = false;
        let resume = self.folder.as_ref().and_then(|folder| folder.plan.resume.as_ref());
        self.metrics.extend(resume.into_iter().flat_map(Checkpoint::metrics));
        Ok(())
    }

    pub fn log_samples(&mut self, step: u64, samples: &[ValidationSample]) {
        if let Some(loggers) = &mut *self.supervisor.loggers.borrow_mut() {
            loggers.log_samples(step, samples, self.reporter);
        }
    }

    pub fn save(&mut self, method: &mut dyn Method, metrics: &Metrics) -> Result<()> {
        self.save_as(method, metrics, false)
    }

    fn save_as(
        &mut self,
        method: &mut dyn Method,
        metrics: &Metrics,
        is_rolling: bool,
    ) -> Result<()> {
        self.show("saving", None);
        let ((worker, state), step, owes_validation) =
            (method.state(), self.step, self.owes_validation);
        let snapshot = Snapshot { step, state, metrics, owes_validation, is_rolling };
        let saved = self.folder()?.map_or(Ok(()), |folder| folder.save(worker, snapshot));
        self.saved_at = Instant::now();
        saved
    }

    pub fn rolls(&self) -> bool {
        self.schedule.rolls(self.step, self.saved_at.elapsed())
    }

    /// Saves the rolling checkpoint.
    pub fn roll(&mut self, method: &mut dyn Method, metrics: &Metrics) -> Result<()> {
        self.save_as(method, metrics, true)?;
        self.prune()
    }

    pub fn prune(&mut self) -> Result<()> {
        self.folder()?.map_or(Ok(()), |folder| {
            folder.prune().at(&folder.plan.info.folder, "remove an old checkpoint")
        })
    }

    fn checkpoint(&self) -> Option<&(u64, PathBuf)> {
        self.folder.as_ref()?.newest.as_ref()
    }

    /// Saves the last completed step, unless it is saved or is the start.
    pub fn save_progress(&mut self, method: &mut dyn Method) -> Result<()> {
        if self.step > self.checkpoint().map_or(0, |(step, _)| *step) {
            self.save(method, &self.metrics.clone())?;
        }
        if let Some((step, path)) = self.checkpoint() {
            self.reporter.note(&format!("Step {step} is saved in {}.", path.display()));
        }
        Ok(())
    }

    /// For a run that ends with steps that could not be saved.
    pub fn tell_what_is_saved(&self) {
        match self.checkpoint() {
            _ if self.schedule.only_validate => {}
            Some((step, path)) => {
                let kind = if self.earlier_good_checkpoint().is_some() { "" } else { " good" };
                self.reporter.note(&format!(
                    "The last{kind} checkpoint is of step {step}, in {}. {GOES_ON}",
                    path.display()
                ));
                self.tell_what_is_good();
            }
            None if self.step > 0 => self.reporter.note("No step has been saved."),
            None => {}
        }
    }

    /// The last good checkpoint, if that is not the newest.
    fn earlier_good_checkpoint(&self) -> Option<(u64, PathBuf)> {
        let good = self.folder.as_ref()?.retention().last_good()?;
        (good.0 < self.checkpoint()?.0).then_some(good)
    }

    /// For a run that fails, perhaps because of the weights in its newest checkpoint.
    pub fn tell_what_is_good(&self) {
        if let Some((step, path)) = self.earlier_good_checkpoint() {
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
            folder: self.folder.map(|folder| folder.plan.info.folder),
            checkpoint: checkpoint.map(|(_, path)| path),
            metrics: self.metrics,
        }
    }
}
