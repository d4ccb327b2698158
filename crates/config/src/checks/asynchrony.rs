//! The keys of verl's asynchronous trainers: which mode they choose, and whether they agree on it.

use super::Review;
use crate::given::Origin;
use crate::{AsyncTrainingSettings, DataSettings, Settings, TrainerMode, TrainingMode};

const MODE: &str = "trainer.v1.trainer_mode";
const HYBRID_ENGINE: &str = "hybrid_engine";
const BATCH: &str = "data.train_batch_size";
const MINI_BATCH: &str = "actor.ppo_mini_batch_size";
const PROMPT_LIMIT: &str = "rollout.total_rollout_steps";
const SYNC_STEP: &str = "trainer.v1.separate_async.parameter_sync_step";
const BYPASS: &str = "algorithm.rollout_correction.bypass_mode";

/// Settles the mode and the batch's size, which the checks of other keys read.
pub(super) fn choose_mode(settings: &mut Settings, review: &mut Review) {
    // verl's fully async trainer demands this batch size, so it marks a script with no other key.
    let has_no_batch = settings.data.train_batch_size == 0;
    let is_fully_async = settings.training_mode() == TrainingMode::FullyAsync
        || (settings.training_mode() == TrainingMode::OneStepOff && has_no_batch);
    refuse_two_modes(settings, review);
    if is_fully_async {
        older_bypass(settings, review);
        spell_out(&mut settings.async_training);
        if has_no_batch || !review.given.is_chosen(BATCH) {
            settings.data.train_batch_size = groups_of_update(settings).min(u32::MAX as usize);
        }
    } else if has_no_batch {
        review.report(
            &[BATCH, MODE, HYBRID_ENGINE],
            "cannot be `0`",
            "give a whole number above 0",
        );
        review.faulty.push(BATCH);
        settings.data.train_batch_size = DataSettings::default().train_batch_size;
    }
}

/// Checks the sizes, once those of the mini-batches are settled, and lists the keys that the mode
/// does not read.
pub(super) fn review(settings: &mut Settings, review: &mut Review) {
    use TrainingMode::{ColocateAsync, FullyAsync, SeparateAsync};
    let (mode, asynchrony) = (settings.training_mode(), settings.asynchrony());
    match mode {
        SeparateAsync => check_sync_step(settings, review),
        FullyAsync => check_update_size(settings, review),
        _ => {}
    }
    // verl's asynchronous scripts set it to 1, to stream prompts. A larger round still sizes the
    // filter's budget.
    let batch = settings.data.train_batch_size;
    if (asynchrony.max_staleness > 0 || mode == FullyAsync)
        && settings.data.gen_batch_size.take_if(|round| *round < batch).is_some()
        && settings.algorithm.filter_groups.enable
    {
        review.unread("data.gen_batch_size");
    }
    let has_threshold = matches!(mode, ColocateAsync | SeparateAsync)
        || (mode == FullyAsync && settings.async_training.share_ahead() > 0.0);
    for (key, is_read) in [
        ("trainer.v1.sampler.max_off_policy_threshold", has_threshold),
        ("trainer.v1.sampler.max_off_policy_strategy", has_threshold),
        ("trainer.v1.colocate_async.num_warmup_batches", mode == ColocateAsync),
        ("trainer.v1.separate_async.num_warmup_batches", mode == SeparateAsync),
        (SYNC_STEP, mode == SeparateAsync),
        (PROMPT_LIMIT, mode == FullyAsync),
        ("rollout.nnodes", asynchrony.is_separate),
        ("rollout.n_gpus_per_node", asynchrony.is_separate),
        ("rollout.n_workers_per_node", asynchrony.is_separate),
    ] {
        if !is_read {
            review.unread(key);
        }
    }
}

