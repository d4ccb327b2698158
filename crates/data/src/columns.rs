//! Typed access to a row's columns, with errors that name the row and the column.

use std::fmt;
use std::path::PathBuf;

use ferl_base::{Error, Result};
use serde_json::{Map, Value};

use crate::json::{self, kind_of};
use crate::source::{Row, holds_file, list_of};

/// A row and where it came from.
pub(crate) struct Record {
    pub row: Row,
    pub location: String,
    /// Where the relative paths of its images start.
    pub folder: PathBuf,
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

    /// The columns that hold a file, or that are named as those of images often are.
    pub fn columns_like_images(&self) -> impl Iterator<Item = (&str, &Value)> {
        let columns = self.row.iter().map(|(name, cell)| (name.as_str(), cell));
        columns.filter(|(name, cell)| {
            ["image", "images"].iter().any(|usual| is_same_name(name, usual)) || holds_file(cell)
        })
    }

    /// Whether the row has the column, even as a null.
    pub fn has(&self, column: &str) -> bool {
        self.find(column).is_some()
    }

    /// A column's value, even if null. An exact name wins over one that differs in case or spacing.
    fn find(&self, column: &str) -> Option<&Value> {
        let alike = || self.row.iter().find(|(name, _)| is_same_name(name, column));
        self.row.get(column).or_else(|| Some(alike()?.1))
    }

    /// A column's value, which must not be null. `remedy` is shown if the column is absent.
    pub fn require(&self, column: &str, remedy: &str) -> Result<&Value> {
        match self.find(column) {
            Some(Value::Null) => {
                Err(self.error(column, "is null", "fill it in, or remove the row"))
            }
            Some(value) => Ok(value),
            None => {
                let names = list_of(self.row.keys());
                let names = if names.is_empty() { "no columns" } else { &names };
                let remedy = self.misread_header(column).unwrap_or(remedy);
                Err(self.error(column, format!("is missing; the row has {names}"), remedy))
            }
        }
    }

    /// The remedy, if a missing column's name shows up where a misread header would leave it.
    fn misread_header(&self, column: &str) -> Option<&'static str> {
        let lists_it =
            |text: &str| text.split([',', ';', '\t', '|']).any(|name| is_same_name(name, column));
        if self.row.keys().any(|name| lists_it(name)) {
            return Some("separate the columns with commas, semicolons or tabs, all with the same");
        }
        (self.row.values().filter_map(Value::as_str).any(lists_it))
            .then_some("this row looks like the header; remove the title above it")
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
}

/// People write `data_source` as `Data Source`, `data-source` or `DataSource`. A leading underscore
/// marks another column, such as a database's own `_index`.
fn is_same_name(header: &str, column: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        let is_spacing = |letter: char| letter.is_whitespace() || "_-".contains(letter);
        name.chars().filter(move |&letter| !is_spacing(letter)).flat_map(char::to_lowercase)
    }
    header.starts_with('_') == column.starts_with('_') && letters(header).eq(letters(column))
}

/// An item of a list as an object, which it may also hold as JSON text.
pub(crate) fn object(item: &Value) -> Option<Map<String, Value>> {
    match item {
        Value::Object(map) => Some(map.clone()),
        Value::String(text) => serde_json::from_str(text).ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::assert_mentions;

    fn record(row: Value) -> Record {
        Record {
            row: row.as_object().unwrap().clone(),
            location: "row 1".into(),
            folder: PathBuf::new(),
        }
    }

    #[test]
    fn a_header_is_matched_without_regard_to_case_and_spacing() {
        for header in
            ["Data Source", "DATA_SOURCE", "data-source", "DataSource", " data\u{a0} source "]
        {
            assert_eq!(record(json!({header: 1})).get("data_source"), Some(&json!(1)), "{header}");
        }
        assert_eq!(record(json!({"RÉPONSE": 1})).get("réponse"), Some(&json!(1)));
        assert_eq!(record(json!({"Answer": 1, "answer": 2})).get("answer"), Some(&json!(2)));
        assert_eq!(record(json!({"_index": 1, "index 2": 2})).get("index"), None);
    }

    #[test]
    fn a_column_that_is_missing_for_a_title_or_a_separator_says_so() {
        for (row, expected) in [
            (json!({"Results": "Prompt;Answer"}), "remove the title"),
            (json!({"Results": "answer", "2024": "prompt"}), "remove the title"),
            (json!({"prompt|answer": "a|b"}), "separate the columns"),
            (json!({"question": "a prompt"}), "name it"),
        ] {
            assert_mentions(record(row).require("prompt", "name it"), expected);
        }
    }
}
