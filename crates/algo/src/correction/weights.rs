//! Importance weights from the sampler to the trainer.

use ferl_config::{ImportanceLevel, RolloutCorrectionSettings, Threshold};
use ferl_protocol::Statistic::{Deviation, EffectiveShare, Max, Mean, Min};
use ferl_protocol::Tally;

use super::bounded;
use crate::statistics::mean;

pub(crate) struct Weighting {
    level: ImportanceLevel,
    threshold: Threshold,
    /// Whether the weights are divided by their mean, which ties each to all the others.
    pub normalises: bool,
}

impl Weighting {
    pub(super) fn new(settings: &RolloutCorrectionSettings) -> Option<Self> {
        Some(Self {
            level: settings.rollout_is?,
            threshold: settings.rollout_is_threshold?,
            normalises: settings.rollout_is_batch_normalize,
        })
    }

    /// The weights of all the responses' tokens, end to end.
    pub(super) fn weigh(&self, log_ratios: &[Vec<f64>], tally: &mut Tally) -> Vec<f64> {
        // A unit is what gets one weight: a token or a response.
        let units: Vec<&[f64]> = match self.level {
            ImportanceLevel::Token => log_ratios.iter().flat_map(|row| row.chunks(1)).collect(),
            ImportanceLevel::Sequence => {
                log_ratios.iter().map(Vec::as_slice).filter(|row| !row.is_empty()).collect()
            }
        };
        let ratios: Vec<f64> = units.iter().map(|unit| bounded(unit.iter().sum()).exp()).collect();
        let of_units: Vec<f64> = ratios.iter().map(|&ratio| self.truncate(ratio)).collect();
        let mut weights: Vec<f64> = (units.iter().zip(&of_units))
            .flat_map(|(unit, &weight)| std::iter::repeat_n(weight, unit.len()))
            .collect();
        self.report(&ratios, &weights, tally);

        if self.normalises {
            let factor = Some(mean(&of_units)).filter(|&mean| mean > 1e-8).unwrap_or(1.0);
            weights.iter_mut().for_each(|weight| *weight /= factor);
            tally.set("rollout_corr/rollout_is_batch_norm_factor", factor);
        }
        weights
    }

    fn truncate(&self, ratio: f64) -> f64 {
        match self.threshold {
            Threshold { lower: None, upper } => ratio.min(upper),
            Threshold { lower: Some(lower), upper } if (lower..=upper).contains(&ratio) => ratio,
            _ => 0.0,
        }
    }

    fn report(&self, ratios: &[f64], weights: &[f64], tally: &mut Tally) {
        let name = |suffix| format!("rollout_corr/rollout_is_{suffix}");
        for (suffix, statistic) in [
            ("mean", Mean),
            ("std", Deviation),
            ("max", Max),
            ("min", Min),
            ("eff_sample_size", EffectiveShare),
        ] {
            tally.add(name(suffix), statistic, weights.iter().copied());
        }
        let Threshold { lower, upper } = self.threshold;
        let lower = lower.unwrap_or(upper.recip());
        tally.add_share(name("ratio_fraction_high"), ratios.iter().map(|&ratio| ratio > upper));
        tally.add_share(name("ratio_fraction_low"), ratios.iter().map(|&ratio| ratio < lower));
    }
}
