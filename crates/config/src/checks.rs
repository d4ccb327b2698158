//! What depends on several keys at once.
//!
//! Whether an estimator suits a loss is for the algorithms to say, and whether a file exists is
//! for its reader.

mod asynchrony;
mod vagen;

use std::path::Path;

use ferl_base::{Problem, Problems};
use serde_json::Value;

use crate::given::{Given, Origin};
use crate::interpolation::Evaluator;
use crate::leaf::{Leaf, expand_home};
use crate::schema::{pick, within};
use crate::{
    AgentSettings, CustomClass, ModelSettings, OptimSettings, ResumeMode, RewardManager,
    RewardManagerOptions, RewardSettings, Schedule, Settings, SftSettings, reads_values,
};

/// The `batch` manager adds the keys of this section to the reward function's own.
pub const MANAGER_KWARGS: &str = "reward.reward_kwargs";

pub struct Review<'a> {
    pub given: &'a Given<'a>,
    /// Keys that hold their default because their value was wrong.
    pub faulty: Vec<&'a str>,
    /// Whether the recipe and the file could be read.
    pub complete: bool,
    pub inert: Vec<String>,
    pub problems: &'a mut Problems,
}

impl Review<'_> {
    /// Reports a problem with the first of `keys`, unless it may only echo an earlier problem.
    fn report(&mut self, keys: &[&str], cause: impl Into<String>, remedy: impl Into<String>) {
        if self.complete && !keys.iter().any(|key| self.faulty.contains(key)) {
            let subject =
                self.given.last(keys[0]).map_or(keys[0].to_owned(), |entry| entry.subject());
            self.problems.add(Problem::new(subject, cause, remedy));
        }
    }

    /// Reports that `key` is missing although `wanted_by` needs it.
    fn require(&mut self, key: &str, wanted_by: &str, example: &str) {
        self.report(
            &[key],
            format!("is not set, and {wanted_by} needs it"),
            format!("add {key}={example}"),
        );
    }

    /// Lists `key`, whose switch is off, as having no effect.
    ///
    /// A file that only spells out the default, as a run's saved settings do, asks for nothing.
    fn unread(&mut self, key: &str) {
        let default = pick(&self.given.vocabulary.defaults, key);
        let asked = self.given.last(key).filter(|entry| match entry.origin {
            Origin::Recipe => false,
            Origin::File(_) => !entry.value.is_null() && Some(&entry.value) != default,
            Origin::Caller => !entry.value.is_null() || default != Some(&Value::Null),
        });
        self.inert.extend(asked.map(|entry| entry.name().to_owned()));
    }
}

pub fn train(settings: &mut Settings, review: &mut Review) {
    model(&mut settings.model, review);
    normalise(&mut settings.critic.model);
    warm_up(&mut settings.actor.optim, review);
    schedule_length("actor.optim", &settings.actor.optim, review);
    schedule_length("critic.optim", &settings.critic.optim, review);
    default_agent(&mut settings.rollout.agent, review);
    vagen::review(settings, review);
    asynchrony::choose_mode(settings, review);
    mini_batches(settings, review);
    asynchrony::review(settings, review);
    custom_class(&settings.data.custom_cls, review);
    resume(settings.trainer.resume_mode, settings.trainer.resume_from_path.as_deref(), review);
    overlong_buffer(&mut settings.reward.reward_kwargs, review);
    batch_manager_kwargs(&mut settings.reward, review);
    dynamic_sampling(settings, review);
    switched_off(settings, review);

    let reward_model = &mut settings.reward.reward_model;
    reward_model.model_path = reward_model.model_path.as_deref().map(expand_home);
    if reward_model.enable && reward_model.model_path.is_none() {
        review.require(
            "reward.reward_model.model_path",
            "`reward.reward_model.enable`",
            "FOLDER_OR_HUB_NAME",
        );
    }
    let loss = &settings.actor.policy_loss;
    if loss.clip_cov_lb >= loss.clip_cov_ub {
        let keys = ["actor.policy_loss.clip_cov_lb", "actor.policy_loss.clip_cov_ub"];
        let cause = format!(
            "{} is not below `clip_cov_ub`, which is {}",
            loss.clip_cov_lb, loss.clip_cov_ub
        );
        review.report(&keys, cause, "lower it, or raise `clip_cov_ub`");
    }
}

