//! How far the trainer's log-probs are from the sampler's.

use ferl_protocol::Statistic::{Deviation, Max, Mean, Min};
use ferl_protocol::Tally;

use super::{Comparison, bounded};
use crate::statistics::{mean, unmasked};

/// Adds the metrics of one response, which must have an unmasked token.
pub(super) fn measure(row: &Comparison, tally: &mut Tally) {
    let trainer: Vec<f64> = unmasked(row.trainer, row.mask).collect();
    let rollout: Vec<f64> = unmasked(row.rollout, row.mask).collect();
    let log_ratios = row.log_ratios();
    let chi_squared = |log_ratio: f64| (2.0 * bounded(log_ratio)).exp_m1();

    let mut of_tokens = |name: &str, term: fn(f64) -> f64| {
        tally.add(name, Mean, log_ratios.iter().map(|&u| term(u)));
    };
    of_tokens("rollout_corr/kl", |u| -u);
    of_tokens("rollout_corr/k3_kl", k3);
    of_tokens("rollout_corr/chi2_token", chi_squared);

    let (training_log_ppl, rollout_log_ppl) = (-mean(&trainer), -mean(&rollout));
    let difference = training_log_ppl - rollout_log_ppl;
    let of_response = [
        ("chi2_seq", Mean, chi_squared(log_ratios.iter().sum())),
        ("training_ppl", Mean, training_log_ppl.exp()),
        ("training_log_ppl", Mean, training_log_ppl),
        ("rollout_ppl", Mean, rollout_log_ppl.exp()),
        ("rollout_log_ppl", Mean, rollout_log_ppl),
        ("ppl_ratio", Mean, difference.exp()),
        ("log_ppl_diff", Mean, difference),
        ("log_ppl_abs_diff", Mean, difference.abs()),
        ("log_ppl_diff_max", Max, difference),
        ("log_ppl_diff_min", Min, difference),
    ];
    for (name, statistic, value) in of_response {
        tally.add(format!("rollout_corr/{name}"), statistic, [value]);
    }

    for (suffix, statistic) in [("mean", Mean), ("max", Max), ("std", Deviation)] {
        let distances = trainer.iter().zip(&rollout).map(|(a, b)| (a.exp() - b.exp()).abs());
        tally.add(format!("training/rollout_probs_diff_{suffix}"), statistic, distances);
    }
}

/// Adds the gap at the tokens that the trainer's own weights sampled. Only there is it a fault.
pub(super) fn measure_fresh(row: &Comparison, version: u64, tally: &mut Tally) {
    let is_fresh = Vec::from_iter(unmasked(row.weight_versions, row.mask).map(|it| it == version));
    if is_fresh.contains(&true) {
        tally.add("rollout_corr/fresh_k3_kl", Mean, unmasked(&row.log_ratios(), &is_fresh).map(k3));
    }
    tally.add_share("rollout_corr/fresh_token_ratio", is_fresh);
}

fn k3(log_ratio: f64) -> f64 {
    log_ratio.exp_m1() - log_ratio
}
