//! The files of a LoRA adapter: PEFT's two, and a record of the model that it was trained on.

use std::collections::BTreeSet;
use std::path::Path;

use ferl_base::Result;
use ferl_protocol::{Layout, Lora, ModelFolder, ModelSpec, Output, Weight, selects};
use regex::RegexSet;
use serde_json::json;

use crate::checksums::{checksum, checksum_of};
use crate::json::{self, Fields, Object};
use crate::tensor_file::TensorFiles;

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
    model: &ModelFolder,
    folder: &Path,
    base_model: &str,
    output: Output,
) -> Result<()> {
    let is_causal = output == Output::Tokens;
    let (parameters, modules): (Vec<_>, Vec<_>) =
        listed_targets(lora, model).into_iter().partition(|(_, it)| it.is_bare_parameter());
    let names = |targets: &[(&str, Weight)]| {
        json!(BTreeSet::from_iter(targets.iter().map(|&(name, _)| name)))
    };
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": if is_causal { "CAUSAL_LM" } else { "TOKEN_CLS" },
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": names(&modules),
        "modules_to_save": (!is_causal).then_some(["score"]),
    });
    let is_transposed = |(_, it): &(&str, Weight)| {
        it.parts().any(|part| part.forms[0].layout == Layout::Transposed)
    };
    if !parameters.is_empty() {
        config["target_parameters"] = names(&parameters);
    } else if modules.iter().any(is_transposed) {
        config["fan_in_fan_out"] = json!(true);
    }
    for (name, weight) in modules.iter().chain(&parameters) {
        let target = &lora.targets[weight.name];
        if (target.rank, target.alpha) != (lora.rank, lora.alpha) {
            config["rank_pattern"][regex::escape(name)] = json!(target.rank);
            config["alpha_pattern"][regex::escape(name)] = json!(target.alpha);
        }
    }
    json::write(&folder.join(CONFIG_FILE), config.as_object().expect("an object"))
}

/// The targets as an adapter's config names them. A multimodal model's have their whole names. A
/// shorter one might select a layer of a tower, and with the model's class for text alone PEFT
/// would accept it, find none of the tensors, and apply no adapter.
fn listed_targets<'a>(lora: &Lora, model: &'a ModelFolder) -> Vec<(&'a str, Weight<'a>)> {
    if !["vision_config", "audio_config"].iter().any(|&tower| model.config.contains_key(tower)) {
        return target_names(lora, &model.spec);
    }
    let targets = model.spec.tensors().filter(|weight| lora.targets.contains_key(weight.name));
    targets.map(|weight| (weight.key(), weight)).collect()
}

/// The shortest names by which PEFT selects exactly the adapter's targets in the backbone, each with
/// the first of the weights that it selects. Those have one rank and one alpha.
pub fn target_names<'a>(lora: &Lora, spec: &'a ModelSpec) -> Vec<(&'a str, Weight<'a>)> {
    let weights = Vec::from_iter(spec.tensors().filter(|weight| !weight.is_in_tower()));
    let shape = |weight: &Weight| {
        let target = lora.targets.get(weight.name)?;
        Some((target.rank, target.alpha, weight.is_bare_parameter()))
    };
    // PEFT takes a plain `gate_proj` to mean the experts' too.
    let skipped = usize::from(weights.iter().any(|weight| weight.is_experts()));
    let mut names = Vec::<(&str, Weight)>::new();
    for weight in weights.iter().filter(|weight| shape(weight).is_some()) {
        let key = weight.key();
        if names.iter().any(|(name, _)| selects(name, key)) {
            continue;
        }
        let is_exact = |name: &&str| {
            let mut selected = weights.iter().filter(|other| selects(name, other.key()));
            selected.all(|other| shape(other) == shape(weight))
        };
        let suffixes = key.rmatch_indices('.').map(|(dot, _)| &key[dot + 1..]);
        names.push((suffixes.skip(skipped).find(is_exact).unwrap_or(key), *weight));
    }
    names
}

/// A layer that the adapter in `folder` changes among the tensors which `spec` may only carry.
pub fn carried_layer(folder: &Path, spec: &ModelSpec) -> Option<String> {
    let carried = RegexSet::new(&spec.carried).ok()?;
    let files = TensorFiles::open(&folder.join(WEIGHTS_FILE)).ok()?;
    let mut layers = files.tensors.keys().filter_map(|name| layer_of(name));
    layers.find(|layer| carried.is_match(layer) && !is_idle(&files, layer)).map(str::to_owned)
}

/// The layer that an adapter's tensor is a factor of.
pub(crate) fn layer_of(name: &str) -> Option<&str> {
    let name = name.strip_prefix(PREFIX)?;
    name.strip_suffix(".lora_A.weight").or_else(|| name.strip_suffix(".lora_B.weight"))
}

/// Whether the `adapter` changes nothing in `layer`, since its B is still zero. A run on text
/// leaves the layers of a vision tower so.
pub(crate) fn is_idle(adapter: &TensorFiles, layer: &str) -> bool {
    adapter.tensors.get(&format!("{PREFIX}{layer}.lora_B.weight")).is_some_and(|b| {
        b.pieces().all(|piece| b.read(piece).is_ok_and(|it| it.any().int64_value(&[]) == 0))
    })
}

/// Tells one adapter's weights from another's. `None` if they cannot be read.
pub fn fingerprint(folder: &Path) -> Option<u32> {
    checksum_of(&TensorFiles::open(&folder.join(WEIGHTS_FILE)).ok()?, |_| true).ok()
}
