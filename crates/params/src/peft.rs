//! The files of a LoRA adapter: PEFT's two, and a record of the model that it was trained on.

use std::path::Path;

use ferl_base::Result;
use ferl_protocol::{Lora, ModelFolder, Output};
use serde_json::json;

use crate::json::{self, Fields, Object};
use crate::tensor_file::{TensorFiles, checksum};

pub const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// What PEFT puts before each tensor's name.
pub(crate) const PREFIX: &str = "base_model.model.";
const BASE_FILE: &str = "base_model.json";

/// The model that an adapter was trained on. PEFT's config has only its name, and PEFT ignores this.
#[derive(Debug, Clone)]
pub struct Base {
    /// `config.json` with the run's overrides applied.
    pub config: Object,
    pub generation_config: Option<Object>,
    /// The [`checksum`] of the model's weights.
    pub checksum: u32,
}

impl Base {
    /// `None` if the adapter in `folder` has no such record.
    pub fn of_adapter(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(BASE_FILE);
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

    pub(crate) fn write(model: &ModelFolder, adapter_folder: &Path) -> Result<()> {
        let record = json!({
            "config": model.config,
            "generation_config": model.generation_config,
            "weights_crc32": checksum(model)?,
        });
        json::write(&adapter_folder.join(BASE_FILE), record.as_object().expect("an object"))
    }
}

pub(crate) fn write_config(
    lora: &Lora,
    folder: &Path,
    base_model: &str,
    output: Output,
) -> Result<()> {
    let is_causal = output == Output::Tokens;
    let config = json!({
        "peft_type": "LORA",
        "task_type": if is_causal { "CAUSAL_LM" } else { "TOKEN_CLS" },
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": lora.targets,
        "modules_to_save": (!is_causal).then_some(["score"]),
    });
    json::write(&folder.join(CONFIG_FILE), config.as_object().expect("an object"))
}

/// Tells one adapter's weights from another's. `None` if they cannot be read.
pub fn fingerprint(folder: &Path) -> Option<u32> {
    TensorFiles::open(&folder.join(WEIGHTS_FILE)).and_then(|file| file.checksum(|_| true)).ok()
}
