//! The plan's checks, one method for each.

use std::path::{PathBuf, absolute};
use std::sync::Arc;

use ferl_algo::Algorithm;
use ferl_base::{Error, Problems, Result};
use ferl_config::{ModelSettings, Settings};
use ferl_data::{PromptSet, Routing, Row, SINGLE_TURN, Scan, Tokenizer};
use ferl_model::Output;
use ferl_protocol::{Role, WorkerSpec};
use ferl_reward::{Launcher, Overlong, RewardFunction, Scorer};
use ferl_rollout::Judge;
use serde_json::{Map, json};

use super::Purpose;
use crate::plan::{self, Models, PassHints, Rows, SamplingLoad, Workload};
use crate::run::{Checkpoint, ResumeSettings, find_resume};
use crate::supervisor::Supervisor;
use crate::{Host, Reporter, Summary};

/// A check that fails records its problem and gives `None`. Those that depend on it are skipped,
/// and all others still run.
pub(super) struct Planner<'a> {
    pub settings: &'a Settings,
    pub host: &'a dyn Host,
    pub reporter: &'a dyn Reporter,
    pub trains: bool,
    pub is_dry_run: bool,
    /// `None` if making it was a problem.
    pub launcher: Option<Launcher>,
    pub models: Models,
    pub problems: Problems,
}

/// Whether the reference model changes, so that checkpoints must hold it.
pub(super) fn reference_moves(settings: &Settings, resume: Option<&Checkpoint>) -> bool {
    settings.trainer.ref_update_freq.is_some()
        || resume.is_some_and(|checkpoint| checkpoint.role(Role::Reference).is_some())
}

/// A reward model gives a score and no fields, but for those of the overlong penalty.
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

