//! Everything that `ferl sft` checks before it reads any weights.

use std::sync::Arc;

use ferl_base::{Error, Problems, Result, count};
use ferl_config::{Period, Resolved, SftSettings};
use ferl_data::{ExampleSet, Row, Scan, Tokenizer};
use ferl_model::Output;
use ferl_protocol::{Role, WorkerSpec};
use ferl_runs::{
    Checkpoint, Cursor, ResumeSettings, RunSpec, Schedule, TRAINING_DATA, VALIDATION_DATA,
    find_resume,
};
use serde_json::json;

use super::trainer::SftData;
use crate::checkpoint::{CheckpointExt, saved_model};
use crate::plan::{self, Epochs, Models, PassHints, Rows, Workload};
use crate::run::{RunPlan, resumed_epochs};
use crate::supervisor::Supervisor;
use crate::{Job, Summary};

pub(super) struct SftPlan {
    pub data: SftData,
    pub models: Models,
    pub spec: WorkerSpec,
    pub run: RunPlan,
    pub summary: Summary,
}

impl SftPlan {
    pub fn make(
        job: Job,
        resolved: &Resolved<SftSettings>,
        mut problems: Problems,
        supervisor: &Supervisor,
    ) -> Result<Self> {
        let settings @ SftSettings { data, trainer, .. } = &resolved.settings;
        let (mut models, mut summary) = (Models::default(), Summary::default());
        let resume = check_folder(settings, job.dry_run, &mut problems, supervisor);
        let tokenizer =
            problems.check(plan_model(&mut models, resolved, resume.as_ref(), supervisor));
        models.describe(&mut summary);

        let mut open = |split, topic, rows| {
            let opened =
                open_examples(split, rows, settings, &models, &tokenizer, job.dry_run, supervisor);
            problems.check(opened)?.inspect(|it| summary.add(topic, describe_examples(it)))
        };
        let examples = open("train", "data", job.train_rows);
        let validation = open("val", "validation", job.val_rows);
        let (batch, seed) = (data.train_batch_size, Some(trainer.seed));
        let epochs =
            examples.as_ref().map(|it| Epochs::new(it.len(), it.fingerprint(), batch, seed));
        let epochs = problems.check(epochs.transpose()).flatten();
        let workload = Workload::unsampled(data.max_length, batch);
        let spec = (models.has(Role::Actor)).then(|| {
            supervisor.place(&mut models, &workload, job.dry_run, &mut problems, &mut summary)
        });
        problems.finish()?;
        let (Some(tokenizer), Some(examples), Some(epochs), Some(Some(spec))) =
            (tokenizer, examples, epochs, spec)
        else {
            return Err(Error::internal("plan", "a check failed without a problem"));
        };

        let cursor = resume.as_ref().map_or(Ok(Cursor::default()), Checkpoint::state)?;
        let epochs = resumed_epochs(epochs, resume.as_ref());
        let mut data = SftData { examples, validation, epochs, cursor };
        let run = run_plan(resolved, &mut models, &data, tokenizer, resume)?;
        data.cursor = run.resumed_cursor(cursor);
        let total_steps = run.spec.schedule.total_steps;
        summary.add("steps", format!("{total_steps}, each of {}", count(batch, "conversation")));
        summary.add_epoch_limit(total_steps, trainer.total_training_steps);
        run.describe(&mut summary);
        summary.add_settings(resolved, job.dry_run);
        Ok(Self { data, models, spec, run, summary })
    }
}

/// Checks that the run's folder can be written, and finds the checkpoint to go on from.
fn check_folder(
    SftSettings { trainer, .. }: &SftSettings,
    is_dry_run: bool,
    problems: &mut Problems,
    supervisor: &Supervisor,
) -> Option<Checkpoint> {
    problems.check(plan::check_writable(&trainer.default_local_dir, "trainer.default_local_dir"));
    let resume = ResumeSettings {
        command: "sft",
        folder: &trainer.default_local_dir,
        mode: trainer.resume_mode,
        from: trainer.resume_from_path.as_deref(),
        read_files: !is_dry_run && problems.is_empty(),
        owns_folder: supervisor.has_begun(),
    };
    problems.check(find_resume(&resume, &supervisor.reporter))?
}

/// `None` if the split is not given, or there is no tokenizer for it.
fn open_examples(
    split: &'static str,
    in_memory: Option<Vec<Row>>,
    SftSettings { data, .. }: &SftSettings,
    models: &Models,
    tokenizer: &Option<Arc<Tokenizer>>,
    is_dry_run: bool,
    supervisor: &Supervisor,
) -> Result<Option<ExampleSet>> {
    let (files, max_samples) = match split {
        "train" => (&data.train_files, data.train_max_samples),
        _ => (&data.val_files, data.val_max_samples),
    };
    let rows = Rows { split, files, in_memory, class: &data.custom_cls };
    let folder = models.actor_tokenizer_folder();
    let source = rows.open(split == "train", folder, &json!(data), supervisor.host)?;
    let Some((source, tokenizer)) = source.zip(tokenizer.clone()) else { return Ok(None) };
    let scan = if is_dry_run { Scan::All } else { Scan::Head };
    ExampleSet::open(source, data, max_samples, tokenizer, scan).map(Some)
}

