use ferl_base::{Purpose, Stream};
use ferl_protocol::{SamplingParams, Worker};
use ferl_rollout::{Demand, Draw, Group, Sampling};

use super::Setup;
use super::collect::training_sampling;
use super::records::{self, Spool};
use super::statistics::Summary;
use crate::drive::Halt;
use crate::metrics::Record;
use crate::run::{Run, record_file, set_aside};
use crate::{Metrics, ValidationSample};

/// The responses under way are this many times what the samplers draw at once, so that they stay
/// busy while others are scored, and at least [`FEWEST_AT_ONCE`].
const BACKLOG: usize = 4;
const FEWEST_AT_ONCE: usize = 4096;

/// Every validation draws the same random numbers, so two differ only by the weights.
pub(super) fn validate(
    setup: &mut Setup,
    worker: &mut dyn Worker,
    step: u64,
    run: &mut Run,
) -> Result<Metrics, Halt> {
    let Setup {
        settings, collector, episodes, failures, eos_ids, validation: Some(prompts), ..
    } = setup
    else {
        return Ok(Metrics::new());
    };
    let options = &settings.rollout.val_kwargs;
    let sampling = Sampling {
        params: SamplingParams {
            temperature: SamplingParams::usable_temperature(options.temperature),
            top_k: options.top_k,
            top_p: options.top_p as f32,
            ..training_sampling(settings, eos_ids, false).params
        },
        samples: options.n,
        random: Stream::new(settings.rollout.seed, Purpose::Validation),
        greedy_baseline: false,
    };
    let draws = |rows: std::ops::Range<usize>| {
        let drawn = prompts.get(&Vec::from_iter(rows.clone()))?;
        Ok(rows.zip(drawn).map(|(row, prompt)| Draw { number: row as u64, prompt }).collect())
    };
    let capacity = collector.capacity.max(settings.rollout.agent.max_episodes);
    let at_once = capacity.saturating_mul(BACKLOG).max(FEWEST_AT_ONCE);
    let demand = Demand {
        groups: prompts.len(),
        filter: None,
        oversampling: 1.0,
        limit: prompts.len(),
        at_once: at_once.div_ceil(options.n),
        draws: &draws,
    };

    let (folder, tokenizer) = (&settings.trainer.validation_data_dir, collector.tokenizer.clone());
    let spool = folder.as_ref().map(|folder| Spool::new(folder, step));
    let mut spool = spool.transpose().map_err(Halt::Stopped)?;
    let mut summary = Summary::new(options.n);
    // The same prompts each time, spread over the set.
    let to_show = settings.trainer.log_val_generations.min(prompts.len());
    let stride = prompts.len().checked_div(to_show).unwrap_or(1) as u64;
    let mut shown = Vec::new();
    let mut take = |group: Group| {
        summary.add(&group);
        if let Some(spool) = &mut spool {
            spool.add(&group, settings, &tokenizer)?;
        }
        if shown.len() < to_show && group.draw.number.is_multiple_of(stride) {
            shown.push(group);
        }
        Ok(())
    };
    let watcher = |done, of| run.watch("validating", done, of);
    let collected = collector.stream(worker, &sampling, &demand, &watcher, &mut take);
    let collected = collected.map_err(Halt::Stopped)?.ok_or(Halt::Interrupted)?;
    failures.report(&collected, run.reporter);

    if let Some((spool, folder)) = spool.zip(folder.as_ref()) {
        // An evaluation may have been given the settings of the run that it evaluates.
        set_aside(&[], &[record_file(folder, step)], run.reporter).map_err(Halt::Stopped)?;
        spool.publish(|source| summary.penalty(source)).map_err(Halt::Stopped)?;
    }
    if !shown.is_empty() {
        let show = |Group { draw, samples, .. }: &Group| {
            let sample = &samples[0];
            let score = match sample.penalty {
                Some(_) => Some(summary.penalty(&draw.prompt.data_source).value),
                None => sample.reward().map(|reward| reward.value),
            };
            let input = records::input(sample, &tokenizer)?;
            Ok(ValidationSample { input, output: sample.text.clone(), score })
        };
        let samples = shown.iter().map(show).collect::<Result<Vec<_>, _>>();
        run.log_samples(step, &samples.map_err(Halt::Stopped)?);
    }
    let mut metrics = summary.finish();
    metrics.extend(episodes.report(&collected.conducts, "val-aux/agent", run.reporter));
    if collected.failures.total() > 0 {
        metrics.set("val-aux/unscored", collected.failures.total() as f64);
        metrics.set("val-aux/left_out", collected.failures.left_out() as f64);
    }
    Ok(metrics)
}
