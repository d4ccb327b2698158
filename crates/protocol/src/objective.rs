//! The description of a mini-batch's loss. The `algo` crate builds it and evaluates it.

use ferl_base::Stream;
use ferl_config::{ActorSettings, AlgorithmSettings, LossAggMode};
use serde::{Deserialize, Serialize};

/// The loss of one mini-batch, with the denominators of the whole of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Objective {
    pub loss: Loss,
    pub aggregation: Aggregation,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Loss {
    Actor(Box<ActorLoss>),
    Value {
        clip_range: f64,
    },
    Supervised,
    /// The driver has evaluated the loss, and each row holds its own gradient.
    Fixed {
        has_entropy: bool,
    },
}

/// A policy term, with the entropy bonus and the KL term that the settings ask for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ActorLoss {
    pub term: PolicyTerm,
    pub old_policy: OldPolicy,
    /// In a run whose tokens may be stale, the weight version of those that are not.
    pub fresh_version: Option<u64>,
    pub actor: ActorSettings,
    pub algorithm: AlgorithmSettings,
    /// The random stream of this mini-batch, for losses that draw.
    pub stream: Stream,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum PolicyTerm {
    /// The policy-gradient loss of this name.
    BuiltIn(String),
    /// The user's loss that the settings name. The driver alone holds the plug-in.
    Custom,
    Dpo,
}

/// Where the old log-probs come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OldPolicy {
    /// A forward pass before the update. The rollout correction has been applied already.
    Recomputed,
    /// The update's own forward pass, since it is the step's only one. The loss applies any
    /// importance weights itself.
    Current,
    /// The sampler, in bypass mode. The loss applies the rollout correction itself.
    Sampler,
}

/// How the losses of tokens add up. The counts are of the whole mini-batch, so the losses of its
/// micro-batches sum to its own.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Aggregation {
    pub mode: LossAggMode,
    pub scale_factor: f64,
    /// Unmasked tokens, before rejection sampling.
    pub tokens: usize,
    /// Responses that had an unmasked token before rejection sampling.
    pub responses: usize,
    /// Unmasked tokens, after rejection sampling.
    pub kept_tokens: usize,
}

impl Objective {
    pub fn needs_entropy(&self) -> bool {
        match &self.loss {
            Loss::Actor(loss) => loss.actor.entropy_coeff != 0.0,
            Loss::Fixed { has_entropy } => *has_entropy,
            Loss::Value { .. } | Loss::Supervised => false,
        }
    }
}
