//! Turns a model's outputs into the gradient of an [`Objective`], with libtorch's autograd on
//! small f64 tensors.

pub(crate) mod actor;
pub(crate) mod dpo;
mod micro_batch;
pub(crate) mod modes;
pub(crate) mod policy;
mod value;

use ferl_base::{Error, Result};
use ferl_protocol::Statistic::Sum;
use ferl_protocol::{Loss, Objective, Scores, Tally, TokenData};

use self::micro_batch::MicroBatch;
use crate::Plugins;
use crate::jagged::numbers;

#[derive(Debug, Clone)]
pub struct Evaluation {
    /// For each row, the gradient of the mini-batch's loss with respect to `values`, and to
    /// `entropy` if the objective reads it. It is 0 at masked tokens.
    pub gradients: Vec<Scores>,
    pub tally: Tally,
}

/// Evaluates any of a mini-batch's rows. A row's gradient does not depend on which others come
/// with it.
pub fn evaluate(
    objective: &Objective,
    rows: &[&TokenData],
    outputs: &[Scores],
) -> Result<Evaluation> {
    if couples_rows(objective) {
        return Err(Error::internal("the loss", "it couples rows, but was not linearised"));
    }
    differentiate(objective, rows, outputs, &Plugins::default())
}

/// The objective's metric names, with nothing observed. Merging it into a tally changes no figure.
pub fn empty_tally(objective: &Objective) -> Tally {
    let nothing = differentiate(objective, &[], &[], &Plugins::default());
    nothing.expect("only rows can be at fault").tally
}

/// Whether a row's gradient depends on the other rows of its mini-batch.
pub(crate) fn couples_rows(objective: &Objective) -> bool {
    matches!(&objective.loss, Loss::Actor(loss) if actor::couples_rows(loss))
}

/// Whether the row's gradient is 0 whatever the model outputs.
pub(crate) fn has_no_gradient(objective: &Objective, row: &TokenData) -> bool {
    match &objective.loss {
        _ if !row.mask.contains(&true) => true,
        Loss::Actor(loss) => actor::has_no_gradient(loss, row),
        Loss::Fixed { .. } => {
            row.log_prob_gradients.iter().chain(&row.entropy_gradients).all(|&slope| slope == 0.0)
        }
        Loss::Value { .. } | Loss::Supervised => false,
    }
}

/// Like [`evaluate`], but `rows` must be the whole mini-batch if the objective couples them.
pub(crate) fn differentiate(
    objective: &Objective,
    rows: &[&TokenData],
    outputs: &[Scores],
    plugins: &Plugins,
) -> Result<Evaluation> {
    tch::with_grad(|| {
        let (batch, mut tally) = (MicroBatch::new(objective, rows, outputs)?, Tally::default());
        let loss = match &objective.loss {
            Loss::Actor(loss) => actor::evaluate(loss, &batch, plugins, &mut tally)?,
            Loss::Value { clip_range } => value::evaluate(&batch, *clip_range, &mut tally),
            Loss::Supervised => {
                let loss = -batch.aggregate(&batch.outputs);
                tally.add("train/loss", Sum, numbers(&loss));
                loss
            }
            Loss::Fixed { .. } => {
                let gradients = rows.iter().map(|row| Scores {
                    values: row.log_prob_gradients.clone(),
                    entropy: row.entropy_gradients.clone(),
                    ..Scores::default()
                });
                return Ok(Evaluation { gradients: gradients.collect(), tally });
            }
        };
        loss.backward();
        Ok(Evaluation { gradients: batch.gradients(), tally })
    })
}
