//! What training adds to a tokenizer's files, so that a model is used as it was trained.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use ferl_base::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The entry of `tokenizer_config.json`. transformers passes it on when it saves the tokenizer.
pub(super) const ENTRY: &str = "ferl";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Saved {
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub template_arguments: Map<String, Value>,
    /// The names of template arguments whose values may not be stored.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub secret_arguments: BTreeSet<String>,
    /// What `strftime_now` formats, in RFC 3339.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_date: Option<String>,
    /// The tokens with which SFT taught the model to end its turn.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub end_markers: BTreeSet<String>,
    /// Whether this is a checkpoint of SFT that does not name its end marker.
    #[serde(skip)]
    pub lacks_end_marker: bool,
}

impl Saved {
    pub(super) fn read(folder: &Path, config: &Map<String, Value>) -> Result<Self> {
        let Some(entry) = config.get(ENTRY) else {
            return Ok(Self::from_manifest(folder).unwrap_or_default());
        };
        Self::deserialize(entry).map_err(|error| {
            Error::new(
                folder.join("tokenizer_config.json").display(),
                format!("its entry `{ENTRY}` is not as ferl wrote it: {error}"),
                "restore the file, or remove that entry",
            )
        })
    }

    /// A checkpoint without the entry has the arguments in the settings of its manifest.
    fn from_manifest(folder: &Path) -> Option<Self> {
        let folder = folder.canonicalize().ok()?;
        let role = folder.parent().filter(|role| role.ends_with("actor"))?;
        let manifest = fs::read(role.with_file_name("checkpoint.json")).ok()?;
        let manifest: Value = serde_json::from_slice(&manifest).ok()?;
        let data = &manifest["settings"]["data"];
        let mut template_arguments = data["apply_chat_template_kwargs"].as_object()?.clone();
        if let Some(thinking) = data["enable_thinking_default"].as_bool() {
            template_arguments.insert("enable_thinking".to_owned(), thinking.into());
        }
        let lacks_end_marker = manifest["command"] == "sft";
        Some(Self { template_arguments, lacks_end_marker, ..Self::default() })
    }

    /// Forgets the arguments for which `is_kept` is false.
    pub(super) fn retain_arguments(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.template_arguments.retain(|name, _| is_kept(name));
        self.secret_arguments.retain(|name| is_kept(name));
    }

    /// Without a secret argument, the model would get other prompts than it was trained on.
    pub(super) fn require_secrets(&self, given: &Map<String, Value>, folder: &Path) -> Result<()> {
        let Some(name) = self.secret_arguments.iter().find(|name| !given.contains_key(*name))
        else {
            return Ok(());
        };
        Err(Error::new(
            folder.display(),
            format!(
                "the model was trained with the template argument `{name}`, \
                 which was a secret and is not stored"
            ),
            format!("set data.apply_chat_template_kwargs.{name}"),
        ))
    }
}
