//! The one record of per-token data, from the sampler's log-probs to the loss's gradient.

use serde::{Deserialize, Serialize};

use crate::Role;

/// Declares [`TokenData`] from the type of one token's entry in each column, and with it the
/// methods that treat all columns alike.
macro_rules! columns {
    ($($(#[$doc:meta])* $column:ident: $entry:ty,)*) => {
        /// What is known of each token of one response. A column is either as long as `mask`, or
        /// empty because no stage has filled it.
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        pub struct TokenData {
            /// True for the tokens to train on; false for tool output, template text and tokens
            /// that rejection sampling dropped. No result depends on a masked token's log-probs.
            pub mask: Vec<bool>,
            $($(#[$doc])* pub $column: Vec<$entry>,)*
        }

        impl TokenData {
            /// Appends masked tokens until there are `length` in all.
            pub fn pad_to(&mut self, length: usize) {
                self.mask.resize(length, false);
                $(if !self.$column.is_empty() {
                    self.$column.resize(length, Default::default());
                })*
            }

            /// Appends the tokens of `source` at `indices`. A column that only one of the two
            /// records has is filled out with zeros.
            pub fn extend_from(&mut self, source: &Self, indices: impl Iterator<Item = usize> + Clone) {
                $(if !source.$column.is_empty() {
                    self.$column.resize(self.mask.len(), Default::default());
                    self.$column.extend(indices.clone().map(|at| source.$column[at].to_owned()));
                })*
                self.mask.extend(indices.map(|at| source.mask[at]));
                self.pad_to(self.mask.len());
            }

            /// Zeroes the entries of masked tokens, which may hold anything, NaN included.
            pub fn zero_masked(&mut self) {
                $(for (entry, _) in self.$column.iter_mut().zip(&self.mask).filter(|(_, kept)| !**kept) {
                    *entry = Default::default();
                })*
            }

            /// The name of a column that is neither empty nor as long as `mask`.
            pub fn misaligned_column(&self) -> Option<&'static str> {
                let mut lengths = [$((stringify!($column), self.$column.len())),*].into_iter();
                lengths.find(|&(_, length)| length != 0 && length != self.mask.len()).map(|(name, _)| name)
            }
        }
    };
}

columns! {
    /// The token's position in its episode, counting the tokens that the record leaves out.
    positions: usize,
    /// Whether the token is the last of one of the model's turns.
    turn_ends: bool,
    /// The sampler's log-prob. NaN for a token that a custom agent loop masked in but did not
    /// sample, until the actor has scored it.
    rollout_log_probs: f64,
    /// The weights that sampled the token. Version v is the weights after step v.
    weight_versions: u64,
    /// The actor's log-prob before the update.
    old_log_probs: f64,
    /// The actor's squared probabilities before the update, summed over the vocabulary.
    sum_pi_squared: f64,
    /// The reference model's log-prob.
    ref_log_probs: f64,
    /// The critic's value before the update.
    values: f64,
    /// The token's part of the score, less any KL penalty.
    rewards: f64,
    /// The importance weight from the sampler to the old policy.
    rollout_is_weights: f64,
    advantages: f64,
    /// The critic's regression target.
    returns: f64,
    /// For [`Loss::Fixed`](crate::Loss::Fixed): the gradient with respect to the log-prob.
    log_prob_gradients: f32,
    /// For [`Loss::Fixed`](crate::Loss::Fixed): the gradient with respect to the entropy.
    entropy_gradients: f32,
}

impl TokenData {
    /// Tokens that were sampled with these log-probs.
    pub fn sampled(log_probs: &[f32]) -> Self {
        let rollout_log_probs = log_probs.iter().map(|&log_prob| log_prob.into()).collect();
        Self { mask: vec![true; log_probs.len()], rollout_log_probs, ..Self::default() }
    }

    /// The column that a forward pass of `role` before the update fills.
    pub fn outputs_of(&mut self, role: Role) -> &mut Vec<f64> {
        match role {
            Role::Actor => &mut self.old_log_probs,
            Role::Reference => &mut self.ref_log_probs,
            Role::Critic | Role::RewardModel => &mut self.values,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_stay_aligned_whichever_record_has_them() {
        let mut joined = TokenData::default();
        joined.pad_to(1);
        let scored = TokenData { values: vec![7.0, 8.0], ..TokenData::sampled(&[-1.0, -2.0]) };
        joined.extend_from(&scored, 1..2);
        joined.extend_from(&TokenData::sampled(&[-3.0]), 0..1);
        let expected = TokenData {
            mask: vec![false, true, true],
            rollout_log_probs: vec![0.0, -2.0, -3.0],
            values: vec![0.0, 8.0, 0.0],
            ..TokenData::default()
        };
        assert_eq!((&joined, joined.misaligned_column()), (&expected, None));
        joined.values.pop();
        assert_eq!(joined.misaligned_column(), Some("values"));
    }
}
