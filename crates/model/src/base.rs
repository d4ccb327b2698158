//! The model that an adapter was trained on, recorded beside the adapter. PEFT's own config has
//! only its name, and PEFT ignores this file.

use std::path::Path;

use ferl_base::Result;
use serde_json::json;

use crate::folder::ModelFolder;
use crate::json::{self, Fields, Object};

const FILE: &str = "base_model.json";

#[derive(Debug, Clone)]
pub struct Base {
    /// With the run's overrides applied.
    config: Object,
    generation_config: Option<Object>,
    /// See [`ModelFolder::checksum`].
    pub checksum: u32,
}

impl Base {
    /// `None` if the adapter in `folder` has no such record.
    pub fn of_adapter(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        if !path.exists() {
            return Ok(None);
        }
        let fields = Fields { path: &path, object: &json::read(&path)? };
        Ok(Some(Self {
            config: fields.require("config")?,
            generation_config: fields.get("generation_config")?,
            checksum: fields.require("weights_crc32")?,
        }))
    }

    /// The recorded model with its weights in `path`, whatever the config files there now say.
    pub fn open(&self, path: &Path, overrides: &Object) -> Result<ModelFolder> {
        ModelFolder::new(path, self.config.clone(), self.generation_config.clone(), overrides)
    }

    pub(crate) fn write(model: &ModelFolder, adapter_folder: &Path) -> Result<()> {
        let record = json!({
            "config": model.config,
            "generation_config": model.generation_config,
            "weights_crc32": model.checksum()?,
        });
        json::write(&adapter_folder.join(FILE), record.as_object().expect("an object"))
    }
}
