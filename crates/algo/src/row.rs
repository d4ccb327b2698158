//! A response in the form that a step works on.

use ferl_base::{Error, Result};

use crate::statistics::count_unmasked;
use crate::{Group, Needs, Response, ResponseId};

/// Per-token vectors are as long as `mask`, and empty where the algorithm does not need them.
#[derive(Debug, Clone, Default)]
pub(crate) struct Row {
    pub id: ResponseId,
    /// The tokens to train on, after rejection.
    pub mask: Vec<bool>,
    /// Their number before rejection, which is what the denominators count.
    pub sampled: usize,
    /// Each token's place in its episode, or nothing if they are consecutive.
    pub places: Vec<usize>,
    pub score: f64,
    /// The score less any KL penalty: the sum of `rewards`.
    pub reward: f64,
    pub rewards: Vec<f64>,
    /// The reward fields that the estimator reads, in its order.
    pub fields: Vec<f64>,
    pub greedy_score: f64,
    /// Whether all the other samples of its group were left out.
    pub is_sole_survivor: bool,
    pub rollout: Vec<f64>,
    pub old: Vec<f64>,
    pub reference: Vec<f64>,
    pub values: Vec<f64>,
    pub sum_pi_squared: Vec<f64>,
    /// Importance weights from the sampler to the old policy.
    pub weights: Vec<f64>,
}

impl Row {
    /// The rows of `groups`, in order, checked against what the algorithm asked for.
    pub fn read(groups: &[Group], needs: Needs, field_names: &[String]) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for (number, group) in groups.iter().enumerate() {
            for (index, response) in group.responses.iter().enumerate() {
                let id = ResponseId { group: number, index };
                let missing = |what| Error::internal(describe(id), format!("has no {what}"));
                // Zeroes masked positions, which may hold anything, so that no NaN spreads.
                let column = |needed: bool, values: Option<&Vec<f32>>, what| match values {
                    _ if !needed => Ok(Vec::new()),
                    Some(values) if values.len() == response.mask.len() => {
                        let pairs = values.iter().zip(&response.mask);
                        Ok(pairs.map(|(&x, &kept)| if kept { x.into() } else { 0.0 }).collect())
                    }
                    _ => Err(missing(format!("{what} for each of its tokens"))),
                };
                if !response.score.is_finite() {
                    return Err(missing("finite score".into()));
                }
                if needs.greedy_baseline && group.greedy_score.is_none() {
                    return Err(missing("greedy score".into()));
                }
                let mut rewards = vec![0.0; response.mask.len()];
                if let Some(last) = rewards.last_mut() {
                    *last = response.score;
                }
                for &(token, reward) in &response.early_rewards {
                    rewards[token] += reward;
                    rewards[response.mask.len() - 1] -= reward;
                }
                let Response { old_log_probs, ref_log_probs, values, sum_pi_squared, .. } =
                    response;
                rows.push(Row {
                    id,
                    mask: response.mask.clone(),
                    sampled: count_unmasked(&response.mask),
                    places: response.places.clone(),
                    score: response.score,
                    reward: response.score,
                    rewards,
                    fields: read_fields(response, field_names)?,
                    greedy_score: group.greedy_score.unwrap_or(0.0),
                    is_sole_survivor: group.responses.len() == 1 && group.left_out > 0,
                    rollout: column(true, Some(&response.rollout_log_probs), "sampler log-prob")?,
                    old: column(needs.old_log_probs, old_log_probs.as_ref(), "old log-prob")?,
                    reference: column(needs.reference, ref_log_probs.as_ref(), "ref log-prob")?,
                    values: column(needs.critic, values.as_ref(), "value")?,
                    sum_pi_squared: column(needs.sum_pi_squared, sum_pi_squared.as_ref(), "sum")?,
                    weights: Vec::new(),
                });
            }
        }
        Ok(rows)
    }

    /// Moves the reward of each masked token to the last trained token before it.
    ///
    /// Estimators that work token by token skip masked ones, and would lose the score of an
    /// episode that ends in a tool's output or whose last token was rejected.
    pub fn credit_masked_rewards(&mut self) {
        let mut last_trained = None;
        for position in 0..self.mask.len() {
            if self.mask[position] {
                last_trained = Some(position);
            } else if let Some(earlier) = last_trained {
                self.rewards[earlier] += std::mem::take(&mut self.rewards[position]);
            }
        }
    }

    pub fn place(&self, token: usize) -> usize {
        self.places.get(token).copied().unwrap_or(token)
    }

    /// The number of tokens to train on.
    pub fn length(&self) -> usize {
        count_unmasked(&self.mask)
    }
}

/// The rows of each group.
pub(crate) fn groups(rows: &[Row]) -> impl Iterator<Item = &[Row]> {
    rows.chunk_by(|a, b| a.id.group == b.id.group)
}

fn describe(id: ResponseId) -> String {
    format!("response {} of group {}", id.index, id.group)
}

fn read_fields(response: &Response, names: &[String]) -> Result<Vec<f64>> {
    let read = |name: &String| match response.reward_fields.get(name) {
        Some(value) if value.is_finite() => Ok(*value),
        found => {
            let known: Vec<&str> = response.reward_fields.keys().map(String::as_str).collect();
            let cause = match found {
                Some(value) => format!("the reward function gave {value} for `{name}`"),
                None => format!(
                    "the reward function gave no number for `{name}`; its numeric fields are [{}]",
                    known.join(", ")
                ),
            };
            Err(Error::new(
                "algorithm.gdpo_reward_keys",
                cause,
                format!(
                    "return a dict with `score` and a finite `{name}` for every response, or change the list"
                ),
            ))
        }
    };
    names.iter().map(read).collect()
}
