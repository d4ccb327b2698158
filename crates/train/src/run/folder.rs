//! `trainer.default_local_dir`: settings, metrics and checkpoints.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Result};
use ferl_protocol::{Digests, Role, Worker};
use serde_json::Value;

use super::RunPlan;
use super::checkpoint::{Checkpoint, LATEST, MANIFEST, step_folder, steps_in};
use super::files::{numbered, partial, publish, record_file, write_atomically};
use super::history::{self, METRICS};
use super::superseded::set_aside;
use crate::{Metrics, Reporter};

const SETTINGS: &str = "settings.yaml";

pub(super) struct RunFolder {
    pub plan: RunPlan,
    /// The step and path of the checkpoint last written or resumed from.
    pub newest: Option<(u64, PathBuf)>,
    /// The system releases it when the process ends, however that happens.
    _lock: File,
}

impl RunFolder {
    pub fn lock(plan: RunPlan) -> Result<Self> {
        let path = &plan.info.folder;
        fs::create_dir_all(path).at(path, "make the run's folder (trainer.default_local_dir)")?;
        let lock = File::create(path.join(".lock")).at(path, "write to the run's folder")?;
        // Any other failure means a file system without locks, which is no reason to refuse a run.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let remedy = "wait for it to end, or choose another trainer.default_local_dir";
            return Err(Error::new(path.display(), "another run is using this folder", remedy));
        }
        let newest =
            plan.resume.as_ref().map(|checkpoint| (checkpoint.step, checkpoint.path.clone()));
        Ok(Self { plan, newest, _lock: lock })
    }

    fn path(&self) -> &Path {
        &self.plan.info.folder
    }

    /// Makes the folder describe one history: the one that this run continues.
    pub fn begin(&self, reporter: &dyn Reporter) -> Result<()> {
        let settings = self.path().join(SETTINGS);
        if !self.plan.schedule.only_validate {
            self.rewind(reporter)?;
        } else if settings.exists() {
            return Ok(());
        }
        write_atomically(&settings, |file| file.write_all(self.plan.settings_yaml.as_bytes()))
    }

    /// Sets aside all that came after the checkpoint that this run goes on from.
    fn rewind(&self, reporter: &dyn Reporter) -> Result<()> {
        let [metrics, settings] = [METRICS, SETTINGS].map(|name| self.path().join(name));
        // A checkpoint from elsewhere shares no history with this folder.
        let own = self.plan.resume.as_ref().filter(|_| self.plan.info.is_resumed);
        let is_kept = |step: u64| own.is_some_and(|checkpoint| step <= checkpoint.step);

        let (mut kept, mut is_logged, mut drops_lines) = (Vec::new(), false, false);
        history::read(self.path(), |text, line| match line {
            Some((step, _)) if is_kept(step) => {
                kept.extend([text, b"\n"].concat());
                is_logged |= !is_kept(step + 1);
            }
            _ => drops_lines = true,
        })?;

        let later = steps_in(self.path()).into_iter().filter(|&step| !is_kept(step));
        let mut moved = Vec::from_iter(later.map(|step| step_folder(self.path(), step)));
        if own.is_none() || !moved.is_empty() {
            // First, so that it never names a checkpoint that has gone.
            moved.insert(0, self.path().join(LATEST));
        }
        moved.extend(self.later_records());
        // A checkpoint has its own copy of the settings. Without one, the file may be the user's.
        let has_other_settings = own.is_none()
            && fs::read(&settings).is_ok_and(|text| text != self.plan.settings_yaml.as_bytes());
        if has_other_settings || drops_lines || moved.iter().any(|path| path.exists()) {
            set_aside(&[metrics.clone(), settings], &moved, reporter)?;
        }

        write_atomically(&metrics, |file| file.write_all(&kept))?;
        let Some(checkpoint) = own else {
            return Ok(());
        };
        if !is_logged {
            history::append(self.path(), checkpoint.step, &checkpoint.metrics())?;
        }
        self.set_latest(checkpoint.step)
    }

    /// The `STEP.jsonl` files of the steps that this run has yet to take.
    fn later_records(&self) -> impl Iterator<Item = PathBuf> {
        let first = self.plan.resume.as_ref().map_or(0, |checkpoint| checkpoint.step + 1);
        self.plan.record_folders.iter().flat_map(move |folder| {
            let steps = numbered(folder, "", ".jsonl").filter(move |&step| step >= first);
            steps.map(|step| record_file(folder, step))
        })
    }

    fn set_latest(&self, step: u64) -> Result<()> {
        write_atomically(&self.path().join(LATEST), |file| write!(file, "{step}"))
    }

    pub fn save(
        &mut self,
        worker: &mut dyn Worker,
        step: u64,
        state: Value,
        metrics: &Metrics,
    ) -> Result<()> {
        let path = step_folder(self.path(), step);
        let scratch = partial(&self.path().join("checkpoint"));
        // A new name each time: another node may still know the last one as the folder that it became.
        let partial = step_folder(&scratch, step);
        let write = || {
            fs::create_dir_all(&partial).at(&partial, "make the checkpoint's folder")?;
            let mut written = Digests::new();
            for &(role, _) in &self.plan.saved {
                let saved = worker.save(role, partial.join(role.name()))?;
                self.plan.tokenizer.save(&saved.weights)?;
                written.extend(saved.digests);
            }
            Checkpoint::seal(
                &partial,
                &written,
                self.plan.command,
                step,
                state,
                &self.plan.info.settings,
                metrics,
            )?;
            publish(&partial, &path).at(&path, "publish the checkpoint")
        };
        // What a killed run left there, and then what a failed save does, only takes up space.
        let discard = || drop(fs::remove_dir_all(&scratch));
        discard();
        let written = write();
        discard();
        written?;
        self.set_latest(step)?;
        self.newest = Some((step, path));
        Ok(())
    }

    /// Removes the checkpoints beyond those that the user wants kept.
    pub fn prune(&self) -> io::Result<()> {
        let checkpoints =
            steps_in(self.path()).into_iter().map(|step| step_folder(self.path(), step));
        for (age, checkpoint) in checkpoints.filter(|path| path.join(MANIFEST).exists()).enumerate()
        {
            let is_expired =
                |(_, keep): &&(Role, Option<usize>)| keep.is_some_and(|keep| age >= keep.max(1));
            let expired: Vec<_> = self
                .plan
                .saved
                .iter()
                .filter(is_expired)
                .map(|(role, _)| checkpoint.join(role.name()))
                .collect();
            if expired.len() == self.plan.saved.len() {
                fs::remove_dir_all(&checkpoint)?;
            } else {
                expired.iter().filter(|folder| folder.exists()).try_for_each(fs::remove_dir_all)?;
            }
        }
        Ok(())
    }
}
