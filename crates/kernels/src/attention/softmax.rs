//! The CPU's softmax of attention scores, and its gradient.

use crate::cpu::{Isa, Mat, MatMut, lanes};
use crate::types::Heads;

/// Takes the causal softmax of padded `scores` in place. The rows are those of the last tokens of a
/// context of `keys` tokens, with one row for each query head of a group.
pub fn causal_softmax(isa: Isa, scores: &mut MatMut, keys: usize, heads: Heads) {
    let (rows, group, scale) = (scores.view().height(), heads.group(), heads.scale() as f32);
    isa.run(
        #[inline(always)]
        || {
            for row in 0..rows {
                lanes::softmax(scores.row(row), keys - (rows - 1 - row) / group, scale);
            }
        },
    );
}

/// Turns the gradient of the weights into that of the unscaled scores.
pub fn softmax_backward(isa: Isa, gradient: &mut MatMut, weights: Mat, scale: f32) {
    isa.run(
        #[inline(always)]
        || {
            for row in 0..weights.height() {
                let (gradient, weights) = (gradient.row(row), weights.row(row));
                let mean = lanes::dot(gradient, weights);
                for (gradient, weight) in gradient.iter_mut().zip(weights) {
                    *gradient = (*gradient - mean) * weight * scale;
                }
            }
        },
    );
}
