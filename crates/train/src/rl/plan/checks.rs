//! The plan's checks, one method for each.

use std::path::{PathBuf, absolute};
use std::sync::Arc;

use ferl_algo::Algorithm;
use ferl_base::{Error, Problems, Result};
use ferl_config::{Asynchrony, ModelSettings, Resolved, Settings};
use ferl_data::{
    Dataset, PromptSet, Routing, RowSource, SINGLE_TURN, Scan, Split, Tokenizer,
    lists_environments, open_environments,
};
use ferl_plugins::Launcher;
use ferl_protocol::{Output, Role};
use ferl_reward::{Overlong, RewardFunction, Scorer};
use ferl_rollout::formats::{ChosenFormat, host_functions};
use ferl_rollout::{Agents, Filter, RewardSource};
use ferl_runs::{Checkpoint, ResumeSettings, find_resume};
use serde_json::{Map, json};

use super::{Mode, agents, environments};
use crate::checkpoint::{CheckpointExt, restore_date};
use crate::plan::{
    self, Epochs, Models, OffloadHints, PassHints, Rows, SamplingLoad, WorkerSpecs, Workload,
};
use crate::rl::routes::RouteStore;
use crate::run::resumed_epochs;
use crate::supervisor::Supervisor;
use crate::{Job, Summary};

/// A check that fails records its problem and gives `None`. Those that depend on it are skipped,
/// and all others still run.
pub(super) struct Planner<'a> {
    pub settings: &'a Settings,
    pub supervisor: &'a Supervisor<'a>,
    mode: Mode,
    trains: bool,
    is_dry_run: bool,
    pub launcher: Option<Launcher>,
    pub models: Models,
    pub problems: Problems,
}

/// What the checks have made. A part is `None` if the run does not need it, or its check failed.
#[derive(Default)]
pub(super) struct Checked {
    pub algorithm: Option<Algorithm>,
    pub routes: RouteStore,
    pub filter: Option<Filter>,
    pub resume: Option<Checkpoint>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub reward_source: Option<RewardSource>,
    pub format: Option<ChosenFormat>,
    pub agents: Option<Agents>,
    pub routing: Option<Routing>,
    pub prompts: Option<PromptSet>,
    pub validation: Option<PromptSet>,
    pub epochs: Option<Epochs>,
}

impl Checked {
    pub fn total_steps(&self, settings: &Settings) -> u64 {
        let (epochs, limit) = (settings.trainer.total_epochs, settings.step_limit());
        self.epochs.map_or(0, |it| it.total_steps(epochs, limit))
    }
}

/// Whether the reference model changes, so that checkpoints must hold it.
pub(super) fn reference_moves(settings: &Settings, resume: Option<&Checkpoint>) -> bool {
    settings.trainer.ref_update_freq.is_some()
        || resume.is_some_and(|checkpoint| checkpoint.role(Role::Reference).is_some())
}

/// Refuses settings that read a reward's fields, since a reward model gives only a score and the
/// fields of the overlong penalty.
fn check_reads_no_field(Settings { algorithm, reward, .. }: &Settings) -> Result<()> {
    let overlong = &reward.reward_kwargs.overlong_buffer_cfg;
    let is_lacking = |field: &&str| {
        !(overlong.enable && overlong.log && ["overlong", "overlong_reward"].contains(field))
    };
    let filter = &algorithm.filter_groups;
    let filtered = filter.field().filter(|&field| filter.enable && field != "acc");
    let weighed = algorithm.gdpo_reward_keys.iter().filter(|_| algorithm.adv_estimator == "gdpo");
    let mut problems = Problems::default();
    for (key, field, remedy) in [
        ("algorithm.filter_groups.metric", filtered.filter(is_lacking), "set it to seq_reward"),
        (
            "algorithm.gdpo_reward_keys",
            weighed.map(String::as_str).find(is_lacking),
            "use algorithm.adv_estimator=grpo, or a reward function that returns the fields",
        ),
    ] {
        if let Some(field) = field {
            let cause =
                format!("it names the field `{field}`, and a reward model gives only a score");
            problems.add(Error::new(key, cause, remedy));
        }
    }
    problems.finish()
}

