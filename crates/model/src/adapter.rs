//! Reads PEFT's `adapter_config.json`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ferl_base::{Problems, Result};
use ferl_params::json::{self, Fields};
use ferl_params::peft::CONFIG_FILE;
use ferl_protocol::{Lora, Output};
use serde_json::json;

use crate::lora_targets::{self, refusal};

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

/// The fields that change nothing, or only tune an initialisation or a method that is itself checked.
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
#[derive(Debug, Clone)]
pub struct Adapter {
    pub path: PathBuf,
    pub lora: Lora,
    /// The folder or hub name of the model that it was trained on.
    pub base_model: Option<String>,
    /// The base's commit or branch on the hub.
    pub revision: Option<String>,
    /// The dropout that it was trained with, which is no part of the model that it computes.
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
            Ok(all) if all == "all-linear" => Ok(lora_targets::all_linear()),
            Ok(pattern) => lora_targets::matching(&pattern, 1, &subject),
            Err(_) => {
                let names: Vec<String> = fields.get(field)?.unwrap_or_default();
                let last_part = |name: &String| name.rsplit('.').next().unwrap_or(name).to_owned();
                let mut names = Vec::from_iter(names.iter().map(last_part));
                names.retain(|name| is_strict || lora_targets::all_linear().contains(name));
                lora_targets::named(&names, &subject)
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
