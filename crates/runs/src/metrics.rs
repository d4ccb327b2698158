//! `metrics.jsonl`: a line for each step.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use ferl_base::{IoContext, Result};
use serde::Deserialize;
use serde_json::json;

use crate::files::{METRICS, append_line};

/// A step's metrics, under verl's names.
pub type Metrics = BTreeMap<String, f64>;

pub(crate) fn is_validation(name: &str) -> bool {
    name.starts_with("val")
}

/// JSON has no NaN, so null stands for a metric that is not finite.
pub(crate) type Stored = BTreeMap<String, Option<f64>>;

pub(crate) fn restore(stored: Stored) -> Metrics {
    stored.into_iter().map(|(name, value)| (name, value.unwrap_or(f64::NAN))).collect()
}

#[derive(Deserialize)]
pub struct MetricsLine {
    pub step: u64,
    data: Stored,
}

impl MetricsLine {
    pub fn metrics(self) -> Metrics {
        restore(self.data)
    }
}

pub(crate) fn append(run: &Path, step: u64, metrics: &Metrics) -> Result<()> {
    let path = run.join(METRICS);
    append_line(&path, &json!({"step": step, "data": metrics})).at(&path, "write the metrics")
}

/// Flushes the file to disk, so that no power cut leaves a checkpoint without the lines before it.
pub(crate) fn sync(run: &Path) -> Result<()> {
    let path = run.join(METRICS);
    let file = File::options().append(true).create(true).open(&path);
    file.and_then(|file| file.sync_all()).at(&path, "write the metrics")
}

pub(crate) fn has_validation(run: &Path, step: u64) -> Result<bool> {
    let mut found = false;
    read(run, |_, line| {
        found |= line.is_some_and(|(logged, metrics)| {
            logged == step && metrics.keys().any(|name| is_validation(name))
        });
    })?;
    Ok(found)
}

/// Gives `visit` each line's text, and unless the line is damaged its step and metrics.
pub(crate) fn read(run: &Path, mut visit: impl FnMut(&[u8], Option<(u64, Metrics)>)) -> Result<()> {
    let path = run.join(METRICS);
    let file = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file.at(&path, "read the metrics")?,
    };
    for text in BufReader::new(file).split(b'\n') {
        let text = text.at(&path, "read the metrics")?;
        let line = serde_json::from_slice::<MetricsLine>(&text).ok();
        visit(&text, line.map(|line| (line.step, line.metrics())));
    }
    Ok(())
}
