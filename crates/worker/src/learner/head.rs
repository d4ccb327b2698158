//! The head's forward and backward pass over a few rows, so that the full logits never exist.

use std::ops::Range;

use ferl_algo::evaluate;
use ferl_base::Result;
use ferl_kernels::TokenGradient;
use ferl_model::Model;
use ferl_protocol::{Output, Scores, Tally, TokenData, Update};
use tch::Tensor;

use super::context::Deal;
use super::pack::Pack;
use super::softmax::Softmax;
use crate::logits::Logits;

/// The head's forward pass over some outputs of a pack, with what its backward pass needs.
struct HeadPass {
    hidden: Tensor,
    /// The softmax of each chunk of logits. Empty for a scalar head.
    softmaxes: Vec<Softmax>,
    /// The logits of the last chunk. A run of one chunk therefore computes none twice.
    last_logits: Option<Tensor>,
    scores: Scores,
}

fn chunks(model: &Model, rows: usize) -> impl DoubleEndedIterator<Item = Range<usize>> + use<> {
    let size = Logits::rows_at_once(model);
    (0..rows).step_by(size).map(move |start| start..rows.min(start + size))
}

fn rows_of(tensor: &Tensor, rows: &Range<usize>) -> Tensor {
    tensor.narrow(0, rows.start as i64, rows.len() as i64)
}

impl HeadPass {
    fn forward(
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
    fn backward(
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

/// The scores of all the pack's outputs, from this worker's final `hidden` states.
pub fn score_head(
    model: &Model,
    logits: &mut Logits,
    pack: &Pack,
    hidden: &Tensor,
    temperature: f32,
) -> Scores {
    let deal = Deal::new(model, pack);
    let head = HeadPass::forward(model, logits, deal.to_head(hidden), &deal.targets, temperature);
    deal.gather(&(0..pack.targets.len()), head.scores)
}

/// Evaluates the loss on this worker's final `hidden` states, and returns their gradient. Every
/// context worker evaluates the whole loss, so each has the whole `tally`.
pub fn learn_head(
    model: &mut Model,
    logits: &mut Logits,
    pack: &Pack,
    hidden: &Tensor,
    mut targets: &[&TokenData],
    Update { objective, temperature, .. }: &Update,
    tally: &mut Tally,
) -> Result<Tensor> {
    let deal = Deal::new(model, pack);
    let hidden = deal.to_head(hidden);
    let d_hidden = hidden.empty_like();
    for responses in runs(&pack.responses, deal.workers() * Logits::rows_at_once(model)) {
        let run = responses[0].start..responses[responses.len() - 1].end;
        let rows = deal.own(&run);
        let tokens = &deal.targets[rows.clone()];
        let mut head =
            HeadPass::forward(model, logits, rows_of(&hidden, &rows), tokens, *temperature);
        let scores = deal.gather(&run, std::mem::take(&mut head.scores));
        let targets = targets.split_off(..responses.len()).expect("a target for each response");
        let outputs =
            responses.iter().map(|own| scores.slice(own.start - run.start..own.end - run.start));
        let evaluation = evaluate(objective, targets, &Vec::from_iter(outputs))?;
        tally.merge(evaluation.tally);
        let gradients = deal.select(run.start, by_token(&evaluation.gradients));
        head.backward(model, logits, &gradients, &rows_of(&d_hidden, &rows));
    }
    drop(hidden);
    Ok(deal.to_backbone(d_hidden))
}

/// Whole responses, since a loss may look at all of one, in runs that fit one chunk of logits on
/// each context worker.
fn runs(mut responses: &[Range<usize>], most_rows: usize) -> impl Iterator<Item = &[Range<usize>]> {
    std::iter::from_fn(move || {
        let start = responses.first()?.start;
        let count = responses.partition_point(|rows| rows.end - start <= most_rows);
        responses.split_off(..count.max(1))
    })
}

fn by_token(gradients: &[Scores]) -> impl Iterator<Item = TokenGradient> {
    gradients.iter().flat_map(|gradient| {
        gradient.values.iter().enumerate().map(|(token, &log_prob)| TokenGradient {
            log_prob,
            entropy: gradient.entropy.get(token).copied().unwrap_or(0.0),
        })
    })
}
