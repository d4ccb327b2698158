//! LoRA's shape, and PEFT's `adapter_config.json`.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ferl_base::{Error, Problems, Result};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::decoder::Output;
use crate::json::{self, Fields};
use crate::tensor_file::TensorFiles;

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// What PEFT puts before each tensor's name.
pub(crate) const PREFIX: &str = "base_model.model.";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// Names such as `q_proj`. Every block has the same adapters.
    pub targets: BTreeSet<String>,
}

impl Lora {
    /// The layers that can have an adapter, each with the module that it is in.
    const PROJECTIONS: [(&str, &str); 7] = [
        ("self_attn", "q_proj"),
        ("self_attn", "k_proj"),
        ("self_attn", "v_proj"),
        ("self_attn", "o_proj"),
        ("mlp", "gate_proj"),
        ("mlp", "up_proj"),
        ("mlp", "down_proj"),
    ];

    /// The projections that a list of PEFT's module names selects. `subject` says where it is from.
    pub fn named(names: &[String], subject: &str) -> Result<BTreeSet<String>> {
        let projection = |name: &String| {
            let mut all = Self::PROJECTIONS.into_iter();
            let found = all.find(|(module, projection)| {
                name == projection || *name == format!("{module}.{projection}")
            });
            found
                .map(|(_, projection)| projection.to_owned())
                .ok_or_else(|| refusal(subject, format!("`{name}` cannot have an adapter")))
        };
        names.iter().map(projection).collect()
    }

    /// The projections whose whole name matches `pattern`, which must treat all `layers` alike.
    pub fn matching(pattern: &str, layers: usize, subject: &str) -> Result<BTreeSet<String>> {
        let regex = Regex::new(&format!("^(?:{pattern})$")).map_err(|_| {
            refusal(subject, format!("`{pattern}` is not a regular expression that ferl can read"))
        })?;
        let in_layer = |layer: usize| -> BTreeSet<String> {
            let all = Self::PROJECTIONS.into_iter();
            all.filter(|(module, projection)| {
                regex.is_match(&format!("model.layers.{layer}.{module}.{projection}"))
            })
            .map(|(_, projection)| projection.to_owned())
            .collect()
        };
        let first = in_layer(0);
        if (1..layers).any(|layer| in_layer(layer) != first) {
            return Err(refusal(subject, format!("`{pattern}` selects only some of the layers")));
        }
        Ok(first)
    }

    /// What PEFT's `all-linear` selects.
    pub fn all_linear() -> BTreeSet<String> {
        Self::PROJECTIONS.into_iter().map(|(_, projection)| projection.to_owned()).collect()
    }

    pub(crate) fn adapts(&self, projection: &str) -> bool {
        self.targets.contains(projection)
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    pub(crate) fn write_config(
        &self,
        folder: &Path,
        base_model: &str,
        output: Output,
    ) -> Result<()> {
        let is_causal = output == Output::Tokens;
        let config = json!({
            "peft_type": "LORA",
            "task_type": if is_causal { "CAUSAL_LM" } else { "TOKEN_CLS" },
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": self.targets,
            "modules_to_save": (!is_causal).then_some(["score"]),
        });
        json::write(&folder.join(CONFIG_FILE), config.as_object().expect("an object"))
    }
}

fn refusal(subject: &str, cause: String) -> Error {
    let names = Lora::PROJECTIONS.map(|(_, projection)| projection).join(", ");
    Error::new(subject, cause, format!("use all-linear, or a list of: {names}"))
}

/// The fields of an adapter's config that `Adapter::open` reads or checks.
const READ_FIELDS: [&str; 12] = [
    "base_model_name_or_path",
    "bias",
    "exclude_modules",
    "init_lora_weights",
    "lora_alpha",
    "lora_dropout",
    "modules_to_save",
    "peft_type",
    "r",
    "revision",
    "target_modules",
    "task_type",
];

/// Those that change nothing, or only tune an initialisation or a method that is itself checked.
const HARMLESS_FIELDS: [&str; 14] = [
    "astra_config",
    "auto_mapping",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "transformers_version",
];

/// A PEFT adapter on disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Adapter {
    pub path: PathBuf,
    pub lora: Lora,
    /// The folder or hub name of the model that it was trained on.
    pub base_model: Option<String>,
    /// The base's commit or branch on the hub.
    pub revision: Option<String>,
    /// What it was trained with, which is no part of the model that it computes.
    pub dropout: f64,
    pub output: Output,
}

