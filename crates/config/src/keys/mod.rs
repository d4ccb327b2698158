//! What each key means to ferl: it works, was renamed, has no effect, or is refused.

mod engines;
pub mod sft;
mod shared;
mod suggest;
pub mod train;

use std::sync::LazyLock;

use serde::Serialize;
use serde_json::Value;

use crate::schema::{Field, Setting, join, within};
use crate::syntax::overrides::parse_value;
use crate::{Settings, SftSettings};

/// verl's section around `model`, `actor`, `ref` and `rollout`. It is optional here.
pub const OPTIONAL_PREFIX: &str = "actor_rollout_ref";

/// The keys of one command that are not fields of its settings.
///
/// In these tables `a.{b,c}` stands for `a.b` and `a.c`, `a.*` for `a` and all inside it, and
/// `@name` for what `places` says. Any other `*` stands for a part of the last name, and also
/// covers all inside that name.
pub struct Tables {
    /// Where the sections that several roles share are found.
    pub places: &'static [(&'static str, &'static str)],
    /// Defaults that depend on other keys.
    pub derived: &'static [(&'static str, &'static str)],
    /// Old and new names of keys or sections.
    pub renames: &'static [(&'static str, &'static str)],
    /// Old switches, and the counts that they set to 1.
    pub switches: &'static [(&'static str, &'static str)],
    /// An old key or section that marks the scripts of an older trainer, and that trainer's defaults.
    pub older_defaults: &'static [(&'static str, &'static [&'static str])],
    pub inert: &'static [Inert],
    pub refused: &'static [Refused],
}

/// Keys that are accepted and have no effect.
pub struct Inert {
    pub reason: &'static str,
    pub keys: &'static [&'static str],
}

/// Keys that would change what is learned in a way that ferl does not offer.
pub struct Refused {
    /// Completes "ferl does not offer ...".
    pub feature: &'static str,
    /// What to do instead, if there is anything.
    pub instead: Option<&'static str>,
    /// Each is `key`, or `key=a|b` with the values that change nothing. Null never does.
    pub keys: &'static [&'static str],
}

