//! Typed access to a row's columns, with errors that name the row and the column.

use std::fmt;

use ferl_base::{Error, Result};
use serde_json::{Map, Value};

use crate::{Row, json};

/// A row and where it came from.
pub(crate) struct Record {
    pub row: Row,
    pub location: String,
}

impl Record {
    pub fn error(
        &self,
        column: &str,
        cause: impl fmt::Display,
        remedy: impl Into<String>,
    ) -> Error {
        Error::new(&self.location, format!("column `{column}` {cause}"), remedy)
    }

    /// Moves to this row an error that arose from its content.
    pub fn blame(&self, error: Error) -> Error {
        let problem = &error.problems()[0];
        Error::new(&self.location, &problem.cause, &problem.remedy)
    }

    /// A column's value, unless it is absent or null.
    pub fn get(&self, column: &str) -> Option<&Value> {
        self.find(column).filter(|value| !value.is_null())
    }

    /// Spreadsheets' headers often have capitals.
    fn find(&self, column: &str) -> Option<&Value> {
        let alike = || self.row.iter().find(|(name, _)| name.eq_ignore_ascii_case(column));
        self.row.get(column).or_else(|| Some(alike()?.1))
    }

    /// `remedy` is for a column that is absent.
    pub fn require(&self, column: &str, remedy: &str) -> Result<&Value> {
        match self.find(column) {
            Some(Value::Null) => {
                Err(self.error(column, "is null", "fill it in, or remove the row"))
            }
            Some(value) => Ok(value),
            None => {
                let names = list_of(self.row.keys());
                let names = if names.is_empty() { "no columns" } else { &names };
                Err(self.error(column, format!("is missing; the row has {names}"), remedy))
            }
        }
    }

    /// An optional column whose value may be stored as JSON text. Null where there is none.
    pub fn structured(&self, column: &str) -> Result<Value> {
        match self.get(column) {
            None => Ok(Value::Null),
            Some(Value::String(text)) if text.trim().is_empty() => Ok(Value::Null),
            Some(Value::String(text)) => json::parse(text.as_bytes()).map_err(|fault| {
                let remedy = "store a struct, or text written by json.dumps";
                self.error(column, format!("is text but {fault}"), remedy)
            }),
            Some(value) => Ok(value.clone()),
        }
    }

    /// An optional column that holds a mapping.
    pub fn mapping(&self, column: &str) -> Result<Map<String, Value>> {
        match self.structured(column)? {
            Value::Null => Ok(Map::new()),
            Value::Object(map) => Ok(map),
            other => Err(self.error(
                column,
                format!("is {}, not a mapping", kind_of(&other)),
                r#"store a struct such as {"name": value}"#,
            )),
        }
    }

    /// Refuses a row whose meaning depends on more than its text.
    pub fn refuse_media(&self) -> Result<()> {
        for column in ["images", "videos", "audios"] {
            let none = [Value::Null, Value::Array(Vec::new()), "[]".into(), "".into()];
            // Only these exact names mean media to verl.
            if self.row.get(column).is_some_and(|media| !none.contains(media)) {
                return Err(self.error(
                    column,
                    "is not empty, but ferl trains on text only",
                    TEXT_ONLY,
                ));
            }
        }
        Ok(())
    }
}

pub(crate) const TEXT_ONLY: &str = "remove the rows that have images, video or audio";

/// An item of a list as an object, which it may also hold as JSON text.
pub(crate) fn object(item: &Value) -> Option<Map<String, Value>> {
    match item {
        Value::Object(map) => Some(map.clone()),
        Value::String(text) => serde_json::from_str(text).ok(),
        _ => None,
    }
}

/// The first few names, cut short if they are long.
pub(crate) fn list_of<'a>(names: impl Iterator<Item = &'a String>) -> String {
    Vec::from_iter(names.take(12).map(|name| format!("`{name:.40}`"))).join(", ")
}

pub(crate) fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "a mapping",
    }
}
