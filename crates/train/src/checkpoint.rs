//! Checkpoints in terms of roles and tokenizers, which `ferl_runs` does not know.

use std::path::PathBuf;

use ferl_base::Result;
use ferl_data::Tokenizer;
use ferl_protocol::Role;
use ferl_runs::{Checkpoint, SavedModel};

pub(crate) trait CheckpointExt {
    /// The role's folder, if the checkpoint has one.
    fn role(&self, role: Role) -> Option<PathBuf>;
    /// Gives chat templates the run's first date, so that its prompts stay the same on any later day.
    fn restore_date(&self, tokenizer: &mut Tokenizer) -> Result<()>;
}

impl CheckpointExt for Checkpoint {
    fn role(&self, role: Role) -> Option<PathBuf> {
        self.model(role.name())
    }

    fn restore_date(&self, tokenizer: &mut Tokenizer) -> Result<()> {
        self.template_date.as_ref().map_or(Ok(()), |date| tokenizer.set_date(date))
    }
}

pub(crate) fn saved_model(role: Role, keep: Option<usize>) -> SavedModel {
    SavedModel { name: role.name(), keep, is_trained: role != Role::Reference }
}

pub(crate) fn saved_roles(saved: &[SavedModel]) -> Vec<Role> {
    let roles = [Role::Actor, Role::Critic, Role::Reference].into_iter();
    roles.filter(|role| saved.iter().any(|model| model.name == role.name())).collect()
}
