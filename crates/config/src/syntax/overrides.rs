//! Hydra's syntax for `key=value` arguments.

use ferl_base::{Error, Result};
use serde_json::{Map, Value};

use super::escapes::push_unescaped;
use super::scalar::scalar;
use crate::limits::{MAX_DEPTH, too_deep};

#[derive(Debug, PartialEq)]
pub enum Override<'a> {
    Set(&'a str, Value),
    Delete(&'a str),
}

impl<'a> Override<'a> {
    /// `+` and `++` mean nothing here: every key that we know may be set, and no other.
    pub fn parse(argument: &'a str) -> Result<Self> {
        let (key, value) = match argument.split_once('=') {
            Some((key, value)) => (key.trim(), Some(value)),
            None => (argument.trim(), None),
        };
        let name = key.trim_start_matches(['+', '~']);
        let is_key = !name.contains(char::is_whitespace) && !name.split('.').any(str::is_empty);
        match value {
            _ if is_key && key.starts_with('~') => Ok(Self::Delete(name)),
            Some(text) if is_key => match parse_value(text) {
                Ok(value) => Ok(Self::Set(name, value)),
                Err(cause) => Err(Error::new(
                    name,
                    format!("cannot read its value: {cause}"),
                    format!(
                        "write a list as [a,b], a mapping as {{a:1}}, and text as \"{name}='...'\""
                    ),
                )),
            },
            _ => Err(Error::new(
                // A value that has lost its key may be a secret.
                match value {
                    Some(_) => format!("`{key}=...`"),
                    None if key.contains('.') && is_dotted_name(name) => format!("`{key}`"),
                    None => format!("`{key:.3}...`"),
                },
                "is not a setting with a value",
                "write key=value with no spaces around `=`, as in data.train_batch_size=64",
            )),
        }
    }
}

fn is_dotted_name(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "._".contains(c))
}

/// What is wrong with a value's syntax. It never quotes the value, which may be a secret.
type Parsed<T> = Result<T, String>;

