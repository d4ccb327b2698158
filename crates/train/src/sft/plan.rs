//! Everything that `ferl sft` checks before it reads any weights.

use std::mem::take;
use std::sync::Arc;

use ferl_base::{Problems, Result, count};
use ferl_config::{Period, Resolved, SftSettings};
use ferl_data::{Dataset, ExampleSet, Prefetcher, RowSource, Scan, Tokenizer};
use ferl_protocol::{Output, Role};
use ferl_runs::{
    Checkpoint, Cursor, ResumeSettings, RunSpec, Schedule, TRAINING_DATA, VALIDATION_DATA,
    find_resume,
};
use serde_json::json;

use super::trainer::SftData;
use crate::checkpoint::{restore_date, saved_model};
use crate::plan::{self, Epochs, Models, OffloadHints, PassHints, Rows, WorkerSpecs, Workload};
use crate::run::{RunPlan, passed, resumed_epochs};
use crate::supervisor::Supervisor;
use crate::{Job, Summary};

pub(super) struct SftPlan {
    pub data: SftData,
    pub models: Models,
    pub spec: WorkerSpecs,
    pub run: RunPlan,
    pub summary: Summary,
}

/// A check that fails records its problem and gives `None`, and the other checks still run.
struct Planner<'a> {
    resolved: &'a Resolved<SftSettings>,
    supervisor: &'a Supervisor<'a>,
    is_dry_run: bool,
    resume: Option<Checkpoint>,
    models: Models,
    problems: Problems,
    summary: Summary,
}

impl SftPlan {
    pub fn make(
        job: Job,
        resolved: &Resolved<SftSettings>,
        problems: Problems,
        supervisor: &Supervisor,
    ) -> Result<Self> {
        let (is_dry_run, (resume, models, summary)) = (job.dry_run, Default::default());
        let mut planner =
            Planner { resolved, supervisor, is_dry_run, resume, models, problems, summary };
        let checked = planner.check(job);
        take(&mut planner.problems).finish()?;
        let (tokenizer, mut data, spec) = passed(checked)?;
        let cursor = planner.resume.as_ref().map_or(Ok(data.cursor), Checkpoint::state)?;
        let run = planner.run_plan(&data, tokenizer)?;
        data.cursor = run.resumed_cursor(cursor);

        let (Planner { models, mut summary, .. }, settings) = (planner, &resolved.settings);
        let (steps, batch) = (run.spec.schedule.total_steps, settings.data.train_batch_size);
        summary.add("steps", format!("{steps}, each of {}", count(batch, "conversation")));
        summary.add_epoch_limit(steps, settings.trainer.total_training_steps);
        run.describe(&mut summary);
        summary.add_settings(resolved, is_dry_run);
        Ok(Self { data, models, spec, run, summary })
    }
}

