//! JSON as Python writes it, whether it is a row of a file or the text of a column.

use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};
use serde_json::Value;

use crate::limits::MAX_DEPTH;

/// Parses one value. The text of the error completes "is ...".
///
/// `NaN` and `Infinity`, which JSON lacks, become null. An integer beyond 64 bits becomes text,
/// since a float would lose its digits.
pub(crate) fn parse(text: &[u8]) -> Result<Value, String> {
    let too_deep = || format!("nested more than {MAX_DEPTH} levels deep");
    let value = match serde_json::from_slice(text) {
        Ok(value) if !has_huge_number(&value) => Ok(value),
        _ => serde_json::from_slice(&standardised(text)),
    };
    match value {
        Ok(value) if depth(&value) > MAX_DEPTH => Err(too_deep()),
        Ok(value) => Ok(value),
        Err(error) if error.to_string().starts_with("recursion limit") => Err(too_deep()),
        Err(error) => Err(format!("not valid JSON: {error}")),
    }
}

/// The value's type in words, for an error message.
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

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn has_huge_number(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_huge_number),
        Value::Object(fields) => fields.values().any(has_huge_number),
        other => other.as_f64().is_some_and(|number| number.abs() >= i64::MAX as f64),
    }
}

fn standardised(text: &[u8]) -> Vec<u8> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s-u)"(?:[^"\\]|\\.)*"|NaN|-?Infinity|-?\d[\d.eE+-]*"#)
            .expect("a valid pattern")
    });
    let is_huge_integer = |token: &str| {
        token.bytes().skip(1).all(|byte| byte.is_ascii_digit())
            && token.parse::<i64>().is_err()
            && token.parse::<u64>().is_err()
    };
    let replace = |found: &Captures| match &found[0] {
        b"NaN" | b"Infinity" | b"-Infinity" => b"null".to_vec(),
        token if str::from_utf8(token).is_ok_and(is_huge_integer) => [b"\"", token, b"\""].concat(),
        token => token.to_vec(),
    };
    TOKEN.replace_all(text, replace).into_owned()
}
