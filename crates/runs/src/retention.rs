//! Which checkpoints a run removes. Whatever the settings ask, the last good one stays.
//!
//! A checkpoint is good once its weights have gone on to give a finite step. Until then they may be
//! the ones that diverged, so the newest checkpoint alone is never enough.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::checkpoint::{GROUPS, MANIFEST, step_folder, steps_in};
use crate::metrics::Metrics;

const ROLLING: &str = "rolling.txt";

/// Marks the one checkpoint that a run keeps by the clock when `trainer.save_freq` is off.
pub(crate) fn mark_rolling(checkpoint: &Path) -> io::Result<()> {
    let text = "A later checkpoint will replace this one. To keep it, delete this file.\n";
    fs::write(checkpoint.join(ROLLING), text)
}

/// Whether a step's metrics show that the weights it began from were sound. A gradient of 0 shows
/// nothing: a ruined model earns equal rewards, and such responses get no backward pass.
pub(crate) fn is_finite_step(metrics: &Metrics) -> bool {
    let norms = ["actor/grad_norm", "critic/grad_norm", "train/grad_norm"];
    let mut norms = norms.into_iter().filter_map(|name| metrics.get(name)).peekable();
    norms.peek().is_some() && norms.all(|&norm| norm.is_finite() && norm > 0.0)
}

/// One of the models that a run's checkpoints hold.
pub struct SavedModel {
    /// Its folder in a checkpoint, such as `actor`.
    pub name: &'static str,
    /// How many checkpoints keep it. `None` is all.
    pub keep: Option<usize>,
    /// Whether a checkpoint cannot be resumed without it.
    pub is_trained: bool,
}

/// The checkpoints in a run's folder.
pub(crate) struct Retention<'a> {
    pub folder: &'a Path,
    pub models: &'a [SavedModel],
    /// The last step for which [`is_finite_step`] held, or 0.
    pub last_finite_step: u64,
}

impl Retention<'_> {
    /// The step and path of each checkpoint, newest first.
    fn checkpoints(&self) -> Vec<(u64, PathBuf)> {
        let all = steps_in(self.folder).into_iter();
        let all = all.map(|step| (step, step_folder(self.folder, step)));
        all.filter(|(_, path)| path.join(MANIFEST).exists()).collect()
    }

    /// The checkpoints that have not lost a trained model to pruning.
    fn resumable(&self) -> impl DoubleEndedIterator<Item = (u64, PathBuf)> {
        self.checkpoints().into_iter().filter(|(_, path)| {
            let mut trained = self.models.iter().filter(|model| model.is_trained);
            trained.all(|model| path.join(model.name).exists())
        })
    }

    pub fn last_good(&self) -> Option<(u64, PathBuf)> {
        self.resumable().find(|(step, _)| *step < self.last_finite_step)
    }

    /// The checkpoints, and the folders inside checkpoints, that are to be removed.
    pub fn expired(&self) -> Vec<PathBuf> {
        // With none known to be good, the oldest is the likeliest to be.
        let spared = self.last_good().or_else(|| self.resumable().next_back());
        let (mut expired, mut newer) = (Vec::new(), 0);
        for (step, path) in self.checkpoints() {
            let is_replaced = newer > 0 && path.join(ROLLING).exists();
            let is_surplus = |model: &&SavedModel| {
                is_replaced || model.keep.is_some_and(|keep| newer >= keep.max(1))
            };
            let surplus = Vec::from_iter(self.models.iter().filter(is_surplus));
            newer += usize::from(!is_replaced);
            if spared.as_ref().is_some_and(|(spared, _)| *spared == step) {
                continue;
            }
            if surplus.len() == self.models.len() {
                expired.push(path);
            } else if !path.is_symlink() {
                // What lies behind a link is outside the run's folder, so only the link can go.
                // Finished groups serve only a resume, which needs every model.
                let groups = (!surplus.is_empty()).then_some(GROUPS);
                let names = surplus.iter().map(|model| model.name).chain(groups);
                expired.extend(names.map(|name| path.join(name)).filter(|part| part.exists()));
            }
        }
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What expires among checkpoints of these steps, of which the negative ones are rolling.
    fn expired(steps: &[i64], keep: [Option<usize>; 2], last_finite_step: u64) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let model = |name, keep| SavedModel { name, keep, is_trained: true };
        let models = &[model("actor", keep[0]), model("critic", keep[1])];
        for step in steps {
            let path = step_folder(folder.path(), step.unsigned_abs());
            models.iter().for_each(|model| fs::create_dir_all(path.join(model.name)).unwrap());
            fs::write(path.join(MANIFEST), "").unwrap();
            if step % 2 == 0 {
                fs::create_dir(path.join(GROUPS)).unwrap();
            }
            if *step < 0 {
                mark_rolling(&path).unwrap();
            }
        }
        let expired = Retention { folder: folder.path(), models, last_finite_step }.expired();
        let short = |path: &PathBuf| path.to_str().unwrap().rsplit('_').next().unwrap().to_owned();
        expired.iter().map(short).collect()
    }

    #[test]
    fn the_last_good_checkpoint_outlasts_every_way_of_pruning() {
        let one = [Some(1); 2];
        assert_eq!(expired(&[1, 2, 3], one, 4), ["2", "1"]);
        assert_eq!(expired(&[1, 2, 3], one, 3), ["1"]);
        assert_eq!(expired(&[1, 2, 3, 4], one, 2), ["3", "2"]);
        assert_eq!(expired(&[5, 6, 7], one, 0), ["6"]);
        assert_eq!(expired(&[1, 2, 3], [None, Some(1)], 3), ["1/critic"]);
        assert_eq!(expired(&[-1, -2, -3], [None; 2], 2), ["2"]);
        assert_eq!(expired(&[-1, -2], [None; 2], 3), ["1"]);
    }

    #[test]
    fn finished_groups_go_with_the_first_model_that_a_checkpoint_loses() {
        assert_eq!(expired(&[2, 4, 6], [None, Some(2)], 7), ["2/critic", "2/groups"]);
    }

    #[test]
    fn a_replaced_rolling_checkpoint_takes_no_others_place() {
        assert_eq!(expired(&[1, -2, 3], [Some(2); 2], 3), [""; 0]);
    }

    #[test]
    fn only_a_real_gradient_shows_that_the_weights_are_good() {
        let holds = |actor: f64, critic: f64| {
            let norms = [("actor/grad_norm".into(), actor), ("critic/grad_norm".into(), critic)];
            is_finite_step(&norms.into())
        };
        assert!(holds(0.5, 2.0) && !is_finite_step(&Metrics::new()));
        assert!(!holds(0.0, 2.0) && !holds(f64::NAN, 2.0) && !holds(0.5, f64::INFINITY));
    }
}