impl Planner<'_> {
    fn check(&mut self, job: Job) -> Option<(Arc<Tokenizer>, SftData, WorkerSpecs)> {
        let SftSettings { data, trainer, .. } = &self.resolved.settings;
        let (folder, key) = (&trainer.default_local_dir, "trainer.default_local_dir");
        self.problems.check(plan::check_writable(folder, key));
        let resume = ResumeSettings {
            command: "sft",
            folder,
            mode: trainer.resume_mode,
            from: trainer.resume_from_path.as_deref(),
            read_files: !self.is_dry_run && self.problems.is_empty(),
            owns_folder: self.supervisor.has_begun(),
        };
        self.resume =
            self.problems.check(find_resume(&resume, &self.supervisor.reporter)).flatten();
        let tokenizer = self.model();
        let tokenizer = self.problems.check(tokenizer);
        self.models.describe(&mut self.summary);
        let examples = self.examples("train", job.train_rows, tokenizer.clone());
        let validation = self.examples("val", job.val_rows, tokenizer.clone());
        let media = examples.iter().chain(&validation).map(|set| &set.summary().media);
        self.models.note_unused_tower(media, &mut self.summary);
        let (batch, seed) = (data.train_batch_size, Some(trainer.seed));
        let epochs = |set: &ExampleSet| Epochs::new(set.len(), set.fingerprint(), batch, seed);
        let epochs = examples.as_ref().and_then(|examples| self.problems.check(epochs(examples)));
        self.models.has(Role::Actor).then_some(())?;
        let workload = Workload::unsampled(data.max_length, batch);
        let Self { supervisor, models, problems, summary, .. } = self;
        let spec = supervisor.place(models, &workload, job.dry_run, problems, summary)?;
        let (epochs, cursor) = (resumed_epochs(epochs?, self.resume.as_ref()), Cursor::default());
        let (examples, validation) = (Prefetcher::new(examples?.into()), validation.map(Arc::new));
        Some((tokenizer?, SftData { examples, validation, epochs, cursor }, spec))
    }

    /// Plans the actor, and returns its tokenizer.
    fn model(&mut self) -> Result<Arc<Tokenizer>> {
        let settings @ SftSettings { data, model, trainer, .. } = &self.resolved.settings;
        let (models, host) = (&mut self.models, self.supervisor.host);
        models.seed = trainer.seed;
        let planned = models.add(Role::Actor, "model", model, Output::Tokens, true, host)?;
        planned.offload =
            OffloadHints::new(self.resolved, "engine", false, settings.engine.optimizer_offload);
        planned.hints = PassHints {
            sequences: data.micro_batch_size_per_gpu,
            tokens: data.max_token_len_per_gpu,
            by_tokens: data.use_dynamic_bsz,
            ..planned.hints
        };
        models.check_outside(&trainer.default_local_dir)?;
        self.resume.iter().try_for_each(|checkpoint| models.resume(checkpoint))?;
        let (tokenizer, has_end_marker) = self.tokenizer(self.resolved)?;
        if !has_end_marker {
            self.supervisor.reporter.warn(
                "the chat template ends the assistant's turn with no special token, so the model will \
                 not learn to stop; set model.custom_chat_template to one that writes {{ eos_token }} \
                 after each answer",
            );
        }
        Ok(tokenizer)
    }

    /// The actor's tokenizer, and whether its template ends the assistant's turn with a marker.
    fn tokenizer(&mut self, resolved: &Resolved<SftSettings>) -> Result<(Arc<Tokenizer>, bool)> {
        let SftSettings { data, model, .. } = &resolved.settings;
        let (template, arguments) = (&model.custom_chat_template, &data.apply_chat_template_kwargs);
        let mut tokenizer = self.models.tokenizer(Role::Actor, template.as_deref(), arguments)?;
        self.models.attach_media(
            &mut tokenizer,
            &data.mm_processor_kwargs,
            self.supervisor.host,
        )?;
        tokenizer.store_arguments(&resolved.shown()["data"]["apply_chat_template_kwargs"]);
        restore_date(self.resume.as_ref(), &mut tokenizer)?;
        let has_end_marker = tokenizer.prepare_for_sft(data)?;
        Ok((Arc::new(tokenizer), has_end_marker))
    }

    fn examples(
        &mut self,
        split: &'static str,
        in_memory: Option<Arc<dyn RowSource>>,
        tokenizer: Option<Arc<Tokenizer>>,
    ) -> Option<ExampleSet> {
        let data = &self.resolved.settings.data;
        let (topic, files, max_samples) = match split {
            "train" => ("data", &data.train_files, data.train_max_samples),
            _ => ("validation", &data.val_files, data.val_max_samples),
        };
        let media_columns = [&*data.image_key, &data.video_key];
        let rows = Rows { split, files, in_memory, class: &data.custom_cls, media_columns };
        let (folder, host) = (self.models.actor_tokenizer_folder(), self.supervisor.host);
        let source =
            self.problems.check(rows.open(split == "train", folder, &json!(data), host))??;
        let scan = if self.is_dry_run { Scan::Decoded } else { Scan::Head };
        let examples = ExampleSet::open(source, data, max_samples, tokenizer?, scan);
        let examples = self.problems.check(examples)?;
        self.summary.add(topic, describe_examples(&examples));
        examples.summary().media.warning().inspect(|it| self.supervisor.reporter.warn(it));
        Some(examples)
    }

    fn run_plan(&mut self, sets: &SftData, mut tokenizer: Arc<Tokenizer>) -> Result<RunPlan> {
        let SftData { examples, validation, epochs, .. } = sets;
        let examples = examples.dataset();
        let SftSettings { data, trainer, .. } = &self.resolved.settings;
        // If every row has the same `enable_thinking`, checkpoints store it as they do the setting.
        let (thinking, default) =
            (examples.summary().enable_thinking(), data.enable_thinking_default);
        if thinking != default {
            let mut resolved = self.resolved.clone();
            resolved.settings.data.enable_thinking_default = thinking.or(default);
            tokenizer = self.tokenizer(&resolved)?.0;
        }
        let in_steps = |period: Period| period.steps(epochs.steps_per_epoch());
        let mut spec = RunSpec::new("sft", self.resolved, trainer.resume_mode, self.resume.take());
        let validated = validation.as_deref().map(|set| (VALIDATION_DATA, set));
        for (name, set) in [(TRAINING_DATA, examples)].into_iter().chain(validated) {
            spec.inputs.add_data(name, set.fingerprint(), set.summary().media.checksums());
        }
        spec.saved.push(saved_model(Role::Actor, trainer.max_ckpt_to_keep));
        // As in verl, the last step is validated even with no period.
        let test_period = trainer.test_freq.map_or(usize::MAX, in_steps);
        spec.schedule = Schedule {
            total_steps: epochs.total_steps(trainer.total_epochs, trainer.total_training_steps),
            validate_every: validation.is_some().then_some(test_period),
            save_every: trainer.save_freq.map(in_steps),
            rolling_save_s: trainer.rolling_save_s,
            save_last: trainer.save_last,
            log_every: 1,
            ..Schedule::default()
        };
        let (loggers, origins) = (trainer.logger.clone(), self.models.origins());
        Ok(RunPlan {
            spec,
            epochs: Some(*epochs),
            loggers,
            profile: trainer.profile,
            tokenizer,
            origins,
        })
    }
}

fn describe_examples(examples: &ExampleSet) -> String {
    let summary = examples.summary();
    let (rows, lengths) = (count(summary.rows, "conversation"), &summary.lengths);
    let mut line =
        format!("{rows} of {:.0} tokens on average, at most {}", lengths.mean(), lengths.longest);
    line += &summary.media.describe();
    if summary.truncated > 0 {
        let (cut, empty) = (summary.truncated, summary.without_targets);
        line +=
            &format!("; {cut} truncated to data.max_length, {empty} of them to nothing to learn");
    }
    line
}
