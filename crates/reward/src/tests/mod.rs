//! Tests through the public interface, with real Python processes and real databases.

mod builtins;
mod faults;
mod functions;
mod fuzz;
mod in_process;
mod isolation;
mod sql;
mod verdicts;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ferl_base::Result;
use ferl_config::Settings;
use ferl_plugins::{FailureKind, Launcher};
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::{Outcome, RewardFunction, RewardInput, Scorer, builtin_scorers};

/// Far more than anything here takes. It only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

fn test_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

fn start(settings: &Settings) -> Result<Scorer> {
    start_with(settings, &test_file("python"), None)
}

fn start_with(
    settings: &Settings,
    python: &Path,
    function: Option<Arc<dyn RewardFunction>>,
) -> Result<Scorer> {
    Scorer::start(settings, &launcher(python, settings)?, function)
}

fn launcher(python: &Path, settings: &Settings) -> Result<Launcher> {
    Ok(Launcher::new(python, builtin_scorers(&settings.reward)?, Default::default()))
}

fn sample(data_source: &str, solution: &str, ground_truth: impl Into<Value>) -> RewardInput {
    RewardInput {
        data_source: data_source.into(),
        solution: solution.into(),
        ground_truth: ground_truth.into(),
        extra_info: Map::new(),
    }
}

/// The outcomes of the next `count` samples to finish, in id order.
fn collect(scorer: &mut Scorer, count: usize) -> Vec<Outcome> {
    let mut outcomes = BTreeMap::new();
    while outcomes.len() < count {
        let ready = scorer.wait(PATIENCE).unwrap();
        assert!(!ready.is_empty(), "only {outcomes:?} finished");
        for (id, outcome) in ready {
            assert!(outcomes.insert(id, outcome).is_none(), "{id} finished twice");
        }
    }
    outcomes.into_values().collect()
}

fn score(scorer: &mut Scorer, samples: impl IntoIterator<Item = RewardInput>) -> Vec<Outcome> {
    let count = (0..).zip(samples).map(|(id, sample)| scorer.submit(id, sample)).count();
    scorer.flush(|_| true);
    collect(scorer, count)
}

fn score_texts(scorer: &mut Scorer, texts: &[&str]) -> Vec<Outcome> {
    score(scorer, texts.iter().map(|text| sample("mine", text, "truth")))
}

fn values(outcomes: &[Outcome]) -> Vec<Result<f64, FailureKind>> {
    let brief = |outcome: &Outcome| outcome.as_ref().map(|r| r.value).map_err(|f| f.kind);
    outcomes.iter().map(brief).collect()
}

/// A user's reward file in a folder of its own.
struct Plugin {
    folder: TempDir,
    settings: Settings,
}

impl Plugin {
    fn new(source: &str) -> Self {
        let mut plugin =
            Self { folder: tempfile::tempdir().unwrap(), settings: Settings::default() };
        plugin.settings.reward.custom_reward_function.path =
            Some(plugin.write("my_reward.py", source));
        plugin.settings.reward.num_workers = Some(2);
        plugin
    }

    /// Its function evaluates each response as a Python expression.
    fn evaluating(preamble: &str) -> Self {
        Self::new(&format!(
            "{preamble}\ndef compute_score(solution_str, **rest):\n    return eval(solution_str)\n"
        ))
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    fn start(&self) -> Scorer {
        start(&self.settings).unwrap()
    }

    fn refusal(&self) -> String {
        start(&self.settings).err().expect("a refusal").to_string()
    }
}

#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
