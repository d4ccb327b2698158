//! VAGEN's keys. Those that only Classic has are rewritten in ferl's terms, so that nothing else
//! reads them, and saved settings mean the same without them.

use super::Review;
use crate::settings::TURN_ESTIMATORS;
use crate::{AgentSettings, CustomClass, GYM_AGENT, Settings, VarianceFilter};

pub(super) fn review(settings: &mut Settings, review: &mut Review) {
    default_agent(settings);
    dataset_class(&mut settings.data.custom_cls, review);
    group_size(settings);
    trajectory_length(settings, review);
    kl_penalty(settings, review);
    rows_of_turns(settings, review);
    unread(settings, review);
}

/// Lite's scripts bring a registry, and no recipe.
fn default_agent(Settings { env_registry, rollout, .. }: &mut Settings) {
    let name = &mut rollout.agent.default_agent_loop;
    if !env_registry.is_empty() && *name == AgentSettings::default().default_agent_loop {
        *name = GYM_AGENT.into();
    }
}

/// Lite's dataset class expands a YAML list of environments, which ferl reads itself.
fn dataset_class(class: &mut CustomClass, review: &mut Review) {
    let is_lites_file = class.path.as_ref().is_some_and(|it| it.ends_with("gym_agent_dataset.py"));
    if is_lites_file && class.name.as_deref() == Some("AgenticDataset") {
        *class = CustomClass::default();
        review.unread("data.custom_cls.path");
        review.unread("data.custom_cls.name");
    }
}

/// Classic repeats each prompt itself, so its mini-batches count episodes.
fn group_size(settings: &mut Settings) {
    let Settings { rollout_manager, rollout, actor, critic, .. } = settings;
    if let Some(episodes) = rollout_manager.n_trajectory.take() {
        rollout.n = episodes;
        actor.ppo_mini_batch_size = actor.ppo_mini_batch_size.div_ceil(episodes);
        critic.ppo_mini_batch_size = critic.ppo_mini_batch_size.div_ceil(episodes);
    }
}

/// Beside a limit on the trajectory, `max_response_length` is that of one turn.
fn trajectory_length(settings: &mut Settings, review: &Review) {
    let Settings { data, rollout, reward, trainer, .. } = settings;
    let Some(total) = data.max_trajectory_length.take().filter(|_| trainer.concat_multi_turn)
    else {
        return;
    };
    let turn = std::mem::replace(&mut data.max_response_length, total);
    let limit = &mut rollout.multi_turn.max_turn_length;
    *limit = Some(limit.map_or(turn, |limit| limit.min(turn)));
    if !review.given.is_chosen("reward.reward_kwargs.max_resp_len") {
        reward.reward_kwargs.max_resp_len = total;
    }
}

/// Classic's default of a KL penalty in the reward gives way to one in the loss.
fn kl_penalty(Settings { actor, algorithm, .. }: &mut Settings, review: &Review) {
    let is_replaced = actor.use_kl_loss || algorithm.kl_ctrl.kl_coef == 0.0;
    if is_replaced && !review.given.is_chosen("algorithm.use_kl_in_reward") {
        algorithm.use_kl_in_reward = false;
    }
}

fn rows_of_turns(settings: &Settings, review: &mut Review) {
    const KEY: &str = "trainer.concat_multi_turn";
    let Settings { actor, algorithm, reward, rollout, trainer, .. } = settings;
    let (agent, turns) = (&rollout.agent, &rollout.multi_turn);
    let has_own = agent.environment.is_some() || agent.agent_loop_config_path.is_some();
    let has_environment = has_own || settings.plays_vagen();
    if !has_environment || !trainer.concat_multi_turn {
        review.unread("rollout.multi_turn.window_size");
    }
    if trainer.concat_multi_turn {
        return;
    }
    review.unread("data.max_trajectory_length");
    let limits = [turns.max_assistant_turns, turns.max_user_turns];
    if !has_environment {
        let cause = "is false, which makes each turn in an environment a row, but the run has no environment";
        review.report(
            &[KEY],
            cause,
            "remove it, or add --recipe vagen or rollout.agent.environment",
        );
    } else if !settings.plays_vagen() && limits.iter().flatten().all(|&limit| limit == 0) {
        let cause =
            "is false, so data.max_response_length limits each turn, and nothing the episode";
        review.report(&[KEY], cause, "set rollout.multi_turn.max_assistant_turns");
    }
    let estimator = algorithm.adv_estimator.as_str();
    if !TURN_ESTIMATORS.contains(&estimator) {
        review.report(
            &[KEY, "algorithm.adv_estimator"],
            format!(
                "is false, which makes each turn a row, but `{estimator}` would give a turn no \
                 credit for later rewards"
            ),
            format!(
                "set algorithm.adv_estimator to one of {}, or use \
                 rollout.multi_turn.window_size=0 for the same context",
                TURN_ESTIMATORS.join(", ")
            ),
        );
    }
    for (key, is_set, needs) in [
        ("trainer.remove_clip", trainer.remove_clip, "`remove_clip` masks"),
        ("actor.policy_loss.loss_mode", actor.policy_loss.loss_mode == "dpo", "`dpo` compares"),
        (
            "reward.reward_kwargs.overlong_buffer_cfg.enable",
            reward.reward_kwargs.overlong_buffer_cfg.enable,
            "the overlong penalty measures",
        ),
    ] {
        if is_set {
            review.report(
                &[KEY, key],
                format!("is false, which makes each turn a row, but {needs} whole episodes"),
                format!(
                    "change {key}, or use rollout.multi_turn.window_size=0 for the same context"
                ),
            );
        }
    }
}

fn unread(Settings { algorithm, filter, .. }: &Settings, review: &mut Review) {
    let discounts_turns = ["turn_wise_gae", "bi_level_gae"].contains(&&*algorithm.adv_estimator);
    for (key, is_read) in [
        ("algorithm.high_level_gamma", discounts_turns),
        ("filter.name", filter.enable),
        ("filter.filter_kwargs.topk", filter.enable && filter.name == VarianceFilter::TopK),
        ("filter.filter_kwargs.top_p", filter.enable && filter.name == VarianceFilter::TopP),
        ("filter.filter_kwargs.ddof", filter.enable),
    ] {
        if !is_read {
            review.unread(key);
        }
    }
}