fn plan_model(
    models: &mut Models,
    resolved: &Resolved<SftSettings>,
    resume: Option<&Checkpoint>,
    &Supervisor { host, reporter, .. }: &Supervisor,
) -> Result<Arc<Tokenizer>> {
    let settings @ SftSettings { data, model, trainer, .. } = &resolved.settings;
    models.seed = trainer.seed;
    let planned = models.add(Role::Actor, "model", model, Output::Tokens, true, host)?;
    planned.load.offload = settings.engine.optimizer_offload;
    planned.hints = PassHints {
        sequences: data.micro_batch_size_per_gpu,
        tokens: data.max_token_len_per_gpu,
        by_tokens: data.use_dynamic_bsz,
        ..planned.hints
    };
    models.check_outside(&trainer.default_local_dir)?;
    resume.map_or(Ok(()), |checkpoint| models.resume(checkpoint))?;
    let (tokenizer, has_end_marker) = load_tokenizer(models, resolved, resume)?;
    if !has_end_marker {
        reporter.warn(
            "the chat template ends the assistant's turn with no special token, so the model will \
             not learn to stop; set model.custom_chat_template to one that writes {{ eos_token }} \
             after each answer",
        );
    }
    Ok(tokenizer)
}

/// The actor's tokenizer, and whether its template ends the assistant's turn with a marker.
fn load_tokenizer(
    models: &mut Models,
    resolved: &Resolved<SftSettings>,
    resume: Option<&Checkpoint>,
) -> Result<(Arc<Tokenizer>, bool)> {
    let SftSettings { data, model, .. } = &resolved.settings;
    let template = model.custom_chat_template.as_deref();
    let mut tokenizer =
        models.tokenizer(Role::Actor, template, &data.apply_chat_template_kwargs)?;
    tokenizer.store_arguments(&resolved.shown()["data"]["apply_chat_template_kwargs"]);
    resume.map_or(Ok(()), |checkpoint| checkpoint.restore_date(&mut tokenizer))?;
    let has_end_marker = tokenizer.prepare_for_sft(data)?;
    Ok((Arc::new(tokenizer), has_end_marker))
}

fn run_plan(
    resolved: &Resolved<SftSettings>,
    models: &mut Models,
    SftData { examples, validation, epochs, .. }: &SftData,
    mut tokenizer: Arc<Tokenizer>,
    resume: Option<Checkpoint>,
) -> Result<RunPlan> {
    let SftSettings { data, trainer, .. } = &resolved.settings;
    // If every row has the same `enable_thinking`, checkpoints store it as they do the setting.
    let thinking = examples.summary().enable_thinking();
    if thinking != data.enable_thinking_default {
        let mut resolved = resolved.clone();
        resolved.settings.data.enable_thinking_default = thinking.or(data.enable_thinking_default);
        tokenizer = load_tokenizer(models, &resolved, resume.as_ref())?.0;
    }
    let in_steps = |period: Period| period.steps(epochs.steps_per_epoch());
    let mut spec = RunSpec::new("sft", resolved, trainer.resume_mode, resume);
    spec.inputs.add(TRAINING_DATA, Some(examples.fingerprint()));
    spec.inputs.add(VALIDATION_DATA, validation.as_ref().map(ExampleSet::fingerprint));
    spec.saved.push(saved_model(Role::Actor, trainer.max_ckpt_to_keep));
    spec.schedule = Schedule {
        total_steps: epochs.total_steps(trainer.total_epochs, trainer.total_training_steps),
        // As in verl, the last step is validated even with no period.
        validate_every: validation.as_ref().map(|_| trainer.test_freq.map_or(usize::MAX, in_steps)),
        save_every: trainer.save_freq.map(in_steps),
        rolling_save_s: trainer.rolling_save_s,
        save_last: trainer.save_last,
        log_every: 1,
        ..Schedule::default()
    };
    let (loggers, profile, origins) = (trainer.logger.clone(), trainer.profile, models.origins());
    Ok(RunPlan { spec, epochs: Some(*epochs), loggers, profile, tokenizer, origins })
}

fn describe_examples(examples: &ExampleSet) -> String {
    let summary = examples.summary();
    let mut line = format!(
        "{} of {:.0} tokens on average, at most {}",
        count(summary.rows, "conversation"),
        summary.lengths.mean(),
        summary.lengths.longest
    );
    if summary.truncated > 0 {
        line += &format!(
            "; {} truncated to data.max_length, {} of them to nothing to learn",
            summary.truncated, summary.without_targets
        );
    }
    line
}
