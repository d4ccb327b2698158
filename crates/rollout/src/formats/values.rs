//! The type of an argument that is written as plain text.

use serde_json::Value;

use super::literal;

/// How a format tells `1` from `"1"`. What cannot be read stays text, for the tool to refuse.
#[derive(Clone, Copy)]
pub(super) enum Values {
    /// By the tool's schema. The template puts a line break at each end.
    Typed,
    /// Trimmed, and JSON if it parses, unless the schema asks for a string.
    Loose,
    /// By the attribute `string` in the element's opening tag.
    Marked,
}

impl Values {
    /// `head` has the element's key and attributes. `schema` is null for an unknown key.
    pub fn read(self, text: &str, head: &str, schema: &Value) -> Value {
        let text = match self {
            Self::Typed => {
                let text = text.strip_prefix('\n').unwrap_or(text);
                text.strip_suffix('\n').unwrap_or(text)
            }
            Self::Loose => text.trim(),
            Self::Marked => text,
        };
        let (word, types) = (text.trim(), Types(declared_types(schema)));
        let value = match self {
            Self::Marked if head.contains(r#"string="true""#) => None,
            Self::Marked => json(word),
            _ if types.allow(&["str", "text"]) => null(word).filter(|_| types.allow(&["null"])),
            Self::Loose if types.0.is_empty() => json(word),
            Self::Loose => json_or_python(word),
            Self::Typed if types.0.is_empty() => null(word).filter(|_| word != "None"),
            Self::Typed => null(word).or_else(|| types.convert(word)),
        };
        value.unwrap_or_else(|| text.into())
    }
}

/// The types that a schema allows. It may give JSON Schema's names or Python's.
struct Types<'a>(Vec<&'a str>);

impl Types<'_> {
    fn allow(&self, prefixes: &[&str]) -> bool {
        self.0.iter().any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
    }

    fn convert(&self, word: &str) -> Option<Value> {
        let fits = |value: &Value| match value {
            Value::Number(number) if number.is_f64() => self.allow(&["num", "float"]),
            Value::Number(_) => self.allow(&["int", "num", "float"]),
            Value::Array(_) => self.allow(&["arr", "list"]),
            Value::Object(_) => self.allow(&["obj", "dict"]),
            _ => false,
        };
        let boolean = || self.allow(&["bool"]).then(|| word.eq_ignore_ascii_case("true").into());
        json_or_python(word).map(without_zero_fraction).filter(fits).or_else(boolean)
    }
}

fn null(word: &str) -> Option<Value> {
    (word.eq_ignore_ascii_case("null") || word == "None").then_some(Value::Null)
}

fn json(word: &str) -> Option<Value> {
    serde_json::from_str(word).ok()
}

fn json_or_python(word: &str) -> Option<Value> {
    json(word).or_else(|| literal::python(word))
}

/// The names in a schema's `type`, and in those of its alternatives.
fn declared_types(schema: &Value) -> Vec<&str> {
    let own = match &schema["type"] {
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        name => Vec::from_iter(name.as_str().or(schema["$ref"].as_str().map(|_| "object"))),
    };
    let alternatives = ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array());
    own.into_iter().chain(alternatives.flatten().flat_map(declared_types)).collect()
}

/// 2.0 becomes 2.
fn without_zero_fraction(value: Value) -> Value {
    /// Up to here, an f64 holds every integer.
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 && number.abs() < EXACT => (number as i64).into(),
        _ => value,
    }
}
