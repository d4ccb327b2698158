//! Reinforcement learning. Every algorithm is a choice inside [`RlTrainer::step`].

mod batch;
mod collect;
mod episodes;
mod pipeline;
mod plan;
mod records;
mod routes;
mod staleness;
mod statistics;
mod update;
mod utilisation;
mod validate;

use std::collections::BTreeSet;
use std::fs;
use std::mem::take;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use ferl_algo::{Algorithm, AlgorithmState};
use ferl_base::{IoContext, Problems, Result};
use ferl_config::{Resolved, RouterReplay, Settings, TrainingMode, resolve_partly};
use ferl_data::PromptSet;
use ferl_protocol::{Role, Worker};
use ferl_rollout::Position;
use ferl_runs::Cursor;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::batch::Batch;
use self::collect::{FailureWarnings, TrainingData};
use self::episodes::EpisodeWarnings;
use self::pipeline::Pipeline;
use self::plan::{Mode, RlPlan, evaluation};
use self::routes::{RouteStore, Stage};
use crate::metrics::MetricsExt;
use crate::run::{Halt, Run, TrainerState, announce};
use crate::supervisor::Supervisor;
use crate::trainer::{Trainer, run_loop};
use crate::{Host, Job, Metrics, Outcome, Reporter};

/// `ferl train`.
pub fn train(job: Job, host: &dyn Host, reporter: &dyn Reporter) -> Result<Outcome> {
    execute(job, Mode::Train, host, reporter)
}

/// `ferl eval`: one validation of a model, with no run folder.
pub fn evaluate(mut job: Job, host: &dyn Host, reporter: &dyn Reporter) -> Result<Outcome> {
    evaluation::point_at_run(&mut job)?;
    execute(job, Mode::Evaluate, host, reporter)
}

fn execute(job: Job, mode: Mode, host: &dyn Host, reporter: &dyn Reporter) -> Result<Outcome> {
    let mut problems = Problems::default();
    let mut resolved: Resolved<Settings> = resolve_partly(&job.sources, &mut problems);
    if mode == Mode::Evaluate {
        problems.check(evaluation::adopt_sampling(&mut resolved));
        problems.check(evaluation::check_varied(&resolved.settings));
    } else if let Err(error) = evaluation::check_varied(&resolved.settings) {
        // verl's scripts often ask for this, and training does not depend on it.
        resolved.warnings.push(format!("{error}\n  This run validates with one response."));
        resolved.settings.rollout.val_kwargs.n = 1;
    }
    let settings = &resolved.settings;
    if settings.model.path.is_empty() {
        return Err(problems.finish().expect_err("a missing model.path is a problem"));
    }
    resolved.warnings.iter().for_each(|warning| reporter.warn(warning));
    let folder = (mode == Mode::Train).then(|| settings.trainer.default_local_dir.clone());
    let supervisor = &Supervisor::new(settings.into(), folder, host, reporter)?;
    supervisor.supervise(job, |job| {
        let is_dry_run = job.dry_run;
        let RlPlan { components, collector, models, spec, launcher, run, summary } =
            RlPlan::make(job, &resolved, take(&mut problems), mode, supervisor)?;
        if let Some(outcome) = announce(run.as_ref(), &summary, &models, is_dry_run, supervisor)? {
            return Ok(outcome);
        }
        let (run, worker) = match run {
            Some(run) => Run::start(run, supervisor, || supervisor.load(models, &spec))?,
            None => (Run::evaluation(supervisor), supervisor.load(models, &spec)?),
        };
        if let Some(folder) = &settings.trainer.validation_data_dir {
            fs::create_dir_all(folder).at(folder, "make the folder")?;
        }
        supervisor.spread(&launcher, &settings.reward, &plugin_files(settings))?;
        let asynchrony = settings.asynchrony().placed(supervisor.is_separate());
        let pipeline = Pipeline::start(worker, collector, asynchrony, run.step)?;
        run_loop(&mut RlTrainer { components, pipeline }, run)
    })
}

/// The files that a node must see to run reward and tool processes.
fn plugin_files(settings: &Settings) -> Vec<&Path> {
    let (agent, multi_turn) = (&settings.rollout.agent, &settings.rollout.multi_turn);
    let environment = agent.environment.as_ref().and_then(|name| name.rsplit_once(':'));
    let files = [
        settings.reward.custom_reward_function.path.as_deref(),
        multi_turn.tool_config_path.as_deref(),
        multi_turn.function_tool_path.as_deref(),
        multi_turn.interaction_config_path.as_deref(),
        environment.map(|(file, _)| Path::new(file)),
    ];
    files.into_iter().flatten().filter(|file| file.is_file()).collect()
}

/// All that a run has besides its weights and its collector.
struct Components {
    settings: Settings,
    /// How many responses the samplers generate at once, over all replicas.
    capacity: usize,
    episodes: EpisodeWarnings,
    failures: FailureWarnings,
    eos_ids: Vec<u32>,
    validation: Option<Arc<PromptSet>>,
    /// `None` if the run only validates.
    training: Option<Training>,
}

