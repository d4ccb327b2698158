//! The policy-gradient term of the actor's loss: built in, or a user's.

use ferl_base::{Error, Result};
use ferl_config::{BypassLoss, LossAggMode, Settings};
use ferl_protocol::Statistic::{Mean, Sum};
use ferl_protocol::{ActorLoss, Aggregation, PolicyTerm, Tally};
use tch::{Kind, Tensor};

use super::dpo::DPO;
use super::micro_batch::aggregate;
use super::modes::{BYPASS, MODES, PolicyInputs, VANILLA, mode_of};
use crate::jagged::numbers;
use crate::names;
use crate::plugins::{LossInputs, Matrix, Plugins, not_finite};

const KEY: &str = "actor.policy_loss.loss_mode";

/// The policy-gradient loss that the settings name.
pub(crate) fn choose(settings: &Settings, plugins: &Plugins, bypass: bool) -> Result<PolicyTerm> {
    let policy_loss = &settings.actor.policy_loss;
    let name = policy_loss.loss_mode.as_str();
    if plugins.losses.contains_key(name) {
        return Ok(PolicyTerm::Custom);
    }
    let name = match (name, settings.algorithm.rollout_correction.loss_type) {
        (VANILLA | BYPASS, BypassLoss::PpoClip) => VANILLA,
        (VANILLA, BypassLoss::Reinforce) if bypass => BYPASS,
        _ => name,
    };
    if !MODES.iter().any(|mode| mode.name == name) {
        let registered = plugins.losses.keys().map(String::as_str);
        let built_in = MODES.iter().map(|mode| mode.name).chain([DPO]);
        let known: Vec<&str> = built_in.chain(registered).collect();
        return Err(names::unknown(KEY, "policy loss", name, &known));
    }
    if name == "dro" && policy_loss.dro_beta.is_none() {
        return Err(Error::new(
            "actor.policy_loss.dro_beta",
            "is not set, but `dro` needs the weight of its penalty",
            "set it to a number above 0, such as 0.1",
        ));
    }
    Ok(PolicyTerm::BuiltIn(name.to_owned()))
}

/// A scalar that has the term's gradient. `all_tokens` is the number of tokens in the whole
/// mini-batch that survive rejection sampling, if that is known.
pub(super) fn evaluate(
    loss: &ActorLoss,
    inputs: &PolicyInputs,
    aggregation: &Aggregation,
    all_tokens: Option<usize>,
    plugins: &Plugins,
    tally: &mut Tally,
) -> Result<Tensor> {
    let Some(mode) = mode_of(loss) else {
        return call_plugin(loss, plugins, inputs, aggregation, tally);
    };
    let terms = (mode.terms)(inputs, &loss.actor);
    let weighted = match terms.weights.as_ref().or(inputs.weights.as_ref()) {
        Some(weights) => terms.loss * weights,
        None => terms.loss,
    };
    let aggregation = match mode.per_response {
        true => Aggregation { mode: LossAggMode::SeqMeanTokenMean, ..*aggregation },
        false => *aggregation,
    };
    let total = aggregate(&weighted, &inputs.tokens, &aggregation);

    tally.add("actor/pg_loss", Sum, numbers(&total));
    if let Some(kl) = terms.kl {
        tally.add("actor/ppo_kl", Mean, numbers(&kl));
    }
    for (name, flags) in
        [("actor/pg_clipfrac", terms.clipped), ("actor/pg_clipfrac_lower", terms.clipped_lower)]
    {
        match (flags, all_tokens) {
            // Rows that get no pass have nothing to clip, but belong to the denominator.
            (Some(flags), Some(all)) => {
                tally.add(name, Sum, numbers(&(flags.sum(Kind::Double) / all.max(1) as f64)));
            }
            (Some(flags), None) => tally.add(name, Mean, numbers(&flags)),
            (None, _) => {}
        }
    }
    Ok(total)
}

fn call_plugin(
    loss: &ActorLoss,
    plugins: &Plugins,
    inputs: &PolicyInputs,
    aggregation: &Aggregation,
    tally: &mut Tally,
) -> Result<Tensor> {
    let PolicyInputs { tokens, log_probs, old, advantages, weights, .. } = inputs;
    if log_probs.numel() == 0 {
        tally.add("actor/pg_loss", Sum, []);
        return Ok(log_probs.sum(Kind::Double));
    }
    // A loss that ignored its weights would train on stale tokens as if they were on-policy. So it
    // gets weights of 1 in such a run, and the true ones multiply its gradient.
    let withheld = weights.as_ref().filter(|_| loss.fresh_version.is_some());
    let ones = withheld.map(Tensor::ones_like);
    let name = &loss.actor.policy_loss.loss_mode;
    let custom = plugins.losses.get(name);
    let custom = custom.ok_or_else(|| Error::internal(KEY, "its plug-in is not here"))?;
    let columns = [("log_prob", log_probs), ("old_log_prob", old), ("advantages", advantages)]
        .into_iter()
        .chain(ones.as_ref().or(weights.as_ref()).map(|weights| ("rollout_is_weights", weights)));
    let outputs = custom.evaluate(&LossInputs {
        response_mask: Matrix::pad(&tokens.masks),
        columns: columns.map(|(name, flat)| (name, Matrix::pad(&tokens.scatter(flat)))).collect(),
        aggregation: *aggregation,
    })?;
    let plugin = format!("the policy loss `{name}`");
    if !outputs.loss.is_finite() {
        return Err(not_finite(&plugin, format!("a loss of {}", outputs.loss)));
    }
    let gradient = outputs.gradient.unpad(&tokens.masks, &plugin, "a gradient")?;
    let mut metrics = outputs.metrics;
    metrics.insert("actor/pg_loss".into(), outputs.loss);
    for (name, value) in metrics.into_iter().filter(|(_, value)| value.is_finite()) {
        tally.set(name, value);
    }
    let gradient = tokens.gather(&gradient);
    Ok(match withheld {
        Some(weights) => log_probs.dot(&(gradient * weights)),
        None => log_probs.dot(&gradient),
    })
}
