//! `trainer.default_local_dir`: settings, metrics and checkpoints.

use std::fs;
use std::path::{Path, PathBuf};

use ferl_base::{IoContext, Result};
use ferl_config::ResumeMode;
use ferl_protocol::Digests;

use crate::Console;
use crate::alerts::Alerts;
use crate::checkpoint::{Checkpoint, LATEST, Snapshot, step_folder, steps_in};
use crate::files::{self, ERROR, METRICS, SETTINGS, partial, publish, stage, write_atomically};
use crate::inputs::CODE;
use crate::lock::Lock;
use crate::metrics::{self, Metrics};
use crate::retention::{Retention, is_finite_step, mark_rolling};
use crate::spec::RunSpec;
use crate::superseded::set_aside;

pub struct RunFolder {
    pub spec: RunSpec,
    /// The step and path of the checkpoint last written or resumed from.
    pub newest: Option<(u64, PathBuf)>,
    /// The last step with a finite gradient, which shows that earlier checkpoints are good, or 0.
    last_finite_step: u64,
    _record_locks: Vec<Lock>,
}

/// `metrics.jsonl`, split at the checkpoint that a run goes on from.
#[derive(Default)]
struct SplitLog {
    /// The lines up to and including the checkpoint's step.
    kept: Vec<u8>,
    has_checkpoint_step: bool,
    /// Whether any line is later or damaged, and the step of the last later one.
    drops_lines: bool,
    last_dropped_step: u64,
    last_finite_step: u64,
}

impl RunFolder {
    /// The caller holds the folder's [`Lock`].
    pub fn open(spec: RunSpec, console: &dyn Console) -> Result<Self> {
        let written = spec.record_folders.iter().filter(|_| !spec.schedule.only_validate);
        let _record_locks =
            written.map(|folder| Lock::of_records(folder)).collect::<Result<_>>()?;
        let newest = spec.resume.as_ref().map(|saved| (saved.step, saved.path.clone()));
        let mut folder = Self { spec, newest, last_finite_step: 0, _record_locks };
        folder.begin(console)?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.spec.info.folder
    }

    /// Writes to `path` from now on, which is where the folder has been moved.
    pub fn follow(&mut self, path: PathBuf) {
        if let Some((_, newest)) = &mut self.newest
            && let Ok(inner) = newest.strip_prefix(&self.spec.info.folder)
        {
            *newest = path.join(inner);
        }
        self.spec.info.folder = path;
    }

    /// Leaves in the folder only the history that this run continues.
    fn begin(&mut self, console: &dyn Console) -> Result<()> {
        let settings = self.path().join(SETTINGS);
        if !self.spec.schedule.only_validate {
            self.clear_scratch();
            self.last_finite_step = self.rewind(console)?;
            self.spec.inputs.save_code(self.path())?;
            let _ = fs::remove_file(self.path().join(ERROR));
        } else if settings.exists() {
            return Ok(());
        }
        write_atomically(&settings, |file| file.write_all(self.spec.settings_yaml.as_bytes()))
    }

    /// Sets aside all that came after the checkpoint that this run goes on from. Returns the
    /// last finite step that descends from the checkpoints which stay.
    fn rewind(&self, console: &dyn Console) -> Result<u64> {
        // A checkpoint from elsewhere shares no history with this folder.
        let own = self.spec.resume.as_ref().filter(|_| self.spec.info.is_resumed);
        let kept_step = own.map(|checkpoint| checkpoint.step);
        let log = self.split_log(kept_step)?;
        if let (reached @ 1.., ResumeMode::Auto) = (log.last_dropped_step, self.spec.resume_mode) {
            let start = kept_step.map(|step| format!("its checkpoint of step {step}"));
            let start = start.unwrap_or("the start, having no checkpoint".into());
            console.note(&format!("The run had reached step {reached}, and goes on from {start}."));
        }
        self.set_aside_after(kept_step, log.drops_lines, console)?;

        write_atomically(&self.path().join(METRICS), |file| file.write_all(&log.kept))?;
        let Some(checkpoint) = own else { return Ok(0) };
        if !log.has_checkpoint_step {
            self.log(checkpoint.step, &checkpoint.metrics())?;
        }
        write_atomically(&self.path().join(LATEST), |file| write!(file, "{}", checkpoint.step))?;
        Ok(log.last_finite_step.min(checkpoint.step + 1))
    }

    fn split_log(&self, kept_step: Option<u64>) -> Result<SplitLog> {
        let mut log = SplitLog::default();
        metrics::read(self.path(), |text, line| {
            let step = line.as_ref().map(|(step, _)| *step);
            if let Some((step, _)) = line.filter(|(_, metrics)| is_finite_step(metrics)) {
                log.last_finite_step = step;
            }
            if step.is_some() && step <= kept_step {
                log.kept.extend([text, b"\n"].concat());
                log.has_checkpoint_step |= step == kept_step;
            } else {
                log.drops_lines = true;
                log.last_dropped_step = step.unwrap_or(log.last_dropped_step);
            }
        })?;
        Ok(log)
    }

