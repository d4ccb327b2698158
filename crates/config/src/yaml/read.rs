use std::collections::HashMap;
use std::path::Path;

use ferl_base::{Error, Result};
use libyaml_safer::{Event, EventData, MappingStyle, Mark, Parser, ScalarStyle};
use serde_json::{Map, Value};

use crate::limits::{MAX_DEPTH, MAX_FILE, depth, too_deep};
use crate::schema::join;
use crate::syntax::scalar::yaml_scalar;

pub const LAYOUT: &str = "write `key: value` lines, indented with spaces under their section";

/// The file's one document, or null. A bare value stays text if `wants_text` says so of its
/// dotted key and itself.
pub fn read(path: &Path, text: &str, wants_text: &dyn Fn(&str, &str) -> bool) -> Result<Value> {
    // The parser needs the last line to end.
    let text = &format!("{}\n", text.strip_suffix('\n').unwrap_or(text));
    let mut parser = Parser::new();
    parser.set_input(text.as_bytes());
    let mut reader = Reader { path, text, parser, wants_text, anchors: HashMap::new(), copied: 0 };
    let mut document = Value::Null;
    loop {
        let event = reader.next()?;
        let mark = event.start_mark;
        match event.data {
            EventData::StreamEnd => return Ok(document),
            EventData::StreamStart { .. }
            | EventData::DocumentStart { .. }
            | EventData::DocumentEnd { .. } => {}
            _ => match reader.value(event, "", 0)? {
                Value::Null => {}
                value if document.is_null() => document = value,
                _ => {
                    return Err(reader.error(mark, "begins a second document", "remove the `---`"));
                }
            },
        }
    }
}

/// What pasting from a page or a word processor does to a bare key or value, and the remedy.
/// In prose and in other scripts the same characters are meant.
pub(super) fn typing_mistake(text: &str) -> Option<(&'static str, &'static str)> {
    let is_odd_space =
        |c: char| !c.is_ascii() && c.is_whitespace() || "\u{200b}\u{feff}".contains(c);
    let after_colon = |(at, _): (usize, &str)| text[at + 1..].starts_with(is_odd_space);
    let is_ascii_otherwise = text.chars().all(|c| c.is_ascii() || is_odd_space(c));
    let quoted =
        text.strip_prefix(['“', '‘', '„']).and_then(|rest| rest.strip_suffix(['”', '’', '“']));
    if is_ascii_otherwise
        && (text.starts_with(is_odd_space)
            || text.ends_with(is_odd_space)
            || text.match_indices(':').any(after_colon))
    {
        Some(("has a no-break or invisible space", "type an ordinary space in its place"))
    } else if quoted.is_some_and(str::is_ascii) {
        Some(("has curly quotes, which YAML takes for text", "use straight quotes"))
    } else {
        None
    }
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    parser: Parser<&'a [u8]>,
    wants_text: &'a dyn Fn(&str, &str) -> bool,
    anchors: HashMap<String, Value>,
    /// The bytes that aliases have added.
    copied: u64,
}

