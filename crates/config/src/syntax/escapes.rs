//! Backslashes before a quote or a `${`, as OmegaConf reads them.

use serde_json::Value;

/// Appends the text before a special mark, in which each pair of final backslashes stands for
/// one. Returns whether one more was left over to escape the mark.
pub fn push_unescaped(result: &mut String, before: &str) -> bool {
    let backslashes = before.len() - before.trim_end_matches('\\').len();
    result.push_str(&before[..before.len() - backslashes.div_ceil(2)]);
    backslashes % 2 == 1
}

/// The text that evaluates to `text`.
pub fn escaped(text: &str) -> String {
    let escaped = |part: &str| match part.strip_suffix("${") {
        Some(before) => {
            let backslashes = &before[before.trim_end_matches('\\').len()..];
            format!("{before}{backslashes}\\${{")
        }
        None => part.to_owned(),
    };
    text.split_inclusive("${").map(escaped).collect()
}

/// Rewrites the text in `shown` so that evaluating it gives `settings` back. Text that differs
/// from theirs hides a secret, and is in that form already.
pub fn escape(shown: &mut Value, settings: &Value) {
    match shown {
        Value::String(text) if settings == text.as_str() => *text = escaped(text),
        Value::Array(items) => {
            items.iter_mut().enumerate().for_each(|(index, item)| escape(item, &settings[index]));
        }
        Value::Object(map) => map.iter_mut().for_each(|(key, value)| escape(value, &settings[key])),
        _ => {}
    }
}
