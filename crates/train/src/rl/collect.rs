//! A step's groups: which prompts are drawn, and what happens when too few survive.

use ferl_base::{Error, Purpose, Stream, count};
use ferl_config::{Settings, Shortfall};
use ferl_data::PromptSet;
use ferl_protocol::{SamplingParams, Worker};
use ferl_reward::FailureKind;
use ferl_rollout::{Collected, Collector, Demand, Draw, Dropped, Filter, Sampling};

use crate::Metrics;
use crate::drive::Halt;
use crate::metrics::Record;
use crate::plan::{Cursor, Epochs};
use crate::run::Run;

pub(super) struct TrainingData {
    pub prompts: PromptSet,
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

/// The prompts in one of verl's rounds of dynamic sampling.
fn round_size(settings: &Settings) -> usize {
    settings.data.gen_batch_size.unwrap_or(settings.data.train_batch_size)
}

impl TrainingData {
    /// Changes no state, so a run can be saved whatever becomes of it.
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
        let draws = |places: std::ops::Range<usize>| {
            let prompts = self.prompts.get(&self.epochs.rows(self.cursor, places.clone()))?;
            Ok(places
                .zip(prompts)
                .map(|(place, prompt)| Draw { number: self.cursor.draws + place as u64, prompt })
                .collect())
        };
        let (oversampling, limit) = match (&self.filter, filtering.max_num_gen_batches) {
            (None, _) => (1.0, wanted),
            (Some(_), rounds) => (
                (round as f64 / wanted as f64).max(1.0),
                // With no limit set, a whole epoch that cannot fill one batch is proof enough.
                rounds.map_or(self.prompts.len().max(100 * wanted), |rounds| rounds * round),
            ),
        };
        let demand = Demand {
            groups: wanted,
            filter: self.filter.as_ref(),
            oversampling,
            limit,
            draws: &draws,
        };
        let collected = collector
            .collect(worker, sampling, &demand, &|done, of| run.watch("sampling", done, of));
        let collected = collected.map_err(Halt::Stopped)?.ok_or(Halt::Interrupted)?;
        warn_of_failures(&collected, run);
        Ok(collected)
    }

    /// Moves past the draws that were used, and reports on them.
    pub fn advance(&mut self, collected: &Collected, settings: &Settings) -> Metrics {
        let mut metrics = Metrics::new();
        metrics.set(
            "training/epoch",
            self.epochs.after(self.cursor, collected.draws() - 1).epoch as f64,
        );
        self.cursor = self.epochs.after(self.cursor, collected.draws());
        metrics.set("reward/unscored", collected.failures.len() as f64);
        let timeouts =
            collected.failures.iter().filter(|(_, failure)| failure.kind == FailureKind::Timeout);
        metrics.set("reward/timeouts", timeouts.count() as f64);
        if self.filter.is_some() {
            metrics.set(
                "train/num_gen_batches",
                collected.draws().div_ceil(round_size(settings)) as f64,
            );
            metrics
                .set("train/groups_all_wrong", count_dropped(collected, Dropped::AllWrong) as f64);
            metrics
                .set("train/groups_all_right", count_dropped(collected, Dropped::AllRight) as f64);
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
        count(collected.draws(), "draw"),
        dropped(Dropped::AllWrong),
        dropped(Dropped::AllRight),
        dropped(Dropped::Unscored),
    );
    if kept == 0 || settings.algorithm.filter_groups.on_shortfall == Shortfall::Stop {
        let data = if dropped(Dropped::AllRight) > dropped(Dropped::AllWrong) {
            "harder prompts"
        } else {
            "easier prompts"
        };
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

pub(super) fn warn_of_failures(collected: &Collected, run: &Run) {
    if let Some((location, failure)) = collected.failures.first() {
        let responses = count(collected.failures.len(), "response");
        run.reporter.warn(&format!("{responses} could not be scored and will be left out. The first was for {location}:\n{failure}"));
    }
}
