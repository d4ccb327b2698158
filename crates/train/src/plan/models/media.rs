//! The store of the images and videos that the actor reads.

use ferl_base::{Error, Problem, Result};
use ferl_data::Tokenizer;
use ferl_media::{MediaStore, Modality, OPTIONS_KEY, ProcessorFiles};
use ferl_protocol::Role;
use serde_json::{Map, Value};

use super::Models;
use crate::Host;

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
        if let Err(no_tower) = self.check_reads_images() {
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

    /// A run reads images if its actor does, and any critic. Otherwise it still trains on text.
    fn check_reads_images(&self) -> Result<()> {
        let no_tower =
            |role| self.planned.iter().find(|it| it.load.role == role)?.no_tower.as_ref();
        match (no_tower(Role::Actor), no_tower(Role::Critic)) {
            (Some(error), _) => Err(error.clone()),
            (None, Some(error)) => {
                let Problem { subject, cause, remedy } = &error.problems()[0];
                Err(Error::new(subject, format!("the critic cannot read images: {cause}"), remedy))
            }
            (None, None) => Ok(()),
        }
    }
}
