//! The metrics of an asynchronous step's groups, under verl's names: how old their tokens are, and
//! how long they took.

use ferl_rollout::{Collected, Trajectory};

use crate::Metrics;
use crate::metrics::{MetricsExt, mean};

pub(super) fn describe(collected: &Collected, step: u64) -> Metrics {
    let samples = collected.groups.iter().flat_map(|group| group.scored());
    let versions = samples.filter_map(|(sample, _)| version_range(&sample.trajectory));
    let mut metrics = ages(&Vec::from_iter(versions), step);
    metrics.extend(processing_times(collected.seconds.clone()));
    metrics
}

/// The oldest and the newest version that sampled an episode.
fn version_range(trajectory: &Trajectory) -> Option<(u64, u64)> {
    let versions = || trajectory.paths.iter().flat_map(|path| &path.data.weight_versions).copied();
    versions().min().zip(versions().max())
}

/// `versions` has each episode's oldest and newest. A step trains the weights of the step before.
fn ages(versions: &[(u64, u64)], step: u64) -> Metrics {
    let each = |of: &dyn Fn(u64, u64) -> u64| {
        Vec::from_iter(versions.iter().map(|&(oldest, newest)| of(oldest, newest) as f64))
    };
    let spans = each(&|oldest, newest| newest - oldest + 1);
    let mut metrics = Metrics::new();
    metrics
        .set("fully_async/partial/partial_ratio", mean(spans.iter().map(|&it| (it > 1.0).into())));
    for (name, values) in [
        ("spans", spans),
        ("staleness", each(&|_, newest| step - 1 - newest)),
        ("staleness_worst", each(&|oldest, _| step - 1 - oldest)),
    ] {
        metrics.set_range(&format!("training/off_policy/trajectory_{name}"), &values);
    }
    metrics
}

fn processing_times(mut seconds: Vec<f64>) -> Metrics {
    seconds.sort_by(f64::total_cmp);
    // It interpolates between neighbours, as NumPy does.
    let quantile = |share: f64| {
        let place = share * seconds.len().checked_sub(1)? as f64;
        let (below, above) = (seconds[place as usize], seconds[place.ceil() as usize]);
        Some(below + place.fract() * (above - below))
    };
    let mut metrics = Metrics::new();
    metrics.set("fully_async/processing_time/avg", mean(seconds.iter().copied()));
    for (name, share) in [("min", 0.0), ("tp50", 0.5), ("tp95", 0.95), ("tp99", 0.99), ("max", 1.0)]
    {
        metrics.set(format!("fully_async/processing_time/{name}"), quantile(share));
    }
    metrics
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_numpys() {
        let metrics = processing_times(vec![9.0, 1.0, 2.0, 4.0]);
        let expected = [
            ("avg", 4.0),
            ("min", 1.0),
            ("tp50", 3.0),
            ("tp95", 8.25),
            ("tp99", 8.85),
            ("max", 9.0),
        ];
        for (name, seconds) in expected {
            let found = metrics[&format!("fully_async/processing_time/{name}")];
            assert!((found - seconds).abs() < 1e-12, "{name} is {found}");
        }
    }

    /// As when every group came from a checkpoint, or every episode failed before its first token.
    #[test]
    fn what_was_not_measured_is_left_out() {
        assert!(describe(&Collected::default(), 3).is_empty());
    }
}
