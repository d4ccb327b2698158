//! A step's groups: which prompts are drawn, and what happens when too few survive.

use std::collections::BTreeMap;
use std::rc::Rc;

use ferl_base::{Error, Purpose, Stream, count};
use ferl_config::{Settings, Shortfall};
use ferl_data::{Dataset, Prefetcher, PromptSet};
use ferl_plugins::FailureKind;
use ferl_protocol::SamplingParams;
use ferl_rollout::{
    BatchSpec, Cause, Collected, Dropped, EpisodeGroup, Filter, IndexedPrompt, Prompts, Quota,
    Sampling, is_constant,
};
use ferl_runs::Cursor;

use super::pipeline::Pipeline;
use crate::metrics::{MetricsExt, mean};
use crate::plan::Epochs;
use crate::run::{Halt, Run};
use crate::{Metrics, Reporter};

pub(super) struct TrainingData {
    pub prompts: Rc<Prefetcher<PromptSet>>,
    pub epochs: Epochs,
    /// The first draw of this start of the run.
    pub start: Cursor,
    pub filter: Option<Filter>,
}

pub(super) fn training_sampling(
    settings: &Settings,
    eos_ids: &[u32],
    greedy_baseline: bool,
) -> Sampling {
    let rollout = &settings.rollout;
    let temperature = if rollout.do_sample { rollout.temperature } else { 0.0 };
    Sampling {
        params: SamplingParams {
            temperature: SamplingParams::usable_temperature(temperature),
            top_k: rollout.top_k,
            top_p: rollout.top_p as f32,
            max_tokens: settings.data.max_response_length,
            stop_tokens: if rollout.ignore_eos { Vec::new() } else { eos_ids.to_vec() },
        },
        samples: rollout.n,
        random: Stream::new(rollout.seed, Purpose::Sampling),
        greedy_baseline,
    }
}

/// The number of prompts in one of verl's rounds of dynamic sampling.
fn round_size(settings: &Settings) -> usize {
    settings.data.gen_batch_size.unwrap_or(settings.data.train_batch_size)
}

impl TrainingData {
    /// The cursor at the draw with this number, which is not before the start's.
    pub fn cursor_at(&self, draw: u64) -> Cursor {
        self.epochs.after(self.start, (draw - self.start.draws) as usize)
    }

    /// Collects a step's groups. Until the collector commits to them, a checkpoint is still that of
    /// the step before, so the run can be saved even if this fails.
    pub fn collect(
        &self,
        pipeline: &mut Pipeline,
        sampling: Sampling,
        settings: &Settings,
        run: &Run,
    ) -> Result<Collected, Halt> {
        let (step, wanted) = (run.step + 1, settings.data.train_batch_size);
        let (round, max_staleness) = (round_size(settings), pipeline.asynchrony.max_staleness);
        let mut quota = Quota {
            step,
            version: pipeline.version(),
            max_staleness,
            ahead: pipeline.asynchrony.prompts_ahead(step, run.schedule.total_steps, wanted),
            ..Quota::exactly(wanted)
        };
        if self.filter.is_some() {
            // With no limit set, a whole epoch that cannot fill one batch is proof enough.
            let epoch = self.prompts.dataset().len().max(100 * wanted);
            let rounds = settings.algorithm.filter_groups.max_num_gen_batches;
            // In fully async training, the steps of a period together are what verl calls a batch.
            let period = settings.asynchrony().publish_every as usize;
            quota.max_prompts = rounds.map_or(epoch, |rounds| rounds * round * period);
            if max_staleness == 0 {
                quota.oversampling = (round as f64 / wanted as f64).max(1.0);
            }
        }
        let prefetched = if run.is_at_last_step() { 0 } else { wanted.max(round) };
        let (filter, prompts) = (self.filter.clone(), self.prompts_of_draws(prefetched));
        let batch = BatchSpec { quota, sampling, filter, max_in_flight: usize::MAX, prompts };
        let (collector, worker) = pipeline.sampling();
        let collected =
            collector.collect(worker, batch, &|done, of| run.poll("sampling", done, of));
        collected.map_err(Halt::Stopped)?.ok_or(Halt::Interrupted)
    }

    /// The images of `prefetched` further draws are decoded in the background.
    fn prompts_of_draws(&self, prefetched: usize) -> Prompts {
        let (prompts, epochs, start) = (self.prompts.clone(), self.epochs, self.start);
        Rc::new(move |draws| {
            let offset = |draw: u64| (draw - start.draws) as usize;
            let offsets = offset(draws.start)..offset(draws.end);
            let drawn = draws.zip(epochs.draw(&prompts, start, offsets, prefetched)?);
            let indexed = |(index, prompt)| IndexedPrompt {
                index,
                epoch: epochs.after(start, offset(index)).epoch,
                prompt,
            };
            Ok(drawn.map(indexed).collect())
        })
    }