/// Has checkpoints keep the template's arguments, and a resumed run the date that it began with.
fn restore_templates(checked: &mut Checked, resolved: &Resolved<Settings>) -> Result<()> {
    let Some(actor) = checked.tokenizer.as_mut().and_then(Arc::get_mut) else { return Ok(()) };
    actor.store_arguments(&resolved.shown()["data"]["apply_chat_template_kwargs"]);
    if let Some(RewardSource::Model { tokenizer, .. }) = &mut checked.reward_source {
        restore_date(checked.resume.as_ref(), tokenizer)?;
    }
    restore_date(checked.resume.as_ref(), actor)
}

impl<'a> Planner<'a> {
    pub fn new(
        settings: &'a Settings,
        mode: Mode,
        is_dry_run: bool,
        mut problems: Problems,
        supervisor: &'a Supervisor<'a>,
    ) -> Self {
        let trains = mode == Mode::Train && !settings.trainer.val_only;
        let mut models = Models::default();
        models.seed = settings.rollout.seed;
        let (python, sources) = (supervisor.host.python(), supervisor.sources.clone());
        let scorers = problems.check(host_functions(&settings.reward));
        let launcher = scorers.map(|scorers| Launcher::new(python, scorers, sources));
        Self { settings, supervisor, mode, trains, is_dry_run, launcher, models, problems }
    }

    /// Runs every check but that of the hardware.
    pub fn check(&mut self, job: Job, resolved: &Resolved<Settings>) -> Checked {
        let mut checked = Checked::default();
        if self.trains {
            checked.algorithm = self.problems.check(Algorithm::new(self.settings, &job.plugins));
            checked.filter = self.problems.check(Filter::new(self.settings)).flatten();
        }
        self.folders();
        if self.mode == Mode::Train {
            checked.resume = self.resume();
        }
        checked.tokenizer =
            self.models(resolved, checked.algorithm.as_ref(), checked.resume.as_ref());
        if let Some(algorithm) = checked.algorithm.as_ref().filter(|_| self.models.has(Role::Actor))
        {
            let routes =
                RouteStore::new(self.settings, &self.models.actor().folder.spec, algorithm.needs());
            checked.routes = self.problems.check(routes).unwrap_or_default();
        }
        checked.reward_source = self.reward_source(job.reward);
        self.problems.check(restore_templates(&mut checked, resolved));
        checked.format = (checked.tokenizer.as_ref())
            .and_then(|tokenizer| self.problems.check(agents::format(self.settings, tokenizer)));
        if let (Some(tokenizer), Some(chosen), Some(launcher)) =
            (&checked.tokenizer, &checked.format, &self.launcher)
        {
            let loaded =
                agents::load(self.settings, &self.models, tokenizer, chosen.format, launcher);
            let (agents, routing) = self.problems.check(loaded).unzip();
            (checked.agents, checked.routing) = (agents.flatten(), routing);
        }
        if self.trains {
            checked.prompts = self.prompts("train", job.train_rows, &checked);
        }
        checked.validation = self.prompts("val", job.val_rows, &checked);
        self.environments(&checked);
        checked.epochs = self.epochs(&checked);
        checked
    }

    /// Checks where the command writes.
    fn folders(&mut self) {
        let trainer = &self.settings.trainer;
        let run = Some(&trainer.default_local_dir).filter(|_| self.mode == Mode::Train);
        let rollouts = trainer.rollout_data_dir.as_ref().filter(|_| self.trains);
        let validation = trainer.validation_data_dir.as_ref();
        for (key, folder) in [
            ("trainer.default_local_dir", run),
            ("trainer.rollout_data_dir", rollouts),
            ("trainer.validation_data_dir", validation),
        ] {
            self.problems.check(folder.map_or(Ok(()), |folder| plan::check_writable(folder, key)));
        }
        let spelt_out = |folder: &PathBuf| folder.canonicalize().or_else(|_| absolute(folder)).ok();
        if rollouts.zip(validation).is_some_and(|(one, other)| spelt_out(one) == spelt_out(other)) {
            let cause = "it is also trainer.rollout_data_dir, and both write STEP.jsonl";
            let remedy = "give each its own folder";
            self.problems.add(Error::new("trainer.validation_data_dir", cause, remedy));
        }
    }

