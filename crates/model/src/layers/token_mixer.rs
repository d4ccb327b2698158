use tch::Tensor;

use super::attention::{Attended, Attention};
use super::context::Context;
use super::delta_net::{DeltaNet, Scanned};
use crate::mixer::{Mixer, Packed};

/// The part of a decoder layer in which tokens see earlier ones.
#[derive(Debug)]
pub enum TokenMixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

/// What a token mixer saves for its backward pass.
pub enum Mixed {
    Attention(Attended),
    DeltaNet(Scanned),
}

impl From<Attention> for TokenMixer {
    fn from(attention: Attention) -> Self {
        Self::Attention(attention)
    }
}

impl From<DeltaNet> for TokenMixer {
    fn from(delta_net: DeltaNet) -> Self {
        Self::DeltaNet(delta_net)
    }
}

impl TokenMixer {
    /// The output [kept rows, D].
    pub fn forward(&self, context: Context, x: Tensor, mixer: &mut dyn Mixer) -> Tensor {
        match self {
            Self::Attention(layer) => {
                layer.forward(context, x, |id, qkv| (mixer.attend(id, qkv), ())).0
            }
            Self::DeltaNet(layer) => layer.forward(context, x, |id, x| (mixer.scan(id, x), ())).0,
        }
    }

    /// [`Self::forward`] for [`Self::backward`].
    pub fn forward_packed(&self, context: Context, x: Tensor, packed: &Packed) -> (Tensor, Mixed) {
        match self {
            Self::Attention(layer) => {
                let (y, attended) =
                    layer.forward(context, x, |id, qkv| packed.attend_saving(id, qkv));
                (y, Mixed::Attention(attended))
            }
            Self::DeltaNet(layer) => {
                let (y, scanned) = layer.forward(context, x, |_, x| packed.scan_saving(x));
                (y, Mixed::DeltaNet(scanned))
            }
        }
    }

    /// `x` recomputes the input, as late as possible.
    pub fn backward(
        &self,
        context: Context,
        d_y: &Tensor,
        saved: Mixed,
        packed: &Packed,
        x: impl FnOnce() -> Tensor,
    ) -> Tensor {
        match (self, saved) {
            (Self::Attention(layer), Mixed::Attention(saved)) => {
                layer.backward(context, d_y, saved, packed, x)
            }
            (Self::DeltaNet(layer), Mixed::DeltaNet(saved)) => {
                layer.backward(context, d_y, saved, packed, x)
            }
            _ => unreachable!("a layer is given what it saved"),
        }
    }
}
