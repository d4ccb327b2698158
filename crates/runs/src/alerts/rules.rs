//! One rule for each kind of alert. `docs/runs.md` lists the thresholds.

use ferl_base::count;
use ferl_config::reads_values;
use serde_json::Value;

use super::division::{LEARNERS_IDLE, SAMPLERS_IDLE, idle_side};
use super::window::Window;
use super::{Finding, found};

/// Given its metric's name, the last steps and the settings, says whether it fires at this step.
type Rule = fn(&str, &Window, &Value) -> Option<Finding>;

pub(super) const RULES: [(&str, Rule); 14] = [
    ("critic/score/mean", equal_rewards),
    ("response_length/clip_ratio", truncated_responses),
    ("actor/entropy", entropy_collapse),
    ("actor/kl_loss", reference_kl_jump),
    ("actor/reward_kl_penalty", reference_kl_jump),
    ("actor/ppo_kl", update_kl_jump),
    ("actor/grad_norm", gradient_jump),
    ("critic/grad_norm", gradient_jump),
    ("train/grad_norm", gradient_jump),
    ("rollout_corr/k3_kl", sampler_gap),
    ("rollout_corr/kl", stale_gap),
    ("reward/unscored_ratio", failing_reward),
    (LEARNERS_IDLE, idle_side),
    (SAMPLERS_IDLE, idle_side),
];

/// The share of a step's tokens that are not stale. Only a run that allows staleness reports it.
const FRESH_RATIO: &str = "rollout_corr/fresh_token_ratio";

fn equal_rewards(_: &str, window: &Window, settings: &Value) -> Option<Finding> {
    // A few groups can all be constant by chance, so a small batch takes more steps to tell.
    const GROUPS: u64 = 64;
    let batch = settings["data"]["train_batch_size"].as_u64().unwrap_or(1).max(1);
    let steps = GROUPS.div_ceil(batch).min(8) as usize;
    let span = format!("for {}", count(steps, "step"));

    let score = window.now("critic/score/max")?;
    let never_varies = |bound| window.holds(steps, bound, |value| value == score).is_some();
    if never_varies("critic/score/max") && never_varies("critic/score/min") {
        let advice = if score > 0.0 {
            "the prompts are too easy or the reward accepts anything: use harder data.train_files, \
             or check reward.custom_reward_function.path"
        } else {
            "the reward may not find the answer, or the prompts are too hard: read the responses \
             (trainer.rollout_data_dir) beside their ground truths, and check \
             reward.custom_reward_function.path and data.max_response_length"
        };
        let finding =
            format!("every response has had the reward {score} {span}, so nothing is learnt");
        return found(finding, advice);
    }

    // These estimators learn from the differences between groups too.
    let estimator = settings["algorithm"]["adv_estimator"].as_str().unwrap_or_default();
    let is_dpo = settings["actor"]["policy_loss"]["loss_mode"] == "dpo";
    if !is_dpo && (reads_values(estimator) || ["reinforce_plus_plus", "remax"].contains(&estimator))
    {
        return None;
    }
    window.holds(steps, "reward/constant_groups_ratio", |share| share == 1.0)?;
    let advice = if is_greedy(settings) {
        "sampling is greedy, so a group's responses are all the same: set rollout.do_sample=true \
         and rollout.temperature=1"
    } else {
        "each prompt is always right or always wrong, or the reward ignores the response: raise \
         rollout.n or rollout.temperature, or set algorithm.filter_groups.enable=true"
    };
    let equal = format!("the rewards within every group have been equal {span}");
    found(format!("{equal}, so nothing is learnt"), advice)
}

fn is_greedy(settings: &Value) -> bool {
    let rollout = &settings["rollout"];
    rollout["do_sample"] == false || rollout["temperature"] == 0.0 || rollout["top_k"] == 1
}

