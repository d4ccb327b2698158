//! Means, ranges and timings for a step's metrics.

use std::collections::BTreeMap;
use std::time::Instant;

use ferl_base::trace;
use ferl_runs::Metrics;

pub(crate) fn gib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

pub(crate) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// The mean of each metric over the parts that have it.
pub(crate) fn means(parts: impl IntoIterator<Item = Metrics>) -> Metrics {
    let mut values: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    for (name, value) in parts.into_iter().flatten() {
        values.entry(name).or_default().push(value);
    }
    values.into_iter().filter_map(|(name, values)| Some((name, mean(values)?))).collect()
}

pub(crate) trait MetricsExt {
    /// A metric that is `None` is left out.
    fn set(&mut self, name: impl Into<String>, value: impl Into<Option<f64>>);
    /// Sets `NAME/mean`, `NAME/max` and `NAME/min`.
    fn set_range(&mut self, name: &str, values: &[f64]);
    /// Runs `phase`, traces it, and records its seconds as `timing_s/NAME`.
    fn time<T>(&mut self, name: &'static str, phase: impl FnOnce() -> T) -> T;
}

impl MetricsExt for Metrics {
    fn set(&mut self, name: impl Into<String>, value: impl Into<Option<f64>>) {
        self.extend(value.into().map(|value| (name.into(), value)));
    }

    fn set_range(&mut self, name: &str, values: &[f64]) {
        self.set(format!("{name}/mean"), mean(values.iter().copied()));
        self.set(format!("{name}/max"), values.iter().copied().reduce(f64::max));
        self.set(format!("{name}/min"), values.iter().copied().reduce(f64::min));
    }

    fn time<T>(&mut self, name: &'static str, phase: impl FnOnce() -> T) -> T {
        let (start, _phase) = (Instant::now(), trace::phase(name));
        let result = phase();
        self.set(format!("timing_s/{name}"), start.elapsed().as_secs_f64());
        result
    }
}
