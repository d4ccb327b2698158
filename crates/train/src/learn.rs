//! One optimiser step, as RL and SFT both take it.

use std::cell::RefCell;

use ferl_algo::{MiniBatch, ResponseId};
use ferl_base::{Error, Result};
use ferl_config::OptimSettings;
use ferl_protocol::{Optimiser, Role, Sequence, Update, Updated, Worker};

use crate::Reporter;
use crate::run::Run;

/// One gradient that is not finite may come from an odd batch. So many in a row come from the weights.
const MAX_SKIPPED_UPDATES: usize = 3;

/// The updates that were skipped since each model's last finite gradient.
#[derive(Default)]
pub(crate) struct SkippedUpdates(RefCell<Vec<Role>>);

impl SkippedUpdates {
    fn record(&self, role: Role, gradient_norm: f64) -> Result<()> {
        let mut skipped = self.0.borrow_mut();
        if gradient_norm.is_finite() {
            // A gradient of 0 shows nothing, since equal rewards get no backward pass.
            skipped.retain(|&other| other != role || gradient_norm == 0.0);
            return Ok(());
        }
        skipped.push(role);
        let name = role.name();
        if skipped.iter().filter(|&&other| other == role).count() >= MAX_SKIPPED_UPDATES {
            return Err(Error::new(
                format!("the {name}"),
                format!("its gradient was not finite in {MAX_SKIPPED_UPDATES} updates in a row"),
                "training has diverged: resume an earlier checkpoint with a lower learning rate",
            ));
        }
        Ok(())
    }
}

pub(crate) struct Learner {
    pub role: Role,
    pub temperature: f32,
    pub optimiser: Optimiser,
}

impl Learner {
    pub fn new(role: Role, optim: &OptimSettings, learning_rate: f64, temperature: f32) -> Self {
        let optimiser = Optimiser {
            learning_rate,
            betas: optim.betas.into(),
            weight_decay: optim.weight_decay,
            max_gradient_norm: optim.clip_grad,
        };
        Self { role, temperature, optimiser }
    }

    /// Says so if the mini-batch has nothing to learn from. It then gets no step, and no decay.
    pub fn skips(&self, batch: &MiniBatch, reporter: &dyn Reporter) -> bool {
        if batch.is_empty() {
            reporter.warn(&format!(
                "a mini-batch of the {} has no token to train on, so it was skipped",
                self.role.name()
            ));
        }
        batch.is_empty()
    }

    /// See [`Update::is_last`].
    pub fn update(
        &self,
        worker: &mut dyn Worker,
        batch: MiniBatch,
        sequence: impl Fn(ResponseId) -> Sequence,
        is_last: bool,
        run: &Run,
    ) -> Result<Updated> {
        let Self { role, temperature, optimiser } = *self;
        let rows = batch.rows.into_iter().map(|(id, target)| (sequence(id), target)).collect();
        let updated = worker.update(Box::new(Update {
            role,
            rows,
            objective: batch.objective,
            temperature,
            optimiser,
            is_last,
        }))?;
        run.skipped.record(role, updated.gradient_norm)?;
        if !updated.gradient_norm.is_finite() {
            let name = role.name();
            run.reporter
                .warn(&format!("the {name}'s gradient is not finite, so this update was skipped"));
        }
        Ok(updated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_gradient_of_the_same_model_ends_a_series_of_skipped_updates() {
        let stops = |norms: &[f64]| {
            let skipped = SkippedUpdates::default();
            norms.iter().any(|&norm| {
                skipped.record(Role::Critic, 1.0).unwrap();
                skipped.record(Role::Actor, norm).is_err()
            })
        };
        let nan = f64::NAN;
        assert!(stops(&[nan, 0.0, f64::INFINITY, 0.0, nan]));
        assert!(!stops(&[nan, nan, 0.5, nan, nan]));
    }
}