struct Training {
    data: TrainingData,
    algorithm: Algorithm,
    routes: RouteStore,
}

/// The driver's part of a checkpoint.
#[derive(Serialize, Deserialize)]
struct State {
    /// The oldest draw that no step has used.
    cursor: Cursor,
    /// Later draws that steps have used, since they overtook it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    consumed: BTreeSet<u64>,
    algorithm: AlgorithmState,
}

struct RlTrainer {
    components: Components,
    pipeline: Pipeline,
}

impl Trainer for RlTrainer {
    fn step(&mut self, step: u64, run: &mut Run) -> Result<Metrics, Halt> {
        let Components { settings, episodes, failures, eos_ids, training, .. } =
            &mut self.components;
        let Training { data, algorithm, routes } = training.as_mut().expect("a run that trains");
        let (worker, needs) = (&mut self.pipeline, algorithm.needs().clone());
        let (start, mut metrics) = (Instant::now(), Metrics::new());
        worker.begin_step();

        let reference_period =
            settings.trainer.ref_update_freq.filter(|_| needs.pass_of(Role::Reference));
        if reference_period.is_some_and(|period| step.is_multiple_of(period as u64)) {
            (worker as &mut dyn Worker).copy(Role::Actor, Role::Reference)?;
        }

        // Collect and score.
        let sampling = collect::training_sampling(settings, eos_ids, needs.greedy_baseline);
        let temperature = sampling.params.temperature;
        routes.begin(Stage::Sampling, worker)?;
        let collected = metrics.time("gen", || data.collect(worker, sampling, settings, run))?;
        worker.begin_learning(run);
        routes.end(Stage::Sampling, worker)?;
        failures.report(&collected, run.reporter);
        // First, since a broken tool may be why too few groups survive.
        metrics.extend(episodes.report(&collected.episode_stats, "agent", run.reporter));
        collect::check_shortfall(&collected, settings, run)?;
        if let Some(folder) = &settings.trainer.rollout_data_dir {
            records::write(
                folder,
                step,
                &collected.groups,
                settings,
                &worker.collector.runner.tokenizer,
            )
            .map_err(Halt::Stopped)?;
        }
        let mut batch = Batch::new(&collected.groups, routes, settings, temperature);
        batch.complete_log_probs(worker).map_err(Halt::Stopped)?;

        run.show("scoring", None);
        batch.score_needed(worker, &needs, &mut metrics).map_err(Halt::Stopped)?;

        // Estimate advantages. Up to here a failure leaves the last step's state, which is saved.
        let before = algorithm.state();
        let prepared = metrics.time("adv", || algorithm.prepare(&batch.groups, step));
        let prepared =
            prepared.inspect_err(|_| algorithm.restore(before)).map_err(Halt::Stopped)?;
        // With nothing scored there is no mean score, rather than one of 0.
        if !batch.groups.is_empty() {
            metrics.extend(prepared.metrics);
        }

        // Update.
        worker.collector.commit();
        metrics.extend(data.describe(&collected, settings));
        let mut updater = update::Updater { worker, algorithm, batch: &batch, settings, step, run };
        if needs.pass_of(Role::Critic) {
            updater.update(Role::Critic, prepared.critic, &mut metrics)?;
        }
        if step >= settings.trainer.critic_warmup as u64 {
            updater.update(Role::Actor, prepared.actor, &mut metrics)?;
        }
        worker.end_step(step, &mut metrics, run)?;
        routes.end_step(worker.collector.oldest_version());
        metrics.extend(batch::describe(&collected.groups, settings, step, start.elapsed()));
        if settings.training_mode() != TrainingMode::Sync {
            metrics.extend(staleness::describe(&collected, step));
            metrics.extend(utilisation::describe(worker, &metrics, run.supervisor.topology()));
        }
        Ok(metrics)
    }

    fn validate(&mut self, step: u64, run: &mut Run) -> Result<Metrics, Halt> {
        validate::validate(&mut self.components, &mut self.pipeline, step, run)
    }
}

impl TrainerState for RlTrainer {
    fn worker(&mut self) -> &mut dyn Worker {
        &mut self.pipeline
    }

    fn state(&self) -> Value {
        let Position { first, consumed } = self.pipeline.collector.position().clone();
        let state =
            self.components.training.as_ref().map(|Training { data, algorithm, .. }| State {
                cursor: data.cursor_at(first),
                consumed,
                algorithm: algorithm.state(),
            });
        json!(state)
    }

    fn store_groups(&self, folder: &Path) -> Result<()> {
        // Without staleness no group outlives its step. Under R3 it would come back without routes.
        let is_r3 = self.components.settings.actor.router_replay.mode == RouterReplay::R3;
        if self.pipeline.asynchrony.max_staleness == 0 || is_r3 {
            return Ok(());
        }
        self.pipeline.collector.store(folder)
    }
}