pub fn sft(settings: &mut SftSettings, review: &mut Review) {
    model(&mut settings.model, review);
    schedule_length("optim", &settings.optim, review);
    custom_class(&settings.data.custom_cls, review);
    resume(settings.trainer.resume_mode, settings.trainer.resume_from_path.as_deref(), review);
    // verl's older trainer reads conversations under this switch, whatever else is set.
    let switch = review.given.last("data.multiturn.enable");
    let switch = switch.and_then(|entry| Evaluator::new(review.given).entry(entry).ok());
    if switch.and_then(|value| bool::read(&value)) == Some(true) {
        review.inert.retain(|key| key != "data.multiturn.enable");
        review.unread("data.prompt_key");
        review.unread("data.response_key");
        (settings.data.prompt_key, settings.data.response_key) = (None, None);
    }
    match (&settings.data.prompt_key, &settings.data.response_key) {
        (Some(_), None) => review.require("data.response_key", "`data.prompt_key`", "COLUMN"),
        (None, Some(_)) => review.require("data.prompt_key", "`data.response_key`", "COLUMN"),
        _ => {}
    }
}

fn model(model: &mut ModelSettings, review: &mut Review) {
    normalise(model);
    if model.path.is_empty() {
        review.require("model.path", "every run", "FOLDER_OR_HUB_NAME");
    }
    if model.lora_rank == 0 && model.lora_adapter_path.is_none() {
        review.unread("model.lora_alpha");
        review.unread("model.target_modules");
        review.unread("model.target_parameters");
    }
}

fn normalise(model: &mut ModelSettings) {
    // These keys hold a folder or a name on the hub, so they are text rather than paths.
    model.path = expand_home(&model.path);
    model.tokenizer_path = model.tokenizer_path.as_deref().map(expand_home);
    // Megatron's scripts put the overrides one level deeper.
    if let Some(Value::Object(fields)) = model.override_config.get("model_config").cloned() {
        model.override_config.shift_remove("model_config");
        model.override_config.extend(fields);
    }
}

/// Megatron's schedule may have a length of its own, and ferl's cannot.
fn schedule_length(section: &str, optim: &OptimSettings, review: &mut Review) {
    let key = format!("{section}.lr_decay_steps");
    let has_ratio = optim.lr_warmup_steps.is_none() && optim.lr_warmup_steps_ratio > 0.0;
    let reads_length = has_ratio || optim.lr_scheduler_type != Schedule::Constant;
    if reads_length && review.given.is_chosen(&key) {
        review.report(
            &[&key],
            "would change the warm-up or the decay, but ferl's schedule is as long as the run",
            "remove it, and give the warm-up as `lr_warmup_steps` in the same section",
        );
    }
}

/// A recipe's count of warm-up steps must not hide the user's ratio.
fn warm_up(optim: &mut OptimSettings, review: &Review) {
    if optim.lr_warmup_steps_ratio > 0.0 && !review.given.is_chosen("actor.optim.lr_warmup_steps") {
        optim.lr_warmup_steps = None;
    }
}

fn mini_batches(settings: &mut Settings, review: &mut Review) {
    let Settings { data, actor, critic, algorithm, .. } = settings;
    let batch = data.train_batch_size;
    // Online DPO takes one optimiser step on the whole batch, whatever these keys say.
    let is_dpo = actor.policy_loss.loss_mode == "dpo";
    let has_critic = critic.enable.unwrap_or(reads_values(&algorithm.adv_estimator) && !is_dpo);
    for (key, size, is_used) in [
        ("actor.ppo_mini_batch_size", &mut actor.ppo_mini_batch_size, !is_dpo),
        ("critic.ppo_mini_batch_size", &mut critic.ppo_mini_batch_size, has_critic),
    ] {
        if *size > batch && is_used && review.given.is_chosen(key) {
            let divisors = (1..=batch).filter(|parts| batch % parts == 0).take(4);
            let divisors: Vec<String> = divisors.map(|parts| (batch / parts).to_string()).collect();
            review.report(
                &[key, "data.train_batch_size"],
                format!("{size} prompts are more than the {batch} of `data.train_batch_size`"),
                format!(
                    "use a divisor of the batch ({}), or raise the batch to {size}",
                    divisors.join(", ")
                ),
            );
        }
        *size = batch.min(*size);
    }
}

fn dynamic_sampling(settings: &mut Settings, review: &mut Review) {
    const METRIC: &str = "algorithm.filter_groups.metric";
    const ROUNDS: &str = "algorithm.filter_groups.max_num_gen_batches";
    let (filter, data) = (&mut settings.algorithm.filter_groups, &settings.data);
    if !filter.enable {
        return;
    }
    if settings.reward.reward_model.enable && filter.field().is_some() {
        if review.given.is_chosen(METRIC) {
            let cause = format!("a reward model gives a score, and no `{}`", filter.metric);
            review.report(&[METRIC], cause, "set it to `reward`");
        } else {
            // A recipe's choice of field must not stand in the way of the user's reward model.
            filter.metric = "reward".into();
        }
    }
    let batch = data.train_batch_size;
    if let (Some(rounds), Some(round)) = (filter.max_num_gen_batches, data.gen_batch_size)
        && rounds.saturating_mul(round) < batch
    {
        review.report(
            &[ROUNDS, "data.gen_batch_size", "data.train_batch_size"],
            format!(
                "{rounds} x `data.gen_batch_size`={round} prompts can never fill a batch of {batch}"
            ),
            "raise one of the two, or remove `data.gen_batch_size`",
        );
    }
}

