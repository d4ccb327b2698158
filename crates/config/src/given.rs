//! The keys that were given, under their current names and with references not yet evaluated.

use std::path::PathBuf;

use serde_json::Value;

use crate::keys::{Class, Vocabulary, head, without_prefix};
use crate::schema::{join, place, remove, within};
use crate::secrets::Environment;

#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    Recipe,
    File(PathBuf),
    /// An override, or a value from Python.
    Caller,
}

#[derive(Debug, Clone)]
pub struct Entry {
    /// The key's current name.
    pub key: String,
    /// The name as the user wrote it.
    pub written: String,
    pub value: Value,
    pub origin: Origin,
    /// The number of the document or override that gave the value. A higher one wins.
    pub layer: usize,
    /// Whether this is an old switch that sets `key` to 1.
    pub is_switch: bool,
}

impl Entry {
    /// The written name without the optional prefix.
    pub fn name(&self) -> &str {
        without_prefix(&self.written)
    }

    pub fn is_renamed(&self) -> bool {
        self.name() != self.key
    }

    /// The key as written, and its file if it has one: the subject of a problem with this entry.
    pub fn subject(&self) -> String {
        match &self.origin {
            Origin::File(path) => format!("{} in {}", self.written, path.display()),
            _ => self.written.clone(),
        }
    }
}

pub struct Given<'v> {
    pub vocabulary: &'v Vocabulary,
    pub environment: &'v Environment,
    /// In the order given, with one entry for each written name and current name.
    pub entries: Vec<Entry>,
    pub warnings: Vec<String>,
    layer: usize,
}

impl<'v> Given<'v> {
    pub fn new(vocabulary: &'v Vocabulary, environment: &'v Environment) -> Self {
        Self { vocabulary, environment, entries: Vec::new(), warnings: Vec::new(), layer: 0 }
    }

    /// Lays `value` over what was given before. Mappings merge, and all else replaces.
    pub fn set(&mut self, origin: Origin, written: &str, value: Value) {
        self.layer += 1;
        self.add(&origin, written, value);
    }

    /// Returns a key or a section to its default.
    pub fn delete(&mut self, written: &str) {
        let key = self.vocabulary.current_name(written);
        let before = self.entries.len();
        self.entries.retain(|entry| within(&key, &entry.key).is_none());
        match self.vocabulary.field_around(&key) {
            Some((field, rest)) if field.is_free_form() => {
                let holders = self.entries.iter_mut().filter(|entry| entry.key == field.key);
                holders.for_each(|entry| remove(&mut entry.value, rest));
            }
            // Recording a misspelt key gets it reported.
            _ if self.entries.len() == before
                && matches!(self.vocabulary.classify(&key), Class::Unknown) =>
            {
                self.set(Origin::Caller, written, Value::Null);
            }
            _ => {}
        }
    }

    /// The entry that last set `key`, under any name. Null under an old name sets nothing.
    pub fn last(&self, key: &str) -> Option<&Entry> {
        let sets =
            |entry: &&Entry| entry.key == key && !(entry.is_renamed() && entry.value.is_null());
        self.entries.iter().rfind(sets)
    }

    /// Whether the user, rather than a recipe or a default, chose the value of `key`.
    pub fn is_chosen(&self, key: &str) -> bool {
        self.last(key).is_some_and(|entry| entry.origin != Origin::Recipe && !entry.value.is_null())
    }

    fn add(&mut self, origin: &Origin, written: &str, value: Value) {
        let vocabulary = self.vocabulary;
        let name = without_prefix(written);
        let key = vocabulary.current_name(written);
        let entry = Entry {
            key: key.clone(),
            written: written.to_owned(),
            value: Value::Null,
            origin: origin.clone(),
            layer: self.layer,
            is_switch: false,
        };
        match (vocabulary.field_around(&key), value) {
            (Some((field, rest)), value) if field.is_free_form() => {
                let written =
                    written.strip_suffix(rest).unwrap_or(written).trim_end_matches('.').to_owned();
                self.merge_into_mapping(
                    Entry { key: field.key.clone(), written, ..entry },
                    rest,
                    value,
                );
            }
            (None, Value::Object(children)) => {
                for (child, value) in children {
                    self.add(origin, &join(written, &child), value);
                }
            }
            // These are addressed to Hydra itself.
            _ if head(name) == "hydra" || name.rsplit('.').next() == Some("_target_") => {}
            (None, Value::Null) if self.is_section(&key) => {
                let layer = self.layer;
                self.entries.retain(|old| old.layer == layer || within(&key, &old.key).is_none());
            }
            (_, value) if name == key => self.push(Entry { value, ..entry }),
            (_, value) => {
                for (key, rename) in vocabulary.current_names(name) {
                    let (value, is_switch) = (value.clone(), rename.is_switch);
                    self.push(Entry { key, value, is_switch, ..entry.clone() });
                }
            }
        }
    }

    fn is_section(&self, key: &str) -> bool {
        key.is_empty() || matches!(self.vocabulary.classify(key), Class::Section)
    }

    fn push(&mut self, entry: Entry) {
        self.entries.retain(|old| old.key != entry.key || old.name() != entry.name());
        self.entries.push(entry);
    }

    /// A free-form mapping stays one entry, whatever its name, so that its keys may hold dots.
    fn merge_into_mapping(&mut self, mut entry: Entry, path: &str, value: Value) {
        if let Some(index) = self.entries.iter().position(|old| old.key == entry.key) {
            entry.value = self.entries.remove(index).value;
        }
        merge(place(&mut entry.value, path), value);
        self.entries.push(entry);
    }
}

fn merge(old: &mut Value, new: Value) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (name, value) in new {
                merge(old.entry(name).or_insert(Value::Null), value);
            }
        }
        (old, new) => *old = new,
    }
}
