//! The start-up summary's lines about the data and the algorithm.

use ferl_algo::Algorithm;
use ferl_base::count;
use ferl_config::{Asynchrony, OffPolicyStrategy, Settings, TrainingMode};
use ferl_data::PromptSet;
use ferl_protocol::Role;
use ferl_rollout::RewardSource;

use super::agents;
use super::checks::{Checked, Planner};
use crate::Summary;

/// Describes whatever has passed its check.
pub(super) fn summary(checked: &Checked, planner: &Planner) -> Summary {
    let Checked { tokenizer, routing, prompts, validation, .. } = checked;
    let (settings, mut summary) = (planner.settings, Summary::default());
    planner.models.describe(&mut summary);
    for (name, value) in tokenizer.iter().flat_map(|tokenizer| tokenizer.template_arguments()) {
        if !settings.data.apply_chat_template_kwargs.contains_key(name) {
            summary.add("template", format!("{name}={value}, as the model was trained"));
        }
    }
    for (topic, prompts) in [("data", prompts), ("validation", validation)] {
        prompts.iter().for_each(|prompts| summary.add(topic, describe_prompts(prompts)));
    }
    let sets = || prompts.iter().chain(validation);
    // An agent that makes its own prompts may show images that no row has.
    if sets().all(|set| set.summary().lengths.longest > 0) {
        planner.models.note_unused_tower(sets().map(|set| &set.summary().media), &mut summary);
    }
    if let Some((routing, tokenizer)) = routing.as_ref().zip(tokenizer.as_ref()) {
        agents::describe(routing, sets(), tokenizer, &mut summary, planner.supervisor.reporter);
        if let Some(format) = &checked.format {
            agents::describe_format(
                format,
                routing,
                sets(),
                &mut summary,
                planner.supervisor.reporter,
            );
        }
        agents::list_unread(settings, routing, sets(), &mut summary);
    }
    if let Some(RewardSource::Function { scorer, .. }) = &checked.reward_source
        && routing.as_ref().is_none_or(|routing| agents::needs_reward_source(routing, sets()))
    {
        summary.add("reward", scorer.describe());
    }
    if let Some(algorithm) = &checked.algorithm {
        describe_training(settings, algorithm, checked.total_steps(settings), &mut summary);
        describe_asynchrony(settings, planner.supervisor.is_separate(), &mut summary);
    }
    summary
}

fn describe_prompts(prompts: &PromptSet) -> String {
    let summary = prompts.summary();
    if summary.lengths.longest == 0 {
        return format!("{}, whose agents make the prompts", count(summary.rows, "row"));
    }
    let (rows, lengths) = (count(summary.rows, "prompt"), &summary.lengths);
    let mut line =
        format!("{rows} of {:.0} tokens on average, at most {}", lengths.mean(), lengths.longest);
    line += &summary.media.describe();
    if summary.checked < summary.rows {
        line += &format!(" (in the first {})", summary.checked);
    }
    for (rows, fate) in [(summary.dropped, "dropped"), (summary.truncated, "truncated")] {
        if rows > 0 {
            line += &format!("; {rows} {fate} as longer than data.max_prompt_length");
        }
    }
    line
}

fn describe_training(
    settings: &Settings,
    algorithm: &Algorithm,
    total_steps: u64,
    summary: &mut Summary,
) {
    let Settings { data, rollout, actor, trainer, .. } = settings;
    let loss = &actor.policy_loss.loss_mode;
    let advantages = match algorithm.estimates_advantages() {
        true => format!("{} advantages, ", settings.algorithm.adv_estimator),
        false => String::new(),
    };
    summary
        .add("algorithm", format!("{advantages}{loss} loss, learning rate {:e}", actor.optim.lr));
    let (prompts, samples) = (count(data.train_batch_size, "prompt"), count(rollout.n, "sample"));
    let tokens = count(data.max_response_length, "token");
    summary.add("steps", format!("{total_steps}, each of {prompts} x {samples} x up to {tokens}"));
    if settings.steps_of_prompt_limit() == Some(total_steps as usize) {
        summary.add("steps", "rollout.total_rollout_steps, which counts prompts, ends the run");
    } else {
        summary.add_epoch_limit(total_steps, trainer.total_training_steps);
    }
    if let Some(correction) = algorithm.stale_correction() {
        summary.add("correction", correction);
    }
    for note in algorithm.notes() {
        summary.add("no effect", note);
    }
    if trainer.ref_update_freq.is_some() && !algorithm.needs().pass_of(Role::Reference) {
        summary.add("no effect", "trainer.ref_update_freq: this run has no reference model");
    }
}

fn describe_asynchrony(settings: &Settings, is_separate: bool, summary: &mut Summary) {
    let mode = settings.training_mode();
    if mode == TrainingMode::Sync {
        return;
    }
    let Asynchrony { max_staleness, ahead, publish_every, partial_rollouts, .. } =
        settings.asynchrony().placed(is_separate);
    let bound = match max_staleness {
        0 => "no token is stale".into(),
        u64::MAX => "staleness has no bound".into(),
        steps => format!("tokens are at most {} stale", count(steps as usize, "step")),
    };
    let ahead = count(ahead, "prompt");
    let partial = if partial_rollouts && max_staleness > 0 { "" } else { "no " };
    summary
        .add("mode", format!("{}: {bound}, {ahead} ahead, {partial}partial rollouts", mode.name()));
    let period = settings.asynchrony().publish_every;
    if publish_every > 1 {
        summary.add("mode", format!("separate samplers get new weights every {period} steps"));
    }
    if period > 1 {
        let line =
            format!("trainer.test_freq and trainer.save_freq count periods of {period} steps");
        summary.add("mode", line);
    }
    if settings.trainer.v1.sampler.max_off_policy_strategy == OffPolicyStrategy::Drop {
        let line = "trainer.v1.sampler.max_off_policy_strategy=drop waits instead: dropping slow \
                    prompts would bias the model towards short answers";
        summary.add("adapted", line);
    }
}
