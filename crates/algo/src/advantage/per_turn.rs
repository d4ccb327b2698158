//! VAGEN's estimators, in which a whole turn of the model is one step of GAE.

use super::per_token::gae_steps;
use super::{Estimate, Options, standardise, whiten};
use crate::row::Row;
use crate::turns::{Turn, episodes};

/// Every token gets its turn's advantage, whitened over turns, so that long turns weigh no more.
pub(super) fn turn_wise_gae(rows: &[Row], options: &Options) -> Estimate {
    let steps = over_turns(rows, options.high_level_gamma, options.lam, Turn::last, whole_reward);
    let whitened = standardise(&Vec::from_iter(steps.iter().map(|step| step.advantage)));
    Estimate { advantages: broadcast(rows, &steps, whitened), returns: returns(rows, &steps) }
}

/// GAE over turns gives each turn's last token its return. That is the last reward of a second
/// GAE, over the tokens of that turn alone.
pub(super) fn bi_level_gae(rows: &[Row], options: &Options) -> Estimate {
    let Options { gamma, high_level_gamma, lam, .. } = *options;
    let last_reward = |row: &Row, turn: &Turn| row.tokens.rewards[turn.last()];
    let (mut advantages, mut returns) = (zeros(rows), zeros(rows));
    for step in over_turns(rows, high_level_gamma, lam, Turn::last, last_reward) {
        let (Turn { row, tokens }, data) = (&step.turn, &rows[step.turn.row].tokens);
        let reward = |t| if t == step.valued { step.target } else { data.rewards[t] };
        let inner = gae_steps(tokens.iter().map(|&t| (reward(t), data.values[t])), gamma, lam);
        for (&t, advantage) in tokens.iter().zip(inner) {
            (advantages[*row][t], returns[*row][t]) = (advantage, advantage + data.values[t]);
        }
    }
    Estimate { advantages: whiten(&advantages, rows), returns }
}

/// A turn's value is the critic's before the model has written any of it.
pub(super) fn no_concat_gae(rows: &[Row], options: &Options) -> Estimate {
    no_concat(rows, options, Turn::first)
}

pub(super) fn no_concat_gae_last(rows: &[Row], options: &Options) -> Estimate {
    no_concat(rows, options, Turn::last)
}

fn no_concat(rows: &[Row], options: &Options, valued: fn(&Turn) -> usize) -> Estimate {
    let steps = over_turns(rows, options.gamma, options.lam, valued, whole_reward);
    let advantages = broadcast(rows, &steps, steps.iter().map(|step| step.advantage));
    Estimate { advantages: whiten(&advantages, rows), returns: returns(rows, &steps) }
}

/// One step of GAE over an episode's turns.
struct Step {
    turn: Turn,
    /// The token whose value stands for the turn.
    valued: usize,
    advantage: f64,
    /// The return: the advantage plus the value.
    target: f64,
}

fn over_turns(
    rows: &[Row],
    gamma: f64,
    lam: f64,
    valued: fn(&Turn) -> usize,
    reward: fn(&Row, &Turn) -> f64,
) -> Vec<Step> {
    let value = |turn: &Turn| rows[turn.row].tokens.values[valued(turn)];
    let of_episode = |turns: Vec<Turn>| {
        let steps = turns.iter().map(|turn| (reward(&rows[turn.row], turn), value(turn)));
        let advantages = gae_steps(steps, gamma, lam);
        turns.into_iter().zip(advantages).map(|(turn, advantage)| Step {
            valued: valued(&turn),
            advantage,
            target: advantage + value(&turn),
            turn,
        })
    };
    episodes(rows).into_iter().flat_map(of_episode).collect()
}

/// The rewards of all of a turn's tokens, so that a KL penalty counts.
fn whole_reward(row: &Row, turn: &Turn) -> f64 {
    turn.tokens.iter().map(|&t| row.tokens.rewards[t]).sum()
}

/// Gives all the tokens of each step's turn one of `values`.
fn broadcast(rows: &[Row], steps: &[Step], values: impl IntoIterator<Item = f64>) -> Vec<Vec<f64>> {
    let mut matrix = zeros(rows);
    for (Step { turn, .. }, value) in steps.iter().zip(values) {
        turn.tokens.iter().for_each(|&t| matrix[turn.row][t] = value);
    }
    matrix
}

/// Each turn's return at its valued token. The critic's mask leaves out all others.
fn returns(rows: &[Row], steps: &[Step]) -> Vec<Vec<f64>> {
    let mut matrix = zeros(rows);
    steps.iter().for_each(|step| matrix[step.turn.row][step.valued] = step.target);
    matrix
}

fn zeros(rows: &[Row]) -> Vec<Vec<f64>> {
    rows.iter().map(|row| vec![0.0; row.tokens.mask.len()]).collect()
}
