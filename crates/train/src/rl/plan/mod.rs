//! Everything that `ferl train` and `ferl eval` check before they read any weights.

mod agents;
mod checks;
mod describe;
pub(super) mod evaluation;

use std::sync::Arc;

use ferl_algo::Algorithm;
use ferl_base::{Error, Problems, Result};
use ferl_config::{Resolved, ResumeMode, Settings};
use ferl_data::{PromptSet, Tokenizer};
use ferl_protocol::{Role, WorkerSpec};
use ferl_reward::{Launcher, Overlong};
use ferl_rollout::{Collector, Filter, Judge};
use serde_json::json;

use self::checks::{Planner, reference_moves};
use self::describe::{describe_inherited, describe_prompts, describe_training};
use super::collect::TrainingData;
use super::{Setup, State, Training};
use crate::cursor::Cursor;
use crate::plan::{Epochs, Models};
use crate::run::{
    Checkpoint, Inputs, REWARD_FUNCTION, RunPlan, Schedule, TRAINING_DATA, VALIDATION_DATA,
    is_folder_named,
};
use crate::supervisor::Supervisor;
use crate::{Job, RunInfo, Summary};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Train,
    Evaluate,
}

pub(super) struct Plan {
    pub setup: Setup,
    pub models: Models,
    pub spec: WorkerSpec,
    pub launcher: Launcher,
    /// `None` for an evaluation.
    pub run: Option<RunPlan>,
    pub summary: Summary,
}

impl Plan {
    pub fn make(
        job: Job,
        resolved: Resolved<Settings>,
        mut problems: Problems,
        purpose: Purpose,
        supervisor: &Supervisor,
    ) -> Result<Self> {
        let (settings, host) = (&resolved.settings, supervisor.host);
        let trains = purpose == Purpose::Train && !settings.trainer.val_only;
        let mut models = Models::default();
        models.seed = settings.rollout.seed;
        let launcher = problems.check(Launcher::with_sources(
            host.python(),
            &settings.reward,
            supervisor.sources.clone(),
        ));
        let mut planner = Planner {
            settings,
            host,
            reporter: supervisor.reporter,
            trains,
            is_dry_run: job.dry_run,
            launcher,
            models,
            problems,
        };

        let algorithm = trains
            .then(|| planner.problems.check(Algorithm::new(settings, &job.plugins)))
            .flatten();
        let filter =
            trains.then(|| planner.problems.check(Filter::new(settings))).flatten().flatten();
        planner.folders(purpose);
        let resume = (purpose == Purpose::Train).then(|| planner.resume(supervisor)).flatten();
        let mut tokenizer = planner.models(algorithm.as_ref(), resume.as_ref());
        let mut judge = planner.judge(job.reward);
        let actors = tokenizer.as_mut().and_then(Arc::get_mut);
        let settled = settle_templates(actors, judge.as_mut(), &resolved, resume.as_ref());
        planner.problems.check(settled);
        let (agents, routing) = (tokenizer.as_ref().zip(planner.launcher.as_ref()))
            .map(|(tokenizer, launcher)| {
                agents::load(settings, &planner.models, tokenizer, launcher)
            })
            .and_then(|loaded| planner.problems.check(loaded))
            .unzip();
        let mut read = |split, rows| {
            planner.prompts(split, rows, tokenizer.as_ref(), routing.as_ref(), judge.as_ref())
        };
        let prompts = trains.then(|| read("train", job.train_rows)).flatten();
        let validation = read("val", job.val_rows);
        let epochs = (prompts.as_ref())
            .and_then(|prompts| planner.problems.check(epochs(prompts, settings, resume.as_ref())));

        let mut summary = Summary::default();
        planner.models.describe(&mut summary);
        tokenizer.iter().for_each(|it| describe_inherited(it, settings, &mut summary));
        for (topic, prompts) in [("data", &prompts), ("validation", &validation)] {
            summary
                .lines
                .extend(prompts.as_ref().map(|prompts| (topic, describe_prompts(prompts))));
        }
        let sets = || prompts.iter().chain(&validation);
        if let Some((routing, tokenizer)) = routing.as_ref().zip(tokenizer.as_ref()) {
            agents::describe(routing, sets(), tokenizer, &mut summary, supervisor.reporter);
            agents::list_unread(settings, routing, sets(), &mut summary);
        }
        if let Some(Judge::Function { scorer, .. }) = &judge
            && routing.as_ref().is_none_or(|routing| agents::needs_judge(routing, sets()))
        {
            summary.add("reward", scorer.describe());
        }
        if let Some(algorithm) = &algorithm {
            describe_training(settings, algorithm, total_steps(settings, epochs), &mut summary);
        }
        let spec =
            planner.hardware(supervisor, prompts.as_ref(), validation.as_ref(), &mut summary);
        let Planner { launcher, models, problems, .. } = planner;
        problems.finish()?;
        let (Some(tokenizer), Some(judge), Some(spec), Some(launcher)) =
            (tokenizer, judge, spec, launcher)
        else {
            return Err(Error::internal("plan", "a check failed without a problem"));
        };

        let run = (purpose == Purpose::Train).then(|| {
            let mut inputs = Inputs::default();
            inputs.add(TRAINING_DATA, prompts.as_ref().map(PromptSet::fingerprint));
            inputs.add(VALIDATION_DATA, validation.as_ref().map(PromptSet::fingerprint));
            inputs.add(REWARD_FUNCTION, job.reward_checksum);
            let tools = routing.as_ref().map(|routing| json!(routing.tools).to_string());
            inputs.add("the list of tools", tools.map(|tools| crc32fast::hash(tools.as_bytes())));
            inputs.add_plugins(&supervisor.sources);
            run_plan(&resolved, &models, epochs, inputs, validation.is_some(), &tokenizer, resume)
        });
        run.iter().for_each(|run| run.describe(&mut summary));
        let mut training =
            algorithm.zip(prompts).zip(epochs).map(|((algorithm, prompts), epochs)| Training {
                data: TrainingData { prompts, epochs, cursor: Cursor::default(), filter },
                reference_period: settings
                    .trainer
                    .ref_update_freq
                    .filter(|_| algorithm.needs().reference),
                algorithm,
            });
        if let (Some(training), Some(run @ RunPlan { resume: Some(checkpoint), .. })) =
            (&mut training, &run)
        {
            let state: State = checkpoint.state()?;
            training.data.cursor = run.resumed_cursor(state.cursor);
            training.algorithm.restore(state.algorithm);
        }
        if purpose == Purpose::Evaluate && settings.trainer.resume_mode == ResumeMode::ResumePath {
            summary.add("no effect", "trainer.resume_from_path: `ferl eval` scores model.path, which may name a checkpoint");
        }
        summary.add_settings(&resolved, job.dry_run);

        let eos_ids = models.eos_ids(&tokenizer);
        let collector = Collector {
            tokenizer,
            judge,
            agents: agents.flatten(),
            overlong: Overlong::new(&settings.reward)?,
            max_failure_fraction: settings.reward.max_failure_fraction,
            on_failure: settings.reward.on_failure,
            capacity: spec.sampler.max_sequences * spec.place.layout.data,
        };
        let setup = Setup {
            settings: resolved.settings,
            collector,
            episodes: Default::default(),
            failures: Default::default(),
            eos_ids,
            validation,
            training,
        };
        Ok(Self { setup, models, spec, launcher, run, summary })
    }
}