    /// The metrics of the draws that a step has used.
    pub fn describe(&self, collected: &Collected, settings: &Settings) -> Metrics {
        let mut metrics = Metrics::new();
        metrics.set("training/epoch", collected.epoch as f64);
        let failures = &collected.failures;
        metrics.set("reward/unscored", failures.total() as f64);
        metrics.set("reward/left_out", failures.left_out() as f64);
        let slots = collected.groups.first().map_or(settings.rollout.n, |group| {
            group.samples.len() + usize::from(group.greedy.is_some())
        });
        let responses = collected.prompts_used() * slots;
        metrics.set("reward/unscored_ratio", failures.total() as f64 / responses as f64);
        metrics.set("reward/constant_groups_ratio", constant_share(&collected.groups));
        metrics.set("reward/timeouts", failures.timeouts() as f64);
        if self.filter.is_some() {
            let rounds = collected.prompts_used().div_ceil(round_size(settings));
            let dropped = |reason| count_dropped(collected, reason) as f64;
            metrics.set("train/num_gen_batches", rounds as f64);
            metrics.set("train/groups_all_wrong", dropped(Dropped::AllWrong));
            metrics.set("train/groups_all_right", dropped(Dropped::AllRight));
        }
        metrics
    }
}

/// Stops the run, or warns, if dynamic sampling has left too few groups.
pub(super) fn check_shortfall(
    collected: &Collected,
    settings: &Settings,
    run: &Run,
) -> Result<(), Halt> {
    let (kept, wanted) = (collected.groups.len(), settings.data.train_batch_size);
    if kept == wanted {
        return Ok(());
    }
    let dropped = |reason| count_dropped(collected, reason);
    let cause = format!(
        "only {kept} of the {wanted} groups that a step needs survived {}: {} were all wrong, {} all right and {} unscored",
        count(collected.prompts_used(), "draw"),
        dropped(Dropped::AllWrong),
        dropped(Dropped::AllRight),
        dropped(Dropped::Unscored),
    );
    if kept == 0 || settings.algorithm.filter_groups.on_shortfall == Shortfall::Stop {
        let is_easy = dropped(Dropped::AllRight) > dropped(Dropped::AllWrong);
        let data = if is_easy { "harder prompts" } else { "easier prompts" };
        let remedy = format!(
            "use {data} or a larger rollout.n, raise algorithm.filter_groups.max_num_gen_batches, \
             or train on any survivors with algorithm.filter_groups.on_shortfall=short_batch"
        );
        return Err(Halt::Stopped(Error::new("dynamic sampling", cause, remedy)));
    }
    run.reporter.warn(&format!("{cause}; this step has a short batch"));
    Ok(())
}

fn count_dropped(collected: &Collected, reason: Dropped) -> usize {
    collected.dropped.iter().filter(|&&dropped| dropped == reason).count()
}

/// Of the groups that have rewards to compare, the share in which they are all equal.
fn constant_share(groups: &[EpisodeGroup]) -> Option<f64> {
    let rewards =
        |group: &EpisodeGroup| Vec::from_iter(group.scored().map(|(_, reward)| reward.value));
    let compared = groups.iter().map(rewards).filter(|rewards| rewards.len() > 1);
    mean(compared.map(|rewards| is_constant(&rewards).into()))
}

/// Shows why responses could not be scored: for each kind of failure the first time, and again
/// whenever it has become more than twice as common.
#[derive(Default)]
pub(super) struct FailureWarnings {
    reported: BTreeMap<(FailureKind, bool), usize>,
}

impl FailureWarnings {
    pub fn report(&mut self, collected: &Collected, reporter: &dyn Reporter) {
        if let Some((location, error)) = collected.unrestored.first() {
            reporter.warn(&format!(
                "{} of the checkpoint had to be sampled again. The first was for {location}: {}",
                count(collected.unrestored.len(), "finished group"),
                error.problems()[0].cause
            ));
        }
        for Cause { count: total, is_left_out, location, first } in collected.failures.causes() {
            let reported = self.reported.entry((first.kind, *is_left_out)).or_default();
            if *total > 2 * *reported {
                *reported = *total;
                let fate = if *is_left_out { "be left out" } else { "get the lowest score" };
                reporter.warn(&format!(
                    "{} could not be scored and will {fate}. Later ones are counted as \
                     reward/unscored. The first was for {location}:\n{first}",
                    count(*total, "response")
                ));
            }
        }
    }
}
