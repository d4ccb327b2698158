//! Bounds on settings. Each lies far above real use, and turns a stall into a quick refusal.

use ferl_base::Bytes;
use serde_json::Value;

pub const MAX_FILE: Bytes = Bytes(4_000_000);

/// The deepest nesting of lists, mappings and references: far less than the stack holds.
pub const MAX_DEPTH: usize = 64;

/// The most references that one value may follow, directly or not.
pub const MAX_REFERENCES: usize = 1_000;

/// The levels of a value, with one for each part of a dotted key.
pub fn depth(value: &Value) -> usize {
    let deepest = match value {
        Value::Array(items) => items.iter().map(|item| 1 + depth(item)).max(),
        Value::Object(map) => {
            map.iter().map(|(key, value)| key.split('.').count() + depth(value)).max()
        }
        _ => None,
    };
    deepest.unwrap_or(0)
}

pub fn too_deep() -> String {
    format!("is nested more than {MAX_DEPTH} levels deep")
}