fn refuse_two_modes(settings: &Settings, review: &mut Review) {
    // A file that spells out a default, as a run's saved settings do, chooses nothing by it.
    let by_caller = |key| {
        review.given.is_chosen(key)
            && review.given.last(key).is_some_and(|entry| entry.origin == Origin::Caller)
    };
    let (mode, is_hybrid) = (settings.trainer.v1.trainer_mode, settings.hybrid_engine);
    let names_mode = mode != TrainerMode::Sync || by_caller(MODE);
    let has_section = settings.async_training != AsyncTrainingSettings::default();
    if has_section && names_mode {
        review.report(
            &[MODE],
            format!("is `{mode}`, but the keys of `async_training` choose fully async training"),
            "remove this key, or unset those with async_training=null",
        );
    } else if has_section && is_hybrid && by_caller(HYBRID_ENGINE) {
        review.report(
            &[HYBRID_ENGINE],
            "is true, but the keys of `async_training` ask for samplers on devices of their own",
            format!(
                "set it to false; or, to share devices, replace them with {MODE}=colocate_async"
            ),
        );
    } else if !is_hybrid && names_mode && mode != TrainerMode::SeparateAsync {
        review.report(
            &[HYBRID_ENGINE, MODE],
            format!("is false, but the samplers of {MODE}={mode} share the learners' devices"),
            format!(
                "set it to true, or set {MODE}=separate_async, which \
                 trainer.v1.sampler.max_off_policy_threshold=1 keeps on-policy"
            ),
        );
    }
}

/// Saved settings then choose this mode again, whichever key chose it.
fn spell_out(keys: &mut AsyncTrainingSettings) {
    keys.require_batches = Some(keys.mini_batches());
    keys.trigger_parameter_sync_step = Some(keys.publish_every());
    keys.staleness_threshold = Some(keys.share_ahead());
    keys.partial_rollout = Some(keys.partial_rollouts());
}

/// Rewrites the two switches that came before `bypass_mode` as that key.
fn older_bypass(settings: &mut Settings, review: &mut Review) {
    let keys = &mut settings.async_training;
    let (key, bypass) = match (keys.use_rollout_log_probs.take(), keys.compute_prox_log_prob.take())
    {
        (None, None) => return,
        (_, Some(true)) => ("async_training.compute_prox_log_prob", false),
        (None, Some(false)) => ("async_training.compute_prox_log_prob", true),
        (Some(bypass), _) => ("async_training.use_rollout_log_probs", bypass),
    };
    let chosen = &mut settings.algorithm.rollout_correction.bypass_mode;
    if *chosen != bypass && review.given.is_chosen(BYPASS) {
        let cause = format!("means {BYPASS}={bypass}, but that key is {chosen}");
        review.report(&[key, BYPASS], cause, "remove this older key");
    }
    *chosen = bypass;
}

/// The groups in one of the fully async trainer's updates, which is a step.
fn groups_of_update(settings: &Settings) -> usize {
    settings.async_training.mini_batches() * settings.actor.ppo_mini_batch_size
}

fn check_update_size(settings: &Settings, review: &mut Review) {
    let (batch, groups) = (settings.data.train_batch_size, groups_of_update(settings));
    if batch != groups {
        review.report(
            &[BATCH, MINI_BATCH, "async_training.require_batches"],
            format!(
                "is {batch}, but a fully async step takes async_training.require_batches x \
                 {MINI_BATCH} = {groups} prompts"
            ),
            "set it to 0, and those two keys decide",
        );
    } else if settings.steps_of_prompt_limit() == Some(0) {
        review.report(
            &[PROMPT_LIMIT, BATCH, MINI_BATCH],
            format!("counts prompts, and is less than the {batch} of one step"),
            format!(
                "raise it to at least {batch}, or count steps with trainer.total_training_steps"
            ),
        );
    }
}

fn check_sync_step(settings: &Settings, review: &mut Review) {
    let (batch, size) = (settings.data.train_batch_size, settings.actor.ppo_mini_batch_size);
    if let Some(updates) = settings.trainer.v1.separate_async.parameter_sync_step
        && updates * size != batch
    {
        review.report(
            &[SYNC_STEP, BATCH, MINI_BATCH],
            format!("{updates} mini-batches of {size} prompts are not the {batch} of `{BATCH}`"),
            format!("remove this key, or change {BATCH} or {MINI_BATCH} to agree with it"),
        );
    }
}
