//! Rollout correction: measures, and makes up for, the gap between sampler and trainer.

mod gap;
mod rejection;
mod weights;

use ferl_base::Result;
use ferl_config::RolloutCorrectionSettings;
use ferl_protocol::{Tally, TokenData};

use self::rejection::Criterion;
use self::weights::Weighting;
use crate::statistics::{spread, unmasked};

pub(crate) struct Correction {
    pub weighting: Option<Weighting>,
    criteria: Vec<Criterion>,
}

/// One response's log-probs according to the trainer and to the sampler.
pub(crate) struct Comparison<'a> {
    pub mask: &'a [bool],
    pub trainer: &'a [f64],
    pub rollout: &'a [f64],
    pub weight_versions: &'a [u64],
}

/// A mask, and perhaps importance weights, for each response.
pub(crate) struct Corrected {
    /// False at rejected tokens too.
    pub masks: Vec<Vec<bool>>,
    pub weights: Option<Vec<Vec<f64>>>,
}

impl Correction {
    /// `settings` must have passed [`Self::checked`].
    pub fn new(settings: &RolloutCorrectionSettings) -> Self {
        Self { weighting: Weighting::new(settings), criteria: rejection::criteria(settings) }
    }

    pub fn checked(settings: &RolloutCorrectionSettings) -> Result<Self> {
        rejection::check(settings).map(|()| Self::new(settings))
    }

    pub fn rejects(&self) -> bool {
        !self.criteria.is_empty()
    }

    /// Whether it weighs or rejects tokens, besides measuring the gap.
    pub fn is_active(&self) -> bool {
        self.weighting.is_some() || self.rejects()
    }

    /// Whether one response's result reaches others: through the mean that divides the weights, or
    /// through the masks that advantages are estimated under.
    pub fn changes_whole_batch(&self) -> bool {
        self.rejects() || self.weighting.as_ref().is_some_and(|weighting| weighting.normalises)
    }

    /// `fresh_version` is that of [`ferl_protocol::ActorLoss`].
    pub fn apply(
        &self,
        rows: &[Comparison],
        fresh_version: Option<u64>,
        tally: &mut Tally,
    ) -> Corrected {
        for row in rows.iter().filter(|row| row.mask.contains(&true)) {
            gap::measure(row, tally);
            if let Some(version) = fresh_version {
                gap::measure_fresh(row, version, tally);
            }
        }
        let log_ratios: Vec<Vec<f64>> = rows.iter().map(Comparison::log_ratios).collect();
        let weights = self.weighting.as_ref().map(|weighting| {
            let mut weights = weighting.weigh(&log_ratios, tally).into_iter();
            rows.iter().map(|row| spread(&mut weights, row.mask)).collect()
        });
        let masks = (rows.iter().zip(&log_ratios))
            .map(|(row, log_ratios)| {
                let mut rejected = rejection::reject(&self.criteria, log_ratios, tally).into_iter();
                row.mask.iter().map(|&kept| kept && rejected.next() == Some(false)).collect()
            })
            .collect();
        Corrected { masks, weights }
    }
}

impl<'a> Comparison<'a> {
    pub fn new(row: &'a TokenData, trainer: &'a [f64]) -> Self {
        let TokenData { mask, rollout_log_probs: rollout, weight_versions, .. } = row;
        Self { mask, trainer, rollout, weight_versions }
    }

    /// The trainer's log-prob less the sampler's, at the unmasked tokens.
    fn log_ratios(&self) -> Vec<f64> {
        let pairs = unmasked(self.trainer, self.mask).zip(unmasked(self.rollout, self.mask));
        pairs.map(|(trainer, rollout)| trainer - rollout).collect()
    }
}

/// Keeps the exponential of a log-ratio finite.
fn bounded(log_ratio: f64) -> f64 {
    log_ratio.clamp(-20.0, 20.0)
}