fn truncated_responses(metric: &str, window: &Window, settings: &Value) -> Option<Finding> {
    // A model may learn to be brief, but not if it never finishes.
    let (steps, share) = [(4, 0.98), (10, 0.5)].into_iter().find_map(|(steps, limit)| {
        Some((steps, window.holds(steps, metric, |share| share > limit)?))
    })?;
    let is_falling = window.earlier(metric).any(|earlier| earlier > share + 0.1);
    if is_falling || settings["rollout"]["ignore_eos"] == true {
        return None;
    }
    found(
        format!(
            "most responses have been cut off at the length limit for {steps} steps, now {:.0}%",
            100.0 * share
        ),
        "they are scored unfinished: raise data.max_response_length. If they run on past their \
         answer, the chat template or the end-of-sequence token does not suit the model \
         (model.custom_chat_template)",
    )
}

fn entropy_collapse(metric: &str, window: &Window, _: &Value) -> Option<Finding> {
    let peak = window.peak_entropy;
    let entropy = window.holds(5, metric, |entropy| entropy < (peak / 10.0).min(0.02))?;
    found(
        format!("entropy has collapsed from {peak:.3} to {entropy:.4}"),
        "the model has stopped exploring. Unless the task is solved, go back to an earlier \
         checkpoint and lower actor.optim.lr, or raise actor.clip_ratio_high or actor.entropy_coeff",
    )
}

/// Whether the metric's size is above `floor`, a new high, and ten times what has been usual.
fn jump(metric: &str, window: &Window, floor: f64, subject: &str) -> Option<String> {
    // A step with nothing to learn has a metric of 0, which says nothing of the usual size.
    let mut earlier = Vec::from_iter(window.earlier(metric).map(f64::abs).filter(|&x| x > 0.0));
    earlier.sort_by(f64::total_cmp);
    let (now, usual) = (window.now(metric)?.abs(), *earlier.get(earlier.len() / 2)?);
    let is_jump = earlier.len() >= 5 && now > floor.max(10.0 * usual).max(*earlier.last()?);
    is_jump.then(|| format!("{subject} has jumped from about {usual:.2e} to {now:.2e}"))
}

fn reference_kl_jump(metric: &str, window: &Window, _: &Value) -> Option<Finding> {
    let weight =
        if metric == "actor/kl_loss" { "actor.kl_loss_coef" } else { "algorithm.kl_ctrl.kl_coef" };
    found(
        jump(metric, window, 0.1, "the KL divergence from the reference")?,
        format!(
            "an update was too large, or the model has found a flaw in the reward: read its \
             responses, and lower actor.optim.lr or raise {weight}"
        ),
    )
}

fn update_kl_jump(metric: &str, window: &Window, settings: &Value) -> Option<Finding> {
    // In bypass mode this is the gap to the sampler, which rises and falls with the tokens' age.
    if bypasses(settings) && has_stale_tokens(window) {
        return None;
    }
    found(
        jump(metric, window, 0.05, "the KL divergence within a step's update")?,
        "the model moves too far on one batch: lower actor.optim.lr or actor.ppo_epochs, or raise \
         actor.ppo_mini_batch_size",
    )
}

fn gradient_jump(metric: &str, window: &Window, _: &Value) -> Option<Finding> {
    let (subject, optim) = match metric {
        "actor/grad_norm" => ("the actor's gradient norm", "actor.optim"),
        "critic/grad_norm" => ("the critic's gradient norm", "critic.optim"),
        _ => ("the gradient norm", "optim"),
    };
    found(
        jump(metric, window, 0.0, subject)?,
        format!(
            "one odd batch does little harm, since {optim}.clip_grad bounds it. If the norm stays \
             high, training is diverging: go back to an earlier checkpoint and lower {optim}.lr"
        ),
    )
}

