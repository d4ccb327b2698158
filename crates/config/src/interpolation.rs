//! Evaluates keys: their `${...}` references (OmegaConf's interpolation), old names and defaults.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::given::{Entry, Given};
use crate::keys::{Class, without_prefix};
use crate::leaf::Leaf;
use crate::limits::{MAX_DEPTH, MAX_FILE, MAX_REFERENCES, depth, too_deep};
use crate::schema::{Field, join, pick, place, within};
use crate::secrets::{Span, Traces};
use crate::syntax::escapes::push_unescaped;
use crate::syntax::overrides::parse_value;

/// Why a key has no value. The caller knows which key it asked for.
#[derive(Debug)]
pub struct Failure {
    pub cause: String,
    pub remedy: String,
}

type Evaluated<T> = Result<T, Failure>;

fn fail<T>(cause: impl Into<String>, remedy: impl Into<String>) -> Evaluated<T> {
    Err(Failure { cause: cause.into(), remedy: remedy.into() })
}

pub struct Evaluator<'g> {
    given: &'g Given<'g>,
    /// The names whose values are being evaluated, outermost first.
    open: Vec<String>,
    /// The references followed for the outermost open name, and the bytes of their values.
    spent: (usize, u64),
    /// Every key that a reference has named.
    pub referenced: BTreeSet<String>,
    pub traces: Traces,
}

impl<'g> Evaluator<'g> {
    pub fn new(given: &'g Given<'g>) -> Self {
        let (referenced, traces) = (BTreeSet::new(), Traces::new());
        Self { given, open: Vec::new(), spent: (0, 0), referenced, traces }
    }

    /// What was given for a field, or else its default.
    pub fn field(&mut self, field: &Field) -> Evaluated<Value> {
        let vocabulary = self.given.vocabulary;
        let default = pick(&vocabulary.defaults, &field.key).cloned().unwrap_or_default();
        let is_default =
            |value: &Value| value.is_null() || (field.read)(value).as_ref() == Some(&default);
        // Null is a value of its own only where the field can be empty.
        let is_value = |value: &Value| !value.is_null() || (field.read)(value).is_some();
        if let Some(value) = self.chosen(&field.key, is_default)?.filter(is_value) {
            return Ok(value);
        }
        match vocabulary.tables.derived.iter().find(|(key, _)| *key == field.key) {
            Some((key, text)) => self.value(key, &Value::from(*text)),
            None => Ok(default),
        }
    }

    /// An entry's own value, with its references evaluated.
    pub fn entry(&mut self, entry: &Entry) -> Evaluated<Value> {
        let value = self.value(entry.name(), &entry.value)?;
        if !entry.is_switch || value.is_null() {
            return Ok(value);
        }
        match bool::read(&value) {
            Some(on) => Ok(on.then_some(1).into()),
            None => fail(format!("is a switch, not {value}"), "give `true` or `false`"),
        }
    }

    /// The keys that were given inside `section`, as a mapping.
    pub fn section(&mut self, section: &str) -> Evaluated<Option<Value>> {
        let mut values = None;
        for entry in &self.given.entries {
            if let Some(rest) = within(section, &entry.key) {
                *place(values.get_or_insert(Value::Null), rest) = self.entry(entry)?;
            }
        }
        Ok(values)
    }

    /// The value given for `key` under any of its names.
    ///
    /// The last layer wins. verl's own files list old and new names side by side, so within a
    /// layer the one that was changed from the default wins.
    fn chosen(
        &mut self,
        key: &str,
        is_default: impl Fn(&Value) -> bool,
    ) -> Evaluated<Option<Value>> {
        let mut best: Option<(&Entry, Value)> = None;
        for entry in self.given.entries.iter().rev().filter(|entry| entry.key == key) {
            if best.as_ref().is_some_and(|(best, _)| best.layer > entry.layer) {
                break;
            }
            // One name may refer to the other, as `rollout.prompt_length` does in verl's files.
            if self.is_open(entry.name()) {
                continue;
            }
            let value = self.entry(entry)?;
            match &best {
                _ if entry.is_renamed() && value.is_null() => {}
                Some((_, other)) if is_default(&value) || *other == value => {}
                Some((rival, other)) if !is_default(other) => {
                    let cause = format!(
                        "is {other} as `{}` but {value} as `{}`",
                        rival.written, entry.written
                    );
                    return fail(cause, format!("these are one setting; keep only `{key}`"));
                }
                _ => best = Some((entry, value)),
            }
        }
        Ok(best.map(|(_, value)| value))
    }

