//! Where settings come from, and the order in which they apply.

mod files;

use std::path::PathBuf;

use ferl_base::{Error, Problems, Result};
use serde_json::{Map, Value};

pub use files::config_file;

use crate::given::{Entry, Given, Origin};
use crate::leaf::one_of;
use crate::limits::{MAX_DEPTH, depth, too_deep};
use crate::schema::within;
use crate::syntax::overrides::Override;
use crate::yaml;

/// The sources of one run's settings. Each wins over those before it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sources {
    /// One of [`recipe_names`].
    pub recipe: Option<String>,
    /// A YAML file.
    pub file: Option<PathBuf>,
    /// Nested or dotted keys.
    pub values: Map<String, Value>,
    /// `key=value` arguments in Hydra's syntax.
    pub overrides: Vec<String>,
}

macro_rules! recipes {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../recipes/", $name, ".yaml")))),*]
    };
}

/// Each recipe's name and YAML.
pub const RECIPES: &[(&str, &str)] =
    recipes!("grpo", "ppo", "dapo", "spin", "sql-r1", "simple-rl", "vagen");

pub fn recipe_names() -> Vec<&'static str> {
    RECIPES.iter().map(|(name, _)| *name).collect()
}

impl Sources {
    /// Returns whether the recipe and the file could be read.
    pub(crate) fn read_into(&self, given: &mut Given, problems: &mut Problems) -> bool {
        let recipe = self.recipe.as_deref().map(recipe).transpose();
        let documents =
            self.file.as_deref().map(|file| files::load(file, given.vocabulary)).transpose();
        let complete = recipe.is_ok() && documents.is_ok();
        if let Some(values) = problems.check(recipe).flatten() {
            given.set(Origin::Recipe, "", values);
        }
        for document in problems.check(documents).flatten().unwrap_or_default() {
            given.warnings.extend(document.warnings);
            set(
                given,
                Origin::File(document.path),
                &document.package,
                document.values.into(),
                problems,
            );
        }
        set(given, Origin::Caller, "", self.values.clone().into(), problems);
        for argument in &self.overrides {
            match problems.check(Override::parse(argument)) {
                Some(Override::Set(key, value)) => set(given, Origin::Caller, key, value, problems),
                Some(Override::Delete(key)) => given.delete(key),
                None => {}
            }
        }
        add_older_defaults(given);
        complete
    }
}

/// A script for an older trainer leaves out what that trainer's defaults gave it.
fn add_older_defaults(given: &mut Given) {
    for (mark, defaults) in given.vocabulary.tables.older_defaults {
        let is_marked = |entry: &Entry| within(mark, entry.name()).is_some();
        if !given.entries.iter().any(|entry| is_marked(entry) && !entry.value.is_null()) {
            continue;
        }
        for default in *defaults {
            if let Ok(Override::Set(key, value)) = Override::parse(default)
                && !given.is_chosen(key)
            {
                given.set(Origin::Recipe, key, value);
            }
        }
    }
}

/// Sets `key` unless the value is nested too deeply. Each dot in the key counts as a level.
fn set(given: &mut Given, origin: Origin, key: &str, value: Value, problems: &mut Problems) {
    if key.split('.').count() + depth(&value) <= MAX_DEPTH {
        return given.set(origin, key, value);
    }
    let subject = match origin {
        Origin::File(path) => path.display().to_string(),
        _ if key.is_empty() => "the settings".into(),
        _ => format!("{key:.60}"),
    };
    problems.add(Error::new(subject, too_deep(), "flatten it"));
}

fn recipe(name: &str) -> Result<Value> {
    let subject = format!("--recipe {name}");
    let Some((_, text)) = RECIPES.iter().find(|(known, _)| *known == name) else {
        let remedy = format!("choose {}", one_of(&recipe_names()));
        return Err(Error::new(subject, "there is no such recipe", remedy));
    };
    yaml::read(name.as_ref(), text, &|_, _| false)
}
