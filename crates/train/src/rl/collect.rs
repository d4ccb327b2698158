//! A step's groups: which prompts are drawn, and what happens when too few survive.

use std::collections::BTreeMap;

use ferl_base::{Error, Purpose, Stream, count};
use ferl_config::{Settings, Shortfall};
use ferl_data::{Dataset, Prefetcher, PromptSet};
use ferl_plugins::FailureKind;
use ferl_protocol::{SamplingParams, Worker};
use ferl_rollout::{
    BatchSpec, Cause, Collected, Collector, Dropped, EpisodeGroup, Filter, IndexedPrompt, Sampling,
    is_constant,
};
use ferl_runs::Cursor;

use crate::metrics::{MetricsExt, mean};
use crate::plan::Epochs;
use crate::run::{Halt, Run};
use crate::{Metrics, Reporter};

pub(super) struct TrainingData {
    pub prompts: Prefetcher<PromptSet>,
    pub epochs: Epochs,
    pub cursor: Cursor,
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
    /// Collects a step's groups. It changes no state, so the run can be saved even if it fails.
    pub fn collect(
        &self,
        collector: &mut Collector,
        worker: &mut dyn Worker,
        sampling: &Sampling,
        settings: &Settings,
        run: &Run,
    ) -> Result<Collected, Halt> {
        let (wanted, round) = (settings.data.train_batch_size, round_size(settings));
        let filtering = &settings.algorithm.filter_groups;
        let ahead = if run.is_at_last_step() { 0 } else { wanted.max(round) };
        let prompts_at = |offsets: std::ops::Range<usize>| {
            let first = self.cursor.draws + offsets.start as u64;
            let indexed =
                (first..).zip(self.epochs.draw(&self.prompts, self.cursor, offsets, ahead)?);
            Ok(indexed.map(|(index, prompt)| IndexedPrompt { index, prompt }).collect())
        };
        let (oversampling, limit) = match (&self.filter, filtering.max_num_gen_batches) {
            (None, _) => (1.0, wanted),
            (Some(_), rounds) => (
                (round as f64 / wanted as f64).max(1.0),
                // With no limit set, a whole epoch that cannot fill one batch is proof enough.
                rounds.map_or(self.prompts.dataset().len().max(100 * wanted), |rounds| {
                    rounds * round
                }),
            ),
        };
        let batch = BatchSpec {
            groups: wanted,
            filter: self.filter.as_ref(),
            oversampling,
            max_prompts: limit,
            max_in_flight: usize::MAX,
            prompts: &prompts_at,
        };
        let collected =
            collector.collect(worker, sampling, &batch, &|done, of| run.poll("sampling", done, of));
        collected.map_err(Halt::Stopped)?.ok_or(Halt::Interrupted)
    }

    /// Moves past the draws that were used, and reports on them.
    pub fn advance(&mut self, collected: &Collected, settings: &Settings) -> Metrics {
        let mut metrics = Metrics::new();
        let last_draw = self.epochs.after(self.cursor, collected.prompts_used() - 1);
        metrics.set("training/epoch", last_draw.epoch as f64);
        self.cursor = self.epochs.after(self.cursor, collected.prompts_used());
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