#[derive(Clone, Copy)]
pub enum Class<'a> {
    Works(&'a Field),
    Inert(&'static Inert),
    /// A refused key, with the values that change nothing and so are accepted.
    Refused(&'static Refused, &'a [Value]),
    /// A key that holds other keys.
    Section,
    Unknown,
}

pub struct Rename {
    pub old: String,
    pub new: String,
    pub is_switch: bool,
}

/// One key or subtree of the inert or refused tables.
pub struct Rule {
    pub key: String,
    pub is_subtree: bool,
    verdict: Verdict,
}

enum Verdict {
    Inert(&'static Inert),
    Refused(&'static Refused, Vec<Value>),
}

impl Rule {
    fn new(pattern: &str, verdict: Verdict) -> Self {
        let root = pattern.strip_suffix(".*");
        Self { key: root.unwrap_or(pattern).to_owned(), is_subtree: root.is_some(), verdict }
    }

    /// The section and the last name, if that holds a `*`.
    fn wildcard(&self) -> Option<(&str, &str)> {
        self.key.rsplit_once('.').filter(|(_, name)| name.contains('*'))
    }

    fn class(&self) -> Class<'_> {
        match &self.verdict {
            Verdict::Inert(group) => Class::Inert(group),
            Verdict::Refused(group, harmless) => Class::Refused(group, harmless),
        }
    }
}

/// Every key of one command.
pub struct Vocabulary {
    pub tables: &'static Tables,
    pub fields: Vec<Field>,
    /// The default settings, as a tree.
    pub defaults: Value,
    pub renames: Vec<Rename>,
    pub rules: Vec<Rule>,
}

impl Vocabulary {
    pub fn new<T: Setting + Default + Serialize>(tables: &'static Tables) -> Self {
        let rules = tables.rules();
        let mut fields = Vec::new();
        T::describe(String::new(), "", None, &mut fields);
        // Roles share their sections, and a field may have no use in one of them.
        fields.retain(|field| rules.iter().all(|rule| rule.key != field.key));
        Self {
            tables,
            fields,
            defaults: serde_json::json!(T::default()),
            renames: tables.all_renames(),
            rules,
        }
    }

    /// The current names of an old key, each with its rename. Nothing for a current key.
    pub fn current_names<'a>(&'a self, key: &'a str) -> impl Iterator<Item = (String, &'a Rename)> {
        self.renames
            .iter()
            .filter_map(move |rename| Some((join(&rename.new, within(&rename.old, key)?), rename)))
    }

    /// The current name of a key, however it is written.
    pub fn current_name(&self, written: &str) -> String {
        let key = without_prefix(written);
        self.current_names(key).next().map_or(key.to_owned(), |(name, _)| name)
    }

    /// The field that is `key` or holds it, and the rest of the key.
    pub fn field_around<'k>(&self, key: &'k str) -> Option<(&Field, &'k str)> {
        self.fields.iter().find_map(|field| Some((field, within(&field.key, key)?)))
    }

    /// Whether the key takes `value` as text, so that `1.10` or `no` must keep its spelling.
    pub fn wants_text(&self, written: &str, value: &str) -> bool {
        let is_text = |read: Value| read.is_string() || read[0].is_string();
        let key = self.current_name(written);
        self.field_around(&key)
            .and_then(|(field, _)| (field.read)(&value.into()))
            .is_some_and(is_text)
    }

    /// Whether the key lies in a mapping for the user's own code, whose types ferl cannot know.
    pub fn has_unknown_type(&self, written: &str) -> bool {
        let key = self.current_name(written);
        self.field_around(&key).is_some_and(|(field, rest)| {
            let is_known = field.key.ends_with("override_config") || rest == "enable_thinking";
            !rest.is_empty() && !is_known && (field.read)(&serde_json::json!({})).is_some()
        })
    }

    /// The class of a key under its current name. The most specific entry decides.
    pub fn classify(&self, key: &str) -> Class<'_> {
        if let Some(field) = self.fields.iter().find(|field| field.key == key) {
            return Class::Works(field);
        }
        // The servers read `-` in a name as `_`.
        let key = &key.replace('-', "_");
        let covers = |rule: &&Rule| match rule.wildcard() {
            Some((section, name)) => within(section, key).is_some_and(|rest| {
                fits(name, head(rest)) && !self.is_typo_of_field(section, rest)
            }),
            None => within(&rule.key, key).is_some_and(|rest| {
                rest.is_empty() || (rule.is_subtree && !self.resembles_field(&rule.key, rest))
            }),
        };
        let specificity = |rule: &&Rule| {
            let depth = rule.key.split('.').count();
            (depth, rule.wildcard().is_none(), !rule.is_subtree)
        };
        let holds = |known: &str| known != key && within(key, known).is_some();
        match self.rules.iter().filter(covers).max_by_key(specificity) {
            Some(rule) => rule.class(),
            None if self.known_keys().any(|(known, _)| holds(known)) => Class::Section,
            None => Class::Unknown,
        }
    }

    /// A subtree takes any key, but must not hide a misspelling of a field that lies inside it.
    fn resembles_field(&self, subtree: &str, rest: &str) -> bool {
        let mut inside = self.fields.iter().filter_map(|field| within(subtree, &field.key));
        inside.any(|field| strsim::normalized_damerau_levenshtein(head(field), head(rest)) >= 0.75)
    }

    /// A wildcard must not hide a misspelt field either. The test is stricter, since the keys that
    /// it rightly matches resemble fields.
    fn is_typo_of_field(&self, section: &str, rest: &str) -> bool {
        let mut inside = self.fields.iter().filter_map(|field| within(section, &field.key));
        inside.any(|field| strsim::damerau_levenshtein(field, rest) <= 2)
    }

    /// Each key, fields first, and whether other keys may lie inside it.
    fn known_keys(&self) -> impl Iterator<Item = (&str, bool)> {
        let fields = self.fields.iter().map(|field| (field.key.as_str(), field.is_free_form()));
        let old = self.renames.iter().map(|rename| (rename.old.as_str(), true));
        let rules = self.rules.iter().filter(|rule| rule.wildcard().is_none());
        fields.chain(old).chain(rules.map(|rule| (rule.key.as_str(), rule.is_subtree)))
    }
}

