//! Whether the checkpoint in a folder belongs to this run, and what has changed since it was saved.

use ferl_base::{Error, Result};
use ferl_config::{ChangeKind, ResumeMode, changes};

use crate::Console;
use crate::checkpoint::Checkpoint;
use crate::inputs::{REWARD_FUNCTION, VALIDATION_DATA};
use crate::spec::RunSpec;

/// How the names of the settings and inputs begin that only validation reads.
const VALIDATION: &[&str] = &["data.val_", "rollout.val_kwargs", VALIDATION_DATA];

/// The same for the resources that may still shape a response or its reward.
const SHAPING_RESOURCES: &[&str] = &[
    "ray_kwargs.ray_init.runtime_env",
    "reward.sql.",
    "reward.timeout_s",
    "rollout.agent.timeout_s",
    "rollout.dtype",
    "rollout.multi_turn.tool_timeout_s",
];

fn is_among(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}

/// One way in which a run differs from the checkpoint that it would go on from.
pub struct Difference {
    pub text: String,
    /// Whether it makes this another run, and not the same one for longer or on other resources.
    is_essential: bool,
    /// Whether a group that was sampled and scored before it might now come out otherwise.
    shapes_groups: bool,
}

impl RunSpec {
    pub fn differences(&self, checkpoint: &Checkpoint) -> Vec<Difference> {
        // Another validation of the same weights is what `trainer.val_only` is for.
        let is_revalidation =
            |name: &str| self.schedule.only_validate && is_among(name, VALIDATION);
        let mut settings = changes(&checkpoint.settings, &self.info.settings);
        // A folder that has been moved still holds the same run.
        settings.retain(|it| !(self.info.is_resumed && it.key == "trainer.default_local_dir"));
        let settings = settings.into_iter().map(|change| Difference {
            is_essential: change.kind == ChangeKind::Learning && !is_revalidation(&change.key),
            shapes_groups: match change.kind {
                ChangeKind::Learning => !is_among(&change.key, VALIDATION),
                _ => is_among(&change.key, SHAPING_RESOURCES),
            },
            text: change.to_string(),
        });
        let inputs = self.inputs.changed(&checkpoint.inputs).map(|name| Difference {
            is_essential: !self.inputs.may_hold_secrets(name) && !is_revalidation(name),
            shapes_groups: !is_among(name, VALIDATION),
            text: format!("{name} has changed"),
        });
        let media = self.inputs.with_changed_media(&checkpoint.media).map(|name| Difference {
            is_essential: !is_revalidation(name),
            shapes_groups: !is_among(name, VALIDATION),
            text: format!("an image or a video that {name} names has changed"),
        });
        settings.chain(inputs).chain(media).collect()
    }

    /// Whether this run would sample and score the checkpoint's finished groups in the same way.
    pub fn agrees_on_groups(&self, checkpoint: &Checkpoint) -> bool {
        // No setting shows whether the reward is a function that was given to `ferl.train`.
        checkpoint.had_input(REWARD_FUNCTION) == self.inputs.checksums.contains_key(REWARD_FUNCTION)
            && !self.differences(checkpoint).iter().any(|difference| difference.shapes_groups)
    }

    /// Refuses another run's checkpoint in the default folder, which all runs that name none share.
    pub fn check_ownership(&self) -> Result<()> {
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

    /// The checkpoint, if it is of the last step. That is an error unless it is the result of this
    /// very command, since a script would take it for one.
    pub fn finished(&self, console: &dyn Console) -> Result<Option<&Checkpoint>> {
        let total = self.schedule.total_steps;
        let is_last = |saved: &&Checkpoint| saved.step >= total && !self.schedule.only_validate;
        let Some(checkpoint) = self.resume.as_ref().filter(is_last) else { return Ok(None) };
        let (path, holds) =
            (checkpoint.path.display(), format!("holds step {} of {total}", checkpoint.step));
        let limits_prompts = !checkpoint.settings["rollout"]["total_rollout_steps"].is_null();
        let ways = format!(
            "To go on, raise {}trainer.total_training_steps or trainer.total_epochs.\n\
             To start afresh, choose another trainer.default_local_dir, or set trainer.resume_mode=disable.",
            if limits_prompts { "rollout.total_rollout_steps, " } else { "" },
        );
        let changes = list(&self.differences(checkpoint));
        if !changes.is_empty() {
            let cause =
                format!("it {holds}, so there is nothing to train with these changes:{changes}");
            return Err(Error::new(path, cause, ways));
        }
        console.note(&format!("This run has already finished: {path} {holds}.\n{ways}"));
        Ok(Some(checkpoint))
    }
}

/// The text of each difference, on an indented line of its own.
fn list(differences: &[Difference]) -> String {
    differences.iter().flat_map(|difference| ["\n  ", &difference.text]).collect()
}
