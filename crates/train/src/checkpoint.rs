//! Checkpoints in terms of roles and tokenizers, which `ferl_runs` does not know.

use std::path::PathBuf;

use ferl_base::Result;
use ferl_data::Tokenizer;
use ferl_protocol::Role;
use ferl_runs::{Checkpoint, SavedModel};

pub(crate) trait CheckpointExt {
    /// The role's folder, if the checkpoint has one.
    fn role(&self, role: Role) -> Option<PathBuf>;
}

impl CheckpointExt for Checkpoint {
    fn role(&self, role: Role) -> Option<PathBuf> {
        self.folder(role.name())
    }
}

/// Gives chat templates a resumed run's first date, so that its prompts are the same on any day.
pub(crate) fn restore_date(resume: Option<&Checkpoint>, tokenizer: &mut Tokenizer) -> Result<()> {
    resume.iter().flat_map(|it| &it.template_date).try_for_each(|date| tokenizer.set_date(date))
}

pub(crate) fn saved_model(role: Role, keep: Option<usize>) -> SavedModel {
    SavedModel { name: role.name(), keep, is_trained: role != Role::Reference }
}

pub(crate) fn saved_roles(saved: &[SavedModel]) -> Vec<Role> {
    let roles = [Role::Actor, Role::Critic, Role::Reference].into_iter();
    roles.filter(|role| saved.iter().any(|model| model.name == role.name())).collect()
}
