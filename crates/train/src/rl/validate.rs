//! One validation: samples every held-out prompt, and keeps only running statistics of the scores.

use std::ops::Range;
use std::rc::Rc;

use ferl_base::{Purpose, Result, Stream};
use ferl_config::Settings;
use ferl_data::{Dataset, Prefetcher, PromptSet, Tokenizer};
use ferl_protocol::SamplingParams;
use ferl_rollout::{BatchSpec, EpisodeGroup, IndexedPrompt, Quota, Sampling};
use ferl_runs::{record_file, set_aside};

use super::Components;
use super::collect::training_sampling;
use super::pipeline::Pipeline;
use super::records::{self, Spool};
use super::statistics::ValidationStats;
use crate::metrics::MetricsExt;
use crate::run::{Halt, Run};
use crate::{Metrics, ValidationSample};

/// The responses in flight are this many times the samplers' capacity, so that the samplers stay
/// busy while responses are scored, and at least [`MIN_IN_FLIGHT`].
const BACKLOG: usize = 4;
const MIN_IN_FLIGHT: usize = 4096;
/// Decoded images take 2 to 12 kB a token, so fewer prompts with images are in flight.
const VISUAL_TOKENS_IN_FLIGHT: usize = 1 << 16;
const MIN_PROMPTS_WITH_IMAGES: usize = 16;

pub(super) fn validate(
    components: &mut Components,
    pipeline: &mut Pipeline,
    step: u64,
    run: &mut Run,
) -> Result<Metrics, Halt> {
    let Components { settings, capacity, episodes, failures, eos_ids, validation, training } =
        components;
    let Some(prompts) = validation else { return Ok(Metrics::new()) };
    pipeline.publish_step(step, run)?;
    let (collector, worker) = pipeline.sampling();
    let (sampling, tokenizer) = (sampling(settings, eos_ids), collector.runner.tokenizer.clone());
    let capacity = (*capacity).max(settings.rollout.agent.max_episodes);
    let at_once = capacity.saturating_mul(BACKLOG).max(MIN_IN_FLIGHT).div_ceil(sampling.samples);
    // A run that trains has room for the images of a batch.
    let batch = training.as_ref().map_or(0, |_| settings.data.train_batch_size);
    let at_once = at_once.min(prompts_with_room_for_images(prompts).max(batch));
    let prefetcher = Prefetcher::new(prompts.clone());
    let prompts_of_draws = move |draws: Range<u64>| {
        let rows = draws.start as usize..draws.end as usize;
        let indexed = draws.zip(prefetcher.in_order(rows, at_once.div_ceil(2))?);
        Ok(indexed.map(|(index, prompt)| IndexedPrompt { index, epoch: 0, prompt }).collect())
    };
    let groups = prompts.len();
    let batch = BatchSpec {
        quota: Quota::exactly(groups),
        sampling,
        filter: None,
        max_in_flight: at_once,
        prompts: Rc::new(prompts_of_draws),
    };

    let mut results = Results::new(settings, &tokenizer, groups, step).map_err(Halt::Stopped)?;
    let poll = |done, of| run.poll("validating", done, of);
    let collected = collector.stream(worker, batch, &poll, &mut |it| results.add(it));
    let collected = collected.map_err(Halt::Stopped)?.ok_or(Halt::Interrupted)?;
    failures.report(&collected, run.reporter);

    let mut metrics = results.finish(step, run).map_err(Halt::Stopped)?;
    metrics.extend(episodes.report(&collected.episode_stats, "val-aux/agent", run.reporter));
    if collected.failures.total() > 0 {
        metrics.set("val-aux/unscored", collected.failures.total() as f64);
        metrics.set("val-aux/left_out", collected.failures.left_out() as f64);
    }
    Ok(metrics)
}

fn prompts_with_room_for_images(prompts: &PromptSet) -> usize {
    let summary = prompts.summary();
    let measured = summary.checked - summary.dropped;
    let fitting = (VISUAL_TOKENS_IN_FLIGHT * measured).checked_div(summary.media.visual_tokens);
    fitting.unwrap_or(usize::MAX).max(MIN_PROMPTS_WITH_IMAGES)
}

/// Every validation draws the same random numbers, so two differ only by the weights.
fn sampling(settings: &Settings, eos_ids: &[u32]) -> Sampling {
    let options = &settings.rollout.val_kwargs;
    let params = SamplingParams {
        temperature: SamplingParams::usable_temperature(options.temperature),
        top_k: options.top_k,
        top_p: options.top_p as f32,
        ..training_sampling(settings, eos_ids, false).params
    };
    let random = Stream::new(settings.rollout.seed, Purpose::Validation);
    Sampling { params, samples: options.n, random, greedy_baseline: false }
}

/// What is kept of a validation's groups as they finish.
struct Results<'a> {
    settings: &'a Settings,
    tokenizer: &'a Tokenizer,
    stats: ValidationStats,
    spool: Option<Spool>,
    /// The groups for `trainer.log_val_generations`: those of every `stride`-th prompt.
    shown: Vec<EpisodeGroup>,
    stride: u64,
}

impl<'a> Results<'a> {
    fn new(
        settings: &'a Settings,
        tokenizer: &'a Tokenizer,
        prompts: usize,
        step: u64,
    ) -> Result<Self> {
        let folder = settings.trainer.validation_data_dir.as_ref();
        let spool = folder.map(|folder| Spool::new(folder, step)).transpose()?;
        let stats = ValidationStats::new(settings.rollout.val_kwargs.n);
        let stride = prompts.checked_div(settings.trainer.log_val_generations.min(prompts));
        Ok(Self {
            settings,
            tokenizer,
            stats,
            spool,
            shown: Vec::new(),
            stride: stride.unwrap_or(1) as u64,
        })
    }

    fn add(&mut self, group: EpisodeGroup) -> Result<()> {
        self.stats.add(&group);
        self.spool.iter_mut().try_for_each(|it| it.add(&group, self.settings, self.tokenizer))?;
        let has_room = self.shown.len() < self.settings.trainer.log_val_generations;
        if has_room && group.input.index.is_multiple_of(self.stride) {
            self.shown.push(group);
        }
        Ok(())
    }

    /// Writes `STEP.jsonl`, logs the samples, and returns the metrics.
    fn finish(self, step: u64, run: &mut Run) -> Result<Metrics> {
        let Self { settings, tokenizer, stats, spool, shown, .. } = self;
        if let Some((spool, folder)) = spool.zip(settings.trainer.validation_data_dir.as_ref()) {
            // An evaluation may have been given the settings of the run that it evaluates.
            set_aside(&[], &[record_file(folder, step)], &run.reporter)?;
            spool.publish(|source| stats.penalty(source))?;
        }
        let show = |EpisodeGroup { input, samples, .. }: &EpisodeGroup| {
            let sample = &samples[0];
            let score = match sample.penalty {
                Some(_) => Some(stats.penalty(&input.prompt.data_source).value),
                None => sample.reward().map(|reward| reward.value),
            };
            let input = records::input(sample, tokenizer)?;
            Ok(ValidationSample { input, output: sample.text.clone(), score })
        };
        if !shown.is_empty() {
            run.log_samples(step, &shown.iter().map(show).collect::<Result<Vec<_>>>()?);
        }
        Ok(stats.finish())
    }
}
