//! Alerts that a run is going wrong, raised by rules over its metrics.
//!
//! They depend on the settings and the metrics alone. So a run, the same run after a resume
//! and `ferl report` all find the same ones.

mod division;
mod rules;
#[cfg(test)]
mod tests;
mod window;

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use self::rules::RULES;
use self::window::Window;
use crate::metrics::Metrics;

/// An alert may be raised again once its rule has not fired for this many steps.
const QUIET_STEPS: u64 = 50;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Alert {
    pub step: u64,
    /// The metric whose rule fired.
    pub metric: &'static str,
    pub finding: String,
    /// The likely cause, and the key to change.
    pub advice: String,
}

impl fmt::Display for Alert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}: {} ({})\nhint: {}", self.step, self.finding, self.metric, self.advice)
    }
}

/// What a rule has to say when it fires.
struct Finding {
    finding: String,
    advice: String,
}

fn found(finding: String, advice: impl Into<String>) -> Option<Finding> {
    Some(Finding { finding, advice: advice.into() })
}

#[derive(Default)]
pub struct Alerts {
    settings: Value,
    window: Window,
    /// The last step at which each metric's rule fired.
    fired_at: BTreeMap<&'static str, u64>,
}

impl Alerts {
    /// `settings` is the tree of `settings.yaml`. Any key may be absent.
    pub fn new(settings: &Value) -> Self {
        let window = Window::new(division::steps_read(settings));
        Self { settings: settings.clone(), window, fired_at: BTreeMap::new() }
    }

    /// Takes each line of `metrics.jsonl` in turn, and returns the alerts that begin with it.
    pub fn observe(&mut self, step: u64, metrics: &Metrics) -> Vec<Alert> {
        if !self.window.push(metrics) {
            return Vec::new();
        }
        let raised = RULES.iter().filter_map(|&(metric, rule)| {
            let Finding { finding, advice } = rule(metric, &self.window, &self.settings)?;
            let is_new =
                self.fired_at.insert(metric, step).is_none_or(|at| step > at + QUIET_STEPS);
            is_new.then_some(Alert { step, metric, finding, advice })
        });
        raised.collect()
    }

    /// Lets every rule raise its alert again, as is useful after a resume.
    pub(crate) fn rearm(&mut self) {
        self.fired_at.clear();
    }
}
