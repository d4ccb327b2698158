//! Signs that a run is going wrong, read from its metrics.
//!
//! The warnings depend on the settings and the metrics alone. So a run, the same run after a resume
//! and `ferl report` all find the same ones.

mod history;
mod signs;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde_json::Value;

use self::history::History;
use self::signs::{Finding, SIGNS};
use crate::Metrics;

/// A trouble is over, and may be reported again, once this many steps have not shown it.
const QUIET_STEPS: u64 = 50;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Warning {
    pub step: u64,
    /// The figure that shows it.
    pub metric: &'static str,
    pub finding: String,
    /// The likely cause, and the key to change.
    pub advice: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}: {} ({})\nhint: {}", self.step, self.finding, self.metric, self.advice)
    }
}

#[derive(Default)]
pub struct Watch {
    settings: Value,
    history: History,
    /// The last step that showed each trouble, by its metric.
    seen_at: BTreeMap<&'static str, u64>,
}

impl Watch {
    /// `settings` is the tree of `settings.yaml`. Any key may be absent.
    pub fn new(settings: &Value) -> Self {
        Self { settings: settings.clone(), ..Self::default() }
    }

    /// Takes each line of `metrics.jsonl` in turn, and gives the troubles that begin with it.
    pub fn observe(&mut self, step: u64, metrics: &Metrics) -> Vec<Warning> {
        if !self.history.push(metrics) {
            return Vec::new();
        }
        let shown = SIGNS.iter().filter_map(|&(metric, sign)| {
            let Finding { finding, advice } = sign(metric, &self.history, &self.settings)?;
            let is_new = self.seen_at.insert(metric, step).is_none_or(|at| step > at + QUIET_STEPS);
            is_new.then_some(Warning { step, metric, finding, advice })
        });
        shown.collect()
    }

    /// After a resume, a trouble that goes on is worth saying once more.
    pub(crate) fn forget_warnings(&mut self) {
        self.seen_at.clear();
    }
}
