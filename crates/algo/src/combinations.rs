//! Settings that are each valid but do not go together: refused if they contradict one another,
//! and noted if one merely goes unread.

use ferl_base::{Error, Problems};
use ferl_config::{BypassLoss, DpoLossType, LossAggMode, Settings};
use ferl_protocol::{ActorLoss, OldPolicy, PolicyTerm, Role};

use crate::advantage::GAE;
use crate::batch::Needs;
use crate::loss::actor::{correction, takes_weights};
use crate::loss::modes::{BYPASS, VANILLA, mode_of};

pub(crate) fn check_policy_gradient(
    settings: &Settings,
    needs: &Needs,
    bypass: bool,
    problems: &mut Problems,
) {
    let Settings { actor, algorithm, critic, .. } = settings;
    if needs.pass_of(Role::Critic) && critic.enable == Some(false) {
        problems.add(Error::new(
            "critic.enable",
            format!(
                "is false, but `{}` estimates advantages from a critic's values",
                algorithm.adv_estimator
            ),
            "leave it unset, or choose an estimator with no critic, such as `algorithm.adv_estimator=grpo`",
        ));
    }
    if algorithm.use_pf_ppo && algorithm.adv_estimator != GAE {
        problems.add(Error::new(
            "algorithm.use_pf_ppo",
            format!("is defined for `gae`, not for `{}`", algorithm.adv_estimator),
            "turn it off, or set `algorithm.adv_estimator=gae`",
        ));
    }
    if settings.filter.enable && settings.rollout.n == 1 {
        problems.add(Error::new(
            "filter.enable",
            "ranks groups by the variance of their scores, but with `rollout.n=1` none has any",
            "raise rollout.n, or turn the filter off",
        ));
    }
    let loss_mode = actor.policy_loss.loss_mode.as_str();
    let reinforce = algorithm.rollout_correction.loss_type == BypassLoss::Reinforce;
    if bypass && reinforce && ![VANILLA, BYPASS].contains(&loss_mode) {
        problems.add(Error::new(
            "algorithm.rollout_correction.loss_type",
            format!(
                "`reinforce` is a policy loss, and so is `actor.policy_loss.loss_mode={loss_mode}`"
            ),
            "leave one of them at its default",
        ));
    }
}

pub(crate) fn check_dpo(settings: &Settings, corrects: bool, problems: &mut Problems) {
    let refusals = [
        (
            settings.rollout.n < 2,
            "rollout.n",
            "is 1, but `dpo` compares two responses to the same prompt",
            "set it to 2, or to another even number",
        ),
        (
            settings.critic.enable == Some(true),
            "critic.enable",
            "is true, but `dpo` has no returns for a critic to learn",
            "leave it unset",
        ),
        (
            settings.algorithm.use_pf_ppo,
            "algorithm.use_pf_ppo",
            "resamples single responses, which would break up the pairs of `dpo`",
            "turn it off",
        ),
        (
            settings.filter.enable,
            "filter.enable",
            "comes after the advantages, and `dpo` has none",
            "turn it off, or use `algorithm.filter_groups.enable=true`",
        ),
        (
            corrects,
            "algorithm.rollout_correction",
            "corrects a policy gradient, but `dpo` compares whole responses from any sampler",
            "leave `rollout_is`, `rollout_rs` and `bypass_mode` unset",
        ),
    ];
    for (_, key, cause, remedy) in refusals.into_iter().filter(|refusal| refusal.0) {
        problems.add(Error::new(key, cause, remedy));
    }
}

pub(crate) fn notes(settings: &Settings, loss: &ActorLoss, needs: &Needs) -> Vec<String> {
    let Settings { actor, algorithm, .. } = settings;
    let is_dpo = loss.term == PolicyTerm::Dpo;
    let per_response = mode_of(loss).is_some_and(|mode| mode.per_response);
    let reinforce = algorithm.rollout_correction.loss_type == BypassLoss::Reinforce;
    let notes = [
        (
            is_dpo && algorithm.adv_estimator != GAE,
            "algorithm.adv_estimator is not used: `dpo` ranks responses by their rewards",
        ),
        (
            is_dpo
                && (actor.ppo_epochs > 1
                    || actor.ppo_mini_batch_size < settings.data.train_batch_size),
            "actor.ppo_mini_batch_size and actor.ppo_epochs are not used: `dpo` updates once a batch",
        ),
        (
            is_dpo && settings.rollout.n % 2 == 1,
            "rollout.n is odd, so `dpo` has no partner for each prompt's last response",
        ),
        (
            is_dpo
                && algorithm.dpo_loss_type == DpoLossType::Ipo
                && algorithm.dpo_label_smoothing > 0.0,
            "algorithm.dpo_label_smoothing is not used by `ipo`",
        ),
        (
            settings.critic.use_reward_mask && !needs.pass_of(Role::Critic),
            "critic.use_reward_mask is not used: this algorithm has no critic",
        ),
        (
            per_response && actor.loss_agg_mode != LossAggMode::SeqMeanTokenMean,
            "actor.loss_agg_mode applies only to the entropy and KL terms: this policy loss is \
             always a mean over responses",
        ),
        (
            correction(loss).weighting.is_some() && !takes_weights(loss),
            "algorithm.rollout_correction.rollout_is is only logged: in bypass mode the loss's own \
             ratio is to the sampler",
        ),
        (
            reinforce && loss.old_policy != OldPolicy::Sampler,
            "algorithm.rollout_correction.loss_type is not used outside bypass mode",
        ),
    ];
    notes.into_iter().filter(|note| note.0).map(|note| note.1.to_owned()).collect()
}
