//! Two notations that differ from JSON in their strings and words: Python's literals and Gemma 4's.

use serde_json::{Map, Number, Value};

use super::{Calls, ToolCall};

pub(super) const GEMMA_QUOTE: &str = "<|\"|>";
/// The deepest nesting, as in serde_json.
const MAX_DEPTH: usize = 128;

/// What `repr` writes for lists, tuples, dicts, strings, numbers, booleans and `None`.
pub(super) fn python(text: &str) -> Option<Value> {
    Reader { rest: text, is_gemma: false }.whole()
}

/// `call:N{K:V,...}`, where keys need no quotes and strings have no escapes.
pub(super) fn gemma(block: &str) -> Calls {
    let call = block.trim_start().strip_prefix("call:").ok_or("it does not begin with `call:`")?;
    let (name, rest) = call.split_at(call.find('{').ok_or("it has no arguments in braces")?);
    match (Reader { rest, is_gemma: true }).whole() {
        Some(Value::Object(arguments)) => Ok(vec![ToolCall::new(name.trim(), arguments)]),
        _ => Err("its arguments are not of the form {key:value,...}".into()),
    }
}

struct Reader<'a> {
    rest: &'a str,
    is_gemma: bool,
}

impl<'a> Reader<'a> {
    fn whole(mut self) -> Option<Value> {
        self.value(0).filter(|_| self.rest.trim().is_empty())
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.eat("{") {
            let entry = |reader: &mut Self| Some((reader.key()?, reader.value(depth + 1)?));
            return Some(Map::from_iter(self.items("}", entry)?).into());
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if (open == "[" || !self.is_gemma) && self.eat(open) {
                return Some(self.items(close, |reader| reader.value(depth + 1))?.into());
            }
        }
        if self.is_at_string() {
            return self.string().map(Value::from);
        }
        match self.word(&[',', ']', '}', if self.is_gemma { ',' } else { ')' }])? {
            "true" | "True" => Some(true.into()),
            "false" | "False" => Some(false.into()),
            "null" | "None" => Some(Value::Null),
            word => {
                word.parse::<Number>().ok().map(Value::from).or(self.is_gemma.then(|| word.into()))
            }
        }
    }

    /// Items with commas between them, and perhaps after the last.
    fn items<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                return self.eat(close).then_some(items);
            }
        }
        Some(items)
    }

    /// A key and its colon.
    fn key(&mut self) -> Option<String> {
        let key =
            if self.is_at_string() { self.string()? } else { self.word(&[':', ',', '}'])?.into() };
        self.eat(":").then_some(key)
    }

    fn is_at_string(&mut self) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.starts_with(['"', '\'']) || (self.is_gemma && self.rest.starts_with(GEMMA_QUOTE))
    }

    fn string(&mut self) -> Option<String> {
        if self.eat(GEMMA_QUOTE) {
            let text;
            (text, self.rest) = self.rest.split_once(GEMMA_QUOTE)?;
            return Some(text.to_owned());
        }
        let mut letters = self.rest.chars();
        let (quote, mut text) = (letters.next()?, String::new());
        loop {
            match letters.next()? {
                '\\' => push_escaped(&mut letters, &mut text)?,
                letter if letter == quote => break,
                letter => text.push(letter),
            }
        }
        self.rest = letters.as_str();
        Some(text)
    }

    /// Text that is not empty, up to one of `ends`.
    fn word(&mut self, ends: &[char]) -> Option<&'a str> {
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        Some(word.trim()).filter(|word| !word.is_empty())
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }
}

/// Reads what follows a backslash. As in Python, an unknown escape keeps its backslash.
fn push_escaped(letters: &mut std::str::Chars, text: &mut String) -> Option<()> {
    let escaped = letters.next()?;
    let mut hex = |digits| {
        char::from_u32(u32::from_str_radix(&String::from_iter(letters.take(digits)), 16).ok()?)
    };
    match escaped {
        'n' => text.push('\n'),
        'r' => text.push('\r'),
        't' => text.push('\t'),
        'x' => text.push(hex(2)?),
        'u' => text.push(hex(4)?),
        'U' => text.push(hex(8)?),
        '\\' | '\'' | '"' => text.push(escaped),
        _ => text.extend(['\\', escaped]),
    }
    Some(())
}