/// Has checkpoints keep the template's arguments, and a resumed run the date that it began with.
fn settle_templates(
    actor: Option<&mut Tokenizer>,
    judge: Option<&mut Judge>,
    resolved: &Resolved<Settings>,
    resume: Option<&Checkpoint>,
) -> Result<()> {
    let Some(actor) = actor else { return Ok(()) };
    actor.store_arguments(&resolved.shown()["data"]["apply_chat_template_kwargs"]);
    let Some(checkpoint) = resume else { return Ok(()) };
    if let Some(Judge::Model { tokenizer, .. }) = judge {
        checkpoint.restore_date(tokenizer)?;
    }
    checkpoint.restore_date(actor)
}

fn epochs(prompts: &PromptSet, settings: &Settings, resume: Option<&Checkpoint>) -> Result<Epochs> {
    let data = &settings.data;
    let seed = data.shuffle.then_some(data.seed.unwrap_or(0));
    let epochs = Epochs::new(prompts.len(), prompts.fingerprint(), data.train_batch_size, seed)?;
    Ok(resume.map_or(epochs, |checkpoint| checkpoint.resume_epochs(epochs)))
}

fn total_steps(Settings { trainer, .. }: &Settings, epochs: Option<Epochs>) -> u64 {
    epochs.map_or(0, |it| it.total_steps(trainer.total_epochs, trainer.total_training_steps))
}

fn run_plan(
    resolved: &Resolved<Settings>,
    models: &Models,
    epochs: Option<Epochs>,
    inputs: Inputs,
    has_validation: bool,
    tokenizer: &Arc<Tokenizer>,
    resume: Option<Checkpoint>,
) -> RunPlan {
    let trainer = &resolved.settings.trainer;
    let mut saved = vec![(Role::Actor, trainer.max_actor_ckpt_to_keep)];
    if models.has(Role::Critic) {
        saved.push((Role::Critic, trainer.max_critic_ckpt_to_keep));
    }
    if models.has(Role::Reference) && reference_moves(&resolved.settings, resume.as_ref()) {
        saved.push((Role::Reference, trainer.max_actor_ckpt_to_keep));
    }
    RunPlan {
        command: "train",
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
        epochs,
        loggers: trainer.logger.clone(),
        schedule: Schedule {
            total_steps: total_steps(&resolved.settings, epochs),
            validate_first: trainer.val_before_train,
            only_validate: trainer.val_only,
            validate_every: trainer.test_freq.filter(|_| has_validation),
            save_every: trainer.save_freq,
            roll_every_s: trainer.rolling_save_s,
            save_last: trainer.save_last,
            log_every: trainer.log_freq,
        },
        saved,
        profile: trainer.profile,
        record_folders: (trainer.rollout_data_dir.iter().chain(&trainer.validation_data_dir))
            .cloned()
            .collect(),
        tokenizer: tokenizer.clone(),
        origins: models.origins(),
        resume_mode: trainer.resume_mode,
        resume,
    }
}
