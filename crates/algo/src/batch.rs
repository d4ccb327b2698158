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
    /// Whether it holds later turns of the episode of the response before it.
    pub continues_episode: bool,
}

impl Response {
    /// Cuts an episode into consecutive responses of these numbers of tokens. Each scores its own
    /// early rewards, and the last also the rest of the score.
    pub fn split(&self, lengths: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let (mut parts, mut start) = (Vec::<Self>::new(), 0);
        for length in lengths {
            let range = start..start + length;
            let mut tokens = TokenData::default();
            tokens.extend_from(&self.tokens, range.clone());
            let origin = tokens.positions.first().copied().unwrap_or(0);
            tokens.positions.iter_mut().for_each(|position| *position -= origin);
            let own = self.early_rewards.iter().filter(|(token, _)| range.contains(token));
            let early_rewards = Vec::from_iter(own.map(|&(token, reward)| (token - start, reward)));
            parts.push(Self {
                tokens,
                score: early_rewards.iter().map(|(_, reward)| reward).sum(),
                early_rewards,
                reward_fields: self.reward_fields.clone(),
                continues_episode: start > 0,
            });
            start += length;
        }
        let rest = self.score - self.early_rewards.iter().map(|(_, reward)| reward).sum::<f64>();
        parts.last_mut().into_iter().for_each(|last| last.score += rest);
        parts
    }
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
