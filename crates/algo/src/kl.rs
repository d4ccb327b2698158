//! Estimates of the KL divergence from the reference model, and its penalty in the reward.

use ferl_base::{Error, Result};
use ferl_config::{KlControl, KlControlSettings, KlEstimator, KlKind, Settings};
use ferl_protocol::Tally;
use tch::Tensor;

use crate::jagged::{Jagged, numbers};
use crate::row::Row;
use crate::statistics::mean;

/// The adaptive controller acts on a relative error of at most this.
const MAX_ERROR: f64 = 0.2;

/// The estimate at each token, from the policy's log-prob less the reference's.
pub(crate) fn estimate(estimator: KlEstimator, log_ratio: &Tensor) -> Tensor {
    let k2 = || log_ratio.square() / 2.0;
    let value = match estimator.kind {
        KlKind::K1 => log_ratio.shallow_clone(),
        KlKind::Abs => log_ratio.abs(),
        KlKind::K2 => k2(),
        KlKind::K3 => {
            let inverse = (-log_ratio).clamp(-20.0, 20.0);
            (inverse.expm1() - inverse).clamp_max(10.0)
        }
    };
    if estimator.straight_through { k2() - k2().detach() + value.detach() } else { value }
}

/// Takes a multiple of the KL divergence off each token's reward.
pub(crate) struct KlPenalty {
    estimator: KlEstimator,
    control: KlControlSettings,
    pub coefficient: f64,
}

impl KlPenalty {
    pub fn new(settings: &Settings) -> Result<Self> {
        let control = settings.algorithm.kl_ctrl.clone();
        let responses = settings.data.train_batch_size.saturating_mul(settings.rollout.n);
        let least = (MAX_ERROR * responses as f64) as usize + 1;
        if control.r#type == KlControl::Adaptive && control.horizon < least {
            return Err(Error::new(
                "algorithm.kl_ctrl.horizon",
                format!(
                    "at {}, one step of {responses} responses would take the KL coefficient to 0 \
                     or below",
                    control.horizon
                ),
                format!("set it to at least {least}; it counts responses, not steps"),
            ));
        }
        Ok(Self { estimator: settings.algorithm.kl_penalty, coefficient: control.kl_coef, control })
    }

    pub fn is_adaptive(&self) -> bool {
        self.control.r#type == KlControl::Adaptive
    }

    /// Penalises the rows of one step, then adapts the coefficient for the next.
    pub fn apply(&mut self, rows: &mut [Row], tally: &mut Tally) {
        let tokens = Jagged::new(rows.iter().map(|row| &row.tokens));
        let old = tokens.column(|row| &row.old_log_probs);
        let reference = tokens.column(|row| &row.ref_log_probs);
        let divergences = estimate(self.estimator, &(old - reference));
        let sums = numbers(&tokens.row_sums(&divergences));
        let divergences = tokens.scatter(&divergences);

        let mut row_means = Vec::new();
        for ((row, divergences), sum) in rows.iter_mut().zip(divergences).zip(sums) {
            for (reward, divergence) in row.tokens.rewards.iter_mut().zip(divergences) {
                *reward -= self.coefficient * divergence;
            }
            row.reward -= self.coefficient * sum;
            if row.sampled > 0 {
                row_means.push(sum / row.sampled as f64);
            }
        }
        let observed = mean(&row_means);
        tally.set("actor/reward_kl_penalty", observed);
        tally.set("actor/reward_kl_penalty_coeff", self.coefficient);

        // The coefficient is saved, so one broken step must not spoil it for good.
        if self.is_adaptive() && observed.is_finite() {
            let error = (observed / self.control.target_kl - 1.0).clamp(-MAX_ERROR, MAX_ERROR);
            self.coefficient *= 1.0 + error * row_means.len() as f64 / self.control.horizon as f64;
        }
    }
}
