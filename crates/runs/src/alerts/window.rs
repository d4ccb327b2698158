//! The metrics of a run's last steps, which are all that the rules read.

use std::collections::VecDeque;

use crate::metrics::{Metrics, is_validation};

/// The steps that a rule compares a figure with, its own included.
const STEPS: usize = 11;

#[derive(Default)]
pub(super) struct Window {
    /// The finite metrics of the last training steps, newest first.
    steps: VecDeque<Metrics>,
    /// How many steps are kept, if that is more than `STEPS`.
    length: usize,
    /// The highest `actor/entropy` of the whole run.
    pub peak_entropy: f64,
}

impl Window {
    pub fn new(length: usize) -> Self {
        Self { length, ..Self::default() }
    }

    /// Adds a line of `metrics.jsonl`. Returns whether it was a training step's, and not a validation's alone.
    pub fn push(&mut self, metrics: &Metrics) -> bool {
        let mut metrics = metrics.clone();
        metrics.retain(|name, value| value.is_finite() && !is_validation(name));
        if metrics.is_empty() {
            return false;
        }
        self.peak_entropy = self.peak_entropy.max(*metrics.get("actor/entropy").unwrap_or(&0.0));
        self.steps.truncate(self.length.max(STEPS) - 1);
        self.steps.push_front(metrics);
        true
    }

    pub fn now(&self, name: &str) -> Option<f64> {
        self.steps.front()?.get(name).copied()
    }

    /// The metrics of up to `steps` of the last steps, newest first.
    pub fn recent(&self, steps: usize) -> impl Iterator<Item = &Metrics> {
        self.steps.iter().take(steps)
    }

    /// The metric in each of the last `steps` steps, newest first, if they all have it.
    pub fn last(&self, steps: usize, name: &str) -> Option<Vec<f64>> {
        (0..steps).map(|age| self.steps.get(age)?.get(name).copied()).collect()
    }

    /// The metric's present value, if it has passed `test` in each of the last `steps` steps.
    pub fn holds(&self, steps: usize, name: &str, test: impl Fn(f64) -> bool) -> Option<f64> {
        self.last(steps, name)?.into_iter().all(test).then(|| self.now(name))?
    }

    /// The metric in the steps before this one that have it.
    pub fn earlier(&self, name: &str) -> impl Iterator<Item = f64> {
        self.recent(STEPS).skip(1).filter_map(move |metrics| metrics.get(name).copied())
    }
}