impl Reader<'_> {
    fn error(&self, mark: Mark, cause: impl Into<String>, remedy: &str) -> Error {
        Error::new(format!("{}, line {}", self.path.display(), mark.line + 1), cause, remedy)
    }

    fn next(&mut self) -> Result<Event> {
        self.parser.parse().map_err(|error| {
            let Some(mark) = error.problem_mark() else {
                let cause = format!("is not valid YAML: {}", error.problem());
                return Error::new(self.path.display(), cause, "save it again as plain UTF-8 text");
            };
            // The parser may notice a mistake only on a later line.
            let start = error.context_mark().unwrap_or(mark);
            let lines = self.text.lines().take(mark.line as usize + 1).collect::<Vec<_>>();
            for (line, text) in lines.iter().enumerate().rev().take(2) {
                let (mut mark, bare) = (mark, text.trim_matches(' '));
                mark.line = line as u64;
                let tab =
                    bare.starts_with('\t').then_some(("is indented with a tab", "use spaces"));
                if let Some((cause, remedy)) = tab.or(typing_mistake(bare)) {
                    return self.error(mark, cause, remedy);
                }
            }
            let context =
                error.context().map(|what| format!(" {what} from line {}", start.line + 1));
            let (problem, context) = (error.problem(), context.unwrap_or_default());
            let remedy =
                format!("{LAYOUT}, and put quotes around text that holds `: ` or brackets");
            self.error(mark, format!("is not valid YAML: {problem}{context}"), &remedy)
        })
    }

    /// The value that begins with `event`, under the dotted `key`.
    fn value(&mut self, event: Event, key: &str, level: usize) -> Result<Value> {
        let mark = event.start_mark;
        if level > MAX_DEPTH {
            return Err(self.error(mark, too_deep(), "flatten it"));
        }
        let (anchor, value) = match event.data {
            EventData::Alias { anchor } => return self.alias(mark, &anchor, level),
            EventData::Scalar { anchor, tag, value, style, .. } => {
                let is_typed = match tag {
                    Some(tag) => !tag.ends_with("str"),
                    None => self.is_bare(mark, &value, style)?,
                };
                (anchor, if is_typed { self.typed(key, value) } else { value.into() })
            }
            EventData::SequenceStart { anchor, .. } => (anchor, self.list(key, level)?.into()),
            EventData::MappingStart { anchor, style, .. } => {
                (anchor, self.mapping(key, level, style)?.into())
            }
            other => return Err(Error::internal(self.path.display(), format!("{other:?}"))),
        };
        self.anchors.extend(anchor.map(|anchor| (anchor, value.clone())));
        Ok(value)
    }

    fn is_bare(&self, mark: Mark, text: &str, style: ScalarStyle) -> Result<bool> {
        match (style == ScalarStyle::Plain, typing_mistake(text)) {
            (true, Some((cause, remedy))) => Err(self.error(mark, cause, remedy)),
            (is_bare, _) => Ok(is_bare),
        }
    }

    fn typed(&self, key: &str, text: String) -> Value {
        match yaml_scalar(&text) {
            Value::Bool(_) | Value::Number(_) if (self.wants_text)(key, &text) => text.into(),
            value => value,
        }
    }

    fn alias(&mut self, mark: Mark, anchor: &str, level: usize) -> Result<Value> {
        let Some(value) = self.anchors.get(anchor) else {
            let remedy = "define the anchor above it, or put quotes around text that starts with *";
            return Err(self.error(mark, format!("`*{anchor:.3}...` names no anchor"), remedy));
        };
        self.copied += value.to_string().len() as u64;
        if self.copied > MAX_FILE.0 {
            let cause = format!("its aliases make the file larger than {MAX_FILE}");
            return Err(self.error(mark, cause, "use fewer of them"));
        }
        if level + depth(value) > MAX_DEPTH {
            return Err(self.error(mark, too_deep(), "flatten it"));
        }
        Ok(value.clone())
    }

    fn list(&mut self, key: &str, level: usize) -> Result<Vec<Value>> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event { data: EventData::SequenceEnd, .. } => return Ok(items),
                event => items.push(self.value(event, key, level + 1)?),
            }
        }
    }

    fn mapping(
        &mut self,
        key: &str,
        level: usize,
        style: MappingStyle,
    ) -> Result<Map<String, Value>> {
        let (mut map, mut merged) = (Map::new(), Vec::new());
        loop {
            let Event { data, start_mark: mark, .. } = self.next()?;
            let (is_bare, name) = match data {
                EventData::MappingEnd => break,
                EventData::Scalar { value, style, .. } => {
                    (self.is_bare(mark, &value, style)?, value)
                }
                _ => {
                    let remedy = "put quotes around text that starts with a brace or a bracket";
                    return Err(self.error(mark, "has a key that is not text", remedy));
                }
            };
            let event = self.next()?;
            if is_bare && name == "<<" {
                match self.value(event, key, level + 1)? {
                    Value::Array(sources) => merged.extend(sources.into_iter().map(|s| (mark, s))),
                    source => merged.push((mark, source)),
                }
                continue;
            }
            let value = self.value(event, &join(key, &name), level + 1)?;
            if is_bare && style == MappingStyle::Flow && value.is_null() && name.contains(':') {
                // What follows the colon may be a secret.
                let start = name.split(':').next().unwrap_or_default();
                let cause = format!("`{start}:...` is read as a key without a value");
                return Err(self.error(mark, cause, "put a space after the colon"));
            }
            if map.insert(name.clone(), value).is_some() {
                let cause = format!("`{}` is given twice", join(key, &name));
                return Err(self.error(mark, cause, "keep one, or join the two sections"));
            }
        }
        for (mark, source) in merged {
            let Value::Object(source) = source else {
                return Err(self.error(mark, "`<<` merges only mappings", "write `<<: *anchor`"));
            };
            for (name, value) in source {
                map.entry(name).or_insert(value);
            }
        }
        Ok(map)
    }
}
