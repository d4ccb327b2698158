//! How one run's settings differ from another's.

use std::fmt;

use serde_json::Value;

use crate::keys::field_of_any_command;
use crate::schema::{Field, join, within};
use crate::secrets::{Secrets, is_masked, open_parts};

const LENGTH: &[&str] =
    &["trainer.total_epochs", "trainer.total_training_steps", "rollout.total_rollout_steps"];

/// The keys and sections, besides the hints, that change neither what is learned nor how it is scored.
const RESOURCES: &[&str] = &[
    "ray_kwargs",
    "reward.max_failure_fraction",
    "reward.num_workers",
    "reward.sql.max_memory_mb",
    "reward.sql.timeout_s",
    "reward.timeout_s",
    "rollout.agent.timeout_s",
    "rollout.multi_turn.tool_timeout_s",
    "rollout.n_workers_per_node",
    "trainer.deadlines",
    "trainer.default_local_dir",
    "trainer.device",
    "trainer.experiment_name",
    "trainer.log_freq",
    "trainer.log_val_generations",
    "trainer.logger",
    "trainer.max_actor_ckpt_to_keep",
    "trainer.max_ckpt_to_keep",
    "trainer.max_critic_ckpt_to_keep",
    "trainer.max_restarts",
    "trainer.n_workers_per_node",
    "trainer.profile",
    "trainer.project_name",
    "trainer.rolling_save_s",
    "trainer.rollout_data_dir",
    "trainer.save_freq",
    "trainer.save_last",
    "trainer.sizes_as_given",
    "trainer.test_freq",
    "trainer.val_before_train",
    "trainer.val_only",
    "trainer.validation_data_dir",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeKind {
    /// The number of steps or epochs.
    Length,
    /// Devices, workers, memory, timeouts, and what is logged or saved, when and where.
    Resources,
    /// Any other key, which changes what is learned or measured.
    Learning,
}

/// One key that differs. It prints as `KEY: OLD -> NEW`, without secrets.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub key: String,
    pub kind: ChangeKind,
    old: Value,
    new: Value,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} -> {}", self.key, self.old, self.new)
    }
}

/// The keys that differ between the settings of a checkpoint of any release, and those that
/// [`Resolved::shown`](crate::Resolved::shown) gives now.
///
/// Secrets and `trainer.resume_*` make no difference. Nor does a key that only one side has, which
/// came with another release.
pub fn changes(old: &Value, new: &Value) -> Vec<Change> {
    let mut found = Vec::new();
    compare("", old, new, &mut found);
    found
}

fn compare(key: &str, old: &Value, new: &Value, found: &mut Vec<Change>) {
    let field = field_of_any_command(key);
    match (old, new) {
        (Value::Object(old), Value::Object(new)) if field.is_none() => {
            for (name, new) in new {
                if let Some(old) = old.get(name) {
                    compare(&join(key, name), old, new, found);
                }
            }
        }
        _ if key.starts_with("trainer.resume_") => {}
        _ if agree(&Secrets::default().hide(key, old), new) => {}
        _ => found.push(Change {
            key: key.to_owned(),
            kind: kind(key, field),
            old: Secrets::of_unknown_origin(new).hide(key, old),
            new: new.clone(),
        }),
    }
}

fn kind(key: &str, field: Option<&Field>) -> ChangeKind {
    if LENGTH.contains(&key) {
        ChangeKind::Length
    } else if field.is_some_and(Field::is_hint)
        || RESOURCES.iter().any(|section| within(section, key).is_some())
    {
        ChangeKind::Resources
    } else {
        ChangeKind::Learning
    }
}

/// Whether the two are equal but for their secrets, which may also have been added or removed.
fn agree(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            old.keys().chain(new.keys()).all(|name| match (old.get(name), new.get(name)) {
                (Some(old), Some(new)) => agree(old, new),
                (old, new) => old.or(new).is_some_and(is_all_secret),
            })
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).all(|(old, new)| agree(old, new))
        }
        (Value::Array(_), Value::Array(_)) => is_all_secret(old) && is_all_secret(new),
        _ => old == new || could_hide(old, new) || could_hide(new, old),
    }
}

fn is_all_secret(value: &Value) -> bool {
    match value {
        Value::String(text) => is_masked(text),
        Value::Array(items) => !items.is_empty() && items.iter().all(is_all_secret),
        Value::Object(map) => !map.is_empty() && map.values().all(is_all_secret),
        _ => false,
    }
}

/// Whether some secrets in place of the references in `masked` would give `other`.
fn could_hide(masked: &Value, other: &Value) -> bool {
    let parts = open_parts(masked.as_str().unwrap_or_default());
    let [first, middle @ .., last] = &parts[..] else {
        return false;
    };
    let text = other.as_str().map_or_else(|| other.to_string(), str::to_owned);
    let inside = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    inside.is_some_and(|inside| {
        middle.iter().try_fold(inside, |rest, part| Some(rest.split_once(part)?.1)).is_some()
    })
}
