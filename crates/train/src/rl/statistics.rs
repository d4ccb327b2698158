//! verl's validation figures: computed for each prompt, then averaged over its data source.
//! A `mean` is over the responses that have the variable, however they fall among the prompts.

use std::collections::{BTreeMap, BTreeSet};

use ferl_base::{Purpose, Stream};
use ferl_rollout::Group;
use serde_json::Value;

use crate::Metrics;
use crate::metrics::mean;

const RESAMPLES: u64 = 1000;

/// One variable's value in one response, with the answer that it votes for.
type Observation<'a> = (f64, Option<&'a Value>);

pub(super) fn summarise(groups: &[Group]) -> Metrics {
    let has_accuracy = |group: &&Group| {
        group.scored().any(|(_, reward)| reward.numbers().any(|(name, _)| name == "acc"))
    };
    let with_accuracy: BTreeSet<_> =
        groups.iter().filter(has_accuracy).map(|group| &group.draw.prompt.data_source).collect();
    let mut totals: BTreeMap<String, (f64, f64)> = BTreeMap::new();
    for group in groups {
        let (source, n) = (&group.draw.prompt.data_source, group.samples.len());
        let core = if with_accuracy.contains(source) { "acc" } else { "reward" };
        let mut variables: BTreeMap<&str, Vec<Observation>> = BTreeMap::new();
        for (_, reward) in group.scored() {
            let fields = reward.numbers().filter(|(name, _)| !["reward", "pred"].contains(name));
            for (name, value) in [("reward", reward.value)].into_iter().chain(fields) {
                variables.entry(name).or_default().push((value, reward.fields.get("pred")));
            }
        }
        for (variable, observations) in variables {
            for (statistic, k, part, value) in statistics(&observations, n) {
                let is_core =
                    variable == core && k == n && ["mean", "best", "maj"].contains(&statistic);
                let section = if is_core { "core" } else { "aux" };
                let name = format!("val-{section}/{source}/{variable}/{statistic}@{k}{part}");
                let weight = if statistic == "mean" { observations.len() as f64 } else { 1.0 };
                let (sum, weights) = totals.entry(name).or_default();
                *sum += weight * value;
                *weights += weight;
            }
        }
    }
    totals.into_iter().map(|(name, (sum, weights))| (name, sum / weights)).collect()
}

/// (statistic, k, suffix, value) for one prompt that was sampled `n` times.
fn statistics(
    observations: &[Observation],
    n: usize,
) -> Vec<(&'static str, usize, &'static str, f64)> {
    let mut sorted: Vec<f64> = observations.iter().map(|(value, _)| *value).collect();
    sorted.sort_by(f64::total_cmp);
    let (average, deviation) = extreme(&sorted, 1);
    let mut statistics = vec![("mean", n, "", average)];
    if n > 1 {
        statistics.push(("std", n, "", deviation));
    }
    let reversed: Vec<f64> = sorted.iter().rev().copied().collect();
    let sizes = (1..).map(|power| 1 << power).take_while(|&k| k < n).chain((n > 1).then_some(n));
    for k in sizes {
        let votes = observations
            .iter()
            .all(|(_, vote)| vote.is_some())
            .then(|| ("maj", majority(observations, k)));
        for (name, (average, deviation)) in
            [("best", extreme(&sorted, k)), ("worst", extreme(&reversed, k))]
                .into_iter()
                .chain(votes)
        {
            statistics.extend([(name, k, "/mean", average), (name, k, "/std", deviation)]);
        }
    }
    statistics
}

/// The mean and deviation of whichever of `k` draws with replacement comes last in `ordered`.
/// verl estimates these by resampling; the distribution is known.
fn extreme(ordered: &[f64], k: usize) -> (f64, f64) {
    let within_first = |count: usize| (count as f64 / ordered.len() as f64).powi(k as i32);
    let weighted = || {
        ordered.iter().enumerate().map(|(i, value)| (within_first(i + 1) - within_first(i), value))
    };
    let average: f64 = weighted().map(|(chance, value)| chance * value).sum();
    (
        average,
        weighted().map(|(chance, value)| chance * (value - average).powi(2)).sum::<f64>().sqrt(),
    )
}

/// The mean and deviation of the value of the commonest answer among `k` draws with replacement.
/// A tie goes to the answer drawn first.
fn majority(observations: &[Observation], k: usize) -> (f64, f64) {
    let first_alike = |(_, vote): &Observation| {
        observations.iter().position(|(_, other)| other == vote).expect("itself")
    };
    let answers: Vec<usize> = observations.iter().map(first_alike).collect();
    let random = Stream::new(42, Purpose::Bootstrap);
    let mut votes = vec![0; observations.len()];
    let winners: Vec<f64> = (0..RESAMPLES)
        .map(|resample| {
            let drawn =
                (0..k as u64).map(|draw| random.child(resample).below(draw, observations.len()));
            votes.fill(0);
            drawn.clone().for_each(|index| votes[answers[index]] += 1);
            observations
                [drawn.rev().max_by_key(|&index| votes[answers[index]]).expect("k is at least 2")]
            .0
        })
        .collect();
    let average = mean(winners.iter().copied()).unwrap_or_default();
    (
        average,
        mean(winners.iter().map(|value| (value - average).powi(2))).unwrap_or_default().sqrt(),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_right_answer_in_four() {
        let (right, wrong) = (json!("7"), json!("8"));
        let observations =
            [(0.0, Some(&wrong)), (1.0, Some(&right)), (0.0, Some(&wrong)), (0.0, Some(&wrong))];
        let found: Metrics = statistics(&observations, 4)
            .into_iter()
            .map(|(name, k, part, value)| (format!("{name}@{k}{part}"), value))
            .collect();
        // The majority of four is right with three or four right draws, and half the time with two.
        let majority = (1.0 + 12.0 + 54.0 / 2.0) / 256.0;
        for (name, expected, tolerance) in [
            ("mean@4", 0.25, 1e-12),
            ("std@4", 0.75f64.sqrt() / 2.0, 1e-12),
            ("best@2/mean", 1.0 - 0.75f64.powi(2), 1e-12),
            ("worst@4/mean", 0.25f64.powi(4), 1e-12),
            ("maj@4/mean", majority, 0.03),
        ] {
            assert!((found[name] - expected).abs() < tolerance, "{name} is {}", found[name]);
        }
    }
}
