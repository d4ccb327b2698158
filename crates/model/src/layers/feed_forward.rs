use ferl_params::Params;
use tch::Tensor;

use super::mlp::Mlp;

/// The part of a decoder layer that treats each token alone.
#[derive(Debug)]
pub enum FeedForward {
    Mlp(Mlp),
}

/// What a feed-forward part has computed before its last projection.
pub enum Activated {
    Mlp(Tensor),
}

impl From<Mlp> for FeedForward {
    fn from(mlp: Mlp) -> Self {
        Self::Mlp(mlp)
    }
}

impl FeedForward {
    pub fn activate(&self, params: &Params, x: &Tensor) -> Activated {
        match self {
            Self::Mlp(mlp) => Activated::Mlp(mlp.activate(params, x)),
        }
    }

    pub fn output(&self, params: &Params, activated: &Activated) -> Tensor {
        match (self, activated) {
            (Self::Mlp(mlp), Activated::Mlp(gate_up)) => mlp.output(params, gate_up),
        }
    }

    /// `x` recomputes the input, as late as possible.
    pub fn backward(
        &self,
        params: &Params,
        d_y: &Tensor,
        activated: Activated,
        x: impl FnOnce() -> Tensor,
    ) -> Tensor {
        match (self, activated) {
            (Self::Mlp(mlp), Activated::Mlp(gate_up)) => mlp.backward(params, d_y, gate_up, x),
        }
    }
}
