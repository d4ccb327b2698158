//! A supervised step, and the loss on held-out conversations.

use std::sync::Arc;
use std::time::Instant;

use ferl_algo::{MiniBatch, ResponseId, learning_rate};
use ferl_base::Result;
use ferl_config::SftSettings;
use ferl_data::{Dataset, Example, ExampleSet, Prefetcher};
use ferl_media::is_visual;
use ferl_protocol::{Role, Score, Sequence, Worker};
use ferl_runs::Cursor;
use serde_json::{Value, json};

use crate::Metrics;
use crate::metrics::{MetricsExt, mean};
use crate::optimiser_step::OptimiserStep;
use crate::plan::Epochs;
use crate::run::{Halt, Run, TrainerState};
use crate::trainer::Trainer;

pub(super) struct SftTrainer {
    pub settings: SftSettings,
    pub worker: Box<dyn Worker>,
    pub data: SftData,
}

pub(super) struct SftData {
    pub examples: Prefetcher<ExampleSet>,
    pub validation: Option<Arc<ExampleSet>>,
    pub epochs: Epochs,
    pub cursor: Cursor,
}

/// Each example as a sequence whose response spans its first target to its last, and the loss mask
/// of the response's scored tokens. An image's tokens are not scored, since no logit stands for them.
fn split(examples: &[Example]) -> (Vec<Sequence>, Vec<Vec<bool>>) {
    let split = examples.iter().filter_map(|Example { ids, mask, .. }| {
        let (first, last) =
            (mask.iter().position(|&target| target)?, mask.iter().rposition(|&target| target)?);
        let mut sequence = Sequence::new(ids[..first].into(), ids[first..=last].into());
        let mut start = 0;
        for run in sequence.response.chunk_by(|&a, &b| is_visual(a) == is_visual(b)) {
            sequence.unscored.extend(is_visual(run[0]).then_some(start..start + run.len()));
            start += run.len();
        }
        let mask = sequence.scored().map(|at| mask[first + at]).collect();
        Some((sequence, mask))
    });
    split.unzip()
}

impl Trainer for SftTrainer {
    fn step(&mut self, step: u64, run: &mut Run) -> Result<Metrics, Halt> {
        let (start, size) = (Instant::now(), self.settings.data.train_batch_size);
        run.show("updating", None);
        let SftData { examples, epochs, cursor, .. } = &mut self.data;
        let ahead = if run.is_at_last_step() { 0 } else { size };
        let examples = epochs.draw(examples, *cursor, 0..size, ahead).map_err(Halt::Stopped)?;
        let (sequences, masks) = split(&examples);
        let batch = MiniBatch::supervised(masks);
        let rate = |earlier_steps| {
            learning_rate(&self.settings.optim, earlier_steps, run.schedule.total_steps)
        };
        let optimiser = OptimiserStep::new(
            Role::Actor,
            &self.settings.model,
            &self.settings.optim,
            rate(step - 1),
            1.0,
        );
        let mut metrics = Metrics::new();
        if !optimiser.skips(&batch, run.reporter) {
            let sequence = |id: ResponseId| sequences[id.group].clone();
            let updated = optimiser.take(self.worker.as_mut(), batch, sequence, false, run)?;
            metrics.extend(updated.tally.finish());
            metrics.set("train/grad_norm", updated.gradient_norm);
        }
        metrics.set("train/lr", rate(step));
        let tokens: usize = examples.iter().map(|example| example.ids.len()).sum();
        metrics.set("train/global_tokens", tokens as f64);
        metrics.set("training/epoch", cursor.epoch as f64);
        metrics.set("timing_s/step", start.elapsed().as_secs_f64());
        *cursor = epochs.after(*cursor, size);
        Ok(metrics)
    }

    /// The mean loss over every target of the validation data.
    fn validate(&mut self, _step: u64, run: &mut Run) -> Result<Metrics, Halt> {
        let Some(examples) = &self.data.validation else {
            return Ok(Metrics::new());
        };
        let mut losses = Vec::new();
        let (rows, size) = (examples.len(), self.settings.data.train_batch_size);
        let prefetcher = Prefetcher::new(examples.clone());
        for first in (0..rows).step_by(size) {
            run.show("validating", Some((first, rows)));
            run.check_interrupt()?;
            // The examples hold their images until the sequences are scored.
            let examples = prefetcher.in_order(first..rows.min(first + size), size);
            let examples = examples.map_err(Halt::Stopped)?;
            let (sequences, masks) = split(&examples);
            let score = Score { role: Role::Actor, sequences, temperature: 1.0 };
            let scores = self.worker.score(score).map_err(Halt::Stopped)?;
            let tokens =
                scores.iter().zip(&masks).flat_map(|(scores, mask)| scores.values.iter().zip(mask));
            let targets = tokens.filter(|(_, is_target)| **is_target);
            losses.extend(targets.map(|(&log_prob, _)| -f64::from(log_prob)));
        }
        let mut metrics = Metrics::new();
        metrics.set("val/loss", mean(losses));
        Ok(metrics)
    }
}

impl TrainerState for SftTrainer {
    fn worker(&mut self) -> &mut dyn Worker {
        self.worker.as_mut()
    }

    fn state(&self) -> Value {
        json!(self.data.cursor)
    }
}
