//! The head's forward and backward pass over a few rows, so that the full logits never exist.

use std::ops::Range;

use ferl_kernels::TokenGradient;
use ferl_model::Model;
use ferl_protocol::{Output, Scores};
use tch::Tensor;

use super::softmax::Softmax;
use crate::logits::Logits;

/// The head's forward pass over consecutive outputs of a pack, with what its backward pass needs.
pub struct HeadPass {
    hidden: Tensor,
    /// The softmax of each chunk of logits. Empty for a scalar head.
    softmaxes: Vec<Softmax>,
    /// The logits of the last chunk. A run of one chunk therefore computes none twice.
    last_logits: Option<Tensor>,
    pub scores: Scores,
}

fn chunks(model: &Model, rows: usize) -> impl DoubleEndedIterator<Item = Range<usize>> + use<> {
    let size = Logits::rows_at_once(model);
    (0..rows).step_by(size).map(move |start| start..rows.min(start + size))
}

pub fn rows_of(tensor: &Tensor, rows: &Range<usize>) -> Tensor {
    tensor.narrow(0, rows.start as i64, rows.len() as i64)
}

impl HeadPass {
    pub fn forward(
        model: &Model,
        buffer: &mut Logits,
        hidden: Tensor,
        targets: &[u32],
        temperature: f32,
    ) -> Self {
        let (mut softmaxes, mut scores, mut last_logits) = (Vec::new(), Scores::default(), None);
        for rows in chunks(model, targets.len()) {
            let logits = last_logits.insert(buffer.of(model, &rows_of(&hidden, &rows)));
            if model.params.output == Output::Tokens {
                softmaxes.push(Softmax::new(model, logits, &targets[rows], temperature));
            } else {
                scores.values.extend(Vec::<f32>::try_from(logits.view(-1)).expect("f32 values"));
            }
        }
        softmaxes.iter().for_each(|softmax| softmax.append_to(&mut scores));
        Self { hidden, softmaxes, last_logits, scores }
    }

    /// Fills `d_hidden`. For a scalar head, a gradient's `log_prob` is that of the value.
    pub fn backward(
        mut self,
        model: &mut Model,
        buffer: &mut Logits,
        gradients: &[TokenGradient],
        d_hidden: &Tensor,
    ) {
        for rows in chunks(model, gradients.len()).rev() {
            let (hidden, gradients) = (rows_of(&self.hidden, &rows), &gradients[rows.clone()]);
            let logits = self.last_logits.take().unwrap_or_else(|| buffer.of(model, &hidden));
            let to_gradient = |logits: &mut Tensor| match self.softmaxes.pop() {
                Some(softmax) => softmax.backward(logits, gradients),
                None => {
                    let d_values = Vec::from_iter(gradients.iter().map(|it| it.log_prob));
                    logits.copy_(&ferl_tensor::vector(&d_values, logits.device()).unsqueeze(1));
                }
            };
            rows_of(d_hidden, &rows).copy_(&model.head_backward(logits, &hidden, to_gradient));
        }
    }
}
