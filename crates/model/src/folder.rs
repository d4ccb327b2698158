use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use ferl_base::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::architecture::{Architecture, FIELDS};
use crate::decoder::Output;
use crate::json::{self, Fields, Object};
use crate::rope;
use crate::tensor_file::TensorFiles;

/// A model in Hugging Face's format, as far as its config files describe it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelFolder {
    pub path: PathBuf,
    pub architecture: Architecture,
    /// Every end-of-sequence id in `config.json` and `generation_config.json`.
    pub eos_ids: Vec<u32>,
    /// `config.json` with the overrides applied, which is what a checkpoint gets.
    pub(crate) config: Object,
    pub(crate) generation_config: Option<Object>,
    /// Shared with its clones, so that a process reads the weights for it once.
    #[serde(skip)]
    pub(crate) checksum: Arc<OnceLock<u32>>,
}

pub(crate) const GENERATION_FILE: &str = "generation_config.json";
pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const LM_HEAD: &str = "lm_head.weight";

/// Fields that verl's users set for transformers' sake, and that change no result.
const HARMLESS_OVERRIDES: [&str; 7] = [
    "embd_pdrop",
    "resid_pdrop",
    "attn_implementation",
    "_attn_implementation",
    "use_cache",
    "bos_token_id",
    "pad_token_id",
];

impl ModelFolder {
    fn is_for(&self, task: &str) -> bool {
        let classes = self.config.get("architectures");
        classes.and_then(|classes| classes[0].as_str()).is_some_and(|class| class.ends_with(task))
    }

    /// Whether the model gives one score for a whole text, as a reward model does.
    pub fn is_scorer(&self) -> bool {
        let labels = self.config.get("id2label").and_then(Value::as_object).map(Object::len);
        let labels =
            labels.or(self.config.get("num_labels").and_then(Value::as_u64).map(|n| n as usize));
        // With neither field, transformers assumes two labels.
        self.is_for("ForSequenceClassification") && labels == Some(1)
    }

    /// A checkpoint of a critic has a value head, and any other model predicts tokens.
    pub fn output(&self) -> Output {
        if self.is_for("ForTokenClassification") { Output::Value } else { Output::Tokens }
    }

    /// Reads no weights. `overrides` replace fields of `config.json`.
    pub fn open(path: &Path, overrides: &Object) -> Result<Self> {
        let config_path = path.join("config.json");
        if !config_path.exists() && path.is_dir() {
            let remedy = "name a folder in Hugging Face's format; in a checkpoint it is global_step_N/actor/huggingface";
            return Err(Error::new(path.display(), "the folder has no config.json", remedy));
        }
        let (config, generation_path) = (json::read(&config_path)?, path.join(GENERATION_FILE));
        let generation_config =
            generation_path.exists().then(|| json::read(&generation_path)).transpose()?;
        Self::new(path, config, generation_config, overrides)
    }

    pub(crate) fn new(
        path: &Path,
        mut config: Object,
        generation_config: Option<Object>,
        overrides: &Object,
    ) -> Result<Self> {
        let (config_path, generation_path) = (path.join("config.json"), path.join(GENERATION_FILE));
        rope::normalise(&mut config);
        apply_overrides(&mut config, overrides.clone())?;
        let fields = Fields { path: &config_path, object: &config };
        let architecture = Architecture::parse(fields)?;

        let mut eos_ids = declared_eos_ids(fields)?;
        if let Some(object) = &generation_config {
            eos_ids.extend(declared_eos_ids(Fields { path: &generation_path, object })?);
        }
        eos_ids.sort_unstable();
        eos_ids.dedup();
        let (path, checksum) = (path.to_owned(), Arc::default());
        Ok(Self { path, architecture, eos_ids, config, generation_config, checksum })
    }

