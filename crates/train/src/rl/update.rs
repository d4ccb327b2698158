//! The optimiser steps of one model in one training step.

use ferl_algo::{Algorithm, MiniBatch, Output, Tally, learning_rate};
use ferl_base::Result;
use ferl_config::Settings;
use ferl_protocol::{Role, Score, Updated, Worker};

use super::batch::Batch;
use crate::Metrics;
use crate::learn::Learner;
use crate::metrics::{Record, means};
use crate::run::Run;

pub(super) struct Updater<'a> {
    pub worker: &'a mut dyn Worker,
    pub algorithm: &'a Algorithm,
    pub batch: &'a Batch,
    pub settings: &'a Settings,
    pub step: u64,
    pub run: &'a Run<'a>,
}

impl Updater<'_> {
    /// Returns the means over the mini-batches.
    pub fn update(&mut self, role: Role, mini_batches: Vec<MiniBatch>) -> Result<Metrics> {
        let (optim, first_step, phase) = match role {
            Role::Critic => (&self.settings.critic.optim, 1, "updating the critic"),
            _ => (
                &self.settings.actor.optim,
                self.settings.trainer.critic_warmup.max(1) as u64,
                "updating",
            ),
        };
        let rate =
            |step: u64| learning_rate(optim, step - first_step, self.run.schedule.total_steps);
        let learner = Learner::new(role, optim, rate(self.step), self.batch.temperature);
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
            if learner.skips(&mini_batch, self.run.reporter) {
                continue;
            }
            let (mini_batch, mut tally) = self.separate(role, mini_batch)?;
            let (sequence, is_last) = (|id| self.batch.sequence(id), number + 1 == count);
            let updated = learner.update(self.worker, mini_batch, sequence, is_last, self.run)?;
            memory = memory_figures(role, &updated);
            tally.merge(updated.tally);
            let mut figures = tally.finish();
            figures.set(format!("{}/grad_norm", role.name()), updated.gradient_norm);
            parts.push(figures);
        }
        let mut metrics = means(parts);
        metrics.extend(memory);
        // As in verl, this is the rate of the next step.
        metrics.set(format!("{}/lr", role.name()), rate(self.step + 1));
        Ok(metrics)
    }

    /// A loss that couples rows is evaluated here on the whole mini-batch, so that the worker can
    /// take the rows in any parts.
    fn separate(&mut self, role: Role, mini_batch: MiniBatch) -> Result<(MiniBatch, Tally)> {
        if !self.algorithm.needs_whole_batch(&mini_batch) {
            return Ok((mini_batch, Tally::default()));
        }
        let sequences = mini_batch.rows.iter().map(|(id, _)| self.batch.sequence(*id)).collect();
        let scores =
            self.worker.score(Score { role, sequences, temperature: self.batch.temperature })?;
        let needs_entropy = mini_batch.objective.needs_entropy();
        let outputs: Vec<_> = scores
            .into_iter()
            .map(|scores| Output {
                values: scores.values,
                entropy: needs_entropy.then_some(scores.entropy),
            })
            .collect();
        self.algorithm.linearise(mini_batch, &outputs)
    }
}

/// In GiB, for the worker that holds the most.
fn memory_figures(role: Role, updated: &Updated) -> Metrics {
    let (mut figures, gib) = (Metrics::new(), |bytes: u64| bytes as f64 / f64::from(1 << 30));
    figures.set(format!("perf/{}_optimizer_gb", role.name()), gib(updated.optimiser_bytes));
    figures.set("perf/worker_cpu_memory_used_gb", updated.peak_bytes.map(gib));
    figures
}
