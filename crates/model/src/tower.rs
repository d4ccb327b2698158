use std::fmt::Debug;
use std::rc::Rc;

use ferl_media::Item;
use ferl_params::Params;
use tch::Tensor;

use crate::backbone::Tape;

/// A vision tower and its projector. Like a backbone, it holds only the ids of its parameters.
///
/// Its output is [N, L * D], with a row for each visual token of each item in turn. The first D
/// columns take the place of the token's embedding. Any further D are added to the output of one
/// layer each, from the first on, as in Qwen3-VL's DeepStack.
///
/// It enters no collective, so each replica calls it as often as its own rows need.
pub trait Tower: Debug {
    fn forward(&self, params: &Params, items: &[&Item]) -> Tensor;

    /// [`Self::forward`] and its backward pass, which must run after a backbone's and before
    /// [`Params::end_backward`].
    fn forward_with_tape(
        self: Rc<Self>,
        params: &Params,
        items: &[&Item],
        recompute: bool,
    ) -> (Tensor, Tape<'static>);
}
