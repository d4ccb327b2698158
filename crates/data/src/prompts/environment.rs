//! The rows of `gym_agent`, each of which names one of VAGEN's environments.

use std::collections::BTreeSet;

use ferl_base::Result;
use serde_json::{Map, Value};

use crate::Row;
use crate::columns::Record;

/// The checked rows that have one environment and one config.
#[derive(Debug, Clone, PartialEq)]
pub struct EnvironmentRows {
    pub first_location: String,
    pub first_row: Row,
    pub seeds: BTreeSet<i64>,
}

/// The row in VAGEN Lite's columns, or `None` if it names no environment. Classic has the same
/// values in `extra_info`.
pub(super) fn read(record: &Record, extra_info: &Map<String, Value>) -> Result<Option<Row>> {
    let is_lite = record.get("env_name").is_some();
    let field = |name: &str| match is_lite {
        true => record.get(name),
        false => extra_info.get(name).filter(|value| !value.is_null()),
    };
    if field("env_name").is_none() {
        return Ok(None);
    }
    let is_positive = |value: &Value| value.as_u64().is_some_and(|number| number > 0);
    let mut row = Row::from_iter([("config".into(), Map::new().into())]);
    for (name, is_valid, expected) in [
        ("env_name", Value::is_string as fn(&Value) -> bool, "text"),
        (if is_lite { "config" } else { "env_config" }, Value::is_object, "a mapping"),
        ("seed", Value::is_i64, "an integer"),
        ("max_turns", is_positive, "a positive integer"),
        ("response_length_per_turn", is_positive, "a positive integer"),
    ] {
        let Some(mut value) = field(name).cloned() else { continue };
        if !is_valid(&value) {
            let column = if is_lite { name.to_owned() } else { format!("extra_info.{name}") };
            let cause = format!("is {:.60}", value.to_string());
            return Err(record.error(&column, cause, format!("store {expected}")));
        }
        // Parquet gives each row the keys of every row's config, as nulls.
        value.as_object_mut().into_iter().for_each(|config| config.retain(|_, it| !it.is_null()));
        row.insert(if value.is_object() { "config" } else { name }.into(), value);
    }
    Ok(Some(row))
}
