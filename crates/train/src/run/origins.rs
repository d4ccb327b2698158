//! The models that a run began from. A resume still takes the config, the tokenizer, a fixed
//! reference and LoRA's base from them, so they may move, but must be the same models.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use ferl_base::{Error, Problems, Result};
use ferl_model::{Adapter, Base, ModelFolder, fingerprint};
use ferl_protocol::Role;
use ferl_worker::weights_folder;
use serde_json::Value;

use super::Checkpoint;

/// By the name of the role, and under [`ADAPTER`] that of the adapter that the actor began with.
pub(super) type Fingerprints = BTreeMap<String, u32>;

const ADAPTER: &str = "actor/lora_adapter";

pub(crate) struct Origin {
    pub role: Role,
    /// The section of its settings, as in `critic.model`.
    pub key: &'static str,
    /// Its folder need not hold the weights, if a checkpoint replaces them all.
    pub model: ModelFolder,
    /// `None` if it began with a new adapter, or with none.
    pub adapter: Option<PathBuf>,
    /// Whether the reference is read from these files, and not from a checkpoint.
    pub is_reference: bool,
    pub tokenizer_folder: PathBuf,
    pub has_adapter: bool,
}

impl Origin {
    /// Of an actor under LoRA. A new adapter has 0.
    fn adapter_fingerprint(&self) -> Option<u32> {
        (self.role == Role::Actor && self.has_adapter).then_some(())?;
        self.adapter.as_deref().map_or(Some(0), Adapter::fingerprint)
    }
}

/// For the run's checkpoints. Weights that are not at hand keep what `resume` says of them.
pub(super) fn fingerprints(origins: &[Origin], resume: Option<&Checkpoint>) -> Fingerprints {
    let mut known = resume.map(|checkpoint| checkpoint.origins.clone()).unwrap_or_default();
    for origin in origins {
        known.extend(
            fingerprint(&origin.model.path).map(|print| (origin.role.name().into(), print)),
        );
        known.extend(origin.adapter_fingerprint().map(|print| (ADAPTER.into(), print)));
    }
    known
}

/// Checks that `checkpoint` descends from these models, as far as their files are at hand.
pub(super) fn check(origins: &[Origin], checkpoint: &Checkpoint) -> Result<()> {
    let mut problems = Problems::default();
    for origin in origins {
        let Origin { role, key, model, tokenizer_folder, has_adapter, .. } = origin;
        let folder = &model.path;
        let Some(saved) = checkpoint.role(*role) else { continue };
        let (saved, path) = (weights_folder(&saved, *has_adapter), checkpoint.path.display());
        let mut refuse = |subject: String, cause: String| {
            let remedy = format!(
                "restore the model that the run began with, or choose another trainer.default_local_dir \
                 for a new run. If the change is meant, add trainer.resume_mode=resume_path \
                 trainer.resume_from_path={path}"
            );
            problems.add(Error::new(subject, cause, remedy));
        };
        // A copy of the checkpoint's own weights is no mistake: it is how a reference is renewed.
        let is_foreign =
            |(now, began): (u32, &u32)| now != *began && Some(now) != fingerprint(&saved);
        let is_foreign_adapter =
            |(now, began): (u32, &u32)| now != *began && Some(now) != Adapter::fingerprint(&saved);
        let is_other_base = |base: Base| model.checksum().is_ok_and(|now| now != base.checksum);
        if fingerprint(folder).zip(checkpoint.origins.get(role.name())).is_some_and(is_foreign)
            || Base::of_adapter(&saved)?.is_some_and(is_other_base)
        {
            let cause =
                format!("{} holds other weights than {path} was trained from", folder.display());
            refuse(format!("{key}.path"), cause);
        } else if origin.is_reference
            && origin
                .adapter_fingerprint()
                .zip(checkpoint.origins.get(ADAPTER))
                .is_some_and(is_foreign_adapter)
        {
            let cause =
                format!("the reference would not have the adapter that {path} was trained from");
            let subject = origin.adapter.as_ref().map(|adapter| adapter.display().to_string());
            refuse(subject.unwrap_or_else(|| format!("{key}.lora_adapter_path")), cause);
        } else if *role == Role::Actor && differ_in_ids(tokenizer_folder, &saved) {
            let cause = format!("it gives tokens other ids than the tokenizer of {path} does");
            refuse(tokenizer_folder.join(TOKENIZER).display().to_string(), cause);
        }
    }
    problems.finish()
}

const TOKENIZER: &str = "tokenizer.json";

/// Added tokens and templates may change.
fn differ_in_ids(one: &Path, other: &Path) -> bool {
    let [one, other] = [one, other].map(|folder| fs::read(folder.join(TOKENIZER)).ok());
    let ids = |file: &[u8]| {
        let mut tokenizer: Value = serde_json::from_slice(file).ok()?;
        tokenizer.pointer_mut("/model/vocab").map(Value::take)
    };
    one.zip(other).is_some_and(|(one, other)| one != other && ids(&one) != ids(&other))
}
