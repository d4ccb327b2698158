//! The LoRA adapter that a model's settings ask for.

use ferl_base::{Error, Result};
use ferl_config::ModelSettings;
use ferl_model::{LoraTargets, TargetsOrigin};
use ferl_params::peft;
use ferl_protocol::{BackboneKind, Lora, ModelSpec, ParamKind, ParamSpec};

use super::locate::Located;
use super::tower::freeze_adapters;

pub(super) fn choose_lora(
    key: &str,
    settings: &ModelSettings,
    located: &Located,
) -> Result<Option<Lora>> {
    match asked_lora(key, settings, located)? {
        Some(lora) if settings.freeze_vision_tower => {
            freeze_adapters(key, &lora, &located.folder, located.adapter.as_ref()).map(Some)
        }
        lora => Ok(lora),
    }
}

/// An adapter on disk brings its own shape.
fn asked_lora(key: &str, settings: &ModelSettings, located: &Located) -> Result<Option<Lora>> {
    let spec = &located.folder.spec;
    if let Some(adapter) = &located.adapter {
        let (lora, path) = (adapter.lora(spec)?, &adapter.path);
        if ![0, lora.rank].contains(&settings.lora_rank) {
            return Err(Error::new(
                format!("{key}.lora_rank"),
                format!(
                    "it is {}, and the adapter in {} has rank {}",
                    settings.lora_rank,
                    path.display(),
                    lora.rank
                ),
                "remove the key: the adapter's own rank, alpha and layers are used",
            ));
        }
        return Ok(Some(lora));
    }
    if settings.lora_rank == 0 {
        return Ok(None);
    }
    let targets = LoraTargets {
        modules: settings.target_modules.clone(),
        excluded: settings.exclude_modules.clone(),
        parameters: settings.target_parameters.clone().unwrap_or_default(),
        origin: TargetsOrigin::Settings(key.into()),
    };
    targets.resolve(settings.lora_rank, settings.lora_alpha, spec).map(Some)
}

/// The backbone's adapted weights, by the shortest names that select them.
pub(super) fn describe_targets(lora: &Lora, spec: &ModelSpec) -> String {
    let names = peft::target_names(lora, spec).into_iter().map(|(name, weight)| {
        match lora.targets[weight.name].rank {
            rank if rank == lora.rank => name.to_owned(),
            rank => format!("{name} (rank {rank})"),
        }
    });
    match Vec::from_iter(names).join(", ") {
        names if names.is_empty() => "on the vision tower alone".into(),
        names => format!("on {names}"),
    }
}

/// What the summary says of the layers' matrices that can have no adapter, such as experts that a
/// family multiplies in its own way.
pub(super) fn note_unadapted(spec: &ModelSpec) -> Option<String> {
    // The last layer has experts even where the first ones are dense.
    let modules = spec.buckets[spec.layers()].modules.iter().filter(|module| !module.takes_lora);
    let is_matrix = |it: &&ParamSpec| it.kind == ParamKind::Base && !it.columns.is_empty();
    let names = Vec::from_iter(modules.map(|it| &it.weight).filter(is_matrix).map(ParamSpec::name));
    (spec.backbone == BackboneKind::Transformers && !names.is_empty())
        .then(|| format!("LoRA cannot adapt these, in any layer: {}", names.join(", ")))
}
