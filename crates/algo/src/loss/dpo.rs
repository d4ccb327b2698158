//! Online DPO: prefers the better of two responses to one prompt.

use ferl_config::DpoLossType;
use ferl_protocol::Statistic::{Mean, Sum};
use ferl_protocol::{ActorLoss, Tally};
use tch::{Kind, Tensor};

use super::micro_batch::MicroBatch;
use crate::jagged::numbers;
use crate::row::Row;

pub(crate) const DPO: &str = "dpo";

/// Pairs off neighbours in a group, as `[chosen, rejected]`. A tie states no preference and is
/// left out, like a response that has no tokens or no partner.
pub(crate) fn pairs(group: &[Row]) -> Vec<[&Row; 2]> {
    let candidates: Vec<&Row> = group.iter().filter(|row| row.sampled > 0).collect();
    let (neighbours, _) = candidates.as_chunks();
    neighbours
        .iter()
        .filter(|[a, b]| a.reward != b.reward)
        .map(|&[a, b]| if a.reward > b.reward { [a, b] } else { [b, a] })
        .collect()
}

/// The mean over pairs. `batch` is the whole mini-batch, each chosen row before its rejected one.
pub(super) fn evaluate(loss: &ActorLoss, batch: &MicroBatch, tally: &mut Tally) -> Tensor {
    let (beta, label_smoothing) = (loss.actor.dpo_beta, loss.algorithm.dpo_label_smoothing);
    // [2, pairs]: the log-probs of whole responses.
    let pairs = batch.tokens.rows.len() as i64 / 2;
    let by_pair = |tokens: &Tensor| batch.tokens.row_sums(tokens).view([pairs, 2]).tr();
    let policy = by_pair(&batch.outputs);
    let reference = by_pair(&batch.tokens.column(|row| &row.ref_log_probs));
    let gain = &policy - &reference;
    let margin = gain.get(0) - gain.get(1);
    let logits = &margin * beta;

    let losses = match loss.algorithm.dpo_loss_type {
        DpoLossType::Sigmoid => {
            logits.log_sigmoid() * (label_smoothing - 1.0)
                - (-&logits).log_sigmoid() * label_smoothing
        }
        DpoLossType::Ipo => (&margin - 0.5 / beta).square(),
    };

    for (side, name) in [(0, "chosen"), (1, "rejected")] {
        let reward = gain.get(side) * beta;
        tally.add(format!("actor/policy_{name}_logps"), Mean, numbers(&policy.get(side)));
        tally.add(format!("actor/reference_{name}_logps"), Mean, numbers(&reference.get(side)));
        tally.add(format!("actor/rewards_{name}"), Mean, numbers(&reward));
    }
    tally.add("actor/dpo_loss", Mean, numbers(&losses));
    tally.add("actor/dpo_logits", Mean, numbers(&margin));
    tally.add("actor/dpo_pairs", Sum, [pairs as f64]);
    tally.add("actor/rewards_margins", Mean, numbers(&logits));
    tally.add("actor/rewards_accuracies", Mean, numbers(&margin.gt(0.0)));
    losses.sum(Kind::Double) / pairs.max(1) as f64
}
