use ferl_params::Params;
use tch::Tensor;

use super::context::Context;
use super::mlp::Mlp;
use super::moe::{Moe, MoeActivations};

/// The part of a decoder layer that treats each token alone.
#[derive(Debug)]
pub enum FeedForward {
    Mlp(Mlp),
    Moe(Moe),
}

/// What a feed-forward part has computed before its last projection.
pub enum Activated {
    Mlp(Tensor),
    Moe(Box<MoeActivations>),
}

impl From<Mlp> for FeedForward {
    fn from(mlp: Mlp) -> Self {
        Self::Mlp(mlp)
    }
}

impl From<Moe> for FeedForward {
    fn from(moe: Moe) -> Self {
        Self::Moe(moe)
    }
}

impl FeedForward {
    pub fn activate(&self, context: Context, x: &Tensor) -> Activated {
        match self {
            Self::Mlp(mlp) => Activated::Mlp(mlp.activate(context.params, x)),
            Self::Moe(moe) => Activated::Moe(Box::new(moe.activate(context, x))),
        }
    }

    pub fn output(&self, params: &Params, activated: &Activated) -> Tensor {
        match (self, activated) {
            (Self::Mlp(mlp), Activated::Mlp(gate_up)) => mlp.output(params, gate_up),
            (Self::Moe(moe), Activated::Moe(activations)) => moe.output(params, activations),
            _ => unreachable!("the activations are another layer's"),
        }
    }

    /// `x` recomputes the input, as late as possible.
    pub fn backward(
        &self,
        context: Context,
        d_y: &Tensor,
        activated: Activated,
        x: impl FnOnce() -> Tensor,
    ) -> Tensor {
        match (self, activated) {
            (Self::Mlp(mlp), Activated::Mlp(gate_up)) => {
                mlp.backward(context.params, d_y, gate_up, x)
            }
            (Self::Moe(moe), Activated::Moe(activations)) => {
                moe.backward(context, d_y, *activations, x)
            }
            _ => unreachable!("the activations are another layer's"),
        }
    }
}
