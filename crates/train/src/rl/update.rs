//! The optimiser steps of one model in one training step.

use ferl_algo::{Algorithm, MiniBatch, learning_rate};
use ferl_base::Result;
use ferl_config::Settings;
use ferl_protocol::{Role, Score, Tally, Updated, Worker};

use super::batch::Batch;
use crate::Metrics;
use crate::metrics::{MetricsExt, gib, means};
use crate::optimiser_step::OptimiserStep;
use crate::run::Run;

pub(super) struct Updater<'a> {
    pub worker: &'a mut dyn Worker,
    pub algorithm: &'a Algorithm,
    pub batch: &'a Batch<'a>,
    pub settings: &'a Settings,
    pub step: u64,
    pub run: &'a Run<'a>,
}

impl Updater<'_> {
    /// Updates a model, and adds the time and the means over its mini-batches to `metrics`.
    pub fn update(
        &mut self,
        role: Role,
        mini_batches: Vec<MiniBatch>,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let name = if role == Role::Critic { "update_critic" } else { "update_actor" };
        let means = metrics.time(name, || self.take_steps(role, mini_batches))?;
        metrics.extend(means);
        Ok(())
    }

    fn take_steps(&mut self, role: Role, mini_batches: Vec<MiniBatch>) -> Result<Metrics> {
        let Settings { model, actor, critic, trainer, .. } = self.settings;
        let (model, optim, first_step, phase) = match role {
            Role::Critic => (&critic.model, &critic.optim, 1, "updating the critic"),
            _ => (model, &actor.optim, trainer.critic_warmup.max(1) as u64, "updating"),
        };
        let rate =
            |step: u64| learning_rate(optim, step - first_step, self.run.schedule.total_steps);
        let optimiser =
            OptimiserStep::new(role, model, optim, rate(self.step), self.batch.temperature);
        let (count, mut parts) = (mini_batches.len(), Vec::new());
        let mut memory = Metrics::new();
        if count == 0 {
            let role = role.name();
            self.run.reporter.warn(&format!(
                "this step has no response to train the {role} on, so its update was skipped"
            ));
        }
        for (number, mini_batch) in mini_batches.into_iter().enumerate() {
            self.run.show(phase, Some((number, count)));
            if optimiser.skips(&mini_batch, self.run.reporter) {
                continue;
            }
            let (mini_batch, mut tally) = self.decouple_rows(role, mini_batch)?;
            let (sequence, is_last) = (|id| self.batch.sequence(role, id), number + 1 == count);
            let updated = optimiser.take(self.worker, mini_batch, sequence, is_last, self.run)?;
            memory = memory_metrics(role, &updated);
            tally.merge(updated.tally);
            let mut metrics = tally.finish();
            metrics.set(format!("{}/grad_norm", role.name()), updated.gradient_norm);
            parts.push(metrics);
        }
        let mut metrics = means(parts);
        metrics.extend(memory);
        // As in verl, this is the rate of the next step.
        metrics.set(format!("{}/lr", role.name()), rate(self.step + 1));
        Ok(metrics)
    }

    /// A loss that couples rows is evaluated here on the whole mini-batch, so that the worker can
    /// take the rows in any parts.
    fn decouple_rows(&mut self, role: Role, mini_batch: MiniBatch) -> Result<(MiniBatch, Tally)> {
        if !self.algorithm.needs_whole_batch(&mini_batch) {
            return Ok((mini_batch, Tally::default()));
        }
        let sequences =
            mini_batch.rows.iter().map(|(id, _)| self.batch.sequence(role, *id)).collect();
        let scores =
            self.worker.score(Score { role, sequences, temperature: self.batch.temperature })?;
        self.algorithm.linearise(mini_batch, &scores)
    }
}

/// The memory in GiB of the worker that holds the most.
fn memory_metrics(role: Role, updated: &Updated) -> Metrics {
    let mut metrics = Metrics::new();
    metrics.set(format!("perf/{}_optimizer_gb", role.name()), gib(updated.optimiser_bytes));
    metrics.set("perf/worker_cpu_memory_used_gb", updated.peak_bytes.map(gib));
    metrics
}