    /// Whether any given value holds a plain reference to `key`, evaluated or not.
    pub fn is_mentioned(&self, key: &str) -> bool {
        let reference = format!("${{{key}}}");
        self.given.entries.iter().any(|entry| entry.value.to_string().contains(&reference))
    }

    fn is_open(&self, name: &str) -> bool {
        self.open.iter().any(|open| open == name)
    }

    /// Evaluates the references in `value`, which is found at `name`.
    fn value(&mut self, name: &str, value: &Value) -> Evaluated<Value> {
        match value {
            Value::String(text) if text.contains("${") => self.text(name, text),
            Value::Array(items) => {
                let items = items.iter().enumerate().map(|(index, item)| (index.to_string(), item));
                Ok(self.children(name, items)?.into_iter().map(|(_, item)| item).collect())
            }
            Value::Object(map) => {
                let children = map.iter().map(|(child, value)| (child.clone(), value));
                Ok(self.children(name, children)?.into_iter().collect())
            }
            plain => Ok(plain.clone()),
        }
    }

    /// Evaluates what a list or a mapping holds. Saved settings may lack several secrets in one
    /// mapping, so the failure names more than the first.
    fn children<'a>(
        &mut self,
        name: &str,
        children: impl Iterator<Item = (String, &'a Value)>,
    ) -> Evaluated<Vec<(String, Value)>> {
        let most_failures = if self.open.is_empty() { 10 } else { 1 };
        let (mut values, mut causes, mut remedies) = (Vec::new(), Vec::new(), Vec::new());
        for (child, value) in children {
            match self.value(&join(name, &child), value) {
                Ok(value) => values.push((child, value)),
                Err(failure) => {
                    causes.push(failure.cause);
                    remedies.push(failure.remedy);
                }
            }
            if causes.len() == most_failures {
                break;
            }
        }
        causes.dedup();
        remedies.dedup();
        if causes.is_empty() { Ok(values) } else { fail(causes.join("; "), remedies.join("; ")) }
    }

    fn text(&mut self, name: &str, text: &str) -> Evaluated<Value> {
        if self.open.len() >= MAX_DEPTH {
            return fail(
                "its references go in a circle or too deep",
                "give one of the keys a plain value",
            );
        }
        if self.open.is_empty() {
            self.spent = (0, 0);
        }
        self.open.push(name.to_owned());
        let value = self.substitute(name, text);
        self.open.pop();
        value
    }

