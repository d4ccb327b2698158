//! The critic's loss.

use ferl_protocol::Statistic::{Mean, Sum};
use ferl_protocol::Tally;
use tch::Tensor;

use super::micro_batch::MicroBatch;
use crate::jagged::numbers;

/// The critic's squared error. Moving further than `clip_range` from the old value gains nothing.
pub(super) fn evaluate(batch: &MicroBatch, clip_range: f64, tally: &mut Tally) -> Tensor {
    let old = batch.tokens.column(|row| &row.values);
    let returns = batch.tokens.column(|row| &row.returns);
    let bounded = batch.outputs.minimum(&(&old + clip_range)).maximum(&(&old - clip_range));
    let error = (&batch.outputs - &returns).square();
    let clipped_error = (bounded - &returns).square();
    let loss = batch.aggregate(&error.maximum(&clipped_error)) / 2.0;
    tally.add("critic/vf_loss", Sum, numbers(&loss));
    tally.add("critic/vf_clipfrac", Mean, numbers(&clipped_error.gt_tensor(&error)));
    tally.add("critic/vpred_mean", Mean, numbers(&batch.outputs));
    loss
}
