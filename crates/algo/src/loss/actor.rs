//! The actor's whole loss: a policy or preference term, the entropy bonus and the KL term.

use ferl_base::Result;
use ferl_protocol::Statistic::Sum;
use ferl_protocol::{ActorLoss, OldPolicy, PolicyTerm, Tally, TokenData};
use tch::Tensor;

use super::micro_batch::MicroBatch;
use super::modes::{PolicyInputs, mode_of};
use super::{dpo, policy};
use crate::correction::{Comparison, Corrected, Correction};
use crate::jagged::{Jagged, numbers};
use crate::statistics::unmasked;
use crate::{Plugins, kl};

pub(crate) fn correction(loss: &ActorLoss) -> Correction {
    Correction::new(&loss.algorithm.rollout_correction)
}

/// Whether importance weights multiply the loss. In bypass mode a loss's own ratio is to the
/// sampler, and weights would apply that ratio twice.
pub(crate) fn takes_weights(loss: &ActorLoss) -> bool {
    let lacks_ratio = mode_of(loss).is_some_and(|mode| !mode.has_ratio);
    correction(loss).weighting.is_some() && (loss.old_policy != OldPolicy::Sampler || lacks_ratio)
}

pub(super) fn couples_rows(loss: &ActorLoss) -> bool {
    let normalises = loss.old_policy == OldPolicy::Sampler
        && correction(loss).weighting.is_some_and(|weighting| weighting.normalises);
    normalises || mode_of(loss).is_none_or(|mode| mode.couples_rows)
}

pub(super) fn has_no_gradient(loss: &ActorLoss, row: &TokenData) -> bool {
    let is_on_policy = loss.old_policy == OldPolicy::Current;
    mode_of(loss).is_some_and(|mode| mode.flat_at_zero || is_on_policy && mode.flat_on_policy)
        && !couples_rows(loss)
        && loss.actor.entropy_coeff == 0.0
        && !loss.actor.use_kl_loss
        && row.advantages.iter().all(|&advantage| advantage == 0.0)
}

/// A scalar that has the gradient of the micro-batch's share of the loss.
pub(super) fn evaluate(
    loss: &ActorLoss,
    batch: &MicroBatch,
    plugins: &Plugins,
    tally: &mut Tally,
) -> Result<Tensor> {
    let (actor, corrected) = (&loss.actor, correct(loss, batch, tally));
    let mut total = if loss.term == PolicyTerm::Dpo {
        dpo::evaluate(loss, batch, tally)
    } else {
        let aggregation = &batch.objective.aggregation;
        let rejects_here = loss.old_policy == OldPolicy::Sampler && correction(loss).rejects();
        let all_tokens = (!rejects_here).then_some(aggregation.kept_tokens);
        let inputs = policy_inputs(loss, batch, &corrected);
        policy::evaluate(loss, &inputs, aggregation, all_tokens, plugins, tally)?
    };
    if actor.entropy_coeff != 0.0 {
        let entropy = batch.aggregate(&batch.entropy);
        tally.add("actor/entropy_loss", Sum, numbers(&entropy));
        total -= entropy * actor.entropy_coeff;
    }
    if actor.use_kl_loss {
        let log_ratio = &batch.outputs - batch.tokens.column(|row| &row.ref_log_probs);
        let divergence = batch.aggregate(&kl::estimate(actor.kl_loss_type, &log_ratio));
        tally.add("actor/kl_loss", Sum, numbers(&divergence));
        tally.set("actor/kl_coef", actor.kl_loss_coef);
        total += divergence * actor.kl_loss_coef;
    }
    Ok(total)
}

/// The masks and weights of the rollout correction. Unless the old log-probs were recomputed, the
/// trainer's log-probs first exist here, so the correction is measured and applied here.
fn correct(loss: &ActorLoss, batch: &MicroBatch, tally: &mut Tally) -> Corrected {
    let rows = batch.tokens.rows.iter();
    if loss.old_policy == OldPolicy::Recomputed {
        return Corrected {
            masks: rows.clone().map(|row| row.mask.clone()).collect(),
            weights: Some(rows.map(|row| row.rollout_is_weights.clone()).collect()),
        };
    }
    let current = batch.tokens.scatter(&batch.outputs);
    let comparisons = rows.zip(&current).map(|(row, trainer)| Comparison::new(row, trainer));
    correction(loss).apply(&Vec::from_iter(comparisons), loss.fresh_version, tally)
}

/// The micro-batch's tokens that survive rejection sampling.
fn policy_inputs<'a>(
    loss: &ActorLoss,
    batch: &MicroBatch<'a>,
    corrected: &'a Corrected,
) -> PolicyInputs<'a> {
    let survivors: Vec<bool> = (corrected.masks.iter().zip(&batch.tokens.masks))
        .flat_map(|(after, before)| unmasked(after, before))
        .collect();
    let log_probs = batch.outputs.masked_select(&ferl_tensor::vector(&survivors, tch::Device::Cpu));
    let masks = corrected.masks.iter().map(Vec::as_slice).collect();
    let tokens = Jagged::with_masks(batch.tokens.rows.clone(), masks);
    let weights = corrected.weights.as_ref().filter(|_| takes_weights(loss));
    PolicyInputs {
        old: match loss.old_policy {
            OldPolicy::Recomputed => tokens.column(|row| &row.old_log_probs),
            OldPolicy::Current => log_probs.detach(),
            OldPolicy::Sampler => tokens.column(|row| &row.rollout_log_probs),
        },
        advantages: tokens.column(|row| &row.advantages),
        weights: weights.map(|weights| tokens.gather(weights)),
        stream: loss.stream,
        log_probs,
        tokens,
    }
}