/// Keys that suggest a feature which the user has not turned on. In verl 0.2, for one, `kl_coef`
/// needed no switch.
fn switched_off(settings: &Settings, review: &mut Review) {
    let Settings { actor, algorithm, reward, .. } = settings;
    let has_model = reward.reward_model.enable;
    let agent = &settings.rollout.agent;
    for (key, is_read) in [
        ("data.gen_batch_size", algorithm.filter_groups.enable),
        ("actor.kl_loss_coef", actor.use_kl_loss),
        ("algorithm.kl_ctrl.kl_coef", algorithm.use_kl_in_reward),
        ("reward.custom_reward_function.name", reward.custom_reward_function.path.is_some()),
        ("reward.reward_model.model_path", has_model),
        ("reward.score_prompt", !has_model),
        ("rollout.agent.kwargs", agent.environment.is_some() || agent.function.is_some()),
    ] {
        if !is_read {
            review.unread(key);
        }
    }
}

/// An environment or a function is known by the name of its key. It replaces a recipe's `gym_agent`.
fn default_agent(agent: &mut AgentSettings, review: &mut Review) {
    let is_recipes = agent.default_agent_loop == crate::GYM_AGENT
        && !review.given.is_chosen("rollout.agent.default_agent_loop");
    if agent.default_agent_loop != AgentSettings::default().default_agent_loop && !is_recipes {
        return;
    }
    match (&agent.environment, &agent.function) {
        (Some(_), None) => agent.default_agent_loop = "environment".into(),
        (None, Some(_)) => agent.default_agent_loop = "function".into(),
        (Some(_), Some(_)) => review.report(
            &["rollout.agent.function", "rollout.agent.environment"],
            "both this and `rollout.agent.environment` would be the default agent",
            "remove one, or choose with rollout.agent.default_agent_loop",
        ),
        (None, None) => {}
    }
}

fn custom_class(class: &CustomClass, review: &mut Review) {
    match (&class.path, &class.name) {
        (Some(_), None) => {
            review.require("data.custom_cls.name", "`data.custom_cls.path`", "CLASS")
        }
        (None, Some(_)) => {
            review.require("data.custom_cls.path", "`data.custom_cls.name`", "FILE.py")
        }
        _ => {}
    }
}

fn resume(mode: ResumeMode, path: Option<&Path>, review: &mut Review) {
    const KEY: &str = "trainer.resume_from_path";
    let step =
        |path: &Path| path.file_name()?.to_str()?.strip_prefix("global_step_")?.parse::<u64>().ok();
    match (mode, path) {
        (ResumeMode::ResumePath, None) => {
            review.require(KEY, "`resume_mode=resume_path`", "RUN/global_step_N")
        }
        (ResumeMode::ResumePath, Some(path)) if step(path).is_none() => review.report(
            &[KEY],
            format!("{} does not end in global_step_N", path.display()),
            "name the checkpoint's own folder, not the run's or the actor's",
        ),
        (ResumeMode::Auto | ResumeMode::Disable, Some(_)) => review.inert.push(KEY.to_owned()),
        _ => {}
    }
}

fn overlong_buffer(options: &mut RewardManagerOptions, review: &Review) {
    if !review.given.is_chosen("reward.reward_kwargs.overlong_buffer_cfg.len") {
        // The DAPO paper's proportion: 4,096 of 20,480 tokens.
        options.overlong_buffer_cfg.len = options.max_resp_len.div_ceil(5);
    }
}

/// verl's `batch` manager hands its own keyword arguments on to the reward function.
fn batch_manager_kwargs(reward: &mut RewardSettings, review: &mut Review) {
    if reward.reward_manager.name != RewardManager::Batch {
        return;
    }
    match Evaluator::new(review.given).section(MANAGER_KWARGS) {
        Ok(Some(Value::Object(mut kwargs))) => {
            kwargs.retain(|name, _| {
                !["max_resp_len", "overlong_buffer_cfg"].contains(&name.as_str())
            });
            for (name, value) in kwargs {
                reward.custom_reward_function.reward_kwargs.entry(name).or_insert(value);
            }
            let vocabulary = review.given.vocabulary;
            review
                .inert
                .retain(|key| within(MANAGER_KWARGS, &vocabulary.current_name(key)).is_none());
        }
        Ok(_) => {}
        Err(failure) => review.report(&[MANAGER_KWARGS], failure.cause, failure.remedy),
    }
}