    /// Finds the checkpoint to go on from.
    fn resume(&mut self) -> Option<Checkpoint> {
        let trainer = &self.settings.trainer;
        let settings = ResumeSettings {
            command: "train",
            folder: &trainer.default_local_dir,
            mode: trainer.resume_mode,
            from: trainer.resume_from_path.as_deref(),
            read_files: !self.is_dry_run && self.problems.is_empty(),
            owns_folder: self.trains && self.supervisor.has_begun(),
        };
        self.problems.check(find_resume(&settings, &self.supervisor.reporter))?
    }

    /// Plans each model that the run needs. Returns the actor's tokenizer.
    fn models(
        &mut self,
        resolved: &Resolved<Settings>,
        algorithm: Option<&Algorithm>,
        resume: Option<&Checkpoint>,
    ) -> Option<Arc<Tokenizer>> {
        let settings @ Settings { model, reward, data, .. } = self.settings;
        self.actor(resolved)?;
        let needs = algorithm.map(Algorithm::needs);
        if needs.is_some_and(|needs| needs.pass_of(Role::Reference)) {
            let params = settings.r#ref.fsdp_config.param_offload;
            let offload = OffloadHints::new(resolved, "ref.fsdp_config", params, false);
            self.models.add_reference(reference_moves(settings, resume), offload);
        }
        if needs.is_some_and(|needs| needs.pass_of(Role::Critic)) {
            self.critic(resolved);
        }
        let Self { models, problems, supervisor, .. } = self;
        if let Some(path) =
            reward.reward_model.model_path.clone().filter(|_| reward.reward_model.enable)
        {
            let (key, backbone) = ("reward.reward_model", reward.reward_model.backbone);
            let model = ModelSettings { path, backbone, ..Default::default() };
            let added =
                models.add(Role::RewardModel, key, &model, Output::Reward, false, supervisor.host);
            problems.check(added);
        }
        if self.trains {
            problems.check(models.check_outside(&settings.trainer.default_local_dir));
        }
        problems.check(resume.map_or(Ok(()), |checkpoint| models.resume(checkpoint)));
        let template = model.custom_chat_template.as_deref();
        let tokenizer = models.tokenizer(Role::Actor, template, &data.apply_chat_template_kwargs);
        let mut tokenizer = problems.check(tokenizer)?;
        let options = &data.mm_processor_kwargs;
        problems.check(models.attach_media(&mut tokenizer, options, supervisor.host))?;
        Some(Arc::new(tokenizer))
    }

    fn actor(&mut self, resolved: &Resolved<Settings>) -> Option<()> {
        let (Settings { model, actor, .. }, host) = (self.settings, self.supervisor.host);
        let added = self.models.add(Role::Actor, "model", model, Output::Tokens, self.trains, host);
        let planned = self.problems.check(added)?;
        planned.hints = PassHints {
            sequences: actor.ppo_micro_batch_size_per_gpu,
            tokens: actor.ppo_max_token_len_per_gpu,
            by_tokens: actor.use_dynamic_bsz,
            ..planned.hints
        };
        let (params, optimiser) =
            (actor.fsdp_config.param_offload, actor.fsdp_config.optimizer_offload);
        planned.offload = OffloadHints::new(resolved, "actor.fsdp_config", params, optimiser);
        Some(())
    }

