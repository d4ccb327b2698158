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
    /// `config.json` with the overrides applied, which is what a checkpoint gets.
    pub config: Map<String, Value>,
    pub generation_config: Option<Map<String, Value>>,
    /// The weights' checksum once it is known. Clones share it, so a process computes it once.
    #[serde(skip)]
    pub checksum: Arc<OnceLock<u32>>,
}

impl ModelFolder {
    fn is_for(&self, task: &str) -> bool {
        let classes = self.config.get("architectures");
        classes.and_then(|classes| classes[0].as_str()).is_some_and(|class| class.ends_with(task))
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
