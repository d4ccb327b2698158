//! The store of the images and videos that the actor reads.

use ferl_base::{Error, Problem, Result};
use ferl_data::{MediaSummary, Tokenizer};
use ferl_media::{MediaStore, Modality, OPTIONS_KEY, ProcessorFiles};
use ferl_model::Adapter;
use serde_json::{Map, Value};

use super::{Models, Planned};
use crate::{Host, Summary};

impl Models {
    /// Gives the actor's tokenizer the run's one store, or the reason why there is none. The
    /// processor is loaded for the first item, unless it has `options` to check.
    pub fn attach_media(
        &mut self,
        tokenizer: &mut Tokenizer,
        options: &Map<String, Value>,
        host: &dyn Host,
    ) -> Result<()> {
        let mut options = options.clone();
        options.retain(|_, value| !value.is_null());
        if let Some(no_tower) = self.planned[0].no_tower.clone() {
            if !options.is_empty() {
                let Problem { subject, cause, remedy } = &no_tower.problems()[0];
                let cause = format!("the model reads no images ({subject}: {cause})");
                return Err(Error::new(
                    OPTIONS_KEY,
                    cause,
                    format!("remove this key, or {remedy}"),
                ));
            }
            tokenizer.set_media(Err(no_tower));
            return Ok(());
        }

        let folder = &self.planned[0].load.folder;
        let configs = tokenizer.processor_configs_mut();
        configs.complete_from(&folder.path)?;
        if !options.is_empty() {
            configs.apply(&options)?;
        }
        let store = self.media.get_or_insert_with(|| {
            MediaStore::new(host.processor(ProcessorFiles {
                model: folder.path.display().to_string(),
                files: tokenizer.processor_files(&folder.config),
                options: options.keys().cloned().collect(),
            }))
        });
        if !options.is_empty() {
            store.processor().placeholder(Modality::Image)?;
        }
        tokenizer.set_media(Ok(store.clone()));
        Ok(())
    }

    /// A run reads images only if its critic does. Otherwise the towers of the models that were
    /// planned before the critic would never run.
    pub(super) fn leave_out_towers(&mut self, of_critic: &Error) -> Result<()> {
        let Problem { subject, cause, remedy } = &of_critic.problems()[0];
        let reason = Error::new(subject, format!("the critic cannot read images: {cause}"), remedy);
        let seeing = self.planned.iter_mut().filter(|it| it.no_tower.is_none());
        for Planned { load, no_tower, text_spec, .. } in seeing {
            if let Some(adapter) = &load.adapter {
                Adapter::open(adapter)?.check_without_tower(&load.folder, &reason)?;
            }
            if let Some(lora) = &mut load.lora {
                *lora = load.folder.spec.backbone_adapter(lora);
                if lora.targets.is_empty() {
                    return Err(reason);
                }
            }
            load.folder.spec = text_spec.clone();
            *no_tower = Some(reason.clone());
        }
        Ok(())
    }

    /// Says what a run may save, if it has a tower and the `rows` that were checked show it nothing.
    pub fn note_unused_tower<'a>(
        &self,
        rows: impl Iterator<Item = &'a MediaSummary>,
        summary: &mut Summary,
    ) {
        let has_tower = self.planned.first().is_some_and(|actor| actor.no_tower.is_none());
        if has_tower && rows.map(|media| media.rows).max() == Some(0) {
            summary.add(
                "note",
                "no row that was checked has an image or a video; on text alone, \
                 +model.language_model_only=true saves the tower's memory",
            );
        }
    }
}