    fn critic(&mut self, resolved: &Resolved<Settings>) {
        let (critic, key, host) = (&self.settings.critic, "critic.model", self.supervisor.host);
        let added = self.models.add(Role::Critic, key, &critic.model, Output::Value, true, host);
        if let Some(planned) = self.problems.check(added) {
            let (params, optimiser) = (critic.fsdp.param_offload, critic.fsdp.optimizer_offload);
            planned.offload = OffloadHints::new(resolved, "critic.fsdp", params, optimiser);
            planned.hints = PassHints {
                sequences: critic.ppo_micro_batch_size_per_gpu,
                tokens: critic.ppo_max_token_len_per_gpu,
                by_tokens: critic.use_dynamic_bsz,
                ..planned.hints
            };
        }
    }

    fn reward_source(&mut self, function: Option<Arc<dyn RewardFunction>>) -> Option<RewardSource> {
        let reward = &self.settings.reward;
        if !reward.reward_model.enable {
            let scorer = Scorer::start(self.settings, self.launcher.as_ref()?, function);
            let scorer = Box::new(self.problems.check(scorer)?);
            return Some(RewardSource::Function { scorer, sees_prompt: reward.score_prompt });
        }
        if function.is_some() || reward.custom_reward_function.path.is_some() {
            let cause = "a reward function is given too, and a run has one source of rewards";
            let remedy = "remove one of the two";
            self.problems.add(Error::new("reward.reward_model.enable", cause, remedy));
        }
        if self.trains {
            self.problems.check(check_reads_no_field(self.settings));
        }
        self.problems.check(Overlong::new(reward))?;
        self.models.has(Role::RewardModel).then_some(())?;
        let tokenizer = self.models.tokenizer(Role::RewardModel, None, &Map::new());
        let tokenizer = Box::new(self.problems.check(tokenizer)?);
        Some(RewardSource::Model { tokenizer, waiting: Vec::new() })
    }

    fn prompts(
        &mut self,
        split: &'static str,
        in_memory: Option<Arc<dyn RowSource>>,
        checked: &Checked,
    ) -> Option<PromptSet> {
        let data = &self.settings.data;
        let (files, max_samples, seeds) = match split {
            "train" => (&data.train_files, data.train_max_samples, Split::Training),
            _ => (&data.val_files, data.val_max_samples, Split::Validation),
        };
        let reads_files = in_memory.is_none() && data.custom_cls.path.is_none();
        let media_columns = [&*data.image_key, &data.video_key];
        let rows = Rows { split, files, in_memory, class: &data.custom_cls, media_columns };
        let is_required = split == "train" || !self.trains;
        let folder = self.models.actor_tokenizer_folder();
        let source = if reads_files && files.iter().any(|file| lists_environments(file)) {
            open_environments(files, seeds, data.base_seed).map(Some)
        } else {
            rows.open(is_required, folder, &json!(data), self.supervisor.host)
        };
        let source = self.problems.check(source)??;
        let scan = if self.is_dry_run { Scan::Decoded } else { Scan::Head };
        let (tokenizer, routing) = (checked.tokenizer.clone()?, checked.routing.clone()?);
        let prompts = PromptSet::open(source, data, max_samples, tokenizer, routing, scan);
        let prompts = self.problems.check(prompts)?;
        prompts.summary().media.warning().inspect(|it| self.supervisor.reporter.warn(it));
        if let Some(reward_source) = &checked.reward_source
            && let Some(warning) =
                reward_source.check_rows(split, prompts.summary(), &mut self.problems)
        {
            self.supervisor.reporter.warn(&warning);
        }
        Some(prompts)
    }

    fn environments(&mut self, Checked { agents, prompts, validation, .. }: &Checked) {
        if let Some(agents) = agents {
            environments::try_each(agents, prompts.iter().chain(validation), &mut self.problems);
        }
        if let (Some(training), Some(validation)) = (prompts, validation)
            && let Some(warning) = environments::shared_seeds(training, validation)
        {
            self.supervisor.reporter.warn(&warning);
        }
    }

