use std::fmt::Debug;
use std::rc::Rc;

use ferl_params::Params;
use tch::Tensor;

use crate::input::DeviceInput;
use crate::mixer::{Mixer, Packed};

/// A network from token ids to the final norm. It holds no weights, only their ids in [`Params`].
///
/// Its `Debug` text must show every constant of its arithmetic, since that tells models apart.
pub trait Backbone: Debug {
    /// The final hidden states [outputs, D]. It calls `mixer` as the spec lists.
    fn forward(&self, params: &Params, input: &DeviceInput, mixer: &mut dyn Mixer) -> Tensor;

    /// [`Self::forward`] on packed sequences, and its backward pass. With `recompute`, the tape
    /// saves only each layer's input.
    fn forward_with_tape<'a>(
        self: Rc<Self>,
        params: &Params,
        input: DeviceInput,
        packed: Packed<'a>,
        recompute: bool,
    ) -> (Tensor, Tape<'a>);

    /// Whether [`Self::forward`] never waits for a GPU after its first call, so that decoding can
    /// be captured as a CUDA graph.
    fn can_be_captured(&self, _params: &Params) -> bool {
        true
    }
}

/// A backward pass with its saved tensors. Given the gradient of the final hidden states, it adds to
/// those of the parameters, each layer's within [`Params::backward_layer`].
pub type Tape<'a> = Box<dyn FnOnce(&mut Params, &Tensor) + 'a>;
