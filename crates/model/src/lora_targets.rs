//! The projections that PEFT's `target_modules` selects.

use std::collections::BTreeSet;

use ferl_base::{Error, Result};
use regex::Regex;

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
        let mut all = PROJECTIONS.into_iter();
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
        let all = PROJECTIONS.into_iter();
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
    PROJECTIONS.into_iter().map(|(_, projection)| projection.to_owned()).collect()
}

pub(crate) fn refusal(subject: &str, cause: String) -> Error {
    let names = PROJECTIONS.map(|(_, projection)| projection).join(", ");
    Error::new(subject, cause, format!("use all-linear, or a list of: {names}"))
}
