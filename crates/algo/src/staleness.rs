//! The correction of tokens that older weights have sampled.

use ferl_config::{ImportanceLevel, RolloutCorrectionSettings, Threshold};
use ferl_protocol::{ActorLoss, OldPolicy, PolicyTerm};

use crate::loss::actor::{correction, takes_weights};

/// Gives `loss` truncated importance weights for each token, if nothing else makes up for stale
/// tokens, which rejection alone does not. Returns whether it did.
pub(crate) fn correct_by_default(loss: &mut ActorLoss) -> bool {
    let is_weighted = correction(loss).weighting.is_some();
    if loss.fresh_version.is_none() || loss.term == PolicyTerm::Dpo || is_weighted {
        return false;
    }
    let mut weighted = loss.clone();
    let settings = &mut weighted.algorithm.rollout_correction;
    let default = RolloutCorrectionSettings::default().rollout_is_threshold;
    settings.rollout_is = Some(ImportanceLevel::Token);
    settings.rollout_is_threshold = settings.rollout_is_threshold.or(default);
    // A loss that takes no weights is in bypass mode, where its own ratio corrects it.
    let is_needed = takes_weights(&weighted);
    if is_needed {
        *loss = weighted;
    }
    is_needed
}

/// How `loss` makes up for stale tokens, in words. `None` if no token can be stale.
pub(crate) fn describe(loss: &ActorLoss, is_default: bool) -> Option<String> {
    loss.fresh_version?;
    let settings = &loss.algorithm.rollout_correction;
    let mut parts = Vec::new();
    match (&loss.term, settings.rollout_is.zip(settings.rollout_is_threshold)) {
        (PolicyTerm::Dpo, _) => parts.push("none: `dpo` compares responses of any sampler".into()),
        (_, Some((level, Threshold { lower, upper }))) if takes_weights(loss) => {
            parts.push(match lower {
                None => format!("importance weights for each {level}, truncated at {upper}"),
                Some(lower) => {
                    format!("importance weights for each {level}, 0 outside [{lower}, {upper}]")
                }
            });
        }
        (PolicyTerm::Custom, _) if loss.old_policy == OldPolicy::Sampler => {
            parts.push("left to your loss, whose `old_log_prob` is the sampler's".into());
        }
        _ => parts.push("bypass mode, in which the old policy is the sampler".into()),
    }
    if correction(loss).rejects() {
        parts.push("rejection sampling".into());
    }
    if is_default {
        parts.push("this is the default, which algorithm.rollout_correction changes".into());
    }
    Some(parts.join("; "))
}