fn sampler_gap(metric: &str, window: &Window, settings: &Value) -> Option<Finding> {
    // Half the mean square of the gap in a token's log-prob. bf16's gap of 0.01 makes it 5e-5.
    const LIMIT: f64 = 0.01;
    const STEPS: usize = 2;
    window.holds(STEPS, metric, |divergence| divergence > LIMIT)?;
    // Stale tokens are meant to differ, so only the others are evidence. A step may have none.
    let evidence = window.recent(STEPS).filter_map(|step| {
        step.get(if step.contains_key(FRESH_RATIO) { "rollout_corr/fresh_k3_kl" } else { metric })
    });
    let evidence = Vec::from_iter(evidence.copied());
    let divergence = *evidence.first()?;
    if evidence.iter().any(|&it| it <= LIMIT) || gap_includes_updates(settings) {
        return None;
    }
    let remedy = match window.now(FRESH_RATIO) {
        Some(_) => "this is measured on the tokens that are not stale",
        None => {
            "the gradient is biased. algorithm.rollout_correction.rollout_is=token makes up for it"
        }
    };
    found(
        format!(
            "the sampler and the learner disagree: the KL divergence between them is \
             {divergence:.2e} a token, where rounding gives under {LIMIT}"
        ),
        format!(
            "{remedy}. If rollout.dtype=float32 does not close the gap, it is a fault in ferl or \
             in the hardware: please report it"
        ),
    )
}

/// Also catches samplers that hold wrong weights, in a run with no fresh tokens to show it.
fn stale_gap(metric: &str, window: &Window, _: &Value) -> Option<Finding> {
    // If the log-ratios are normal, truncation at 2 then takes a fifth off the weights' sum.
    const LIMIT: f64 = 0.5;
    const STEPS: usize = 3;
    window.holds(STEPS, FRESH_RATIO, |share| share < 1.0)?;
    let divergence = window.holds(STEPS, metric, |divergence| divergence > LIMIT)?;
    found(
        format!(
            "stale tokens have been far from the policy for {STEPS} steps: the KL divergence \
             between sampler and learner is {divergence:.2} a token"
        ),
        "no correction makes up for that much: lower actor.optim.lr, or allow less staleness \
         (docs/async.md). If the gap stays at actor.optim.lr=0, it is a fault in ferl or in the \
         hardware: please report it",
    )
}

fn has_stale_tokens(window: &Window) -> bool {
    window.now(FRESH_RATIO).is_some_and(|share| share < 1.0)
}

fn bypasses(settings: &Value) -> bool {
    settings["algorithm"]["rollout_correction"]["bypass_mode"] == true
        || settings["actor"]["policy_loss"]["loss_mode"] == "bypass_mode"
}

/// Bypass mode measures the gap during the update, after which the weights are meant to differ.
fn gap_includes_updates(settings: &Value) -> bool {
    let actor = &settings["actor"];
    let is_cut =
        actor["ppo_mini_batch_size"].as_u64() < settings["data"]["train_batch_size"].as_u64();
    bypasses(settings) && (is_cut || actor["ppo_epochs"].as_u64() > Some(1))
}

fn failing_reward(metric: &str, window: &Window, _: &Value) -> Option<Finding> {
    const STEPS: usize = 3;
    let share = window.holds(STEPS, metric, |share| share >= 0.1)?;
    let total = |name| window.last(STEPS, name).map_or(0.0, |counts| counts.iter().sum::<f64>());
    let advice = if 2.0 * total("reward/timeouts") > total("reward/unscored") {
        "most of them timed out: raise reward.timeout_s, or make the function faster"
    } else if 2.0 * total("reward/left_out") > total("reward/unscored") {
        "most are left out, so the model learns nothing from them: have the function \
         (reward.custom_reward_function.path) return a low score for an answer that it cannot \
         read. With trainer.rollout_data_dir, each one's cause is kept as `reward_error`"
    } else {
        "they get the lowest score, even if they are right: fix the function \
         (reward.custom_reward_function.path), or have it return None where the response is not \
         at fault. With trainer.rollout_data_dir, each one's cause is kept as `reward_error`"
    };
    let failed = "the reward has failed on a tenth of the responses or more";
    found(format!("{failed} for {STEPS} steps, now {:.0}%", 100.0 * share), advice)
}
