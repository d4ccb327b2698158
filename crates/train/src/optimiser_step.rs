//! One optimiser step, as RL and SFT both take it.

use ferl_algo::{MiniBatch, ResponseId};
use ferl_base::Result;
use ferl_config::{ModelSettings, OptimSettings};
use ferl_protocol::{Optimiser, Role, Sequence, Update, Updated, Worker};

use crate::Reporter;
use crate::run::Run;

pub(crate) struct OptimiserStep {
    pub role: Role,
    pub temperature: f32,
    pub optimiser: Optimiser,
    balance_coefficient: f64,
}

impl OptimiserStep {
    pub fn new(
        role: Role,
        model: &ModelSettings,
        optim: &OptimSettings,
        learning_rate: f64,
        temperature: f32,
    ) -> Self {
        let optimiser = Optimiser {
            learning_rate,
            betas: optim.betas.into(),
            weight_decay: optim.weight_decay,
            max_gradient_norm: optim.clip_grad,
        };
        Self { role, temperature, optimiser, balance_coefficient: model.balance_coefficient() }
    }

    /// Whether the mini-batch has no token to train on. It then gets a warning, and no weight decay.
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
    pub fn take(
        &self,
        worker: &mut dyn Worker,
        batch: MiniBatch,
        sequence: impl Fn(ResponseId) -> Sequence,
        is_last: bool,
        run: &Run,
    ) -> Result<Updated> {
        let Self { role, temperature, optimiser, balance_coefficient } = *self;
        // The auxiliary loss has a gradient in every row, whatever its advantage.
        let needs_pass = |row| balance_coefficient != 0.0 || batch.needs_pass(row);
        let needs_pass = Vec::from_iter((0..batch.rows.len()).map(needs_pass));
        let rows = (batch.rows.into_iter().zip(needs_pass))
            .filter_map(|((id, tokens), needs_pass)| needs_pass.then(|| (sequence(id), tokens)))
            .collect();
        let update = Update {
            role,
            rows,
            objective: batch.objective,
            balance_coefficient,
            temperature,
            optimiser,
            is_last,
        };
        let updated = worker.update(Box::new(update))?;
        run.skipped.record(role, updated.gradient_norm)?;
        if !updated.gradient_norm.is_finite() {
            let name = role.name();
            run.reporter
                .warn(&format!("the {name}'s gradient is not finite, so this update was skipped"));
        }
        Ok(updated)
    }
}
