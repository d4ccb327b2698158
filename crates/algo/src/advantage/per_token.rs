//! Estimators that give each token its own advantage. Masked tokens take no time: nothing is
//! discounted across them.

use ferl_protocol::TokenData;

use super::{Estimate, Options, whiten};
use crate::row::{Row, groups};
use crate::statistics::spread;

pub(super) fn gae(rows: &[Row], options: &Options) -> Estimate {
    let mut advantages = Vec::new();
    let mut returns = Vec::new();
    for row in rows {
        let TokenData { mask, rewards, values, .. } = &row.tokens;
        let steps = trained(row).map(|t| (rewards[t], values[t]));
        let unwhitened =
            spread(&mut gae_steps(steps, options.gamma, options.lam).into_iter(), mask);
        returns.push(backwards(row, |t| unwhitened[t] + values[t]));
        advantages.push(unwhitened);
    }
    Estimate { advantages: whiten(&advantages, rows), returns }
}

/// The advantage of each of consecutive (reward, value) steps. The value after the last is 0.
pub(super) fn gae_steps(
    steps: impl DoubleEndedIterator<Item = (f64, f64)>,
    gamma: f64,
    lam: f64,
) -> Vec<f64> {
    let (mut next_value, mut advantage) = (0.0, 0.0);
    let mut advantages = Vec::from_iter(steps.rev().map(|(reward, value)| {
        let td_error = reward + gamma * next_value - value;
        advantage = td_error + gamma * lam * advantage;
        next_value = value;
        advantage
    }));
    advantages.reverse();
    advantages
}

pub(super) fn reinforce_plus_plus(rows: &[Row], options: &Options) -> Estimate {
    let returns = rewards_to_go(rows, options.gamma);
    Estimate { advantages: whiten(&returns, rows), returns }
}

/// The baseline is the score of the prompt's greedy response.
pub(super) fn remax(rows: &[Row], _: &Options) -> Estimate {
    let returns = rewards_to_go(rows, 1.0);
    let advantages = (rows.iter().zip(&returns))
        .map(|(row, returns)| backwards(row, |t| returns[t] - row.greedy_score))
        .collect();
    Estimate { advantages, returns }
}

/// Compares tokens at the same position.
pub(super) fn optimal_token_baseline(rows: &[Row], _: &Options) -> Estimate {
    token_baseline(rows, |position, _| position)
}

/// Compares tokens that have as many trained tokens before them.
pub(super) fn tir_optimal_token_baseline(rows: &[Row], _: &Options) -> Estimate {
    token_baseline(rows, |_, rank| rank)
}

/// The baseline of least variance: a mean of the group's returns, each weighted by the squared
/// norm of its gradient so far. `slot(position, rank)` says which tokens are compared.
fn token_baseline(rows: &[Row], slot: fn(usize, usize) -> usize) -> Estimate {
    #[derive(Clone, Default)]
    struct Slot {
        tokens: usize,
        weights: f64,
        weighted_returns: f64,
    }

    let mut estimate = Estimate::of(Vec::new());
    for group in groups(rows) {
        let returns = rewards_to_go(group, 1.0);
        let width = group
            .iter()
            .flat_map(|row| trained(row).map(|t| row.position(t) + 1))
            .max()
            .unwrap_or(0);
        let mut slots = vec![Slot::default(); width];
        for (row, returns) in group.iter().zip(&returns) {
            let TokenData { old_log_probs, sum_pi_squared, rollout_is_weights, .. } = &row.tokens;
            let mut weight = 0.0;
            for (rank, t) in trained(row).enumerate() {
                // Rounding can take this just below 0 where the model is certain.
                let squared_norm =
                    (1.0 - 2.0 * old_log_probs[t].exp() + sum_pi_squared[t]).max(0.0);
                weight += squared_norm * rollout_is_weights.get(t).map_or(1.0, |w| w * w);
                let slot = &mut slots[slot(row.position(t), rank)];
                slot.tokens += 1;
                slot.weights += weight;
                slot.weighted_returns += weight * returns[t];
            }
        }
        // Masked responses fill no slot, so they too can leave one with nothing to compare with.
        let is_cut_down =
            group.len() > 1 && group.iter().filter(|row| row.length() > 0).count() == 1;
        for (row, returns) in group.iter().zip(&returns) {
            let mut advantages = returns.clone();
            for (rank, t) in trained(row).enumerate() {
                let slot = &slots[slot(row.position(t), rank)];
                if is_cut_down {
                    advantages[t] = 0.0;
                } else if slot.tokens > 1 {
                    // A token alone in its slot would be its own baseline, and never learn.
                    advantages[t] -= slot.weighted_returns / (slot.weights + 1e-8);
                }
            }
            estimate.advantages.push(advantages);
        }
        estimate.returns.extend(returns);
    }
    estimate
}

fn rewards_to_go(rows: &[Row], gamma: f64) -> Vec<Vec<f64>> {
    let of_row = |row: &Row| {
        let mut sum = 0.0;
        backwards(row, |t| {
            sum = row.tokens.rewards[t] + gamma * sum;
            sum
        })
    };
    rows.iter().map(of_row).collect()
}

/// `value(t)` for each trained position, called from last to first, and 0 elsewhere.
fn backwards(row: &Row, mut value: impl FnMut(usize) -> f64) -> Vec<f64> {
    let mut values = vec![0.0; row.tokens.mask.len()];
    for t in trained(row).rev() {
        values[t] = value(t);
    }
    values
}

fn trained(row: &Row) -> impl DoubleEndedIterator<Item = usize> {
    (0..row.tokens.mask.len()).filter(|&t| row.tokens.mask[t])
}
