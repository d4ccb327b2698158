//! A run under way: its folder, its loggers, and the step that it has reached.

mod checkpoint;
mod files;
mod folder;
mod history;
mod loggers;
mod plan;
mod resume;
mod rolling;
mod superseded;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use ferl_base::{IoContext, Result};

pub(crate) use self::checkpoint::{Checkpoint, latest_in};
pub(crate) use self::files::{append_line, record_file, write_atomically};
use self::folder::RunFolder;
pub(crate) use self::loggers::Loggers;
pub(crate) use self::plan::{RunPlan, Schedule, announce};
pub(crate) use self::resume::{ResumeSettings, find_resume, latest_checkpoint};
pub(crate) use self::superseded::set_aside;
use crate::drive::{Halt, Method};
use crate::supervisor::Supervisor;
use crate::{Ending, Metrics, Outcome, Progress, Reporter, ValidationSample, Watch};

pub(crate) struct Run<'a> {
    pub reporter: &'a dyn Reporter,
    pub schedule: Schedule,
    /// The last step that is complete.
    pub step: u64,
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
        let folder = RunFolder::lock(plan)?;
        let loaded = load()?;
        folder.begin(*reporter)?;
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
            Self { schedule, step, watch, folder: Some(folder), ..Self::evaluation(supervisor) },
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

    /// Records the figures of the step just completed.
    pub fn log(&mut self, metrics: Metrics) -> Result<()> {
        if metrics.is_empty() {
            return Ok(());
        }
        if let Some(folder) = &self.folder {
            history::append(&folder.plan.info.folder, self.step, &metrics)?;
        }
        if let Some(loggers) = &mut *self.supervisor.loggers.borrow_mut()
            && self.schedule.logs(self.step)
        {
            loggers.log(self.step, &metrics, self.reporter);
        }
        for warning in self.watch.observe(self.step, &metrics) {
            self.reporter.warn(&warning.to_string());
        }
        self.metrics = metrics;
        Ok(())
    }

    pub fn log_samples(&mut self, step: u64, samples: &[ValidationSample]) {
        if let Some(loggers) = &mut *self.supervisor.loggers.borrow_mut() {
            loggers.log_samples(step, samples, self.reporter);
        }
    }

    pub fn save(&mut self, method: &mut dyn Method, metrics: &Metrics) -> Result<()> {
        self.show("saving", None);
        let (worker, state) = method.state();
        let folder = self.folder.as_mut();
        let saved = folder.map_or(Ok(()), |folder| folder.save(worker, self.step, state, metrics));
        self.saved_at = Instant::now();
        saved
    }

    pub fn rolls(&self) -> bool {
        self.schedule.rolls(self.step, self.saved_at.elapsed())
    }

    /// Saves the rolling checkpoint.
    pub fn roll(&mut self, method: &mut dyn Method, metrics: &Metrics) -> Result<()> {
        self.save(method, metrics)?;
        if let Some((_, path)) = self.checkpoint() {
            rolling::mark(path).at(path, "mark the rolling checkpoint")?;
        }
        self.prune()
    }

    /// Call it only once a newer checkpoint is durable.
    pub fn prune(&self) -> Result<()> {
        self.folder.as_ref().map_or(Ok(()), |folder| {
            let (path, newest) = (&folder.plan.info.folder, self.checkpoint());
            let pruned = rolling::prune(path, newest.map_or(0, |(step, _)| *step));
            pruned.and_then(|()| folder.prune()).at(path, "remove an old checkpoint")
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

    pub fn finish(self, ending: Ending) -> Outcome {
        let checkpoint = self.checkpoint().cloned();
        match (ending, &checkpoint) {
            _ if self.schedule.only_validate => {}
            (Ending::Interrupted, None) => self.reporter.note("Interrupted before the first step ended, so there is nothing to save."),
            (Ending::Interrupted, _) if self.step == self.schedule.total_steps => self.reporter.note("Interrupted in the last validation. Training is complete."),
            (Ending::Interrupted, Some(_)) => self.reporter.note("Interrupted. With trainer.resume_mode=auto, the default, the same command goes on."),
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
