use ferl_base::{Purpose, Stream};
use ferl_protocol::{SamplingParams, Worker};
use ferl_rollout::{Demand, Draw, Group, Sampling};

use super::collect::training_sampling;
use super::{Setup, records, statistics};
use crate::drive::Halt;
use crate::metrics::Record;
use crate::run::{Run, record_file, set_aside};
use crate::{Metrics, ValidationSample};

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
    let demand = Demand {
        groups: prompts.len(),
        filter: None,
        oversampling: 1.0,
        limit: prompts.len(),
        draws: &draws,
    };
    let collected = collector
        .collect(worker, &sampling, &demand, &|done, of| run.watch("validating", done, of));
    let collected = collected.map_err(Halt::Stopped)?.ok_or(Halt::Interrupted)?;
    failures.report(&collected, run.reporter);

    if let Some(folder) = &settings.trainer.validation_data_dir {
        // An evaluation may have been given the settings of the run that it evaluates.
        set_aside(&[], &[record_file(folder, step)], run.reporter).map_err(Halt::Stopped)?;
        records::write(folder, step, &collected.groups, settings, &collector.tokenizer)
            .map_err(Halt::Stopped)?;
    }
    // The same prompts each time, spread over the set.
    let shown = settings.trainer.log_val_generations.min(prompts.len());
    if let Some(stride) = prompts.len().checked_div(shown) {
        let show = |Group { samples, .. }: &Group| {
            Ok(ValidationSample {
                input: records::input(&samples[0], &collector.tokenizer)?,
                output: samples[0].text.clone(),
                score: samples[0].outcome.as_ref().ok().map(|reward| reward.value),
            })
        };
        let groups = collected.groups.iter().step_by(stride).take(shown);
        run.log_samples(
            step,
            &groups.map(show).collect::<Result<Vec<_>, _>>().map_err(Halt::Stopped)?,
        );
    }
    let mut metrics = statistics::summarise(&collected.groups);
    metrics.extend(episodes.report(&collected.conducts, "val-aux/agent", run.reporter));
    if !collected.failures.is_empty() {
        metrics.set("val-aux/unscored", collected.failures.len() as f64);
    }
    Ok(metrics)
}
