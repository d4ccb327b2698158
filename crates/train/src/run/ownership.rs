//! Whether the checkpoint in a folder belongs to this run, and what has changed since it was saved.

use ferl_base::{Error, Result};
use ferl_config::{ChangeKind, Command, Resolved, ResumeMode, changes};
use serde_json::{Value, json};

use super::{Checkpoint, RunPlan};

/// One way in which a run differs from the checkpoint that it would go on from.
pub(super) struct Difference {
    pub text: String,
    /// Whether it makes this another run, and not the same one for longer or on other resources.
    is_essential: bool,
}

/// Whether the user chose the run's folder, by its path or by the experiment's name. A file that
/// only spells out the default, as saved settings do, chooses nothing.
pub(crate) fn is_folder_named<T: Command>(resolved: &Resolved<T>) -> bool {
    let trainer = |settings: &T| json!(settings)["trainer"].take();
    let (ours, usual) = (trainer(&resolved.settings), trainer(&T::default()));
    let text = |name: &Value| name.as_str().unwrap_or_default().to_owned();
    let (project, experiment) = (text(&ours["project_name"]), text(&usual["experiment_name"]));
    let keys = ["trainer.default_local_dir", "trainer.experiment_name"];
    keys.iter().any(|key| resolved.is_given_by_caller(key))
        || ours["default_local_dir"] != format!("checkpoints/{project}/{experiment}")
}

impl RunPlan {
    pub(super) fn differences(&self, checkpoint: &Checkpoint) -> Vec<Difference> {
        // Another validation of the same weights is what `trainer.val_only` is for.
        let is_revalidation = |name: &str| {
            let names = ["data.val_", "rollout.val_kwargs", super::inputs::VALIDATION_DATA];
            self.schedule.only_validate && names.iter().any(|start| name.starts_with(start))
        };
        let mut settings = changes(&checkpoint.settings, &self.info.settings);
        // A folder that has been moved still holds the same run.
        settings.retain(|it| !(self.info.is_resumed && it.key == "trainer.default_local_dir"));
        let settings = settings.into_iter().map(|change| Difference {
            is_essential: change.kind == ChangeKind::Learning && !is_revalidation(&change.key),
            text: change.to_string(),
        });
        let inputs = self.inputs.changed(&checkpoint.inputs).map(|name| Difference {
            is_essential: !self.inputs.may_hold_secrets(name) && !is_revalidation(name),
            text: format!("{name} has changed"),
        });
        settings.chain(inputs).collect()
    }

    /// Every run that names no folder gets the same one, so there a checkpoint may be another run's.
    pub(super) fn check_ownership(&self) -> Result<()> {
        let is_unchosen = !self.is_folder_named && self.resume_mode == ResumeMode::Auto;
        let Some(checkpoint) = self.resume.as_ref().filter(|_| is_unchosen) else {
            return Ok(());
        };
        let mut differences = self.differences(checkpoint);
        differences.retain(|difference| difference.is_essential);
        if differences.is_empty() {
            return Ok(());
        }
        let folder = self.info.folder.display();
        Err(Error::new(
            &folder,
            format!("this default folder holds another run:{}", list(&differences)),
            format!(
                "for a new run, set trainer.experiment_name=NAME, or set that one aside with \
                 trainer.resume_mode=disable.\n\
                 To go on with it under these changes, name it: trainer.default_local_dir={folder}"
            ),
        ))
    }
}

/// Each on a line of its own.
pub(super) fn list(differences: &[Difference]) -> String {
    differences.iter().flat_map(|difference| ["\n  ", &difference.text]).collect()
}
