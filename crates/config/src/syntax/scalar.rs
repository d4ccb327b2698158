//! The type of a value that is written without quotes.

use serde_json::Value;

/// Types a bare value as Hydra does in an argument.
pub fn scalar(text: String) -> Value {
    match text.to_lowercase().as_str() {
        "null" => Value::Null,
        "true" => true.into(),
        "false" => false.into(),
        _ => number(&text).unwrap_or(text.into()),
    }
}

/// Types a bare value as OmegaConf does in a file, where YAML 1.1 has more spellings.
pub fn yaml_scalar(text: &str) -> Value {
    let hexadecimal = || u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    match text {
        "" | "~" => Value::Null,
        "yes" | "Yes" | "YES" | "on" | "On" | "ON" => true.into(),
        "no" | "No" | "NO" | "off" | "Off" | "OFF" => false.into(),
        _ => hexadecimal().map_or_else(|| scalar(text.to_owned()), Value::from),
    }
}

/// Whether `text` is a word such as `no` or `on`: a boolean in YAML 1.1, and text in YAML 1.2.
pub fn is_boolean_word(text: &str) -> bool {
    yaml_scalar(text).is_boolean() && scalar(text.to_owned()).is_string()
}

/// Underscores may stand between digits. A leading zero, as in `007`, makes text.
fn number(text: &str) -> Option<Value> {
    let is_digit = |c: char| c.is_ascii_digit();
    let between_digits = |(at, _): (usize, _)| {
        text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit)
    };
    let digits = text.replace('_', "");
    let after_zero = digits.trim_start_matches(['+', '-']).strip_prefix('0');
    if !text.match_indices('_').all(between_digits)
        || after_zero.is_some_and(|rest| rest.starts_with(is_digit))
    {
        return None;
    }
    let integer = digits.parse::<i64>().map(Value::from).or(digits.parse::<u64>().map(Value::from));
    integer.ok().or_else(|| serde_json::Number::from_f64(digits.parse().ok()?).map(Value::Number))
}
