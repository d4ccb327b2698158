//! What happened in a run, step by step: its curves, its warnings and its lost workers.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::UNIX_EPOCH;

use ferl_base::{Result, count};
use ferl_runs::{Alert, Alerts, FAULTS, METRICS, Metrics, MetricsLine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::curves::Curve;
use crate::lines;

const MAX_CURVES: usize = 400;
const MAX_WARNINGS: usize = 100;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Timeline {
    last_step: Option<u64>,
    /// When the last step was logged, in seconds since 1970.
    logged_at: Option<u64>,
    curves: BTreeMap<String, Curve>,
    warnings: Vec<Warning>,
}

#[derive(Serialize)]
struct Warning {
    step: Option<u64>,
    /// The metric that raised the alert. `None` for a lost worker.
    metric: Option<&'static str>,
    finding: String,
    advice: String,
}

#[derive(Deserialize)]
struct Fault {
    step: Option<u64>,
    /// `rank` and `host` are absent if the whole cluster was lost.
    rank: Option<u64>,
    host: Option<String>,
    phase: String,
    cause: String,
    remedy: String,
}

impl Timeline {
    pub fn read(folder: &Path, settings: &Value, gaps: &mut Vec<String>) -> Result<Self> {
        let (mut timeline, mut alerts) = (Self::default(), Alerts::new(settings));
        let path = folder.join(METRICS);
        // A step has a second line if it was validated later.
        let mut pending: Option<(u64, Metrics)> = None;
        lines::read(&path, gaps, |line: MetricsLine| {
            let step = line.step;
            if let Some((step, metrics)) = pending.take_if(|(earlier, _)| *earlier != step) {
                timeline.add(step, metrics, &mut alerts);
            }
            pending.get_or_insert_with(|| (step, Metrics::new())).1.extend(line.metrics());
            ControlFlow::Continue(())
        })?;
        match pending {
            Some((step, metrics)) => timeline.add(step, metrics, &mut alerts),
            None => gaps.push("no step has been logged yet".into()),
        }
        let modified = path.metadata().and_then(|file| file.modified()).ok();
        timeline.logged_at =
            modified.and_then(|time| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs()));

        lines::read(&folder.join(FAULTS), gaps, |fault: Fault| {
            let Fault { step, rank, host, phase, cause, remedy } = fault;
            let who = match rank.zip(host) {
                Some((rank, host)) => format!("worker {rank} on {host}"),
                None => "the cluster".into(),
            };
            let finding = format!("{who} was lost while {phase}: {cause}");
            timeline.warnings.push(Warning { step, metric: None, finding, advice: remedy });
            ControlFlow::Continue(())
        })?;
        timeline.bound(gaps);
        Ok(timeline)
    }

    fn add(&mut self, step: u64, metrics: Metrics, alerts: &mut Alerts) {
        self.last_step = self.last_step.max(Some(step));
        for Alert { step, metric, finding, advice } in alerts.observe(step, &metrics) {
            self.warnings.push(Warning { step: Some(step), metric: Some(metric), finding, advice });
        }
        for (name, value) in metrics {
            self.curves.entry(name).or_default().add(step, value);
        }
    }

    fn bound(&mut self, gaps: &mut Vec<String>) {
        self.warnings.sort_by_key(|warning| warning.step);
        if self.warnings.len() > MAX_WARNINGS {
            // The first warnings say how the trouble began, and the last how things stand.
            let middle = MAX_WARNINGS / 2..self.warnings.len() - MAX_WARNINGS / 2;
            let dropped = count(self.warnings.drain(middle).len(), "warning");
            gaps.push(format!("the page leaves out {dropped} from the middle of the run"));
        }
        if self.curves.len() > MAX_CURVES {
            // Validation has a set of metrics for each data source, so it is what grows.
            let mut names = Vec::from_iter(self.curves.keys().cloned());
            names.sort_by_key(|name| (name.starts_with("val-aux/"), name.starts_with("val-core/")));
            let dropped = &names[MAX_CURVES..];
            for name in dropped {
                self.curves.remove(name);
            }
            let metrics = count(dropped.len(), "metric");
            gaps.push(format!("the page leaves out {metrics}, such as {}", dropped[0]));
        }
    }
}
