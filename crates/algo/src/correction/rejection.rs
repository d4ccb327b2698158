//! Drops the tokens or responses on which sampler and trainer disagree too much.

use ferl_base::{Error, Result};
use ferl_config::RejectionCriterion::{self, *};
use ferl_config::{RolloutCorrectionSettings, Threshold};
use ferl_protocol::Tally;

use super::bounded;
use crate::statistics::mean;

#[derive(Clone, Copy)]
pub(super) struct Criterion {
    kind: RejectionCriterion,
    threshold: Threshold,
}

pub(super) fn criteria(settings: &RolloutCorrectionSettings) -> Vec<Criterion> {
    let pairs = settings.rollout_rs.iter().zip(settings.rollout_rs_threshold.iter().cycle());
    pairs.map(|(&kind, &threshold)| Criterion { kind, threshold }).collect()
}

pub(super) fn check(settings: &RolloutCorrectionSettings) -> Result<()> {
    let refuse = |cause: String, remedy| {
        Error::new("algorithm.rollout_correction.rollout_rs_threshold", cause, remedy)
    };
    let (kinds, thresholds) = (&settings.rollout_rs, &settings.rollout_rs_threshold);
    if !kinds.is_empty() && thresholds.len() != 1 && thresholds.len() != kinds.len() {
        return Err(refuse(
            format!("gives {} where `rollout_rs` names {}", thresholds.len(), kinds.len()),
            "give one threshold for all the criteria, or one for each",
        ));
    }
    criteria(settings).into_iter().try_for_each(|criterion @ Criterion { kind, threshold }| {
        match threshold.lower {
            Some(_) if !criterion.is_signed() => Err(refuse(
                format!("`{threshold}` has a lower bound, but `{kind}` takes only an upper one"),
                "give a single number",
            )),
            None if criterion.is_signed() && threshold.upper < 1.0 => Err(refuse(
                format!(
                    "`{threshold}` would reject everything: `{kind}` keeps ratios from 1/{threshold} \
                     to {threshold}"
                ),
                "give a number of 1 or more, or both bounds, as in `0.5_2.0`",
            )),
            _ => Ok(()),
        }
    })
}

/// Flags the tokens of one response that fail any criterion.
pub(super) fn reject(criteria: &[Criterion], log_ratios: &[f64], tally: &mut Tally) -> Vec<bool> {
    let mut rejected = vec![false; log_ratios.len()];
    if criteria.is_empty() || log_ratios.is_empty() {
        return rejected;
    }
    let mut report = |prefix: &str, flags: &[bool]| {
        tally.add_share(format!("{prefix}_masked_fraction"), flags.iter().copied());
        tally.add_share(format!("{prefix}_seq_masked_fraction"), [flags.contains(&true)]);
    };
    for criterion in criteria {
        let failures = criterion.failures(log_ratios);
        report(&format!("rollout_corr/rollout_rs_{}", criterion.kind), &failures);
        rejected.iter_mut().zip(failures).for_each(|(flag, failed)| *flag |= failed);
    }
    report("rollout_corr/rollout_rs", &rejected);
    rejected
}

impl Criterion {
    /// k1 is a log-ratio, bounded on both sides. The others are never negative.
    fn is_signed(&self) -> bool {
        matches!(self.kind, TokenK1 | SeqSumK1 | SeqMeanK1)
    }

    fn failures(&self, log_ratios: &[f64]) -> Vec<bool> {
        let divergence = |u: f64| match self.kind {
            // Sampler over trainer, the inverse of an importance weight, as in verl.
            TokenK1 | SeqSumK1 | SeqMeanK1 => -u,
            TokenK2 | SeqSumK2 | SeqMeanK2 | SeqMaxK2 => u * u / 2.0,
            TokenK3 | SeqSumK3 | SeqMeanK3 | SeqMaxK3 => u.exp_m1() - u,
        };
        let of_tokens: Vec<f64> = log_ratios.iter().map(|&u| divergence(bounded(u))).collect();
        let of_response = match self.kind {
            TokenK1 | TokenK2 | TokenK3 => None,
            SeqSumK1 | SeqSumK2 | SeqSumK3 => Some(of_tokens.iter().sum()),
            SeqMeanK1 | SeqMeanK2 | SeqMeanK3 => Some(mean(&of_tokens)),
            SeqMaxK2 | SeqMaxK3 => Some(of_tokens.iter().copied().fold(0.0, f64::max)),
        };
        let Threshold { lower, upper } = self.threshold;
        let allowed = match self.is_signed() {
            true => lower.unwrap_or(upper.recip()).ln()..=upper.ln(),
            false => f64::NEG_INFINITY..=upper,
        };
        of_tokens.iter().map(|&own| !allowed.contains(&of_response.unwrap_or(own))).collect()
    }
}
