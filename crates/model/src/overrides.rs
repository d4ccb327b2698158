//! Applies `override_config` to a model's `config.json`.

use ferl_base::{Error, Result};
use ferl_params::json::Object;
use serde_json::Value;

use crate::config::FIELDS;
use crate::rope;

/// Fields that verl's users set for transformers' sake, and that change no result.
const HARMLESS: [&str; 7] = [
    "embd_pdrop",
    "resid_pdrop",
    "attn_implementation",
    "_attn_implementation",
    "use_cache",
    "bos_token_id",
    "pad_token_id",
];

/// `own` are the fields that a native family reads beside the common ones, and `None` for any other
/// family. In a multimodal model a field is the language model's, unless only the outer config has
/// it.
pub(crate) fn apply(
    config: &mut Object,
    mut overrides: Object,
    own: Option<&[&str]>,
) -> Result<()> {
    let is_outer = |name: &&String| config.contains_key(*name) || *name == "tie_word_embeddings";
    let outer = Vec::from_iter(overrides.keys().filter(is_outer).cloned());
    if let Some(Value::Object(text)) = config.get_mut("text_config") {
        if let Some(Value::Object(nested)) = overrides.shift_remove("text_config") {
            apply_flat(text, nested, own, "text_config.")?;
        }
        let mut inner = overrides.clone();
        inner.retain(|name, _| text.contains_key(name) || !outer.contains(name));
        apply_flat(text, inner, own, "")?;
        overrides.retain(|name, _| outer.contains(name));
    }
    apply_flat(config, overrides, own, "")
}

/// `prefix` is what the names of the `overrides` begin with in the settings.
fn apply_flat(
    config: &mut Object,
    mut overrides: Object,
    own: Option<&[&str]>,
    prefix: &str,
) -> Result<()> {
    let is_rope = |name: &String| name.starts_with("rope_") || name == "partial_rotary_factor";
    // Parameters for each type of layer have no older spelling.
    let parameters = config.get("rope_parameters").and_then(Value::as_object);
    let is_by_layer = parameters.is_some_and(|each| each.values().any(Value::is_object));
    let has_rope = config.keys().any(is_rope);
    if overrides.keys().any(is_rope) && !is_by_layer {
        rope::normalise(config);
        rope::normalise(&mut overrides);
    }
    for (name, value) in overrides {
        let is_read = match (own, name.as_str()) {
            (Some(own), name) => FIELDS.contains(&name) || own.contains(&name),
            (None, "eos_token_id" | "tie_word_embeddings") => true,
            (None, name) => has_rope && ["rope_scaling", "rope_theta"].contains(&name),
        };
        if config.contains_key(&name) || (is_read && !(is_by_layer && is_rope(&name))) {
            replace(config, name, value);
        } else if !HARMLESS.contains(&name.as_str()) {
            return Err(Error::new(
                format!("override_config.{prefix}{name}"),
                "the model's config.json has no such field, so it would change nothing",
                "check its spelling, or remove it",
            ));
        }
    }
    Ok(())
}

/// A scaling of another type starts afresh. Other objects keep the fields that are not named.
fn replace(config: &mut Object, name: String, value: Value) {
    match (config.get_mut(&name), value) {
        (Some(Value::Object(old)), Value::Object(new))
            if !new.contains_key("type") && !new.contains_key("rope_type") =>
        {
            new.into_iter().for_each(|(name, value)| replace(old, name, value));
        }
        (_, value) => drop(config.insert(name, value)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(config: &Value, overrides: Value) -> Result<Value> {
        let mut config = config.as_object().unwrap().clone();
        apply(&mut config, overrides.as_object().unwrap().clone(), Some(&[]))
            .map(|()| config.into())
    }

    #[test]
    fn a_multimodal_models_field_is_replaced_wherever_it_is() {
        let config = json!({
            "eos_token_id": 1, "image_token_id": 2,
            "text_config": {"eos_token_id": 1, "hidden_size": 8, "rope_parameters": {"rope_theta": 5}},
        });
        let overrides = json!({
            "eos_token_id": 3, "image_token_id": 4, "rope_theta": 6, "tie_word_embeddings": true,
            "use_cache": false, "text_config": {"hidden_size": 9},
        });
        let expected = json!({
            "eos_token_id": 3, "image_token_id": 4, "tie_word_embeddings": true,
            "text_config": {"eos_token_id": 3, "hidden_size": 9, "rope_theta": 6},
        });
        assert_eq!(applied(&config, overrides).unwrap(), expected);
        let misspelt = applied(&config, json!({"text_config": {"hiden_size": 9}})).unwrap_err();
        assert!(misspelt.to_string().contains("override_config.text_config.hiden_size"));
    }

    #[test]
    fn rope_for_each_type_of_layer_is_overridden_only_by_its_type() {
        let rope = |theta| json!({"rope_parameters": {"full_attention": {"factor": 2, "rope_theta": theta}}});
        let overrides = json!({"rope_parameters": {"full_attention": {"rope_theta": 9}}});
        assert_eq!(applied(&rope(5), overrides).unwrap(), rope(9));
        assert!(applied(&rope(5), json!({"rope_theta": 9})).is_err());
    }
}