    /// Moves to `superseded` what a run would overwrite that keeps only the steps up to `kept_step`.
    fn set_aside_after(
        &self,
        kept_step: Option<u64>,
        drops_lines: bool,
        console: &dyn Console,
    ) -> Result<()> {
        let later = steps_in(self.path()).into_iter().filter(|&step| Some(step) > kept_step);
        let mut moved = Vec::from_iter(later.map(|step| step_folder(self.path(), step)));
        let mut copied = vec![self.path().join(METRICS), self.path().join(SETTINGS)];
        if kept_step.is_none() {
            // It moves first, so that it never names a checkpoint that has gone.
            moved.insert(0, self.path().join(LATEST));
        } else if !moved.is_empty() {
            // It stays, or after a kill the run would resume a checkpoint that had yet to move.
            copied.push(self.path().join(LATEST));
        }
        let first_step = self.spec.resume.as_ref().map_or(0, |checkpoint| checkpoint.step + 1);
        for folder in &self.spec.record_folders {
            let steps = files::recorded_steps(folder).into_iter().flatten();
            let later = steps.filter(|&step| step >= first_step);
            moved.extend(later.map(|step| files::record_file(folder, step)));
        }
        if !self.spec.inputs.is_code_saved(self.path()) {
            moved.push(self.path().join(CODE));
        }
        // A checkpoint has its own copy of the settings. Without one, the file may be the user's.
        let is_other = |text: Vec<u8>| text != self.spec.settings_yaml.as_bytes();
        let has_other_settings =
            kept_step.is_none() && fs::read(self.path().join(SETTINGS)).is_ok_and(is_other);
        if has_other_settings || drops_lines || moved.iter().any(|path| path.exists()) {
            set_aside(&copied, &moved, console)?;
        }
        Ok(())
    }

    /// Appends a step's line to `metrics.jsonl`.
    pub fn log(&self, step: u64, metrics: &Metrics) -> Result<()> {
        metrics::append(self.path(), step, metrics)
    }

    /// Alerts that have seen the logged steps. Any that is still firing will be raised once more.
    pub fn alerts(&self) -> Result<Alerts> {
        let mut alerts = Alerts::new(&self.spec.info.settings);
        metrics::read(self.path(), |_, line| {
            if let Some((step, metrics)) = line {
                alerts.observe(step, &metrics);
            }
        })?;
        alerts.rearm();
        Ok(alerts)
    }

    /// Holds a checkpoint while it is written or removed, so that no `global_step_N` is incomplete.
    fn scratch(&self) -> PathBuf {
        partial(&self.path().join("checkpoint"))
    }

    /// Removes what a killed run or a failed save has left in the scratch folder.
    fn clear_scratch(&self) {
        let _ = fs::remove_dir_all(self.scratch());
    }

    /// `write_models` fills the folder that it is given, and returns the files that are durable.
    pub fn save(
        &mut self,
        snapshot: Snapshot,
        is_rolling: bool,
        write_models: impl FnOnce(&Path) -> Result<Digests>,
    ) -> Result<()> {
        let (step, latest) = (snapshot.step, self.path().join(LATEST));
        let path = step_folder(self.path(), step);
        // A new name each time, since another node's cache may still map the last one to its checkpoint.
        let unnamed = step_folder(&self.scratch(), step);
        let write = || {
            self.clear_scratch();
            let made = fs::create_dir(self.scratch()).and_then(|()| fs::create_dir(&unnamed));
            made.at(&unnamed, "make the checkpoint's folder")?;
            let (RunSpec { command, info, inputs, .. }, written) =
                (&self.spec, write_models(&unnamed)?);
            Checkpoint::seal(&unnamed, &written, command, &info.settings, inputs, snapshot)?;
            // After the manifest, which must not list a file that the user may delete.
            if is_rolling {
                mark_rolling(&unnamed).at(&unnamed, "mark the rolling checkpoint")?;
            }
            metrics::sync(self.path())?;
            stage(&latest, |file| write!(file, "{step}"))?;
            publish(&unnamed, &path).at(&path, "publish the checkpoint")
        };
        let written = write();
        self.clear_scratch();
        written?;
        self.newest = Some((step, path));
        publish(&partial(&latest), &latest).at(&latest, "write the file")
    }

    fn retention(&self) -> Retention<'_> {
        let (models, last_finite_step) = (&self.spec.saved, self.last_finite_step);
        Retention { folder: self.path(), models, last_finite_step }
    }

    /// The step and path of the last good checkpoint, unless that is the newest.
    pub fn earlier_good_checkpoint(&self) -> Option<(u64, PathBuf)> {
        let good = self.retention().last_good()?;
        (good.0 < self.newest.as_ref()?.0).then_some(good)
    }

    /// Notes a step's metrics. Returns whether they are the first to show the newest checkpoint good.
    pub fn confirms_newest(&mut self, step: u64, metrics: &Metrics) -> bool {
        let is_awaited =
            self.newest.as_ref().is_some_and(|(newest, _)| *newest >= self.last_finite_step);
        if is_finite_step(metrics) {
            self.last_finite_step = step;
        }
        is_awaited && self.last_finite_step == step
    }

    /// The only place that removes a checkpoint.
    pub fn prune(&self) -> Result<()> {
        let removed = self.retention().expired().into_iter().try_for_each(|expired| {
            fs::rename(expired, self.scratch())?;
            fs::remove_dir_all(self.scratch())
        });
        removed.at(self.path(), "remove an old checkpoint")
    }
}
