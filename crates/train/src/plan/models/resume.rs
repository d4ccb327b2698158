//! Checks that a checkpoint holds the models that a run describes.

use std::path::Path;

use ferl_base::{Error, Result};
use ferl_model::{Adapter, Families, add_tower};
use ferl_params::peft::Base;
use ferl_protocol::{Load, ModelFolder};
use ferl_runs::Checkpoint;
use ferl_worker::weights_folder;
use serde_json::Map;

use super::{Models, Planned};
use crate::checkpoint::CheckpointExt;
use crate::plan::tower::freeze_adapters;

impl Models {
    /// Has each model take its weights from `checkpoint`, which must hold models of their shape.
    pub fn resume(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        for Planned { load, key, no_tower, .. } in &mut self.planned {
            let mismatch = |cause: String| {
                let remedy = "restore the settings that it was saved with, or choose another trainer.default_local_dir";
                Error::new(checkpoint.path.display(), cause, remedy)
            };
            load.resume = checkpoint.role(load.role);
            let Some(folder) = &load.resume else {
                if load.trained {
                    return Err(mismatch(format!(
                        "the checkpoint has no {}, and this run trains one",
                        load.role.name()
                    )));
                }
                continue;
            };
            let section = key.split('.').fold(&checkpoint.settings, |outer, name| &outer[name]);
            let trains_routers = load.trained && load.lora.is_none() && !load.freeze_routers;
            if trains_routers && section["freeze_moe_router"] == true {
                return Err(mismatch(format!(
                    "it was saved with `{key}.freeze_moe_router`, so its routers have no optimiser state"
                )));
            }
            let weights = weights_folder(folder, load.lora.is_some());
            if !(weights.exists() && follow(load, &weights, key, no_tower.as_ref())?) {
                return Err(mismatch(format!(
                    "its {} is not the model or adapter that `{key}.*` describes",
                    load.role.name()
                )));
            }
        }
        Ok(())
    }
}

/// Whether the saved `weights` are of the model that `load` describes. An adapter that was saved
/// without layers in the vision tower goes on without them, and so does one that has not changed a
/// tower which is now frozen or left out.
fn follow(load: &mut Load, weights: &Path, key: &str, no_tower: Option<&Error>) -> Result<bool> {
    let (own, families) = (&load.folder, Families::only(load.folder.spec.backbone));
    let Some(lora) = &mut load.lora else {
        return is_alike(families.open(weights, &Map::new())?, own);
    };
    let adapter = Adapter::open(weights)?;
    no_tower.into_iter().try_for_each(|reason| adapter.check_without_tower(own, reason))?;
    let Ok(mut saved) = adapter.lora(&own.spec) else { return Ok(false) };
    if load.freeze_tower {
        saved = freeze_adapters(key, &saved, own, Some(&adapter))?;
    }
    if saved != *lora && saved != own.spec.backbone_adapter(lora) {
        return Ok(false);
    }
    *lora = saved;
    match Base::of_adapter(weights)? {
        Some(base) => is_alike(families.open_base(&base, weights, &Map::new())?, own),
        None => Ok(true),
    }
}

fn is_alike(mut saved: ModelFolder, own: &ModelFolder) -> Result<bool> {
    if own.spec.tower.is_some() {
        // The run uses its own folder's processor, and an adapter's folder may have none.
        saved.path.clone_from(&own.path);
        add_tower(&mut saved)?;
    }
    Ok(saved.spec == own.spec)
}
