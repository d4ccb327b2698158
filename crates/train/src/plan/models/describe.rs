//! What the start-up summary says of each model.

use ferl_base::Problem;
use ferl_protocol::{BackboneKind, Rank, Role};
use serde_json::{Map, Value};

use super::{Models, Planned};
use crate::Summary;
use crate::plan::locate::{Located, Reading};
use crate::plan::lora::describe_targets;
use crate::plan::tower::describe_training;

impl Models {
    pub fn describe(&self, summary: &mut Summary) {
        for Planned { load, notes, no_tower, .. } in &self.planned {
            let (all, trainable) = load.parameter_counts(Rank::ALONE);
            let through = match load.folder.spec.backbone {
                BackboneKind::Native => "",
                BackboneKind::Transformers => " through transformers",
            };
            let mut line = format!(
                "{} ({}{through}, {} weights)",
                load.base_model,
                load.folder.spec.family,
                short_count(all)
            );
            if let Some(lora) = &load.lora {
                line += &format!(", LoRA of rank {} with {}", lora.rank, short_count(trainable));
            }
            match load.role {
                Role::Actor => summary.add("model", line),
                Role::Critic => summary.add("critic", line),
                Role::RewardModel => summary.add("reward", line),
                Role::Reference if load.adapter.is_some() => summary
                    .add("reference", "a frozen copy of the adapter, on the same base weights"),
                Role::Reference if load.shares_with.is_some() => {
                    summary.add("reference", "shares the base model's weights")
                }
                Role::Reference => summary.add("reference", "a frozen copy of the model"),
            }
            if let Some(lora) = load.lora.as_ref().filter(|_| load.role != Role::Reference) {
                summary.add("adapter", describe_targets(lora, &load.folder.spec));
            }
            match no_tower {
                _ if load.role == Role::Reference => {}
                None if load.trained => summary.add("tower", describe_training(load)),
                Some(error) if load.folder.has_vision_config() => {
                    let Problem { subject, cause, .. } = &error.problems()[0];
                    summary.add(
                        "tower",
                        format!("left out, so no images are read ({subject}: {cause})"),
                    );
                }
                _ => {}
            }
            notes.iter().for_each(|note| summary.add("note", note));
        }
    }
}

/// Where the model is not quite what its files say.
pub(super) fn notes(located: &Located, reading: Reading, trained: bool) -> Vec<String> {
    let (Located { folder, adapter, base_model: model, .. }, mut notes) = (located, Vec::new());
    if let Some(cause) = reading.families.native_refusal(folder) {
        notes.push(format!("{model} runs through transformers, since for ferl's own code {cause}"));
    }
    if let Some(format) = &folder.quantisation {
        notes.push(format!(
            "the {format} weights of {model} are converted on loading, and saved unquantised"
        ));
    }
    if let Some((field, rate)) = dropout(&folder.config).filter(|_| trained) {
        notes.push(format!("{model} has {field}={rate}, and ferl trains without dropout"));
    }
    let Some(adapter) = adapter else { return notes };
    let path = adapter.path.display();
    if reading.open(&folder.path).is_ok_and(|own| own.spec != folder.spec) {
        notes.push(format!("{path} brings the config that it was trained with, which differs from its base's config.json"));
    }
    if trained && adapter.dropout > 0.0 {
        notes.push(format!(
            "{path} has lora_dropout={}, and ferl trains without dropout",
            adapter.dropout
        ));
    }
    notes
}

/// The first field of a config that has transformers drop some of the backbone's values in training.
fn dropout(config: &Map<String, Value>) -> Option<(&String, f64)> {
    let is_rate = |name: &str| {
        (name.ends_with("dropout") || name.ends_with("pdrop")) && !name.starts_with("classifier")
    };
    let mut rates = config.iter().filter_map(|(name, value)| Some((name, value.as_f64()?)));
    rates.find(|&(name, rate)| is_rate(name) && rate > 0.0)
}

fn short_count(count: u64) -> String {
    match count as f64 {
        n @ 1e9.. => format!("{:.1}B", n / 1e9),
        n @ 1e6.. => format!("{:.1}M", n / 1e6),
        n => format!("{:.1}k", n / 1e3),
    }
}
