//! From sources to checked settings.

use std::collections::BTreeMap;
use std::fmt;

use ferl_base::{Error, Problem, Problems, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::checks::{self, MANAGER_KWARGS, Review};
use crate::given::{Entry, Given, Origin};
use crate::interpolation::{Evaluator, Failure};
use crate::keys::{self, Class, Refused, Vocabulary, head};
use crate::leaf::Leaf;
use crate::schema::{Field, join, place, within};
use crate::secrets::{Environment, HEADER, Secrets};
use crate::syntax::escapes::escape;
use crate::{Settings, SftSettings, Sources, yaml};

/// The settings of one command: [`Settings`] or [`SftSettings`].
pub trait Command: Default + Serialize + DeserializeOwned {
    #[doc(hidden)]
    fn vocabulary() -> Vocabulary;

    /// Fills in what depends on several keys, and checks that they agree.
    #[doc(hidden)]
    fn review(&mut self, review: &mut Review);
}

impl Command for Settings {
    fn vocabulary() -> Vocabulary {
        Vocabulary::new::<Self>(&keys::train::TABLES)
    }

    fn review(&mut self, review: &mut Review) {
        checks::train(self, review);
    }
}

impl Command for SftSettings {
    fn vocabulary() -> Vocabulary {
        Vocabulary::new::<Self>(&keys::sft::TABLES)
    }

    fn review(&mut self, review: &mut Review) {
        checks::sft(self, review);
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Resolved<T> {
    pub settings: T,
    /// The keys that were given and have no effect, without `actor_rollout_ref.`.
    pub inert: Vec<String>,
    /// The keys that work and were given under an older name.
    pub renamed: Vec<Renamed>,
    /// Warnings about values that can be read in two ways.
    pub warnings: Vec<String>,
    /// Where each key that the user set was last set.
    pub(crate) origins: BTreeMap<String, Origin>,
    pub(crate) secrets: Secrets,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Renamed {
    pub old: String,
    pub new: String,
}

impl fmt::Display for Renamed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is read as {}", self.old, self.new)
    }
}

impl<T: Command> Resolved<T> {
    /// The settings for a file, the console or a logger: a `${...}` reference stands for each secret.
    pub fn shown(&self) -> Value {
        self.secrets.hide("", &serde_json::json!(self.settings))
    }

    /// The settings as a file that resolves to the same settings, or names the secrets that it lacks.
    pub fn to_yaml(&self) -> String {
        let mut tree = self.shown();
        escape(&mut tree, &serde_json::json!(self.settings));
        format!("{HEADER}{}", yaml::write(&tree))
    }

    /// Whether an argument, Python or a file gave `key` a value, under any of its names. A recipe
    /// does not count, and a run's `settings.yaml` gives every key that is not unset.
    pub fn is_given(&self, key: &str) -> bool {
        self.origins.contains_key(key)
    }

    /// Whether an argument or Python gave `key` its value, rather than a file.
    pub fn is_given_by_caller(&self, key: &str) -> bool {
        self.origins.get(key) == Some(&Origin::Caller)
    }
}

/// The settings that `sources` describe, or every problem with them.
pub fn resolve<T: Command>(sources: &Sources) -> Result<Resolved<T>> {
    let mut problems = Problems::default();
    let resolved = resolve_partly(sources, &mut problems);
    problems.finish().map(|()| resolved)
}

/// Like [`resolve`], but a faulty key keeps its default and its problem joins `problems`, so that
/// the caller can go on to check files and report everything at once. If a file of settings cannot
/// be read, every key does: with no `model.path`, no caller checks what would be guesses.
pub fn resolve_partly<T: Command>(sources: &Sources, problems: &mut Problems) -> Resolved<T> {
    resolve_in(&Environment::of_process(), sources, problems)
}

pub(crate) fn resolve_in<T: Command>(
    environment: &Environment,
    sources: &Sources,
    problems: &mut Problems,
) -> Resolved<T> {
    let mut found = Problems::default();
    let resolved = evaluate(environment, sources, &mut found);
    for problem in found.finish().err().iter().flat_map(Error::problems) {
        problems.add(resolved.secrets.scrub_problem(problem));
    }
    resolved
}

fn evaluate<T: Command>(
    environment: &Environment,
    sources: &Sources,
    problems: &mut Problems,
) -> Resolved<T> {
    let vocabulary = T::vocabulary();
    let mut given = Given::new(&vocabulary, environment);
    let complete = sources.read_into(&mut given, problems);
    let mut evaluator = Evaluator::new(&given);

    let mut faulty = Vec::new();
    let mut tree = vocabulary.defaults.clone();
    for field in &vocabulary.fields {
        match evaluator.field(field).and_then(|value| read(field, &value)) {
            Ok(value) => *place(&mut tree, &field.key) = value,
            Err(failure) => {
                faulty.push(field.key.as_str());
                // A derived default fails only with the key that it follows, which is reported.
                if let Some(entry) = given.last(&field.key) {
                    problems.add(Problem::new(entry.subject(), failure.cause, failure.remedy));
                }
            }
        }
    }
    let settings = serde_json::from_value(tree).map_err(|error| Error::internal("settings", error));
    let mut settings: T = problems.check(settings).unwrap_or_default();

    let (inert, mut renamed) = class_entries(&given, &mut evaluator, problems);
    let mut review = Review { given: &given, faulty, complete, inert, problems };
    settings.review(&mut review);
    renamed.retain(|key| !review.inert.contains(&key.old));
    let chosen = vocabulary.fields.iter().filter(|field| given.is_chosen(&field.key));
    let origins =
        chosen.filter_map(|it| Some((it.key.clone(), given.last(&it.key)?.origin.clone())));
    let resolved = Resolved {
        settings,
        inert: review.inert,
        renamed,
        warnings: given.warnings.clone(),
        origins: origins.collect(),
        secrets: trace_secrets(&given),
    };
    // From here on any error may quote a secret, so `scrub` must know them.
    resolved.secrets.hide_and_remember(&serde_json::json!(resolved.settings));
    if complete { resolved } else { Resolved { settings: T::default(), ..resolved } }
}

/// Evaluates the free-form mappings by themselves, to learn what they take from the environment.
fn trace_secrets(given: &Given) -> Secrets {
    let mut evaluator = Evaluator::new(given);
    let mappings = given.vocabulary.fields.iter().filter(|field| field.is_free_form());
    for section in mappings.map(|field| field.key.as_str()).chain([MANAGER_KWARGS]) {
        for entry in given.entries.iter().filter(|entry| within(section, &entry.key).is_some()) {
            // The first evaluation has reported any failure.
            let _ = evaluator.entry(entry);
        }
    }
    let environment = given.environment.clone();
    Secrets { environment, traces: evaluator.traces, ..Secrets::default() }
}

/// The value in the form that its field deserialises from.
fn read(field: &Field, value: &Value) -> Result<Value, Failure> {
    let in_range = |read: &Value| {
        // 0 reads as "none" for an optional count, but not where the range excludes it.
        let numbers = Vec::<f64>::read(if f64::read(value) == Some(0.0) { value } else { read });
        field.range.is_none_or(|range| numbers.into_iter().flatten().all(|x| range.contains(x)))
    };
    if value == "???" {
        let remedy = format!("add {}=VALUE to the command", field.key);
        return Err(Failure { cause: "is marked `???`, so it must be given".into(), remedy });
    }
    (field.read)(value).filter(in_range).ok_or_else(|| Failure {
        cause: match value {
            // What was meant to be a mapping has no keys that would tell its secrets.
            _ if field.is_free_form() => "is not a mapping".into(),
            Value::String(_) => format!("{} is not supported", quoted(value)),
            _ => format!("cannot be {}", quoted(value)),
        },
        remedy: format!("give {}", field.values()),
    })
}

/// Reports unknown and refused keys, and lists inert and renamed ones.
fn class_entries(
    given: &Given,
    evaluator: &mut Evaluator,
    problems: &mut Problems,
) -> (Vec<String>, Vec<Renamed>) {
    let vocabulary = given.vocabulary;
    let (mut inert, mut renamed) = (Vec::new(), Vec::new());
    for entry in &given.entries {
        let is_news = entry.origin != Origin::Recipe && !entry.value.is_null();
        match vocabulary.classify(&entry.key) {
            Class::Works(_) if is_news && entry.is_renamed() => {
                renamed.push(Renamed { old: entry.name().to_owned(), new: entry.key.clone() });
            }
            Class::Inert(_) if is_news => inert.push(entry.name().to_owned()),
            Class::Works(_) | Class::Inert(_) => {}
            Class::Refused(group, harmless) => {
                problems.check(refuse(entry, group, harmless, vocabulary, evaluator));
            }
            Class::Section => problems.add(Problem::new(
                entry.subject(),
                "is a section, so it takes no value",
                format!(
                    "set the keys inside it, as in `{}.KEY=VALUE`; docs/settings.md lists them",
                    entry.written
                ),
            )),
            Class::Unknown if is_variable(entry, vocabulary, evaluator) => {}
            Class::Unknown => problems.add(Problem::new(
                entry.subject(),
                "is not a setting",
                format!(
                    "did you mean `{}`? docs/settings.md lists them all",
                    vocabulary.nearest(&entry.written)
                ),
            )),
        }
    }
    (inert, renamed)
}

/// A key outside every section is the user's own variable if some value refers to it.
fn is_variable(entry: &Entry, vocabulary: &Vocabulary, evaluator: &Evaluator) -> bool {
    let overlaps =
        |target: &String| within(target, &entry.key).or(within(&entry.key, target)).is_some();
    // Values of inert keys are never evaluated, so their references are found in the text.
    matches!(vocabulary.classify(head(&entry.key)), Class::Unknown)
        && (evaluator.referenced.iter().any(overlaps) || evaluator.is_mentioned(&entry.key))
}

fn refuse(
    entry: &Entry,
    group: &Refused,
    harmless: &[Value],
    vocabulary: &Vocabulary,
    evaluator: &mut Evaluator,
) -> Result<()> {
    let is_harmless = |value: &Value| changes_nothing(vocabulary, &entry.key, value);
    if is_harmless(&entry.value) || evaluator.entry(entry).is_ok_and(|value| is_harmless(&value)) {
        return Ok(());
    }
    let default = harmless.first().map_or("`null`".into(), quoted);
    let instead = group.instead.map_or(String::new(), |instead| format!("; {instead}"));
    Err(Error::new(
        entry.subject(),
        format!(
            "{} is not supported yet: ferl does not offer {}",
            quoted(&Secrets::default().hide(&entry.key, &entry.value)),
            group.feature
        ),
        format!("remove the key or set it to {default}{instead}"),
    ))
}

/// A reference to a whole section gives a mapping, whose keys each have a class of their own.
fn changes_nothing(vocabulary: &Vocabulary, key: &str, value: &Value) -> bool {
    match (vocabulary.classify(key), value) {
        (Class::Inert(_), _) | (_, Value::Null) => true,
        (_, Value::Object(map)) => {
            map.iter().all(|(name, value)| changes_nothing(vocabulary, &join(key, name), value))
        }
        (Class::Refused(_, harmless), _) => harmless.iter().any(|known| same(known, value)),
        _ => false,
    }
}

/// Equality that ignores how a number or a switch is spelt, and the order of a list.
fn same(known: &Value, value: &Value) -> bool {
    match (known, value) {
        (Value::Bool(known), _) => bool::read(value) == Some(*known),
        (Value::Number(known), _) => f64::read(value) == known.as_f64(),
        (Value::Array(known), Value::Array(items)) => {
            known.len() == items.len() && known.iter().all(|item| items.contains(item))
        }
        _ => known == value,
    }
}

fn quoted(value: &Value) -> String {
    match Secrets::default().hide("", value) {
        Value::String(text) if text.is_empty() => "empty text".into(),
        Value::String(text) => format!("`{text}`"),
        other => format!("`{other}`"),
    }
}
