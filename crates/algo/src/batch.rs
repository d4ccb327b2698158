//! What a training step takes in.

use std::collections::{BTreeMap, BTreeSet};

use ferl_protocol::{Role, TokenData};

/// One scored response.
#[derive(Debug, Clone, Default)]
pub struct Response {
    /// The sampler's log-probs, and the outputs of the forward passes that [`Needs`] names.
    pub tokens: TokenData,
    pub score: f64,
    /// Parts of the score, each with the index of the token that earned it. The rest of the score
    /// goes to the last token.
    pub early_rewards: Vec<(usize, f64)>,
    /// The numeric fields that the reward function returned beside the score.
    pub reward_fields: BTreeMap<String, f64>,
}

/// The responses to one prompt.
#[derive(Debug, Clone, Default)]
pub struct ResponseGroup {
    pub responses: Vec<Response>,
    /// The score of the prompt's greedy response.
    pub greedy_score: Option<f64>,
    /// The number of samples that were drawn for the prompt and are not among `responses`.
    pub left_out: usize,
}

/// Names `groups[group].responses[index]`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResponseId {
    pub group: usize,
    pub index: usize,
}

/// The work that an algorithm needs before its update, besides sampling and rewards.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Needs {
    /// The models that must run a forward pass over every response.
    pub passes: BTreeSet<Role>,
    /// Whether each prompt needs a scored greedy response.
    pub greedy_baseline: bool,
}

impl Needs {
    pub fn pass_of(&self, role: Role) -> bool {
        self.passes.contains(&role)
    }
}