impl Planner<'_> {
    /// Checks where the command writes.
    pub fn folders(&mut self, purpose: Purpose) {
        let trainer = &self.settings.trainer;
        let run = Some(&trainer.default_local_dir).filter(|_| purpose == Purpose::Train);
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
            self.problems.add(Error::new(
                "trainer.validation_data_dir",
                cause,
                "give each its own folder",
            ));
        }
    }

    /// Finds the checkpoint to go on from.
    pub fn resume(&mut self, supervisor: &Supervisor) -> Option<Checkpoint> {
        let trainer = &self.settings.trainer;
        let settings = ResumeSettings {
            command: "train",
            folder: &trainer.default_local_dir,
            mode: trainer.resume_mode,
            from: trainer.resume_from_path.as_deref(),
            read_files: !self.is_dry_run && self.problems.is_empty(),
            owns_folder: self.trains && supervisor.has_begun(),
        };
        self.problems.check(find_resume(&settings, supervisor.reporter))?
    }

    /// Plans each model that the run needs. Returns the actor's tokenizer.
    pub fn models(
        &mut self,
        algorithm: Option<&Algorithm>,
        resume: Option<&Checkpoint>,
    ) -> Option<Arc<Tokenizer>> {
        let Self { settings, host, trains, models, problems, .. } = self;
        let Settings { model, actor, critic, reward, .. } = settings;
        let planned = problems.check(models.add(
            Role::Actor,
            "model",
            model,
            Output::Tokens,
            *trains,
            *host,
        ))?;
        planned.hints = PassHints {
            sequences: actor.ppo_micro_batch_size_per_gpu,
            tokens: actor.ppo_max_token_len_per_gpu,
            by_tokens: actor.use_dynamic_bsz,
            ..planned.hints
        };
        planned.load.offload = actor.fsdp_config.optimizer_offload;
        let needs = algorithm.map(Algorithm::needs);
        if needs.is_some_and(|needs| needs.reference) {
            models.add_reference(
                reference_moves(settings, resume),
                settings.r#ref.fsdp_config.param_offload,
            );
        }
        if needs.is_some_and(|needs| needs.critic)
            && let Some(planned) = problems.check(models.add(
                Role::Critic,
                "critic.model",
                &critic.model,
                Output::Value,
                true,
                *host,
            ))
        {
            planned.load.offload = critic.fsdp.optimizer_offload;
            planned.hints = PassHints {
                sequences: critic.ppo_micro_batch_size_per_gpu,
                tokens: critic.ppo_max_token_len_per_gpu,
                by_tokens: critic.use_dynamic_bsz,
                ..planned.hints
            };
        }
        if let Some(path) =
            reward.reward_model.model_path.clone().filter(|_| reward.reward_model.enable)
        {
            let model = ModelSettings { path, ..Default::default() };
            problems.check(models.add(
                Role::RewardModel,
                "reward.reward_model",
                &model,
                Output::Reward,
                false,
                *host,
            ));
        }
        if *trains {
            problems.check(models.check_outside(&settings.trainer.default_local_dir));
        }
        problems.check(resume.map_or(Ok(()), |checkpoint| models.resume(checkpoint)));
        let tokenizer = models.tokenizer(
            Role::Actor,
            model.custom_chat_template.as_deref(),
            &settings.data.apply_chat_template_kwargs,
        );
        problems.check(tokenizer).map(Arc::new)
    }

    pub fn judge(&mut self, function: Option<Arc<dyn RewardFunction>>) -> Option<Judge> {
        let reward = &self.settings.reward;
        if !reward.reward_model.enable {
            let scorer = self.problems.check(Scorer::start(
                self.settings,
                self.launcher.as_ref()?,
                function,
            ))?;
            return Some(Judge::Function {
                scorer: Box::new(scorer),
                sees_prompt: reward.score_prompt,
            });
        }
        if function.is_some() || reward.custom_reward_function.path.is_some() {
            let cause = "a reward function is given too, and a run has one source of rewards";
            self.problems.add(Error::new(
                "reward.reward_model.enable",
                cause,
                "remove one of the two",
            ));
        }
        if self.trains {
            self.problems.check(check_reads_no_field(self.settings));
        }
        let overlong = self.problems.check(Overlong::new(reward))?;
        let tokenizer = self
            .models
            .has(Role::RewardModel)
            .then(|| self.models.tokenizer(Role::RewardModel, None, &Map::new()))?;
        Some(Judge::Model {
            tokenizer: Box::new(self.problems.check(tokenizer)?),
            overlong,
            waiting: Vec::new(),
        })
    }

    pub fn prompts(
        &mut self,
        split: &'static str,
        in_memory: Option<Vec<Row>>,
        tokenizer: Option<&Arc<Tokenizer>>,
        routing: Option<&Routing>,
        judge: Option<&Judge>,
    ) -> Option<PromptSet> {
        let data = &self.settings.data;
        let (files, max_samples) = match split {
            "train" => (&data.train_files, data.train_max_samples),
            _ => (&data.val_files, data.val_max_samples),
        };
        let rows = Rows { split, files, in_memory, class: &data.custom_cls };
        let is_required = split == "train" || !self.trains;
        let source = self.problems.check(rows.open(
            is_required,
            self.models.actor_tokenizer_folder(),
            &json!(data),
            self.host,
        ))??;
        let scan = if self.is_dry_run { Scan::All } else { Scan::Head };
        let prompts = self.problems.check(PromptSet::open(
            source,
            data,
            max_samples,
            tokenizer?.clone(),
            routing?.clone(),
            scan,
        ))?;
        if let Some(warning) =
            judge.and_then(|judge| judge.check_rows(split, prompts.summary(), &mut self.problems))
        {
            self.reporter.warn(&warning);
        }
        Some(prompts)
    }

    pub fn hardware(
        &mut self,
        supervisor: &Supervisor,
        prompts: Option<&PromptSet>,
        validation: Option<&PromptSet>,
        summary: &mut Summary,
    ) -> Option<WorkerSpec> {
        let Settings { data, rollout, .. } = self.settings;
        self.models.has(Role::Actor).then_some(())?;
        let summaries = || prompts.into_iter().chain(validation).map(PromptSet::summary);
        let has_agents =
            summaries().flat_map(|found| found.agents.keys()).any(|agent| agent != SINGLE_TURN);
        // An agent may add to its row's prompt.
        let seen = summaries().map(|found| found.lengths.longest).max().filter(|_| !has_agents);
        let longest_prompt = seen.unwrap_or(usize::MAX).min(data.max_prompt_length);
        let in_flight = data.gen_batch_size.unwrap_or(0).max(data.train_batch_size);
        let batches = [
            self.trains.then_some((in_flight, rollout.n)),
            validation.map(|prompts| (prompts.len(), rollout.val_kwargs.n)),
        ];
        let shortest = prompts.map_or(0, |prompts| prompts.summary().lengths.shortest);
        let least_response =
            if rollout.ignore_eos && !has_agents { data.max_response_length } else { 1 };
        let workload = Workload {
            longest: data.max_prompt_length + data.max_response_length,
            group_tokens: longest_prompt + rollout.n * data.max_response_length,
            least_group_tokens: shortest.min(longest_prompt) + rollout.n * least_response,
            groups: data.train_batch_size,
            sampling: Some(SamplingLoad {
                longest_prompt,
                response_tokens: data.max_response_length,
                batches: batches.into_iter().flatten().collect(),
                max_sequences: rollout.max_num_seqs,
                max_prefill_tokens: rollout.max_num_batched_tokens,
                memory_share: rollout.gpu_memory_utilization,
                keeps_turns: has_agents,
            }),
        };
        supervisor.place(&mut self.models, &workload, self.is_dry_run, &mut self.problems, summary)
    }
}
