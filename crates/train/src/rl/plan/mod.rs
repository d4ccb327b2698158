//! Everything that `ferl train` and `ferl eval` check before they read any weights.

mod agents;
mod checks;
mod describe;
mod environments;
pub(super) mod evaluation;

use ferl_base::{Problems, Result, count};
use ferl_config::{Resolved, ResumeMode, Settings};
use ferl_data::Prefetcher;
use ferl_plugins::{FileKind, Launcher, PluginFile, PluginFiles};
use ferl_protocol::Role;
use ferl_reward::Overlong;
use ferl_rollout::{Collector, GroupRunner, Position, StoredGroups};
use ferl_runs::{
    Cursor, GROUPS, Inputs, REWARD_FUNCTION, RunSpec, Schedule, TRAINING_DATA, VALIDATION_DATA,
};
use serde_json::json;

use self::checks::{Checked, Planner, reference_moves};
use super::collect::TrainingData;
use super::{Components, State, Training};
use crate::checkpoint::saved_model;
use crate::plan::{Models, WorkerSpecs};
use crate::run::{RunPlan, passed};
use crate::supervisor::Supervisor;
use crate::{Job, Summary};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Train,
    Evaluate,
}

pub(super) struct RlPlan {
    pub components: Components,
    pub collector: Collector,
    pub models: Models,
    pub spec: WorkerSpecs,
    pub launcher: Launcher,
    /// `None` for an evaluation.
    pub run: Option<RunPlan>,
    pub summary: Summary,
}

impl RlPlan {
    pub fn make(
        job: Job,
        resolved: &Resolved<Settings>,
        problems: Problems,
        mode: Mode,
        supervisor: &Supervisor,
    ) -> Result<Self> {
        let (settings, is_dry_run, checksum) =
            (&resolved.settings, job.dry_run, job.reward_checksum);
        let mut planner = Planner::new(settings, mode, is_dry_run, problems, supervisor);
        let mut checked = planner.check(job, resolved);
        let mut summary = describe::summary(&checked, &planner);
        let spec = planner.hardware(&checked, &mut summary);
        let Planner { launcher, models, problems, .. } = planner;
        problems.finish()?;
        let (spec, launcher) = passed(spec.zip(launcher))?;

        let (mut run, mut stored) = (None, StoredGroups::default());
        if mode == Mode::Train {
            let inputs = inputs(&checked, checksum, &supervisor.sources);
            let run = run.insert(run_plan(resolved, &models, &mut checked, inputs)?);
            run.describe(&mut summary);
            stored = stored_groups(&run.spec, &mut summary)?;
        } else if settings.trainer.resume_mode == ResumeMode::ResumePath {
            summary.add("no effect", "trainer.resume_from_path: `ferl eval` scores model.path, which may name a checkpoint");
        }
        summary.add_settings(resolved, is_dry_run);
        let (mut components, runner) = components(settings, checked, &models, &spec)?;
        let position = match components.training.as_mut().zip(run.as_ref()) {
            Some((training, run)) => resume(training, run)?,
            None => Position::default(),
        };
        let mut collector = Collector::new(runner, settings.reward.max_failure_fraction, position);
        collector.restore(stored);
        Ok(Self { components, collector, models, spec, launcher, run, summary })
    }
}

/// Restores the driver's state from the run's checkpoint, if it has one.
fn resume(Training { data, algorithm, .. }: &mut Training, run: &RunPlan) -> Result<Position> {
    let Some(checkpoint) = &run.spec.resume else { return Ok(Position::default()) };
    let State { cursor, mut consumed, algorithm: saved } = checkpoint.state()?;
    algorithm.restore(saved);
    data.start = run.resumed_cursor(cursor);
    // They are all of the cursor's epoch, which another batch size may have shortened.
    consumed.retain(|&draw| {
        !run.is_reordered() && draw > cursor.draws && data.cursor_at(draw).epoch == cursor.epoch
    });
    Ok(Position { first: cursor.draws, consumed })
}

