//! A response in the form that a step works on.

use ferl_base::{Error, Result};
use ferl_protocol::TokenData;

use crate::batch::{Needs, Response, ResponseGroup, ResponseId};
use crate::statistics::count_unmasked;

/// One row of a step's batch. Each stage of the step adds columns to its `tokens`.
#[derive(Debug, Clone, Default)]
pub(crate) struct Row {
    pub id: ResponseId,
    pub tokens: TokenData,
    /// The number of unmasked tokens before rejection sampling, which the denominators count.
    pub sampled: usize,
    pub score: f64,
    /// The score less any KL penalty: the sum of the tokens' rewards.
    pub reward: f64,
    /// The reward fields that the estimator reads, in its order.
    pub fields: Vec<f64>,
    pub greedy_score: f64,
    /// Whether all the other samples of its group were left out.
    pub is_sole_survivor: bool,
    /// Whether it holds later turns of the episode of the row before it.
    pub continues_episode: bool,
}

impl Row {
    /// The rows of `groups`, in order, checked against what the algorithm asked for.
    pub fn read(groups: &[ResponseGroup], needs: &Needs, fields: &[String]) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for (number, group) in groups.iter().enumerate() {
            let episodes = group.responses.iter().filter(|it| !it.continues_episode).count();
            for (index, response) in group.responses.iter().enumerate() {
                let missing = |what: &str| {
                    let subject = format!("response {index} of group {number}");
                    Error::internal(subject, format!("has no {what}"))
                };
                if !response.score.is_finite() {
                    return Err(missing("finite score"));
                }
                if needs.greedy_baseline && group.greedy_score.is_none() {
                    return Err(missing("greedy score"));
                }
                rows.push(Row {
                    id: ResponseId { group: number, index },
                    tokens: read_tokens(response, needs)
                        .map_err(|column| missing(&format!("`{column}` for each of its tokens")))?,
                    sampled: count_unmasked(&response.tokens.mask),
                    score: response.score,
                    reward: response.score,
                    fields: read_fields(response, fields)?,
                    greedy_score: group.greedy_score.unwrap_or(0.0),
                    is_sole_survivor: episodes == 1 && group.left_out > 0,
                    continues_episode: response.continues_episode,
                });
            }
        }
        Ok(rows)
    }

    /// A token's position in its episode. Without that column the tokens are consecutive.
    pub fn position(&self, token: usize) -> usize {
        self.tokens.positions.get(token).copied().unwrap_or(token)
    }

    /// The number of tokens to train on.
    pub fn length(&self) -> usize {
        count_unmasked(&self.tokens.mask)
    }
}

/// The rows of each group.
pub(crate) fn groups(rows: &[Row]) -> impl Iterator<Item = &[Row]> {
    rows.chunk_by(|a, b| a.id.group == b.id.group)
}

/// Moves the reward of each masked token to the last trained token before it in its episode.
///
/// Estimators that work token by token skip masked ones, and would lose the score of an episode
/// that ends in a tool's output or whose last token was rejected.
pub(crate) fn credit_masked_rewards(rows: &mut [Row]) {
    let mut last_trained: Option<&mut f64> = None;
    for Row { tokens, continues_episode, .. } in rows {
        last_trained = last_trained.filter(|_| *continues_episode);
        for (reward, &is_trained) in tokens.rewards.iter_mut().zip(&tokens.mask) {
            if is_trained {
                last_trained = Some(reward);
            } else if let Some(earlier) = &mut last_trained {
                **earlier += std::mem::take(reward);
            }
        }
    }
}

/// The response's columns and its tokens' rewards, or the name of a column or pass that it lacks.
fn read_tokens(response: &Response, needs: &Needs) -> Result<TokenData, &'static str> {
    let (mut tokens, length) = (response.tokens.clone(), response.tokens.mask.len());
    let unscored = needs.passes.iter().find(|&&role| tokens.outputs_of(role).len() != length);
    let unsampled = (tokens.rollout_log_probs.len() != length).then_some("rollout_log_probs");
    if let Some(name) =
        tokens.misaligned_column().or(unsampled).or(unscored.map(|role| role.name()))
    {
        return Err(name);
    }
    tokens.zero_masked();
    tokens.rewards = vec![0.0; length];
    if let Some(last) = tokens.rewards.last_mut() {
        *last = response.score;
    }
    for &(token, reward) in &response.early_rewards {
        tokens.rewards[token] += reward;
        tokens.rewards[length - 1] -= reward;
    }
    Ok(tokens)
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
