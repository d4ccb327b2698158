//! The one rule for what is secret in settings. Whatever shows or stores them goes through
//! [`Secrets::hide`].

mod heuristics;
mod scrub;
mod spans;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use ferl_base::{Problem, Result};
use serde_json::Value;

use self::heuristics::{
    is_distinctive, is_issued_key, is_option_name, is_placeholder, is_vocabulary_token,
    names_credential,
};
use self::scrub::{remember, scrub_with};
pub use self::scrub::{scrub, scrub_json};
use self::spans::{Secret, find, mask, split};
pub use self::spans::{Span, is_masked, open_parts};
use crate::keys::field_of_any_command;
use crate::schema::join;
use crate::yaml;

/// The first line of saved settings. Files from before ferl kept secrets out lack it.
pub const HEADER: &str = "# Secrets are not saved here: a ${...} reference stands for each.\n";

const VARIABLES: &str = "ray_kwargs.ray_init.runtime_env.env_vars";

/// Environment variables, by name.
#[derive(Clone, Default, PartialEq)]
pub struct Environment(pub BTreeMap<String, String>);

impl Environment {
    pub fn of_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self(std::env::vars_os().filter_map(text).collect())
    }
}

/// For each text that `${oc.env:...}` went into, the parts that came from there.
pub type Traces = BTreeMap<String, Vec<Span>>;

/// What is known about where the values of one command's settings came from.
#[derive(Clone, Default, PartialEq)]
pub struct Secrets {
    pub environment: Environment,
    pub traces: Traces,
    /// Whether it is unknown which values came from the environment, so that any may have.
    pub is_origin_unknown: bool,
    /// JSON that is shown anyway, so that its values are no secrets.
    pub public: String,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secrets").finish_non_exhaustive()
    }
}

/// What the place of a value says about it.
#[derive(Clone, Copy, PartialEq)]
enum Zone {
    /// A field with a meaning of ferl's own.
    Typed,
    /// A mapping whose keys the user makes up.
    FreeForm,
    /// At or inside a key of such a mapping that names a credential.
    Credential,
    /// One of `runtime_env.env_vars`.
    Variable,
}

/// A value that holds no others.
struct Leaf<'a> {
    zone: Zone,
    /// The name of the enclosing key that names a credential, or else of the nearest key.
    name: String,
    text: String,
    value: &'a mut Value,
}

impl Secrets {
    /// For settings that were saved by any release, and are printed beside `shown`.
    pub fn of_unknown_origin(shown: &Value) -> Self {
        Self { is_origin_unknown: true, public: shown.to_string(), ..Self::default() }
    }

    /// `value`, which is found at the dotted `key`, with a reference in place of each secret. Text
    /// that holds one is in the syntax of a settings file.
    pub fn hide(&self, key: &str, value: &Value) -> Value {
        self.hide_with(key, value, |_, _| {})
    }

    /// Hides the secrets of whole `settings`, and has [`scrub`] look for them from now on.
    pub fn hide_and_remember(&self, settings: &Value) -> Value {
        self.hide_with("", settings, remember)
    }

    /// `on_secret` gets each secret that could be recognised elsewhere, and the text that is no
    /// secret.
    fn hide_with(&self, key: &str, value: &Value, on_secret: impl Fn(&Secret, &str)) -> Value {
        let (mut shown, mut leaves) = (value.clone(), Vec::new());
        let name = key.rsplit('.').next().unwrap_or_default();
        collect(key, name, Zone::FreeForm, &mut shown, &mut leaves);
        leaves.retain(|leaf| !is_masked(&leaf.text));

        // Hiding a model's or an experiment's name in one place is no use if another shows it.
        let typed = leaves.iter().filter(|leaf| leaf.zone == Zone::Typed);
        let public = String::from_iter(typed.map(|it| mask(&it.text, &find(&it.text, &[])) + "\n"));
        let mut held = held_in(&self.environment);
        held.retain(|secret| !public.contains(&secret.text));

        let spans = Vec::from_iter(leaves.iter().map(|leaf| self.spans(leaf, &held)));
        let mut found = Vec::new();
        for (leaf, spans) in leaves.iter().zip(&spans) {
            for Span { range, variable } in spans.iter().cloned() {
                let text = leaf.text[range].to_owned();
                let names = [&leaf.name].into_iter().chain(&variable);
                let is_distinctive = names.into_iter().any(|name| is_distinctive(name, &text));
                if is_distinctive && !public.contains(&text) {
                    found.push(Secret { text, variable });
                }
            }
        }
        found.iter().for_each(|secret| on_secret(secret, &public));

        for (leaf, mut spans) in leaves.into_iter().zip(spans) {
            // A reference to a credential's key copies it to a key of another name.
            if leaf.zone != Zone::Typed && leaf.value.is_string() {
                spans.extend(find(&leaf.text, &found));
            }
            if !spans.is_empty() {
                *leaf.value = mask(&leaf.text, &spans).into();
            }
        }
        shown
    }

