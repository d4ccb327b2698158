//! JSON as Python's `json.dumps` writes it, since that is what models saw in training.

use serde_json::Value;

use super::escape::ESCAPE;

pub(super) struct JsonStyle {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    pub item_separator: String,
    pub key_separator: String,
}

impl Default for JsonStyle {
    fn default() -> Self {
        let (item_separator, key_separator) = (", ".to_owned(), ": ".to_owned());
        Self { ensure_ascii: false, indent: None, item_separator, key_separator }
    }
}

impl JsonStyle {
    pub(super) fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Null | Value::Bool(_) => out.push_str(&value.to_string()),
            Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
                Some(float) => out.push_str(&repr(float)),
                None => out.push_str(&number.to_string()),
            },
            Value::String(text) => self.write_string(text, out),
            Value::Array(items) => {
                let entries = items.iter().map(|item| (None, item));
                self.write_entries(['[', ']'], entries, depth, out);
            }
            Value::Object(map) => {
                let entries = map.iter().map(|(key, item)| (Some(key.as_str()), item));
                self.write_entries(['{', '}'], entries, depth, out);
            }
        }
    }

    fn write_entries<'a>(
        &self,
        [open, close]: [char; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'a str>, &'a Value)>,
        depth: usize,
        out: &mut String,
    ) {
        let is_empty = entries.len() == 0;
        out.push(open);
        for (position, (key, item)) in entries.enumerate() {
            if position > 0 {
                out.push_str(&self.item_separator);
            }
            self.start_line(depth + 1, out);
            if let Some(key) = key {
                self.write_string(key, out);
                out.push_str(&self.key_separator);
            }
            self.write(item, depth + 1, out);
        }
        if !is_empty {
            self.start_line(depth, out);
        }
        out.push(close);
    }

    fn start_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, text: &str, out: &mut String) {
        let mut is_escaped = false;
        for character in Value::from(text).to_string().chars() {
            let follows_escape = is_escaped;
            is_escaped = character == ESCAPE && !follows_escape;
            // An escape is no part of the text, and stays as it is for the tokenizer to remove.
            if self.ensure_ascii && character > '~' && !is_escaped {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    out.push_str(&format!("\\u{unit:04x}"));
                }
            } else {
                out.push(character);
            }
        }
    }
}

/// Rust and Python choose the same digits, but Python signs and pads an exponent.
pub(super) fn repr(float: f64) -> String {
    let text = format!("{float:?}");
    let Some((digits, exponent)) = text.split_once('e') else {
        return text;
    };
    match exponent.strip_prefix('-') {
        Some(exponent) => format!("{digits}e-{exponent:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}
