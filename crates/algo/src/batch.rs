//! What a training step takes in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One scored response. Every per-token vector is as long as `mask`.
#[derive(Debug, Clone, Default)]
pub struct Response {
    /// True for tokens to train on; false for tool output and template text.
    pub mask: Vec<bool>,
    pub score: f64,
    /// Parts of the score, each after the token that earned it. The rest is the last token's.
    pub early_rewards: Vec<(usize, f64)>,
    /// Each token's place in its episode, if the others' tokens between them have been left out.
    pub places: Vec<usize>,
    /// The numeric fields that the reward function returned beside the score.
    pub reward_fields: BTreeMap<String, f64>,
    /// The sampler's.
    pub rollout_log_probs: Vec<f32>,
    /// The actor's before the update. This and the rest are read only where
    /// [`Needs`](crate::Needs) asks for them.
    pub old_log_probs: Option<Vec<f32>>,
    pub ref_log_probs: Option<Vec<f32>>,
    /// The critic's before the update.
    pub values: Option<Vec<f32>>,
    /// The actor's squared probabilities before the update, summed over the vocabulary.
    pub sum_pi_squared: Option<Vec<f32>>,
}

/// The responses to one prompt.
#[derive(Debug, Clone, Default)]
pub struct Group {
    pub responses: Vec<Response>,
    /// The score of the prompt's greedy response.
    pub greedy_score: Option<f64>,
    /// The samples that were drawn for the prompt and are not among `responses`.
    pub left_out: usize,
}

/// Names `groups[group].responses[index]`.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ResponseId {
    pub group: usize,
    pub index: usize,
}
