//! verl's validation numeric_fields: computed for each prompt, then averaged over its data source.
//! A `mean` is over the responses that have the variable, however they fall among the prompts.

use std::collections::BTreeMap;

use ferl_base::{Purpose, Stream};
use ferl_reward::Reward;
use ferl_rollout::{EpisodeGroup, Floor, VOTE};
use serde_json::Value;

use crate::Metrics;
use crate::metrics::mean;

const RESAMPLES: u64 = 1000;

/// One variable's value in one response, with the answer that it votes for.
type Observation<'a> = (f64, Option<&'a Value>);

/// Running sums over the groups of a validation, so that it need not keep their responses.
pub(super) struct ValidationStats {
    /// The number of responses to each prompt.
    n: usize,
    sources: BTreeMap<String, SourceStats>,
}

#[derive(Default)]
struct SourceStats {
    /// The lowest reward so far. `None` until a response has been given one.
    floor: Option<Floor>,
    /// The weighted sum and the weights, by variable, statistic, k and suffix.
    totals: BTreeMap<(String, &'static str, usize, &'static str), (f64, f64)>,
    /// Groups with failures, which wait for the source's lowest score: the numbers and votes of
    /// the responses that have a reward, and how many failed.
    pending: Vec<(Vec<Reward>, usize)>,
}

impl ValidationStats {
    pub fn new(n: usize) -> Self {
        Self { n, sources: BTreeMap::new() }
    }

    pub fn add(&mut self, group: &EpisodeGroup) {
        let source = self.sources.entry(group.input.prompt.data_source.clone()).or_default();
        for reward in group.given_rewards() {
            source.floor.get_or_insert_default().lower_to(reward);
        }
        match group.samples.iter().filter(|sample| sample.penalty.is_some()).count() {
            0 => source.count(group.given_rewards(), self.n),
            failed => {
                source.pending.push((group.given_rewards().map(numeric_fields).collect(), failed))
            }
        }
    }

    /// What a failed response of this source scores, once every group has been added.
    pub fn penalty(&self, data_source: &str) -> Reward {
        self.sources[data_source].penalty()
    }

    pub fn finish(self) -> Metrics {
        let mut metrics = Metrics::new();
        for (name, mut source) in self.sources {
            let penalty = source.penalty();
            for (rewards, failed) in std::mem::take(&mut source.pending) {
                source.count(rewards.iter().chain(std::iter::repeat_n(&penalty, failed)), self.n);
            }
            let has_accuracy = source.totals.keys().any(|(variable, ..)| variable == "acc");
            let core = if has_accuracy { "acc" } else { "reward" };
            for ((variable, statistic, k, part), (sum, weights)) in source.totals {
                let is_core =
                    variable == core && k == self.n && ["mean", "best", "maj"].contains(&statistic);
                let section = if is_core { "core" } else { "aux" };
                let name = format!("val-{section}/{name}/{variable}/{statistic}@{k}{part}");
                metrics.insert(name, sum / weights);
            }
        }
        metrics
    }
}

impl SourceStats {
    /// Where every response failed, no field is known, but none of them was right.
    fn penalty(&self) -> Reward {
        let wrong =
            || Reward { value: 0.0, fields: [("acc".into(), 0.0.into())].into_iter().collect() };
        self.floor.as_ref().map_or_else(wrong, Floor::reward)
    }

    /// Adds the rewards of one prompt that was sampled `n` times.
    fn count<'a>(&mut self, rewards: impl Iterator<Item = &'a Reward>, n: usize) {
        let mut variables: BTreeMap<&str, Vec<Observation>> = BTreeMap::new();
        for reward in rewards {
            let fields = reward.numbers().filter(|(name, _)| !["reward", VOTE].contains(name));
            for (name, value) in [("reward", reward.value)].into_iter().chain(fields) {
                variables.entry(name).or_default().push((value, reward.fields.get(VOTE)));
            }
        }
        for (variable, observations) in variables {
            for (statistic, k, part, value) in statistics(&observations, n) {
                let weight = if statistic == "mean" { observations.len() as f64 } else { 1.0 };
                let key = (variable.to_owned(), statistic, k, part);
                let (sum, weights) = self.totals.entry(key).or_default();
                *sum += weight * value;
                *weights += weight;
            }
        }
    }
}

/// A reward without the fields that no statistic reads, which may hold long texts.
fn numeric_fields(reward: &Reward) -> Reward {
    let is_read = |(name, value): &(&String, &Value)| {
        *name == VOTE || value.is_number() || value.is_boolean()
    };
    let fields = reward.fields.iter().filter(is_read);
    Reward {
        value: reward.value,
        fields: fields.map(|(name, value)| (name.clone(), value.clone())).collect(),
    }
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
        let extremes = [("best", extreme(&sorted, k)), ("worst", extreme(&reversed, k))];
        let has_votes = observations.iter().all(|(_, vote)| vote.is_some());
        let votes = has_votes.then(|| ("maj", majority(observations, k)));
        for (name, (average, deviation)) in extremes.into_iter().chain(votes) {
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
    let variance: f64 = weighted().map(|(chance, value)| chance * (value - average).powi(2)).sum();
    (average, variance.sqrt())
}

/// The mean and deviation of the value of the commonest answer among `k` draws with replacement.
/// A tie goes to the answer drawn first.
fn majority(observations: &[Observation], k: usize) -> (f64, f64) {
    if let [(value, _), others @ ..] = observations
        && others.iter().all(|(other, _)| other == value)
    {
        return (*value, 0.0);
    }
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
            let winner = drawn.rev().max_by_key(|&index| votes[answers[index]]);
            observations[winner.expect("k is at least 2")].0
        })
        .collect();
    let average = mean(winners.iter().copied()).unwrap_or_default();
    let variance = mean(winners.iter().map(|value| (value - average).powi(2)));
    (average, variance.unwrap_or_default().sqrt())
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
