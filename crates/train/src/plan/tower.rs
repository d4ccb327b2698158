//! Whether a model loads its vision tower, and what the summary says of that.

use ferl_base::{Error, Result};
use ferl_config::ModelSettings;
use ferl_model::{Adapter, add_tower, check_images};
use ferl_protocol::{Load, Lora, ModelFolder, Role, TowerSpec};

/// Declares the tower of the model in the section `key`, or says why it will read no images. A
/// critic sees only the images of the `actor`.
pub(super) fn choose_tower(
    role: Role,
    key: &str,
    settings: &ModelSettings,
    folder: &mut ModelFolder,
    actor: Option<&Load>,
) -> Result<()> {
    let refuse = |cause: &str, remedy: &str| Err(Error::new(&settings.path, cause, remedy));
    if role == Role::RewardModel {
        return refuse("a reward model reads only text", "use a reward function");
    }
    if settings.language_model_only {
        let cause = format!("`{key}.language_model_only` leaves out the vision tower");
        return refuse(&cause, "remove that key");
    }
    let actor = actor.map(|actor| actor.folder.spec.tower.as_ref());
    if actor == Some(None) {
        return refuse("the actor reads no images", "choose an actor that does");
    }
    check_images(folder)?;
    let mut seeing = folder.clone();
    add_tower(&mut seeing)?;
    let towers = actor.flatten().zip(seeing.spec.tower.as_ref());
    if let Some(cause) = towers.and_then(|(actor, own)| first_difference(actor, own)) {
        return refuse(&cause, "choose a critic with the actor's processor");
    }
    *folder = seeing;
    Ok(())
}

/// What keeps a `critic` from reading what the `actor`'s processor makes of an image.
fn first_difference(actor: &TowerSpec, critic: &TowerSpec) -> Option<String> {
    actor.inputs.iter().find_map(|(name, expected)| {
        let own = critic.inputs.get(name).filter(|&own| own != expected)?;
        Some(format!("its `{name}` is {own}, and the actor's is {expected}"))
    })
}

/// A frozen tower gets no new adapters, and the one that is `saved` must not change it.
pub(super) fn freeze_adapters(
    key: &str,
    lora: &Lora,
    folder: &ModelFolder,
    saved: Option<&Adapter>,
) -> Result<Lora> {
    let rest = folder.spec.backbone_adapter(lora);
    let cause = match saved.and_then(|adapter| adapter.tower_layer(folder)) {
        Some(_) => "the adapter would train the vision tower",
        None if rest.targets.is_empty() => "the adapter's only layers are in the vision tower",
        None => return Ok(rest),
    };
    let remedy = "remove this key, or use an adapter on the language model alone";
    Err(Error::new(format!("{key}.freeze_vision_tower"), cause, remedy))
}

/// The summary's line for a trained model with a tower.
pub(super) fn describe_training(load: &Load) -> String {
    let in_tower = || load.folder.spec.tensors().filter(|weight| weight.is_in_tower());
    let Some(lora) = &load.lora else {
        return if load.freeze_tower { "frozen" } else { "trained" }.into();
    };
    match in_tower().filter(|weight| lora.targets.contains_key(weight.name)).count() {
        0 => "frozen, with no adapter".into(),
        count => {
            let layers = in_tower().filter(|weight| weight.module.takes_lora).count();
            format!("LoRA on {count} of its {layers} linear layers")
        }
    }
}
