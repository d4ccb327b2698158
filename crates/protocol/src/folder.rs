use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::spec::{ModelSpec, Output};

/// A model in Hugging Face's format, as far as its config files describe it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelFolder {
    pub path: PathBuf,
    pub spec: ModelSpec,
    /// Every end-of-sequence id in `config.json` and `generation_config.json`.
    pub eos_ids: Vec<u32>,
    /// `config.json` with the overrides applied, which is what a checkpoint gets. It has no
    /// `quantization_config`.
    pub config: Map<String, Value>,
    pub generation_config: Option<Map<String, Value>>,
    /// The name of the quantised format from which the weights are converted.
    pub quantisation: Option<String>,
    /// The weights' checksum once it is known. Clones share it, so a process computes it once.
    #[serde(skip)]
    pub checksum: Arc<OnceLock<u32>>,
}

impl ModelFolder {
    fn class(&self) -> Option<&str> {
        self.config.get("architectures")?[0].as_str()
    }

    fn is_for(&self, task: &str) -> bool {
        self.class().is_some_and(|class| class.ends_with(task))
    }

    /// The class that a saved model names. A critic's marks it as one, whether or not transformers
    /// has that class.
    pub fn class_for(&self, output: Output) -> String {
        match (output, self.class()) {
            (Output::Tokens, Some(own)) if !self.is_for("Classification") => own.to_owned(),
            (Output::Tokens, _) => format!("{}ForCausalLM", self.spec.family),
            _ => format!("{}ForTokenClassification", self.spec.family),
        }
    }

    pub fn has_vision_config(&self) -> bool {
        self.config.get("vision_config").is_some_and(Value::is_object)
    }

    /// The language model's `pad_token_id`.
    pub fn pad_id(&self) -> Option<u32> {
        let pad = match self.config.get("text_config") {
            Some(Value::Object(text)) => text.get("pad_token_id"),
            _ => self.config.get("pad_token_id"),
        };
        u32::try_from(pad?.as_u64()?).ok()
    }

    /// Whether the model gives one score for a whole text, as a reward model does.
    pub fn is_scorer(&self) -> bool {
        let labels = self.config.get("id2label").and_then(Value::as_object).map(Map::len);
        let labels =
            labels.or(self.config.get("num_labels").and_then(Value::as_u64).map(|n| n as usize));
        // With neither field, transformers assumes two labels.
        self.is_for("ForSequenceClassification") && labels == Some(1)
    }

    /// A checkpoint of a critic has a value head, and any other model predicts tokens.
    pub fn output(&self) -> Output {
        if self.is_for("ForTokenClassification") { Output::Value } else { Output::Tokens }
    }
}