    /// A CRC-32 of every weight in bf16, however they are sharded. The first call reads them all.
    /// Adapters hold it, so it must never change.
    pub fn checksum(&self) -> Result<u32> {
        if let Some(&known) = self.checksum.get() {
            return Ok(known);
        }
        let files = TensorFiles::of_model(&self.path)?;
        // Writers differ in whether they store these, which follow from the rest.
        let has_copied_head = self.architecture.tied_embeddings && files.contains(EMBEDDING);
        let checksum = files.checksum(|name| {
            !(name.ends_with("rotary_emb.inv_freq") || (has_copied_head && name == LM_HEAD))
        })?;
        Ok(*self.checksum.get_or_init(|| checksum))
    }
}

fn apply_overrides(config: &mut Object, mut overrides: Object) -> Result<()> {
    rope::normalise(&mut overrides);
    for (name, value) in overrides {
        if HARMLESS_OVERRIDES.contains(&name.as_str()) && !config.contains_key(&name) {
            continue;
        }
        if !config.contains_key(&name) && !FIELDS.contains(&name.as_str()) {
            return Err(Error::new(
                format!("override_config.{name}"),
                "the model's config.json has no such field, so it would change nothing",
                "check its spelling, or remove it",
            ));
        }
        match (config.get_mut(&name), value) {
            // A scaling of another type starts afresh; other objects keep the fields not named.
            (Some(Value::Object(old)), Value::Object(new))
                if !new.contains_key("type") && !new.contains_key("rope_type") =>
            {
                old.extend(new)
            }
            (_, value) => drop(config.insert(name, value)),
        }
    }
    Ok(())
}

fn declared_eos_ids(fields: Fields) -> Result<Vec<u32>> {
    if fields.object.get("eos_token_id").is_some_and(Value::is_array) {
        fields.require("eos_token_id")
    } else {
        Ok(fields.get("eos_token_id")?.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn open(fields: Value, overrides: Value) -> Result<ModelFolder> {
        let mut config = json!({
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 10,
            "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1,
            "num_attention_heads": 2, "eos_token_id": 3,
        });
        config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        std::fs::write(
            folder.path().join("generation_config.json"),
            r#"{"eos_token_id": [7, 3, 1]}"#,
        )
        .unwrap();
        ModelFolder::open(folder.path(), overrides.as_object().unwrap())
    }

    #[test]
    fn every_declared_eos_id_counts() {
        assert_eq!(open(json!({"eos_token_id": 5}), json!({})).unwrap().eos_ids, [1, 3, 5, 7]);
    }

    #[test]
    fn what_would_be_misread_is_refused_by_name() {
        for (fields, name) in [
            (json!({"model_type": "mistral"}), "mistral"),
            (json!({"architectures": ["LlamaBidirectionalModel"]}), "LlamaBidirectionalModel"),
            (json!({"hidden_act": "gelu"}), "hidden_act"),
            (json!({"attention_dropout": 0.1}), "attention_dropout"),
            (json!({"use_sliding_window": true}), "use_sliding_window"),
            (json!({"layer_types": ["sliding_attention"]}), "layer_types"),
            (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
            (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
            (json!({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}), "mscale"),
            (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        ] {
            let message = open(fields, json!({})).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
    }

    #[test]
    fn both_spellings_of_rope_mean_the_same() {
        let yarn = json!({"rope_type": "yarn", "factor": 4.0});
        let old = open(json!({"rope_theta": 500.0, "rope_scaling": yarn}), json!({})).unwrap();
        let new = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}});
        let overridden = open(new, json!({"rope_scaling": yarn})).unwrap();
        assert_eq!(overridden.architecture, old.architecture);
        assert_eq!(old.architecture.max_positions, 4 * 2048);
    }

    #[test]
    fn overriding_theta_keeps_the_scaling() {
        let rope = |theta| json!({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": theta}});
        let overridden = open(rope(500), json!({"rope_parameters": {"rope_theta": 900}})).unwrap();
        assert_eq!(overridden.architecture, open(rope(900), json!({})).unwrap().architecture);
    }

    #[test]
    fn a_misspelt_override_is_refused() {
        let message = open(json!({}), json!({"rope_tehta": 5})).unwrap_err().to_string();
        assert!(message.contains("rope_tehta"), "{message}");
    }
}
