//! The CPU's softmax of attention scores, and its gradient.

use tch::Tensor;

use crate::cpu::{Isa, MatMut, lanes, values};
use crate::types::Heads;

/// The softmax of the query heads that share one key/value head.
///
/// It works on padded scores of the last tokens of a context of `keys` tokens, with one row for
/// each token and each of those query heads.
#[derive(Clone, Copy)]
pub struct Softmax<'a> {
    isa: Isa,
    heads: Heads,
    /// One logit for each of the query heads.
    sinks: Option<&'a [f32]>,
    is_causal: bool,
}

impl<'a> Softmax<'a> {
    /// One for each key/value head. `sinks` is f32 [H].
    pub fn all(isa: Isa, heads: Heads, sinks: Option<&'a Tensor>) -> Vec<Self> {
        let sinks = |head| sinks.map(|all| &values::<f32>(all)[heads.group_columns(head, 1)]);
        let of_head = |head| Self { isa, heads, sinks: sinks(head), is_causal: true };
        (0..heads.key_value).map(of_head).collect()
    }

    /// Each token then sees all of the context.
    pub fn unmasked(self) -> Self {
        Self { is_causal: false, ..self }
    }

    /// Turns `scores` into weights.
    pub fn forward(self, scores: &mut MatMut, keys: usize) {
        let rows = scores.view().height();
        self.isa.run(
            #[inline(always)]
            || {
                for row in 0..rows {
                    self.cap(scores.row(row));
                    self.weigh(scores.row(row), row, rows, keys);
                }
            },
        );
    }

    /// Turns `scores` into weights, and the `gradient` of the weights into that of the scores.
    /// Adds the gradient of each query head's sink to `d_sinks`.
    pub fn backward(
        self,
        scores: &mut MatMut,
        gradient: &mut MatMut,
        keys: usize,
        d_sinks: &mut [f32],
    ) {
        let (rows, scale) = (scores.view().height(), self.heads.scale as f32);
        // The derivative of the cap at each score of a row.
        let mut slopes = vec![0.0; self.heads.soft_cap.map_or(0, |_| keys)];
        self.isa.run(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let (scores, gradient) = (scores.row(row), &mut gradient.row(row)[..keys]);
                    self.cap(scores);
                    for (slope, capped) in slopes.iter_mut().zip(&*scores) {
                        *slope = 1.0 - capped * capped;
                    }
                    let sink_weight = self.weigh(scores, row, rows, keys);
                    let mean = lanes::dot(gradient, &scores[..keys]);
                    for (gradient, weight) in gradient.iter_mut().zip(&*scores) {
                        *gradient = (*gradient - mean) * weight * scale;
                    }
                    for (gradient, slope) in gradient.iter_mut().zip(&slopes) {
                        *gradient *= slope;
                    }
                    d_sinks[row % d_sinks.len()] -= sink_weight * mean;
                }
            },
        );
    }

    /// Under a soft cap, replaces each score by its logit's share of the cap.
    #[inline(always)]
    fn cap(self, scores: &mut [f32]) {
        let Some(cap) = self.heads.soft_cap else { return };
        let factor = (self.heads.scale / cap) as f32;
        for score in scores {
            *score = lanes::tanh(*score * factor);
        }
    }

    /// Turns the [capped](Self::cap) `scores` of one of `rows` into weights, and returns the sink's.
    #[inline(always)]
    fn weigh(self, scores: &mut [f32], row: usize, rows: usize, keys: usize) -> f32 {
        let (heads, group) = (self.heads, self.heads.group());
        let position = keys - 1 - if self.is_causal { (rows - 1 - row) / group } else { 0 };
        let scale = heads.soft_cap.unwrap_or(heads.scale) as f32;
        let sink = self.sinks.map(|sinks| sinks[row % group]);
        lanes::softmax(scores, heads.first_seen(position)..position + 1, scale, sink)
    }
}
