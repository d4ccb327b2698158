//! Reads a ground truth, however its file stored it.

use std::borrow::Cow;

use serde_json::Value;

/// The answers that a ground truth accepts: each of a list, or else itself. Nulls are passed over.
pub fn texts(stored: &Value) -> Result<Vec<String>, String> {
    Ok(match &*structured(stored) {
        Value::Null => Vec::new(),
        Value::Bool(truth) => vec![truth.to_string()],
        Value::Number(number) => vec![number.to_string()],
        // What pandas makes of an empty cell in a column of text.
        Value::String(text) if text == "nan" => Vec::new(),
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().map(texts).collect::<Result<Vec<_>, _>>()?.concat(),
        Value::Object(fields) => texts(fields.get("target").ok_or_else(|| {
            format!("the ground truth is {stored}, but this scorer needs text, a number or a list")
        })?)?,
    })
}

/// A CSV file holds a mapping or a list as text: JSON, or what Python and NumPy print for a list.
///
/// Text such as `[1, 2]` stays as it is, since it may be an interval.
pub fn structured(stored: &Value) -> Cow<'_, Value> {
    let Some(text) = stored.as_str().map(str::trim) else {
        return Cow::Borrowed(stored);
    };
    if regex!(r#"^(\[\s*"|\{\s*"|\[\s*-?[0-9.]*\s*\]$)"#).is_match(text)
        && let Ok(value) = serde_json::from_str(text)
    {
        return Cow::Owned(value);
    }
    const QUOTED: &str = r#"(?:'[^']*'|"[^"]*")"#;
    let printed = regex!(&format!(
        r"^(?:\{{'target':\s*)?(?:array\()?\[((?:{QUOTED},?\s*)+)\](?:,\s*dtype=[^)]*)?\)?\}}?$"
    ));
    if let Some(parts) = printed.captures(text) {
        let items = regex!(QUOTED).find_iter(&parts[1]).map(|item| item.as_str());
        return Cow::Owned(
            items.map(|item| item[1..item.len() - 1].replace(r"\\", r"\")).collect(),
        );
    }
    Cow::Borrowed(stored)
}

/// Why a row with this ground truth cannot be scored.
pub fn empty(stored: &Value) -> String {
    format!("the ground truth is {stored}, which holds no answer")
}
