//! `trainer.default_local_dir`: settings, metrics and checkpoints.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ferl_base::{IoContext, Result};
use ferl_config::ResumeMode;
use ferl_protocol::{Digests, Worker};

use super::checkpoint::{Checkpoint, LATEST, Snapshot, step_folder, steps_in};
use super::files::{numbered, partial, publish, record_file, stage, write_atomically};
use super::history::{self, METRICS};
use super::inputs::CODE;
use super::origins::{Fingerprints, fingerprints};
use super::retention::{Retention, is_finite_step, mark_rolling};
use super::superseded::set_aside;
use super::{Lock, RunPlan};
use crate::{Metrics, Reporter};

pub(crate) const SETTINGS: &str = "settings.yaml";
/// Why the latest start of the run failed.
pub(crate) const ERROR: &str = "error.txt";

pub(super) struct RunFolder {
    pub plan: RunPlan,
    /// The step and path of the checkpoint last written or resumed from.
    pub newest: Option<(u64, PathBuf)>,
    origins: Fingerprints,
    /// The last step that vouches for the checkpoints before it, or 0.
    last_finite_step: u64,
    _record_locks: Vec<Lock>,
}

impl RunFolder {
    /// Call it with the folder locked, and the models' files at hand.
    pub fn open(plan: RunPlan, reporter: &dyn Reporter) -> Result<Self> {
        let written = plan.record_folders.iter().filter(|_| !plan.schedule.only_validate);
        let _record_locks =
            written.map(|folder| Lock::of_records(folder)).collect::<Result<_>>()?;
        let origins = fingerprints(&plan.origins, plan.resume.as_ref());
        let newest =
            plan.resume.as_ref().map(|checkpoint| (checkpoint.step, checkpoint.path.clone()));
        let mut folder = Self { plan, newest, origins, last_finite_step: 0, _record_locks };
        folder.begin(reporter)?;
        Ok(folder)
    }

    fn path(&self) -> &Path {
        &self.plan.info.folder
    }

    /// Writes to `path` from now on, which is where the folder has been moved.
    pub fn follow(&mut self, path: PathBuf) {
        if let Some((_, newest)) = &mut self.newest
            && let Ok(inner) = newest.strip_prefix(&self.plan.info.folder)
        {
            *newest = path.join(inner);
        }
        self.plan.info.folder = path;
    }

    /// Makes the folder describe one history: the one that this run continues.
    fn begin(&mut self, reporter: &dyn Reporter) -> Result<()> {
        let settings = self.path().join(SETTINGS);
        if !self.plan.schedule.only_validate {
            self.clear_scratch();
            self.last_finite_step = self.rewind(reporter)?;
            self.plan.inputs.save_code(self.path())?;
            let _ = fs::remove_file(self.path().join(ERROR));
        } else if settings.exists() {
            return Ok(());
        }
        write_atomically(&settings, |file| file.write_all(self.plan.settings_yaml.as_bytes()))
    }

    /// Sets aside all that came after the checkpoint that this run goes on from. Returns the
    /// last finite step that descends from the checkpoints which stay.
    fn rewind(&self, reporter: &dyn Reporter) -> Result<u64> {
        let [metrics, settings] = [METRICS, SETTINGS].map(|name| self.path().join(name));
        // A checkpoint from elsewhere shares no history with this folder.
        let own = self.plan.resume.as_ref().filter(|_| self.plan.info.is_resumed);
        let is_kept = |step: u64| own.is_some_and(|checkpoint| step <= checkpoint.step);

        let (mut kept, mut is_logged, mut drops_lines) = (Vec::new(), false, false);
        let (mut last_logged, mut last_finite) = (0, 0);
        history::read(self.path(), |text, line| {
            if let Some((step, _)) = line.as_ref().filter(|(_, figures)| is_finite_step(figures)) {
                last_finite = *step;
            }
            match line {
                Some((step, _)) if is_kept(step) => {
                    kept.extend([text, b"\n"].concat());
                    is_logged |= !is_kept(step + 1);
                }
                line => {
                    drops_lines = true;
                    last_logged = line.map_or(last_logged, |(step, _)| step);
                }
            }
        })?;
        if last_logged > 0 && self.plan.resume_mode == ResumeMode::Auto {
            let start = own.map_or("the start, having no checkpoint".into(), |checkpoint| {
                format!("its checkpoint of step {}", checkpoint.step)
            });
            reporter.note(&format!(
                "The run had reached step {last_logged}, and goes on from {start}."
            ));
        }

        let later = steps_in(self.path()).into_iter().filter(|&step| !is_kept(step));
        let mut moved = Vec::from_iter(later.map(|step| step_folder(self.path(), step)));
        let mut copied = vec![metrics.clone(), settings.clone()];
        if own.is_none() {
            // First, so that it never names a checkpoint that has gone.
            moved.insert(0, self.path().join(LATEST));
        } else if !moved.is_empty() {
            // Without it, a kill would leave the choice to a checkpoint that has yet to move.
            copied.push(self.path().join(LATEST));
        }
        moved.extend(self.later_records());
        if !self.plan.inputs.is_code_saved(self.path()) {
            moved.push(self.path().join(CODE));
        }
        // A checkpoint has its own copy of the settings. Without one, the file may be the user's.
        let has_other_settings = own.is_none()
            && fs::read(&settings).is_ok_and(|text| text != self.plan.settings_yaml.as_bytes());
        if has_other_settings || drops_lines || moved.iter().any(|path| path.exists()) {
            set_aside(&copied, &moved, reporter)?;
        }

        write_atomically(&metrics, |file| file.write_all(&kept))?;
        let Some(checkpoint) = own else {
            return Ok(0);
        };
        if !is_logged {
            history::append(self.path(), checkpoint.step, &checkpoint.metrics())?;
        }
        write_atomically(&self.path().join(LATEST), |file| write!(file, "{}", checkpoint.step))?;
        Ok(last_finite.min(checkpoint.step + 1))
    }