    /// The secret parts of one value. `held` are the environment's values.
    fn spans(&self, leaf: &Leaf, held: &[Secret]) -> Vec<Span> {
        let Leaf { zone, name, text, value } = leaf;
        let whole = Span::unnamed(0..text.len());
        match zone {
            Zone::Typed => {
                let named = |span: Span| {
                    let holder = held.iter().find(|it| it.text == text[span.range.clone()]);
                    Span { variable: holder.and_then(|it| it.variable.clone()), ..span }
                };
                return find(text, &[]).into_iter().map(named).collect();
            }
            Zone::Variable if self.environment.0.get(name) == Some(text) => {
                return vec![Span { variable: Some(name.clone()), ..whole }];
            }
            Zone::Variable if !value.is_string() => return vec![whole],
            _ if !value.is_string() => {
                // It gets no reference to its variable, since that would be read back as text.
                let is_suspect = *zone == Zone::Credential
                    || (self.is_origin_unknown && !self.is_public(value))
                    || held.iter().any(|secret| secret.text == *text);
                return Vec::from_iter((is_suspect && is_distinctive(name, text)).then_some(whole));
            }
            _ => {}
        }
        let mut spans = self.traces.get(text).cloned().unwrap_or_default();
        spans.extend(find(text, held));
        // The `Bearer ` in front of a variable's value may stay, so that the file still runs.
        let open = String::from_iter(split(text, &spans).into_iter().map(|(open, _)| open));
        let is_wholly_secret = match zone {
            Zone::Variable if spans.is_empty() => true,
            Zone::Credential if spans.is_empty() => {
                !is_placeholder(text) && !is_vocabulary_token(name, text)
            }
            Zone::Variable | Zone::Credential => is_distinctive("", &open),
            _ if self.is_origin_unknown => is_distinctive("", text) && !self.is_public(value),
            _ => is_issued_key(name, &open),
        };
        spans.extend(is_wholly_secret.then_some(whole));
        spans
    }

    fn is_public(&self, value: &Value) -> bool {
        self.public.contains(&value.to_string())
    }

    /// A problem with the settings themselves. Its value may have missed the key that would have
    /// marked it as a secret, so no value from the environment stays in it.
    pub fn scrub_problem(&self, problem: &Problem) -> Problem {
        let held = held_in(&self.environment);
        let [subject, cause] =
            [&problem.subject, &problem.cause].map(|text| scrub_with(text, held.clone()));
        Problem::new(subject, cause, scrub(&problem.remedy))
    }
}

/// The settings in the `text` of a run's `settings.yaml`, without the secrets that an earlier
/// release saved there. References are not evaluated.
pub fn read_saved(path: &Path, text: &str) -> Result<Value> {
    let secrets = Secrets { is_origin_unknown: !text.starts_with(HEADER), ..Secrets::default() };
    Ok(secrets.hide_and_remember(&yaml::read(path, text, &|_, _| false)?))
}

/// The values of `environment` that can be told from a user's own words and numbers. Of several
/// variables with one value, one that names a credential is first.
fn held_in(environment: &Environment) -> Vec<Secret> {
    let mut held = Vec::new();
    for (name, value) in &environment.0 {
        let text = value.trim();
        if is_distinctive(name, text) && (names_credential(name) || !is_option_name(text)) {
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let variable = (is_plain && text == value).then(|| name.clone());
            held.push(Secret { text: text.to_owned(), variable });
        }
    }
    held.sort_by_key(|secret| !secret.variable.as_deref().is_some_and(names_credential));
    held
}

/// Appends the leaves of `value`, whose key ends in `name` and lies in `zone`.
fn collect<'a>(key: &str, name: &str, zone: Zone, value: &'a mut Value, to: &mut Vec<Leaf<'a>>) {
    let zone = match zone {
        Zone::FreeForm if key == VARIABLES => Zone::Variable,
        Zone::FreeForm if field_of_any_command(key).is_some_and(|it| !it.is_free_form()) => {
            Zone::Typed
        }
        Zone::FreeForm if names_credential(name) => Zone::Credential,
        zone => zone,
    };
    match value {
        Value::Object(map) => {
            for (child, value) in map {
                let name = if zone == Zone::Credential { name } else { child };
                collect(&join(key, child), name, zone, value, to);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|it| collect(key, name, zone, it, to)),
        Value::Null => {}
        value => {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            to.extend((!text.is_empty()).then(|| Leaf { zone, name: name.into(), text, value }));
        }
    }
}