    /// A lone reference keeps the type of its target. Among other text it becomes text.
    fn substitute(&mut self, name: &str, text: &str) -> Evaluated<Value> {
        let (mut result, mut spans) = (String::new(), Vec::new());
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            rest = after;
            if push_unescaped(&mut result, before) {
                result.push_str("${");
                continue;
            }
            let Some((inside, after)) = split_outside_braces(after, '}') else {
                return fail(
                    format!("a `${{` in `{name}` is never closed"),
                    r"close it with `}`, or write `\${` for the text itself",
                );
            };
            rest = after;
            let value = self.reference(name, inside.trim())?;
            self.charge(&value)?;
            if inside.len() + "${}".len() == text.len() {
                return Ok(value);
            }
            let (part, spans_of_part) = self.traced(value);
            spans.extend(spans_of_part.iter().map(|span| span.moved(result.len())));
            result.push_str(&part);
        }
        result.push_str(rest);
        if !spans.is_empty() {
            self.traces.insert(result.clone(), spans);
        }
        Ok(result.into())
    }

    /// `value` as text, and the parts of that which came from the environment.
    fn traced(&self, value: Value) -> (String, Vec<Span>) {
        fn is_traced(value: &Value, traces: &Traces) -> bool {
            match value {
                Value::Array(items) => items.iter().any(|item| is_traced(item, traces)),
                Value::Object(map) => map.values().any(|value| is_traced(value, traces)),
                _ => value.as_str().is_some_and(|text| traces.contains_key(text)),
            }
        }
        let is_traced = is_traced(&value, &self.traces);
        let text = as_text(value);
        let spans = is_traced.then(|| {
            self.traces.get(&text).cloned().unwrap_or_else(|| vec![Span::unnamed(0..text.len())])
        });
        (text, spans.unwrap_or_default())
    }

    fn variable(&mut self, name: &str) -> Option<Value> {
        let text = self.given.environment.0.get(name)?;
        if !text.is_empty() {
            let span = Span { range: 0..text.len(), variable: Some(name.to_owned()) };
            self.traces.insert(text.clone(), vec![span]);
        }
        Some(text.as_str().into())
    }

    /// Counts a reference against the limits. A chain in which each names the next twice grows
    /// exponentially.
    fn charge(&mut self, value: &Value) -> Evaluated<()> {
        self.spent = (self.spent.0 + 1, self.spent.1 + value.to_string().len() as u64);
        let remedy = "give some of the keys a plain value";
        if self.spent.0 > MAX_REFERENCES || self.spent.1 > MAX_FILE.0 {
            let cause = format!(
                "follows more than {MAX_REFERENCES} references, or gets over {MAX_FILE} from them"
            );
            return fail(cause, remedy);
        }
        if depth(value) > MAX_DEPTH { fail(too_deep(), remedy) } else { Ok(()) }
    }

    /// `inside` is `key`, `oc.select:key[,default]`, `oc.env:NAME[,default]` or `secret:unsaved`.
    fn reference(&mut self, name: &str, inside: &str) -> Evaluated<Value> {
        let (resolver, arguments) = split_outside_braces(inside, ':').unwrap_or(("", inside));
        let (target, default) = match split_outside_braces(arguments, ',') {
            Some((target, default)) => (target, Some(default)),
            None => (arguments, None),
        };
        let target = as_text(self.text(name, target.trim().trim_matches(['\'', '"']))?);
        let found = match resolver.trim() {
            "" | "oc.select" => self.lookup(&absolute(name, &target))?,
            "oc.env" => self.variable(&target),
            "secret" => {
                let cause = format!("`{name}` holds a secret, which was not saved");
                return fail(cause, format!("add {name}=VALUE to the command"));
            }
            other => {
                let remedy = "use `${key}`, `${oc.select:key,default}` or `${oc.env:NAME,default}`";
                return fail(format!("the resolver `{other}` is not supported"), remedy);
            }
        };
        match (found, default, resolver.trim()) {
            (Some(value), _, _) => Ok(value),
            (None, Some(default), _) => {
                self.value(name, &parse_value(default).unwrap_or(default.into()))
            }
            (None, None, "oc.select") => Ok(Value::Null),
            (None, None, "oc.env") => fail(
                format!("needs the environment variable {target}, which is not set"),
                format!("set it, or give a default as in `${{oc.env:{target},VALUE}}`"),
            ),
            (None, None, _) => {
                let (target, vocabulary) = (absolute(name, &target), self.given.vocabulary);
                let remedy = match vocabulary.classify(&vocabulary.current_name(&target)) {
                    Class::Unknown => format!("did you mean `{}`?", vocabulary.nearest(&target)),
                    _ => "give that key a value too".into(),
                };
                fail(format!("refers to `{target}`, which has no value"), remedy)
            }
        }
    }

    fn lookup(&mut self, written: &str) -> Evaluated<Option<Value>> {
        let name = without_prefix(written);
        if self.is_open(name) {
            return fail(
                format!("`{name}` refers back to itself"),
                "give one of the keys a plain value",
            );
        }
        let key = self.given.vocabulary.current_name(name);
        self.referenced.insert(key.clone());
        // Only the part that is asked for is evaluated, as its siblings may be what is asking.
        let inside = |entry: &'g Entry| {
            Some((entry, within(&entry.key, &key).filter(|rest| !rest.is_empty())?))
        };
        if let Some((entry, rest)) = self.given.entries.iter().rev().find_map(inside) {
            return pick(&entry.value, rest).map(|part| self.value(name, part)).transpose();
        }
        match self.given.vocabulary.field_around(&key) {
            Some((field, rest)) => Ok(pick(&self.field(field)?, rest).cloned()),
            None => self.section(&key),
        }
    }
}

/// `.x` is a sibling of `from`, `..x` a sibling of its section, and `a[0]` is `a.0`.
fn absolute(from: &str, target: &str) -> String {
    let name = target.trim_start_matches('.');
    let section = match target.len() - name.len() {
        0 => "",
        levels => from.rsplitn(levels + 1, '.').nth(levels).unwrap_or(""),
    };
    join(section, &name.replace('[', ".").replace(']', ""))
}

/// Splits at the first `separator` that is in no nested reference.
fn split_outside_braces(text: &str, separator: char) -> Option<(&str, &str)> {
    let mut depth = 0usize;
    text.split_once(|next| {
        let splits = depth == 0 && next == separator;
        match next {
            '{' => depth += 1,
            '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        splits
    })
}

fn as_text(value: Value) -> String {
    String::read(&value).unwrap_or_else(|| value.to_string())
}