    fn epochs(&mut self, checked: &Checked) -> Option<Epochs> {
        let (data, prompts) = (&self.settings.data, checked.prompts.as_ref()?);
        let seed = data.shuffle.then_some(data.seed.unwrap_or(0));
        let epochs = Epochs::new(prompts.len(), prompts.fingerprint(), data.train_batch_size, seed);
        Some(resumed_epochs(self.problems.check(epochs)?, checked.resume.as_ref()))
    }

    /// Fits the models to the workers.
    pub fn hardware(&mut self, checked: &Checked, summary: &mut Summary) -> Option<WorkerSpecs> {
        let (prompts, validation) = (checked.prompts.as_ref(), checked.validation.as_ref());
        let Settings { data, rollout, actor, .. } = self.settings;
        self.models.has(Role::Actor).then_some(())?;
        let summaries = || prompts.into_iter().chain(validation).map(PromptSet::summary);
        let has_agents =
            summaries().flat_map(|found| found.agents.keys()).any(|agent| agent != SINGLE_TURN);
        // An agent may add to its row's prompt.
        let seen = summaries().map(|found| found.lengths.longest).max().filter(|_| !has_agents);
        let longest_prompt = seen.unwrap_or(usize::MAX).min(data.max_prompt_length);
        let asked = self.settings.asynchrony();
        let Asynchrony { ahead, publish_every, .. } = asked.placed(self.supervisor.is_separate());
        let held_groups = match self.trains {
            true => {
                data.train_batch_size.saturating_mul(publish_every as usize).saturating_add(ahead)
            }
            false => data.train_batch_size,
        };
        if asked.is_separate && !self.trains {
            let line = "a run that only validates has no separate samplers, so the keys of `trainer` size its workers";
            summary.add("adapted", line);
        }
        let in_flight = data.gen_batch_size.unwrap_or(0).max(held_groups);
        let batches = [
            self.trains.then_some((in_flight, rollout.n)),
            validation.map(|prompts| (prompts.len(), rollout.val_kwargs.n)),
        ];
        let shortest = prompts.map_or(0, |prompts| prompts.summary().lengths.shortest);
        let least_response =
            if rollout.ignore_eos && !has_agents { data.max_response_length } else { 1 };
        // Each time that a window slides, the turns within it are in one more sequence.
        let window = self.settings.window_size().unwrap_or(0);
        let turns = rollout.multi_turn.max_assistant_turns.filter(|&turns| turns > 0);
        let slides = turns.map_or(window, |turns| turns.saturating_sub(window + 1));
        let observed = match (has_agents, self.settings.trainer.concat_multi_turn) {
            (false, _) => 0,
            (true, true) => data.max_response_length,
            (true, false) => {
                let turns = environments::most_turns(&rollout.multi_turn, prompts);
                data.max_prompt_length.saturating_mul(turns - 1)
            }
        };
        let workload = Workload {
            longest: data.max_prompt_length + data.max_response_length,
            repeated_tokens: data.max_response_length.saturating_mul(window.min(slides)),
            group_tokens: longest_prompt + rollout.n * data.max_response_length,
            least_group_tokens: shortest.min(longest_prompt) + rollout.n * least_response,
            groups: data.train_batch_size,
            held_groups,
            optimiser_steps: (data.train_batch_size.div_ceil(actor.ppo_mini_batch_size.max(1)))
                .saturating_mul(actor.ppo_epochs),
            sampling: Some(SamplingLoad {
                longest_prompt,
                response_tokens: data.max_response_length,
                observation_tokens: observed.saturating_mul(rollout.n),
                batches: batches.into_iter().flatten().collect(),
                max_sequences: rollout.max_num_seqs,
                max_prefill_tokens: rollout.max_num_batched_tokens,
                memory_share: rollout.gpu_memory_utilization,
                keeps_turns: has_agents,
            }),
        };
        let Self { supervisor, models, problems, .. } = self;
        supervisor.place(models, &workload, self.is_dry_run, problems, summary)
    }
}
