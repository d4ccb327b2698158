//! Supervised fine-tuning, on the same models, loop and checkpoints as RL.

mod trainer;

use std::mem::take;
use std::sync::Arc;

use ferl_base::{Error, Problems, Result, count};
use ferl_config::{Period, Resolved, SftSettings, resolve_partly};
use ferl_data::{ExampleSet, Scan, Tokenizer};
use ferl_model::Output;
use ferl_protocol::Role;
use serde_json::json;

use self::trainer::Trainer;
use crate::cursor::Cursor;
use crate::drive::drive;
use crate::plan::{self, Epochs, Models, PassHints, Rows, Workload};
use crate::run::{
    Checkpoint, Inputs, ResumeSettings, Run, RunPlan, Schedule, TRAINING_DATA, VALIDATION_DATA,
    announce, find_resume, is_folder_named,
};
use crate::supervisor::Supervisor;
use crate::{Host, Job, Outcome, Reporter, RunInfo, Summary};

/// `ferl sft`.
pub fn sft(job: Job, host: &dyn Host, reporter: &dyn Reporter) -> Result<Outcome> {
    let mut problems = Problems::default();
    let resolved: Resolved<SftSettings> = resolve_partly(&job.sources, &mut problems);
    if resolved.settings.model.path.is_empty() {
        return Err(problems.finish().expect_err("a missing model.path is a problem"));
    }
    resolved.warnings.iter().for_each(|warning| reporter.warn(warning));
    let folder = Some(resolved.settings.trainer.default_local_dir.clone());
    let supervisor = Supervisor::new((&resolved.settings).into(), folder, host, reporter)?;
    supervisor
        .supervise(job, |job| attempt(job, resolved.clone(), take(&mut problems), &supervisor))
}

fn attempt(
    job: Job,
    resolved: Resolved<SftSettings>,
    mut problems: Problems,
    supervisor: &Supervisor,
) -> Result<Outcome> {
    let (host, reporter) = (supervisor.host, supervisor.reporter);
    let SftSettings { data, trainer, .. } = &resolved.settings;
    problems.check(plan::check_writable(&trainer.default_local_dir, "trainer.default_local_dir"));
    let resume = ResumeSettings {
        command: "sft",
        folder: &trainer.default_local_dir,
        mode: trainer.resume_mode,
        from: trainer.resume_from_path.as_deref(),
        read_files: !job.dry_run && problems.is_empty(),
        owns_folder: supervisor.has_begun(),
    };
    let resume = problems.check(find_resume(&resume, reporter)).flatten();
    let mut models = Models::default();
    let tokenizer = problems.check(plan_model(&mut models, &resolved, resume.as_ref(), supervisor));
    let mut summary = Summary::default();
    models.describe(&mut summary);

    let mut open = |split, files, in_memory, max_samples| {
        let rows = Rows { split, files, in_memory, class: &data.custom_cls };
        let source = problems.check(rows.open(
            split == "train",
            models.actor_tokenizer_folder(),
            &json!(data),
            host,
        ))??;
        let scan = if job.dry_run { Scan::All } else { Scan::Head };
        let examples = problems.check(ExampleSet::open(
            source,
            data,
            max_samples,
            tokenizer.clone()?,
            scan,
        ))?;
        summary.add(
            if split == "train" { "data" } else { "validation" },
            describe_examples(&examples),
        );
        Some(examples)
    };
    let examples = open("train", &data.train_files, job.train_rows, data.train_max_samples);
    let validation = open("val", &data.val_files, job.val_rows, data.val_max_samples);
    let epochs = examples.as_ref().and_then(|examples| {
        let (batch, seed) = (data.train_batch_size, Some(trainer.seed));
        let epochs =
            problems.check(Epochs::new(examples.len(), examples.fingerprint(), batch, seed))?;
        Some(resume.as_ref().map_or(epochs, |checkpoint| checkpoint.resume_epochs(epochs)))
    });
    let workload = Workload::unsampled(data.max_length, data.train_batch_size);
    let spec = (models.has(Role::Actor))
        .then(|| supervisor.place(&mut models, &workload, job.dry_run, &mut problems, &mut summary))
        .flatten();
    problems.finish()?;
    let (Some(tokenizer), Some(examples), Some(epochs), Some(spec)) =
        (tokenizer, examples, epochs, spec)
    else {
        return Err(Error::internal("plan", "a check failed without a problem"));
    };

    let cursor = resume.as_ref().map_or(Ok(Cursor::default()), Checkpoint::state)?;
    let mut inputs = Inputs::default();
    inputs.add(TRAINING_DATA, Some(examples.fingerprint()));
    inputs.add(VALIDATION_DATA, validation.as_ref().map(ExampleSet::fingerprint));
    // A column that says the same in every row follows the checkpoint, as the setting does.
    let tokenizer = match examples.summary().enable_thinking() {
        thinking if thinking == data.enable_thinking_default => tokenizer,
        thinking => {
            let mut resolved = resolved.clone();
            resolved.settings.data.enable_thinking_default =
                thinking.or(data.enable_thinking_default);
            load_tokenizer(&mut models, &resolved, resume.as_ref())?.0
        }
    };
    let run = run_plan(&resolved, &models, epochs, inputs, validation.is_some(), tokenizer, resume);
    let cursor = run.resumed_cursor(cursor);
    let total_steps = run.schedule.total_steps;
    summary.add(
        "steps",
        format!("{total_steps}, each of {}", count(data.train_batch_size, "conversation")),
    );
    summary.add_epoch_limit(total_steps, trainer.total_training_steps);
    run.describe(&mut summary);
    summary.add_settings(&resolved, job.dry_run);
    if let Some(outcome) = announce(Some(&run), &summary, &models, job.dry_run, supervisor)? {
        return Ok(outcome);
    }
    let (run, worker) = Run::start(run, supervisor, || supervisor.load(models, &spec))?;
    drive(
        &mut Trainer { settings: resolved.settings, worker, examples, validation, epochs, cursor },
        run,
    )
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

/// Also says whether its template ends the assistant's turn with a marker.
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
    models: &Models,
    epochs: Epochs,
    inputs: Inputs,
    has_validation: bool,
    tokenizer: Arc<Tokenizer>,
    resume: Option<Checkpoint>,
) -> RunPlan {
    let trainer = &resolved.settings.trainer;
    let in_steps = |period: Period| period.steps(epochs.steps_per_epoch());
    RunPlan {
        command: "sft",
        info: RunInfo::new(
            &trainer.project_name,
            &trainer.experiment_name,
            &trainer.default_local_dir,
            resolved.shown(),
            resume.as_ref(),
        ),
        settings_yaml: resolved.to_yaml(),
        is_folder_named: is_folder_named(resolved),
        inputs,
        epochs: Some(epochs),
        loggers: trainer.logger.clone(),
        schedule: Schedule {
            total_steps: epochs.total_steps(trainer.total_epochs, trainer.total_training_steps),
            // As in verl, the last step is validated even with no period.
            validate_every: has_validation.then(|| trainer.test_freq.map_or(usize::MAX, in_steps)),
            save_every: trainer.save_freq.map(in_steps),
            roll_every_s: trainer.rolling_save_s,
            save_last: trainer.save_last,
            log_every: 1,
            ..Schedule::default()
        },
        saved: vec![(Role::Actor, trainer.max_ckpt_to_keep)],
        record_folders: Vec::new(),
        profile: trainer.profile,
        tokenizer,
        origins: models.origins(),
        resume_mode: trainer.resume_mode,
        resume,
    }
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