    /// The `STEP.jsonl` files of the steps that this run has yet to take.
    fn later_records(&self) -> impl Iterator<Item = PathBuf> {
        let first = self.plan.resume.as_ref().map_or(0, |checkpoint| checkpoint.step + 1);
        self.plan.record_folders.iter().flat_map(move |folder| {
            let steps = numbered(folder, "", ".jsonl").filter(move |&step| step >= first);
            steps.map(|step| record_file(folder, step))
        })
    }

    /// Where a checkpoint is while it is written or removed, so that half of one has no name.
    fn scratch(&self) -> PathBuf {
        partial(&self.path().join("checkpoint"))
    }

    /// What a killed run or a failed save has left there only takes up space.
    fn clear_scratch(&self) {
        let _ = fs::remove_dir_all(self.scratch());
    }

    pub fn save(&mut self, worker: &mut dyn Worker, snapshot: Snapshot) -> Result<()> {
        let (step, latest) = (snapshot.step, self.path().join(LATEST));
        let path = step_folder(self.path(), step);
        // A new name each time: another node may still know the last one as the folder that it became.
        let unnamed = step_folder(&self.scratch(), step);
        let write = || {
            self.clear_scratch();
            let made = fs::create_dir(self.scratch()).and_then(|()| fs::create_dir(&unnamed));
            made.at(&unnamed, "make the checkpoint's folder")?;
            let mut written = Digests::new();
            for &(role, _) in &self.plan.saved {
                let saved = worker.save(role, unnamed.join(role.name()))?;
                self.plan.tokenizer.save(&saved.weights)?;
                written.extend(saved.digests);
            }
            let is_rolling = snapshot.is_rolling;
            Checkpoint::seal(&unnamed, &written, &self.plan, self.origins.clone(), snapshot)?;
            // After the manifest, which must not list a file that the user may delete.
            if is_rolling {
                mark_rolling(&unnamed).at(&unnamed, "mark the rolling checkpoint")?;
            }
            history::sync(self.path())?;
            stage(&latest, |file| write!(file, "{step}"))?;
            publish(&unnamed, &path).at(&path, "publish the checkpoint")
        };
        let written = write();
        self.clear_scratch();
        written?;
        self.newest = Some((step, path));
        publish(&partial(&latest), &latest).at(&latest, "write the file")
    }

    pub fn retention(&self) -> Retention<'_> {
        let (keep, last_finite_step) = (&self.plan.saved, self.last_finite_step);
        Retention { folder: self.path(), keep, last_finite_step }
    }

    /// Notes a step's figures. Returns whether they are the first to vouch for the newest checkpoint.
    pub fn vouches(&mut self, step: u64, metrics: &Metrics) -> bool {
        let is_awaited =
            self.newest.as_ref().is_some_and(|(newest, _)| *newest >= self.last_finite_step);
        if is_finite_step(metrics) {
            self.last_finite_step = step;
        }
        is_awaited && self.last_finite_step == step
    }

    /// The only place that removes a checkpoint.
    pub fn prune(&self) -> io::Result<()> {
        self.retention().expired().into_iter().try_for_each(|expired| {
            fs::rename(expired, self.scratch())?;
            fs::remove_dir_all(self.scratch())
        })
    }
}