impl Adapter {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(CONFIG_FILE).exists()
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let fields = Fields { path: &path, object: &json::read(&path)? };
        refuse_what_we_would_misread(fields)?;
        let subject = path.display().to_string();
        // An adapter that skips some layers shows later, as tensors that are missing.
        let select = |field: &str, is_strict: bool| match fields.require::<String>(field) {
            Ok(all) if all == "all-linear" => Ok(Lora::all_linear()),
            Ok(pattern) => Lora::matching(&pattern, 1, &subject),
            Err(_) => {
                let names: Vec<String> = fields.get(field)?.unwrap_or_default();
                let last_part = |name: &String| name.rsplit('.').next().unwrap_or(name).to_owned();
                let mut names = Vec::from_iter(names.iter().map(last_part));
                names.retain(|name| is_strict || Lora::all_linear().contains(name));
                Lora::named(&names, &subject)
            }
        };
        let targets = &select("target_modules", true)? - &select("exclude_modules", false)?;
        if targets.is_empty() {
            return Err(refusal(&subject, "`target_modules` selects no layer".into()));
        }
        let is_critic = fields.get::<String>("task_type")?.is_some_and(|task| task == "TOKEN_CLS");
        Ok(Self {
            path: folder.to_owned(),
            lora: Lora {
                rank: fields.require::<NonZeroUsize>("r")?.get(),
                alpha: fields.require("lora_alpha")?,
                targets,
            },
            base_model: fields.get("base_model_name_or_path")?,
            revision: fields.get("revision")?,
            dropout: fields.get("lora_dropout")?.unwrap_or(0.0),
            output: if is_critic { Output::Value } else { Output::Tokens },
        })
    }

    /// Tells one adapter's weights from another's. `None` if they cannot be read.
    pub fn fingerprint(folder: &Path) -> Option<u32> {
        TensorFiles::open(&folder.join(WEIGHTS_FILE)).and_then(|file| file.checksum(|_| true)).ok()
    }
}

fn refuse_what_we_would_misread(fields: Fields) -> Result<()> {
    let remedy = "merge the adapter into its model with PEFT, and train from the result";
    // The others, such as PiSSA and LoftQ, also change the base's weights or freeze a factor.
    let initialisations = [
        json!(true),
        json!(false),
        json!("gaussian"),
        json!("eva"),
        json!("orthogonal"),
        json!("nora"),
    ];
    let mut problems = Problems::default();
    for (name, supported) in [
        ("peft_type", &[json!("LORA")][..]),
        ("task_type", &[json!("CAUSAL_LM"), json!("SEQ_CLS"), json!("TOKEN_CLS")]),
        ("bias", &[json!("none")]),
        ("init_lora_weights", &initialisations),
    ] {
        problems.check(fields.allow_only(name, supported, remedy));
    }
    // PEFT lists all names of a classifier's head, which is the one whole layer that is read.
    let saved = fields.get::<Vec<String>>("modules_to_save")?.unwrap_or_default();
    if saved
        .iter()
        .any(|module| !["score", "classifier", "pre_classifier"].contains(&module.as_str()))
    {
        problems.check(fields.allow_only("modules_to_save", &[], remedy));
    }
    let is_known = |name: &str| READ_FIELDS.contains(&name) || HARMLESS_FIELDS.contains(&name);
    problems.check(fields.refuse_unknown(is_known, remedy));
    problems.finish()
}