/// The finished groups of the run's checkpoint, unless this run might sample or score them otherwise.
fn stored_groups(spec: &RunSpec, summary: &mut Summary) -> Result<StoredGroups> {
    let resume = spec.resume.as_ref().filter(|_| !spec.schedule.only_validate);
    let Some((checkpoint, folder)) = resume.and_then(|it| Some((it, it.folder(GROUPS)?))) else {
        return Ok(StoredGroups::default());
    };
    if !spec.agrees_on_groups(checkpoint) {
        let text =
            "the checkpoint's finished groups are sampled again, since the changes may affect them";
        summary.add("groups", text);
        return Ok(StoredGroups::default());
    }
    let stored = StoredGroups::read(&folder)?;
    let groups = count(stored.len(), "finished group");
    summary.add("groups", format!("{groups} restored from the checkpoint"));
    Ok(stored)
}

fn components(
    settings: &Settings,
    checked: Checked,
    models: &Models,
    spec: &WorkerSpecs,
) -> Result<(Components, GroupRunner)> {
    let Checked { algorithm, routes, filter, prompts, epochs, validation, .. } = checked;
    let data = prompts.zip(epochs).map(|(prompts, epochs)| TrainingData {
        prompts: Prefetcher::new(prompts.into()).into(),
        epochs,
        start: Cursor::default(),
        filter,
    });
    let training =
        data.zip(algorithm).map(|(data, algorithm)| Training { data, algorithm, routes });
    let (tokenizer, reward_source) = passed(checked.tokenizer.zip(checked.reward_source))?;
    let eos_ids = models.eos_ids(&tokenizer);
    let (overlong, on_failure) = (Overlong::new(&settings.reward)?, settings.reward.on_failure);
    let runner = GroupRunner::new(tokenizer, reward_source, checked.agents, overlong, on_failure);
    let capacity = spec.capacity();
    let (settings, (episodes, failures)) = (settings.clone(), Default::default());
    let validation = validation.map(Into::into);
    Ok((
        Components { settings, capacity, episodes, failures, eos_ids, validation, training },
        runner,
    ))
}

fn inputs(checked: &Checked, reward_checksum: Option<u32>, plugins: &PluginFiles) -> Inputs {
    let mut inputs = Inputs::default();
    for (name, set) in [(TRAINING_DATA, &checked.prompts), (VALIDATION_DATA, &checked.validation)] {
        if let Some(set) = set {
            inputs.add_data(name, set.fingerprint(), set.summary().media.checksums());
        }
    }
    inputs.add(REWARD_FUNCTION, reward_checksum);
    let tools = checked.routing.as_ref().map(|routing| json!(routing.tools).to_string());
    inputs.add("the list of tools", tools.map(|tools| crc32fast::hash(tools.as_bytes())));
    for (file, PluginFile { kind, bytes }) in plugins.snapshot() {
        match kind {
            FileKind::Code => inputs.add_code(file, &bytes),
            FileKind::Config => inputs.add_config(&file, &bytes),
        }
    }
    inputs
}

/// Takes the checkpoint out of `checked`.
fn run_plan(
    resolved: &Resolved<Settings>,
    models: &Models,
    checked: &mut Checked,
    inputs: Inputs,
) -> Result<RunPlan> {
    let settings @ Settings { trainer, .. } = &resolved.settings;
    let mut spec = RunSpec::new("train", resolved, trainer.resume_mode, checked.resume.take());
    spec.inputs = inputs;
    spec.saved.push(saved_model(Role::Actor, trainer.max_actor_ckpt_to_keep));
    if models.has(Role::Critic) {
        spec.saved.push(saved_model(Role::Critic, trainer.max_critic_ckpt_to_keep));
    }
    if models.has(Role::Reference) && reference_moves(settings, spec.resume.as_ref()) {
        spec.saved.push(saved_model(Role::Reference, trainer.max_actor_ckpt_to_keep));
    }
    let record_folders = trainer.rollout_data_dir.iter().chain(&trainer.validation_data_dir);
    spec.record_folders.extend(record_folders.cloned());
    spec.schedule = Schedule {
        total_steps: checked.total_steps(settings),
        validate_first: trainer.val_before_train,
        only_validate: trainer.val_only,
        validate_every: settings.validate_every().filter(|_| checked.validation.is_some()),
        save_every: settings.save_every(),
        rolling_save_s: trainer.rolling_save_s,
        save_last: trainer.save_last,
        log_every: trainer.log_freq,
    };
    let (loggers, profile, origins) = (trainer.logger.clone(), trainer.profile, models.origins());
    let (epochs, tokenizer) = (checked.epochs, passed(checked.tokenizer.clone())?);
    Ok(RunPlan { spec, epochs, loggers, profile, tokenizer, origins })
}
