//! Where a vision tower's output enters the residual stream. Every tensor-parallel worker has the
//! whole stream, and so gets the whole gradient of the features.

use tch::{Kind, Tensor};

use crate::input::Visual;

impl Visual {
    /// The number of layers to whose output features are added, in a stream of this `width`.
    pub(crate) fn added_levels(&self, width: usize) -> usize {
        self.features.size()[1] as usize / width - 1
    }

    /// Overwrites the placeholders' embeddings in `x` [T, D].
    pub(crate) fn replace_embeddings(&self, x: &mut Tensor) {
        let features = level(&self.features, 0, x).expect("the first level");
        let _ = x.index_copy_(0, &self.rows, &features.to_kind(x.kind()));
    }

    /// Returns what is left of `d_x` [T, D] for the embeddings.
    pub(crate) fn replace_embeddings_backward(&self, d_x: &Tensor) -> Tensor {
        self.add_gradient(0, d_x);
        d_x.index_fill(0, &self.rows, 0.0)
    }

    /// Adds to `x` [T, D], the output of a `layer`, if the features have a level for it.
    pub(crate) fn add_after(&self, layer: usize, x: &mut Tensor) {
        if let Some(features) = level(&self.features, layer + 1, x) {
            let _ = x.index_add_(0, &self.rows, &features.to_kind(x.kind()));
        }
    }

    pub(crate) fn add_after_backward(&self, layer: usize, d_x: &Tensor) {
        self.add_gradient(layer + 1, d_x);
    }

    fn add_gradient(&self, index: usize, d_x: &Tensor) {
        if let Some(mut gradient) = self.gradient.as_ref().and_then(|all| level(all, index, d_x)) {
            gradient += d_x.index_select(0, &self.rows).to_kind(Kind::Float);
        }
    }
}

/// One level [N, D] of `all` [N, L D], if there are that many. `stream` gives D.
fn level(all: &Tensor, index: usize, stream: &Tensor) -> Option<Tensor> {
    let width = stream.size()[1];
    let start = index as i64 * width;
    (start < all.size()[1]).then(|| all.narrow(1, start, width))
}
