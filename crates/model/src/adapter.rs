//! Reads PEFT's `adapter_config.json`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ferl_base::{Error, Problem, Problems, Result};
use ferl_config::Modules;
use ferl_params::json::{self, Fields, Object};
use ferl_params::peft::{self, CONFIG_FILE};
use ferl_protocol::{Lora, ModelFolder, ModelSpec, Output, selects};
use regex::Regex;
use serde_json::json;

use crate::lora_targets::{LoraTargets, TargetsOrigin};

/// The fields of an adapter's config that `Adapter::open` reads or checks.
const READ_FIELDS: [&str; 15] = [
    "alpha_pattern",
    "base_model_name_or_path",
    "bias",
    "exclude_modules",
    "init_lora_weights",
    "lora_alpha",
    "lora_dropout",
    "modules_to_save",
    "peft_type",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "target_parameters",
    "task_type",
];

/// The fields that change nothing, or only tune an initialisation or a method that is itself checked.
const HARMLESS_FIELDS: [&str; 15] = [
    "astra_config",
    "auto_mapping",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    // PEFT corrects it from the type of each layer.
    "fan_in_fan_out",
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
    rank: usize,
    alpha: f64,
    /// The ranks and alphas of the targets whose names these patterns match. The first match counts.
    ranks: Vec<(Regex, NonZeroUsize)>,
    alphas: Vec<(Regex, f64)>,
    targets: LoraTargets,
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
        let is_critic = fields.get::<String>("task_type")?.is_some_and(|task| task == "TOKEN_CLS");
        Ok(Self {
            path: folder.to_owned(),
            rank: fields.require::<NonZeroUsize>("r")?.get(),
            alpha: fields.require("lora_alpha")?,
            ranks: patterns(fields, "rank_pattern", |patterns, key| patterns.require(key))?,
            alphas: patterns(fields, "alpha_pattern", |patterns, key| patterns.require(key))?,
            targets: LoraTargets {
                modules: modules(fields, "target_modules")?,
                excluded: Some(modules(fields, "exclude_modules")?),
                parameters: fields.get("target_parameters")?.unwrap_or_default(),
                origin: TargetsOrigin::File(path.display().to_string()),
            },
            base_model: fields.get("base_model_name_or_path")?,
            revision: fields.get("revision")?,
            dropout: fields.get("lora_dropout")?.unwrap_or(0.0),
            output: if is_critic { Output::Value } else { Output::Tokens },
        })
    }

    /// A layer in the vision tower of `base` that the adapter changes.
    pub fn tower_layer(&self, base: &ModelFolder) -> Option<String> {
        base.has_vision_config().then(|| peft::carried_layer(&self.path, &base.spec))?
    }

    /// Refuses an adapter that changes the tower of a `base` which is loaded without it, for the
    /// `reason` given.
    pub fn check_without_tower(&self, base: &ModelFolder, reason: &Error) -> Result<()> {
        let name = self.tower_layer(base);
        let (Some(name), Problem { subject, cause, remedy }) = (name, &reason.problems()[0]) else {
            return Ok(());
        };
        let cause =
            format!("it adapts `{name}`, but the vision tower is not loaded ({subject}: {cause})");
        Err(Error::new(self.path.display(), cause, remedy))
    }

    /// The adapter's shape on the model that `spec` describes.
    pub fn lora(&self, spec: &ModelSpec) -> Result<Lora> {
        let mut lora = self.targets.resolve(self.rank, self.alpha, spec)?;
        for weight in spec.tensors() {
            if let Some(target) = lora.targets.get_mut(weight.name) {
                let is_parameter =
                    self.targets.parameters.iter().any(|it| selects(it, weight.name));
                let key = if is_parameter { weight.name } else { weight.key() };
                target.rank = first_match(&self.ranks, key).map_or(self.rank, NonZeroUsize::get);
                target.alpha = first_match(&self.alphas, key).unwrap_or(self.alpha);
            }
        }
        Ok(lora)
    }
}

fn modules(fields: Fields, field: &str) -> Result<Modules> {
    Ok(match fields.require::<String>(field) {
        Ok(all) if all == "all-linear" => Modules::AllLinear,
        Ok(pattern) => Modules::Pattern(pattern),
        Err(_) => Modules::Names(fields.get(field)?.unwrap_or_default()),
    })
}

/// An object whose keys are patterns for the end of a name, and whose values `read` reads.
fn patterns<T>(
    fields: Fields,
    field: &str,
    read: impl Fn(Fields, &str) -> Result<T>,
) -> Result<Vec<(Regex, T)>> {
    let object = fields.get::<Object>(field)?.unwrap_or_default();
    let entry = |key: &String| {
        let regex = Regex::new(&format!(r"^(.*\.)?({key})$")).map_err(|_| {
            let cause =
                format!("`{field}` has `{key}`, not a regular expression that ferl can read");
            fields.error(cause, "name the layers plainly")
        })?;
        Ok((regex, read(Fields { object: &object, ..fields }, key)?))
    };
    object.keys().map(entry).collect()
}

fn first_match<T: Copy>(patterns: &[(Regex, T)], key: &str) -> Option<T> {
    patterns.iter().find(|(regex, _)| regex.is_match(key)).map(|&(_, value)| value)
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
