//! Estimators that give a whole response one advantage, by comparing it with its group.
//!
//! With `rollout.n=1` there is nothing to compare with: the baseline is 0 and the deviation 1.

use super::{Estimate, Options, whiten};
use crate::row::{Row, groups};
use crate::statistics::{mean, variance, weighted_mean};

const EPSILON: f64 = 1e-6;

pub(super) fn grpo(rows: &[Row], options: &Options) -> Estimate {
    by_group(rows, |group| standardised(&rewards(group), options))
}

/// The baseline is the mean of the others.
pub(super) fn rloo(rows: &[Row], _: &Options) -> Estimate {
    by_group(rows, |group| {
        let size = group.len() as f64;
        scaled(centred(&rewards(group)), size / (size - 1.0).max(1.0))
    })
}

/// The baseline weighs each response by its length.
pub(super) fn opo(rows: &[Row], _: &Options) -> Estimate {
    by_group(rows, |group| {
        let baseline = match group {
            [_] => 0.0,
            _ => weighted_mean(group.iter().map(|row| (row.reward, row.length() as f64))),
        };
        group.iter().map(|row| row.reward - baseline).collect()
    })
}

/// Scaled up to make good the responses that earned nothing.
pub(super) fn gpg(rows: &[Row], _: &Options) -> Estimate {
    let rewarded = rows.iter().filter(|row| row.reward != 0.0).count();
    let factor = rows.len() as f64 / rewarded.max(1) as f64;
    by_group(rows, |group| scaled(centred(&rewards(group)), factor))
}

/// Only the best response learns, by its lead over the runner-up.
pub(super) fn pass_at_k(rows: &[Row], options: &Options) -> Estimate {
    by_group(rows, |group| {
        let rewards = rewards(group);
        let mut ranking: Vec<usize> = (0..group.len()).collect();
        ranking.sort_by(|&a, &b| rewards[b].total_cmp(&rewards[a]));
        let mut advantages = vec![0.0; group.len()];
        if let [best, second, ..] = ranking[..] {
            advantages[best] = (rewards[best] - rewards[second]) / divisor(&rewards, options);
        }
        advantages
    })
}

pub(super) fn reinforce_plus_plus_baseline(rows: &[Row], _: &Options) -> Estimate {
    let centred = by_group(rows, |group| centred(&rewards(group)));
    Estimate::of(whiten(&centred.advantages, rows))
}

/// Standardises each reward field by itself, so that none drowns the others.
pub(super) fn gdpo(rows: &[Row], options: &Options) -> Estimate {
    let combined = by_group(rows, |group| {
        let mut sums = vec![0.0; group.len()];
        for (field, weight) in options.field_weights.iter().enumerate() {
            // Each field bears the KL penalty, as the score does under grpo.
            let penalised = |row: &Row| row.fields[field] + (row.reward - row.score);
            let values: Vec<f64> = group.iter().map(penalised).collect();
            for (sum, advantage) in sums.iter_mut().zip(standardised(&values, options)) {
                *sum += weight * advantage;
            }
        }
        sums
    });
    Estimate::of(whiten(&combined.advantages, rows))
}

/// Gives every trained token the advantage that `rule` finds for its response.
fn by_group(rows: &[Row], rule: impl Fn(&[Row]) -> Vec<f64>) -> Estimate {
    let broadcast = |(row, advantage): (&Row, f64)| {
        row.tokens.mask.iter().map(|&kept| if kept { advantage } else { 0.0 }).collect()
    };
    Estimate::of(rows.iter().zip(groups(rows).flat_map(rule)).map(broadcast).collect())
}

fn rewards(group: &[Row]) -> Vec<f64> {
    group.iter().map(|row| row.reward).collect()
}

fn centred(values: &[f64]) -> Vec<f64> {
    let baseline = if values.len() > 1 { mean(values) } else { 0.0 };
    values.iter().map(|value| value - baseline).collect()
}

fn divisor(values: &[f64], options: &Options) -> f64 {
    match values {
        _ if !options.divide_by_deviation => 1.0,
        [_] => 1.0 + EPSILON,
        _ => variance(values).sqrt() + EPSILON,
    }
}

fn standardised(values: &[f64], options: &Options) -> Vec<f64> {
    scaled(centred(values), divisor(values, options).recip())
}

fn scaled(values: Vec<f64>, factor: f64) -> Vec<f64> {
    values.into_iter().map(|value| value * factor).collect()
}
