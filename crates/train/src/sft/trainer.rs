//! A supervised step, and the loss on held-out conversations.

use std::time::Instant;

use ferl_algo::{MiniBatch, learning_rate};
use ferl_base::Result;
use ferl_config::SftSettings;
use ferl_data::{Example, ExampleSet};
use ferl_protocol::{Role, Score, Sequence, Worker};
use serde_json::{Value, json};

use crate::cursor::Cursor;
use crate::Metrics;
use crate::drive::{Halt, Method};
use crate::learn::Learner;
use crate::metrics::{Record, mean};
use crate::plan::Epochs;
use crate::run::Run;

pub(super) struct Trainer {
    pub settings: SftSettings,
    pub worker: Box<dyn Worker>,
    pub examples: ExampleSet,
    pub validation: Option<ExampleSet>,
    pub epochs: Epochs,
    pub cursor: Cursor,
}

/// Each example from its first target to its last, with what comes before as the prompt.
fn split(examples: &[Example]) -> (Vec<Sequence>, Vec<Vec<bool>>) {
    let split = examples.iter().filter_map(|Example { ids, mask }| {
        let (first, last) =
            (mask.iter().position(|&target| target)?, mask.iter().rposition(|&target| target)?);
        Some((
            Sequence::new(ids[..first].into(), ids[first..=last].into()),
            mask[first..=last].to_vec(),
        ))
    });
    split.unzip()
}

impl Method for Trainer {
    fn step(&mut self, step: u64, run: &mut Run) -> Result<Metrics, Halt> {
        let (start, size) = (Instant::now(), self.settings.data.train_batch_size);
        run.show("updating", None);
        let examples =
            self.examples.get(&self.epochs.rows(self.cursor, 0..size)).map_err(Halt::Stopped)?;
        let (sequences, masks) = split(&examples);
        let batch = MiniBatch::supervised(masks);
        let rate = |earlier_steps| {
            learning_rate(&self.settings.optim, earlier_steps, run.schedule.total_steps)
        };
        let learner = Learner::new(Role::Actor, &self.settings.optim, rate(step - 1), 1.0);
        let mut metrics = Metrics::new();
        if !learner.skips(&batch, run.reporter) {
            let updated = learner.update(
                self.worker.as_mut(),
                batch,
                |id| sequences[id.group].clone(),
                run,
            )?;
            metrics.extend(updated.tally.finish());
            metrics.set("train/grad_norm", updated.gradient_norm);
        }
        metrics.set("train/lr", rate(step));
        metrics.set(
            "train/global_tokens",
            examples.iter().map(|example| example.ids.len() as f64).sum::<f64>(),
        );
        metrics.set("training/epoch", self.cursor.epoch as f64);
        metrics.set("timing_s/step", start.elapsed().as_secs_f64());
        self.cursor = self.epochs.after(self.cursor, size);
        Ok(metrics)
    }

    /// The mean loss over every target of the validation data.
    fn validate(&mut self, _step: u64, run: &mut Run) -> Result<Metrics, Halt> {
        let Some(examples) = &self.validation else {
            return Ok(Metrics::new());
        };
        let mut losses = Vec::new();
        for rows in Vec::from_iter(0..examples.len()).chunks(self.settings.data.train_batch_size) {
            run.show("validating", Some((rows[0], examples.len())));
            run.check_interrupt()?;
            let (sequences, masks) = split(&examples.get(rows).map_err(Halt::Stopped)?);
            let scores = self
                .worker
                .score(Score { role: Role::Actor, sequences, temperature: 1.0 })
                .map_err(Halt::Stopped)?;
            let tokens =
                scores.iter().zip(&masks).flat_map(|(scores, mask)| scores.values.iter().zip(mask));
            losses.extend(
                tokens
                    .filter(|(_, is_target)| **is_target)
                    .map(|(&log_prob, _)| -f64::from(log_prob)),
            );
        }
        let mut metrics = Metrics::new();
        metrics.set("val/loss", mean(losses));
        Ok(metrics)
    }

    fn state(&mut self) -> (&mut dyn Worker, Value) {
        (self.worker.as_mut(), json!(self.cursor))
    }
}
