//! Takes secrets out of text that ferl did not compose, such as a plug-in's traceback.

use std::sync::{Mutex, PoisonError};

use serde_json::Value;

use super::heuristics::{LONG, is_issued_key, names_credential};
use super::spans::{Secret, UNSAVED, find, reference, split};
use super::{Environment, held_in};

/// The secrets of all the settings that this process has read. A secret outlives the command that
/// named it, and the code that prints an error has no settings at hand.
static KNOWN: Mutex<Vec<Secret>> = Mutex::new(Vec::new());

/// Has [`scrub`] look for `secret`, and for the parts of it that an error may quote alone, unless
/// they are plain words, folders' names or found in `public`.
pub fn remember(secret: &Secret, public: &str) {
    let parts = secret.text.split(|c: char| !c.is_alphanumeric() && !"-_.+".contains(c));
    let parts = parts.filter(|part| {
        part.len() >= LONG
            && part.chars().skip(1).any(|c| c.is_ascii_digit() || c.is_ascii_uppercase())
            && !secret.text.starts_with('/')
            && !public.contains(part)
    });
    let quoted = serde_json::json!(secret.text).to_string();
    let forms = parts.chain([&quoted[1..quoted.len() - 1]]).filter(|form| *form != secret.text);
    let forms = forms.map(|form| Secret { text: form.into(), variable: None });
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    for secret in forms.chain([secret.clone()]) {
        if !known.contains(&secret) {
            known.push(secret);
        }
    }
}

/// `text` without the secrets of any settings that this process has read, the credentials in its
/// environment, and the passwords of URLs. Shorten text only afterwards: half a secret is not found.
pub fn scrub(text: &str) -> String {
    let is_credential = |secret: &Secret| {
        let name = secret.variable.as_deref().unwrap_or_default();
        secret.text.len() >= LONG && (names_credential(name) || is_issued_key(name, &secret.text))
    };
    let mut environment = Environment::of_process();
    environment.0.retain(|_, value| text.contains(value.trim()));
    let mut credentials = held_in(&environment);
    credentials.retain(is_credential);
    scrub_with(text, credentials)
}

/// `value` with each text [scrubbed](scrub). A grader's fields may quote the key that it was given,
/// as in the address of a failed request.
pub fn scrub_json(value: &Value) -> Value {
    match value {
        Value::String(text) => scrub(text).into(),
        Value::Array(items) => items.iter().map(scrub_json).collect(),
        Value::Object(fields) => Value::Object(
            fields.iter().map(|(name, item)| (name.clone(), scrub_json(item))).collect(),
        ),
        other => other.clone(),
    }
}

/// Like [`scrub`], with `secrets` in place of the environment's credentials.
pub fn scrub_with(text: &str, mut secrets: Vec<Secret>) -> String {
    secrets.extend_from_slice(&KNOWN.lock().unwrap_or_else(PoisonError::into_inner));
    let parts = split(text, &find(text, &secrets)).into_iter().map(|(open, span)| {
        let mask = span.map(|span| span.variable.as_deref().map_or(UNSAVED.into(), reference));
        open.to_owned() + &mask.unwrap_or_default()
    });
    parts.collect()
}