impl Tables {
    pub fn inert_groups(&self) -> impl Iterator<Item = &'static Inert> {
        self.inert.iter().chain(engines::INERT).chain(shared::INERT)
    }

    pub fn refused_groups(&self) -> impl Iterator<Item = &'static Refused> {
        self.refused.iter().chain(engines::REFUSED).chain(shared::REFUSED)
    }

    /// The pattern with its `@name` filled in.
    pub fn placed(&self, pattern: &str) -> String {
        let fill = |pattern: String, (name, place): &(&str, &str)| pattern.replace(name, place);
        self.places.iter().fold(pattern.to_owned(), fill)
    }

    fn expand(&self, pattern: &str) -> Vec<String> {
        expand_braces(&self.placed(pattern))
    }

    fn rules(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        for group in self.inert_groups() {
            let keys = group.keys.iter().flat_map(|pattern| self.expand(pattern));
            rules.extend(keys.map(|key| Rule::new(&key, Verdict::Inert(group))));
        }
        for group in self.refused_groups() {
            for row in group.keys {
                let (pattern, values) = row.split_once('=').unwrap_or((row, ""));
                let harmless: Vec<Value> =
                    values.split_terminator('|').flat_map(parse_value).collect();
                let rule = |key: String| Rule::new(&key, Verdict::Refused(group, harmless.clone()));
                rules.extend(self.expand(pattern).into_iter().map(rule));
            }
        }
        rules
    }

    fn all_renames(&self) -> Vec<Rename> {
        let mut renames = Vec::new();
        for (old, new) in self.renames.iter().chain(shared::RENAMES) {
            let pairs = self.expand(old).into_iter().zip(self.expand(new).into_iter().cycle());
            renames.extend(pairs.map(|(old, new)| Rename { old, new, is_switch: false }));
        }
        for (old, counts) in self.switches {
            let switch = |new| Rename { old: (*old).to_owned(), new, is_switch: true };
            renames.extend(self.expand(counts).into_iter().map(switch));
        }
        renames
    }
}

/// The field of this key in saved settings, whichever command saved them.
pub fn field_of_any_command(key: &str) -> Option<&'static Field> {
    static FIELDS: LazyLock<Vec<Field>> = LazyLock::new(|| {
        let mut fields = Vec::new();
        Settings::describe(String::new(), "", None, &mut fields);
        SftSettings::describe(String::new(), "", None, &mut fields);
        fields
    });
    FIELDS.iter().find(|field| field.key == key)
}

/// Whether `name` fits a `pattern` in which each `*` stands for any text.
fn fits(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, pattern)) => name.strip_prefix(start).is_some_and(|rest| {
            (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| fits(pattern, rest))
        }),
        None => pattern == name,
    }
}

fn expand_braces(pattern: &str) -> Vec<String> {
    let parts =
        pattern.split_once('{').and_then(|(start, rest)| Some((start, rest.split_once('}')?)));
    match parts {
        Some((start, (choices, end))) => choices
            .split(',')
            .flat_map(|choice| expand_braces(&format!("{start}{choice}{end}")))
            .collect(),
        None => vec![pattern.to_owned()],
    }
}

pub fn without_prefix(written: &str) -> &str {
    within(OPTIONAL_PREFIX, written).unwrap_or(written)
}

/// The first name in a dotted key.
pub fn head(key: &str) -> &str {
    key.split_once('.').map_or(key, |(head, _)| head)
}
