//! Reads the config files of a model in Hugging Face's format.

use std::path::Path;

use ferl_base::{Error, Result};
use ferl_params::json::{self, Fields, Object};
use ferl_params::peft::Base;
use ferl_params::{GENERATION_FILE, Quantisation};
use ferl_protocol::ModelFolder;
use serde_json::Value;

use crate::families::Families;
use crate::{overrides, rope};

impl Families {
    /// Reads no weights. `overrides` replace fields of `config.json`.
    pub fn open(self, path: &Path, overrides: &Object) -> Result<ModelFolder> {
        let config_path = path.join("config.json");
        if !config_path.exists() && path.is_dir() {
            let remedy = "name a folder in Hugging Face's format; in a checkpoint it is global_step_N/actor/huggingface";
            return Err(Error::new(path.display(), "the folder has no config.json", remedy));
        }
        let (config, generation_path) = (json::read(&config_path)?, path.join(GENERATION_FILE));
        let generation_config =
            generation_path.exists().then(|| json::read(&generation_path)).transpose()?;
        self.describe(path, config, generation_config, overrides)
    }

    /// An adapter's recorded base with its weights in `path`, whatever the config files there say.
    pub fn open_base(self, base: &Base, path: &Path, overrides: &Object) -> Result<ModelFolder> {
        self.describe(path, base.config.clone(), base.generation_config.clone(), overrides)
    }

    fn describe(
        self,
        path: &Path,
        mut config: Object,
        generation_config: Option<Object>,
        overrides: &Object,
    ) -> Result<ModelFolder> {
        let (config_path, generation_path) = (path.join("config.json"), path.join(GENERATION_FILE));
        let family = self.find(Fields { path: &config_path, object: &config }).ok();
        // Other families may read the two spellings differently.
        if family.is_some() {
            rope::normalise(&mut config);
        }
        overrides::apply(&mut config, overrides.clone(), family.map(|family| family.fields))?;
        let quantisation = Quantisation::take(&config_path, &mut config)?.map(|it| it.to_string());
        let fields = Fields { path: &config_path, object: &config };
        let (spec, _) = self.build(fields)?;

        let mut eos_ids = declared_eos_ids(fields)?;
        if let Some(Value::Object(object)) = config.get("text_config") {
            eos_ids.extend(declared_eos_ids(Fields { object, ..fields })?);
        }
        if let Some(object) = &generation_config {
            eos_ids.extend(declared_eos_ids(Fields { path: &generation_path, object })?);
        }
        eos_ids.sort_unstable();
        eos_ids.dedup();
        let (path, checksum) = (path.to_owned(), Default::default());
        Ok(ModelFolder { path, spec, eos_ids, config, generation_config, quantisation, checksum })
    }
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
        Families::NATIVE.open(folder.path(), overrides.as_object().unwrap())
    }

    #[test]
    fn every_declared_eos_id_counts() {
        assert_eq!(open(json!({"eos_token_id": 5}), json!({})).unwrap().eos_ids, [1, 3, 5, 7]);
    }

    #[test]
    fn what_would_be_misread_is_refused_by_name() {
        for (fields, name) in [
            (json!({"model_type": "falcon"}), "falcon"),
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
        assert_eq!(overridden.spec, old.spec);
        assert_eq!(old.spec.max_positions, 4 * 2048);
    }

    #[test]
    fn overriding_theta_keeps_the_scaling() {
        let rope = |theta| json!({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": theta}});
        let overridden = open(rope(500), json!({"rope_parameters": {"rope_theta": 900}})).unwrap();
        assert_eq!(overridden.spec, open(rope(900), json!({})).unwrap().spec);
    }

    #[test]
    fn specs_differ_if_only_a_constant_does() {
        let spec = |fields| open(fields, json!({})).unwrap().spec;
        assert_ne!(spec(json!({"rope_theta": 500.0})), spec(json!({})));
        assert_ne!(spec(json!({"rms_norm_eps": 1e-5})), spec(json!({})));
    }

    #[test]
    fn a_misspelt_override_is_refused() {
        let message = open(json!({}), json!({"rope_tehta": 5})).unwrap_err().to_string();
        assert!(message.contains("rope_tehta"), "{message}");
    }
}
