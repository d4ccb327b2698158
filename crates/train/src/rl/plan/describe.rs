//! The start-up summary's lines about the data and the algorithm.

use ferl_algo::Algorithm;
use ferl_base::count;
use ferl_config::Settings;
use ferl_data::{PromptSet, Tokenizer};

use crate::Summary;

pub(super) fn describe_prompts(prompts: &PromptSet) -> String {
    let summary = prompts.summary();
    if summary.lengths.longest == 0 {
        return format!("{}, whose agents make the prompts", count(summary.rows, "row"));
    }
    let mut line = format!(
        "{} of {:.0} tokens on average, at most {}",
        count(summary.rows, "prompt"),
        summary.lengths.mean(),
        summary.lengths.longest
    );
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

/// The template's arguments that come with the model, and not from the settings.
pub(super) fn describe_inherited(
    tokenizer: &Tokenizer,
    settings: &Settings,
    summary: &mut Summary,
) {
    for (name, value) in tokenizer.template_arguments() {
        if !settings.data.apply_chat_template_kwargs.contains_key(name) {
            summary.add("template", format!("{name}={value}, as the model was trained"));
        }
    }
}

pub(super) fn describe_training(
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
    summary.add(
        "steps",
        format!(
            "{total_steps}, each of {} x {} x up to {}",
            count(data.train_batch_size, "prompt"),
            count(rollout.n, "sample"),
            count(data.max_response_length, "token"),
        ),
    );
    summary.add_epoch_limit(total_steps, trainer.total_training_steps);
    for note in algorithm.notes() {
        summary.add("no effect", note);
    }
    if trainer.ref_update_freq.is_some() && !algorithm.needs().reference {
        summary.add("no effect", "trainer.ref_update_freq: this run has no reference model");
    }
}
