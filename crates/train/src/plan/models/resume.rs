//! Checks that a checkpoint holds the models that a run describes.

use ferl_base::{Error, Result};
use ferl_model::{Adapter, Families};
use ferl_params::peft::Base;
use ferl_runs::Checkpoint;
use ferl_worker::weights_folder;
use serde_json::Map;

use super::{Models, Planned};
use crate::checkpoint::CheckpointExt;

impl Models {
    /// Has each model take its weights from `checkpoint`, which must hold models of their shape.
    pub fn resume(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        for Planned { load, key, .. } in &mut self.planned {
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
            let families = Families::only(load.folder.spec.backbone);
            let is_alike = weights.exists()
                && match &load.lora {
                    Some(lora) => {
                        let base = Base::of_adapter(&weights)?;
                        let base = base
                            .map(|base| families.open_base(&base, &weights, &Map::new()))
                            .transpose()?;
                        Adapter::open(&weights)?
                            .lora(&load.folder.spec)
                            .is_ok_and(|saved| saved == *lora)
                            && base.is_none_or(|base| base.spec == load.folder.spec)
                    }
                    None => families.open(&weights, &Map::new())?.spec == load.folder.spec,
                };
            if !is_alike {
                return Err(mismatch(format!(
                    "its {} is not the model or adapter that `{key}.*` describes",
                    load.role.name()
                )));
            }
        }
        Ok(())
    }
}