/// Reads a whole value. References stay text.
pub fn parse_value(text: &str) -> Parsed<Value> {
    let mut parser = Parser { rest: text };
    let value = parser.value(&[','], 0)?;
    match parser.rest.trim() {
        "" => Ok(value),
        rest if rest.starts_with(',') => Err("a comma stands outside brackets and quotes".into()),
        _ => Err("more text follows the closing bracket or quote".into()),
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    /// Bare text ends at any of `stops`.
    fn value(&mut self, stops: &[char], depth: usize) -> Parsed<Value> {
        if depth > MAX_DEPTH {
            return Err(format!("it {}", too_deep()));
        }
        if self.eat('[') {
            let items = self.items(']', |parser| parser.value(&[',', ']'], depth + 1))?;
            Ok(items.into())
        } else if self.eat('{') {
            let pairs = self.items('}', |parser| parser.pair(depth + 1))?;
            Ok(Map::from_iter(pairs).into())
        } else if let Some(text) = self.quoted()? {
            Ok(text.into())
        } else {
            Ok(scalar(self.bare(stops)))
        }
    }

    fn items<T>(&mut self, close: char, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') && !self.rest.starts_with(close) {
                return Err(format!("a `{close}` is missing"));
            }
        }
        Ok(items)
    }

    fn pair(&mut self, depth: usize) -> Parsed<(String, Value)> {
        let key = self.quoted()?.unwrap_or_else(|| self.bare(&[':', ',', '}']));
        if !self.eat(':') {
            return Err("a `:` is missing after a key".into());
        }
        Ok((key, self.value(&[',', '}'], depth)?))
    }

    /// Backslashes are special only in front of a quote.
    fn quoted(&mut self) -> Parsed<Option<String>> {
        let Some(quote) = ['\'', '"'].into_iter().find(|quote| self.eat(*quote)) else {
            return Ok(None);
        };
        let mut text = String::new();
        loop {
            let (part, rest) =
                self.rest.split_once(quote).ok_or(format!("a {quote} is missing"))?;
            self.rest = rest;
            if !push_unescaped(&mut text, part) {
                return Ok(Some(text));
            }
            text.push(quote);
        }
    }

    fn bare(&mut self, stops: &[char]) -> String {
        let mut text = String::new();
        let (mut open_references, mut length) = (0, 0);
        while let Some(mut next) = self.rest.chars().next() {
            if open_references == 0 && stops.contains(&next) {
                break;
            }
            self.rest = &self.rest[next.len_utf8()..];
            let is_space = next.is_whitespace();
            // Backslashes in front of a reference are read with it.
            let is_escape = |escaped| match escaped {
                '\\' => !self.rest.trim_start_matches('\\').starts_with("${"),
                other => "()[]{}:=, ".contains(other),
            };
            match (next, self.rest.chars().next()) {
                ('$', Some('{')) => open_references += 1,
                ('}', _) if open_references > 0 => open_references -= 1,
                ('\\', Some(escaped)) if is_escape(escaped) => {
                    next = escaped;
                    self.rest = &self.rest[1..];
                }
                _ => {}
            }
            text.push(next);
            length = if is_space { length } else { text.len() };
        }
        text.truncate(length);
        text
    }

    /// Skips whitespace, and then `symbol` if it is there.
    fn eat(&mut self, symbol: char) -> bool {
        self.rest = self.rest.trim_start();
        let rest = self.rest.strip_prefix(symbol);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_read_as_in_hydra() {
        for (text, expected) in [
            ("True", json!(true)),
            ("NULL", json!(null)),
            ("", json!("")),
            ("-1", json!(-1)),
            ("1e-6", json!(1e-6)),
            (".5", json!(0.5)),
            ("1_000", json!(1000)),
            ("0.5_2", json!(0.52)),
            ("0.5_2.0", json!("0.5_2.0")),
            ("1__0", json!("1__0")),
            ("007", json!("007")),
            ("'7'", json!("7")),
            ("Qwen/Qwen2.5-0.5B", json!("Qwen/Qwen2.5-0.5B")),
            ("two words", json!("two words")),
            (r"a\,b", json!("a,b")),
            (r" \ 0\  ", json!(" 0 ")),
            (r"a\\b\c\\${d}", json!(r"a\b\c\\${d}")),
            (r"'it\'s, \n \\'", json!(r"it's, \n \")),
            ("[]", json!([])),
            ("[console,wandb]", json!(["console", "wandb"])),
            (r#"[ "a,b", 'c' , [1, 2.5] ]"#, json!(["a,b", "c", [1, 2.5]])),
            (
                "{type:yarn, 'factor': 4.0, more:{a:[]}}",
                json!({"type": "yarn", "factor": 4.0, "more": {"a": []}}),
            ),
            ("[${oc.select:a.b,${c}}/x,2]", json!(["${oc.select:a.b,${c}}/x", 2])),
        ] {
            assert_eq!(parse_value(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn broken_values_say_what_is_missing() {
        for (text, cause) in [
            ("[a,b", "a `]` is missing"),
            ("[", "a `]` is missing"),
            ("{a}", "a `:` is missing after a key"),
            ("'a", "a ' is missing"),
            ("a,b", "a comma stands outside brackets and quotes"),
            (&"[".repeat(100_000), "it is nested more than 64 levels deep"),
        ] {
            assert_eq!(parse_value(text), Err(cause.into()));
        }
    }

    #[test]
    fn prefixes_set_and_delete() {
        for argument in ["a.b=x=y", "+a.b=x=y", "++a.b=x=y"] {
            assert_eq!(Override::parse(argument), Ok(Override::Set("a.b", json!("x=y"))));
        }
        for argument in ["~a.b", "~a.b=1"] {
            assert_eq!(Override::parse(argument), Ok(Override::Delete("a.b")));
        }
        for argument in ["a.b", "=1", "a..b=1", "~", ""] {
            assert!(Override::parse(argument).is_err(), "{argument}");
        }
    }
}
