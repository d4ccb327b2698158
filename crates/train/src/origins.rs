//! The models that a run began from. A resume still takes the config, the tokenizer, a fixed
//! reference and LoRA's base from them, so they may move, but must be the same models.

use std::fs;
use std::path::{Path, PathBuf};

use ferl_base::{Error, Problems, Result};
use ferl_params::peft::{self, Base};
use ferl_params::{checksum, fingerprint};
use ferl_protocol::{ModelFolder, Role};
use ferl_runs::{Checkpoint, Fingerprints};
use ferl_worker::weights_folder;
use serde_json::Value;

use crate::checkpoint::CheckpointExt;

/// The key of the fingerprint of the actor's first adapter. The other keys are the roles' names.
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
    /// The fingerprint of an actor's LoRA adapter, or 0 for a new adapter.
    fn adapter_fingerprint(&self) -> Option<u32> {
        (self.role == Role::Actor && self.has_adapter).then_some(())?;
        self.adapter.as_deref().map_or(Some(0), peft::fingerprint)
    }
}

/// What the run's checkpoints record. Weights that are not on disk keep their entry in `resume`.
pub(crate) fn fingerprints(origins: &[Origin], resume: Option<&Checkpoint>) -> Fingerprints {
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
pub(crate) fn check(origins: &[Origin], checkpoint: &Checkpoint) -> Result<()> {
    let remedy = format!(
        "restore the model that the run began with, or choose another trainer.default_local_dir \
         for a new run. If the change is meant, add trainer.resume_mode=resume_path \
         trainer.resume_from_path={}",
        checkpoint.path.display()
    );
    let mut problems = Problems::default();
    for origin in origins {
        if let Some((subject, cause)) = mismatch(origin, checkpoint)? {
            problems.add(Error::new(subject, cause, &remedy));
        }
    }
    problems.finish()
}

/// The subject and the cause, if `checkpoint` was not trained from `origin`.
fn mismatch(origin: &Origin, checkpoint: &Checkpoint) -> Result<Option<(String, String)>> {
    let Origin { role, key, model, tokenizer_folder, has_adapter, .. } = origin;
    let Some(saved) = checkpoint.role(*role) else { return Ok(None) };
    let (saved, path) = (weights_folder(&saved, *has_adapter), checkpoint.path.display());
    // A copy of the checkpoint's own weights is no mistake: it is how a reference is renewed.
    let is_foreign = |name: &str, now: Option<u32>, fingerprint: fn(&Path) -> Option<u32>| {
        let began = checkpoint.origins.get(name).copied();
        now.is_some() && began.is_some() && now != began && now != fingerprint(&saved)
    };
    let is_other_base = |base: Base| checksum(model).is_ok_and(|now| now != base.checksum);
    if is_foreign(role.name(), fingerprint(&model.path), fingerprint)
        || Base::of_adapter(&saved)?.is_some_and(is_other_base)
    {
        let cause =
            format!("{} holds other weights than {path} was trained from", model.path.display());
        return Ok(Some((format!("{key}.path"), cause)));
    }
    if origin.is_reference && is_foreign(ADAPTER, origin.adapter_fingerprint(), peft::fingerprint) {
        let cause =
            format!("the reference would not have the adapter that {path} was trained from");
        let subject = origin.adapter.as_ref().map(|adapter| adapter.display().to_string());
        return Ok(Some((subject.unwrap_or_else(|| format!("{key}.lora_adapter_path")), cause)));
    }
    let has_other_ids = *role == Role::Actor && differ_in_ids(tokenizer_folder, &saved);
    let cause = format!("it gives tokens other ids than the tokenizer of {path} does");
    Ok(has_other_ids.then(|| (tokenizer_folder.join(TOKENIZER).display().to_string(), cause)))
}

const TOKENIZER: &str = "tokenizer.json";

/// Whether the tokenizers in two folders differ in their base vocabulary. Added tokens may differ.
fn differ_in_ids(one: &Path, other: &Path) -> bool {
    let [one, other] = [one, other].map(|folder| fs::read(folder.join(TOKENIZER)).ok());
    let ids = |file: &[u8]| {
        let mut tokenizer: Value = serde_json::from_slice(file).ok()?;
        tokenizer.pointer_mut("/model/vocab").map(Value::take)
    };
    one.zip(other).is_some_and(|(one, other)| one != other && ids(&one) != ids(&other))
}
