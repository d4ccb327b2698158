//! Which layers have a sliding window, by each family's rule in transformers.

use ferl_base::Result;
use ferl_params::json::Fields;

/// `sliding_window`. Null is no window, but an absent field is one of 4,096 tokens.
fn size(fields: Fields) -> Result<Option<usize>> {
    let is_null = fields.object.get("sliding_window").is_some_and(|value| value.is_null());
    (!is_null).then(|| fields.size("sliding_window", Some(4096))).transpose()
}

/// The size of Qwen's window, which `use_sliding_window` turns on.
pub fn switched(fields: Fields) -> Result<Option<usize>> {
    if fields.flag("use_sliding_window")? { size(fields) } else { Ok(None) }
}

/// Each layer's window in Qwen2 and Qwen3. By default the first `max_window_layers` have none.
pub fn of_qwen(fields: Fields, layers: usize) -> Result<Vec<Option<usize>>> {
    let Some(window) = switched(fields)? else { return by_layer(fields, None, layers, 0) };
    by_layer(fields, Some(window), layers, fields.get("max_window_layers")?.unwrap_or(28))
}

/// Each layer's window in Mistral. transformers loads one that has `layer_types` as Ministral.
pub fn of_mistral(fields: Fields, layers: usize) -> Result<Vec<Option<usize>>> {
    by_layer(fields, size(fields)?, layers, 0)
}

/// `window` for each layer that `layer_types` names as sliding, or else for all from `first` on.
fn by_layer(
    fields: Fields,
    window: Option<usize>,
    layers: usize,
    first: usize,
) -> Result<Vec<Option<usize>>> {
    let Some(types) = fields.get::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    let window_of = |name: &String| match (name.as_str(), window) {
        ("full_attention", _) => Ok(None),
        ("sliding_attention", Some(_)) => Ok(window),
        ("sliding_attention", None) => Err(fields.error(
            "`layer_types` has `sliding_attention`, but the model's window is turned off".into(),
            "set `sliding_window`, and for Qwen also `use_sliding_window`",
        )),
        _ => Err(fields.error(
            format!("`layer_types` has `{name}`, which ferl does not support"),
            "choose a model with full or sliding attention",
        )),
    };
    let windows = types.iter().map(window_of).collect::<Result<Vec<_>>>()?;
    if windows.iter().all(Option::is_none) {
        return Ok(vec![None; layers]);
    }
    if windows.len() != layers {
        let cause = format!("`layer_types` has {} entries for {layers} layers", windows.len());
        return Err(fields.error(cause, "give it one for each of `num_hidden_layers`"));
    }
    Ok(windows)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::{Value, json};

    use super::*;

    const FULL: &str = "full_attention";
    const SLIDING: &str = "sliding_attention";

    fn fields(config: &Value) -> Fields<'_> {
        Fields { path: Path::new("config.json"), object: config.as_object().unwrap() }
    }

    #[test]
    fn qwen_has_windows_only_when_they_are_switched_on() {
        let on = |mut config: Value| {
            config["use_sliding_window"] = true.into();
            config
        };
        for (config, expected) in [
            (json!({"sliding_window": 8, "max_window_layers": 0}), [None, None]),
            (on(json!({"sliding_window": 8})), [None, None]),
            (on(json!({"sliding_window": 8, "max_window_layers": 1})), [None, Some(8)]),
            (on(json!({"sliding_window": null, "max_window_layers": 0})), [None, None]),
            (on(json!({"max_window_layers": 0})), [Some(4096); 2]),
            (
                on(json!({"max_window_layers": 1, "layer_types": [SLIDING, FULL]})),
                [Some(4096), None],
            ),
        ] {
            assert_eq!(of_qwen(fields(&config), 2).unwrap(), expected, "{config}");
        }
    }

    #[test]
    fn mistral_has_windows_unless_they_are_null() {
        for (config, expected) in [
            (json!({}), [Some(4096); 2]),
            (json!({"sliding_window": null}), [None; 2]),
            (json!({"sliding_window": 8, "layer_types": [FULL, SLIDING]}), [None, Some(8)]),
        ] {
            assert_eq!(of_mistral(fields(&config), 2).unwrap(), expected, "{config}");
        }
    }

    #[test]
    fn what_transformers_would_not_run_is_refused_by_name() {
        for (config, named) in [
            (json!({"sliding_window": 0}), "`sliding_window`"),
            (json!({"sliding_window": null, "layer_types": [FULL, SLIDING]}), "turned off"),
            (json!({"layer_types": [FULL, "chunked_attention"]}), "`chunked_attention`"),
            (json!({"layer_types": [FULL, SLIDING, FULL]}), "3 entries for 2 layers"),
        ] {
            let message = of_mistral(fields(&config), 2).unwrap_err().to_string();
            assert!(message.contains(named), "{message}");
        }
    }
}
