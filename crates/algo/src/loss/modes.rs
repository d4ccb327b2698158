//! The policy losses, token by token. Importance weights and aggregation come afterwards.

use ferl_base::Stream;
use ferl_config::ActorSettings;
use ferl_protocol::{ActorLoss, PolicyTerm};
use tch::{Kind, Tensor};

use crate::jagged::{Jagged, numbers};

/// A policy loss, and the properties that decide which rows need a pass and how it is aggregated.
pub(crate) struct LossMode {
    pub name: &'static str,
    pub terms: fn(&PolicyInputs, &ActorSettings) -> Terms,
    /// A token with no advantage has no gradient.
    pub flat_at_zero: bool,
    /// The same holds if only the old policy is the current one, as for a penalty on their gap.
    pub flat_on_policy: bool,
    /// A row's gradient depends on the other rows of the mini-batch.
    pub couples_rows: bool,
    /// The loss weighs tokens by their ratio to the old policy.
    pub has_ratio: bool,
    /// The loss is a mean over responses, whatever `loss_agg_mode` says.
    pub per_response: bool,
}

pub(crate) const VANILLA: &str = "vanilla";
pub(crate) const BYPASS: &str = "bypass_mode";

pub(crate) const MODES: &[LossMode] = &[
    mode(VANILLA, vanilla),
    mode("gspo", gspo),
    mode("cispo", cispo),
    LossMode { has_ratio: false, ..mode("gpg", gpg) },
    LossMode { per_response: true, ..mode("sapo", sapo) },
    LossMode { has_ratio: false, flat_at_zero: false, flat_on_policy: true, ..mode("dro", dro) },
    mode("dppo_tv", dppo_tv),
    mode("dppo_kl", dppo_kl),
    LossMode { couples_rows: true, ..mode("clip_cov", clip_cov) },
    LossMode { couples_rows: true, flat_at_zero: false, ..mode("kl_cov", kl_cov) },
    LossMode { per_response: true, ..mode("geo_mean", geo_mean) },
    // With `loss_type=ppo_clip`, bypass mode uses the vanilla loss instead.
    LossMode { has_ratio: false, ..mode(BYPASS, reinforce) },
];

const fn mode(name: &'static str, terms: fn(&PolicyInputs, &ActorSettings) -> Terms) -> LossMode {
    LossMode {
        name,
        terms,
        flat_at_zero: true,
        flat_on_policy: false,
        couples_rows: false,
        has_ratio: true,
        per_response: false,
    }
}

/// `None` for DPO and for a user's loss, which declares nothing about itself.
pub(crate) fn mode_of(loss: &ActorLoss) -> Option<&'static LossMode> {
    let PolicyTerm::BuiltIn(name) = &loss.term else { return None };
    MODES.iter().find(|mode| mode.name == name)
}

/// The tokens to train on. Each tensor is [N], and only `log_probs` takes a gradient.
pub(crate) struct PolicyInputs<'a> {
    /// Gives any other column of the rows, as in `t.tokens.column(|row| &row.ref_log_probs)`.
    pub tokens: Jagged<'a>,
    pub log_probs: Tensor,
    /// The old policy's log-probs.
    pub old: Tensor,
    pub advantages: Tensor,
    /// The rollout correction's importance weights.
    pub weights: Option<Tensor>,
    /// The mini-batch's random stream.
    pub stream: Stream,
}

/// What a policy loss gives for each token. Each tensor is [N].
#[derive(Default)]
pub(crate) struct Terms {
    pub loss: Tensor,
    /// Stands in for the importance weights.
    pub weights: Option<Tensor>,
    /// For `ppo_kl`, `pg_clipfrac` and `pg_clipfrac_lower`, where the loss reports them.
    pub kl: Option<Tensor>,
    pub clipped: Option<Tensor>,
    pub clipped_lower: Option<Tensor>,
}

impl PolicyInputs<'_> {
    fn log_ratio(&self) -> Tensor {
        &self.log_probs - &self.old
    }

    fn bounded_log_ratio(&self) -> Tensor {
        self.log_ratio().clamp(-20.0, 20.0)
    }

    fn no_flags(&self) -> Option<Tensor> {
        Some(self.old.zeros_like())
    }

    /// Each token's term in the covariance of advantage and log-prob.
    fn covariance(&self) -> Tensor {
        let centred = |values: &Tensor| values - values.mean(Kind::Double);
        centred(&self.advantages) * centred(&self.log_probs.detach())
    }

    /// Flags the first of `ranking`: a share of all the tokens, and at least one.
    fn flag_first(&self, ranking: &[usize], share: f64) -> Tensor {
        let mut flags = vec![false; self.old.numel()];
        let count = ((share * flags.len() as f64) as usize).max(1);
        for &token in ranking.iter().take(count) {
            flags[token] = true;
        }
        ferl_tensor::vector(&flags, tch::Device::Cpu)
    }
}

fn clip(ratio: &Tensor, c: &ActorSettings) -> Tensor {
    ratio.clamp(1.0 - c.clip_ratio_low, 1.0 + c.clip_ratio_high)
}

/// PPO's loss, and where clipping made it worse.
fn surrogate(ratio: &Tensor, t: &PolicyInputs, c: &ActorSettings) -> (Tensor, Tensor) {
    let plain = -&t.advantages * ratio;
    let clipped = -&t.advantages * clip(ratio, c);
    (plain.maximum(&clipped), clipped.gt_tensor(&plain))
}

/// PPO with a dual clip, which bounds the loss of negative advantages.
fn vanilla(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let log_ratio = t.bounded_log_ratio();
    let (loss, clipped) = surrogate(&log_ratio.exp(), t, c);
    let ceiling = &t.advantages * -c.clip_ratio_c;
    let capped = t.advantages.lt(0.0).logical_and(&loss.gt_tensor(&ceiling));
    Terms {
        loss: ceiling.where_self(&capped, &loss),
        kl: Some(-log_ratio),
        clipped: Some(clipped),
        clipped_lower: Some(capped),
        ..Terms::default()
    }
}

/// The ratio has the value of its response's geometric mean, and the gradient of its token.
fn gspo(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let of_response = t.tokens.row_means(&t.log_ratio().detach());
    let log_ratio = &t.log_probs - t.log_probs.detach() + of_response;
    let (loss, clipped) = surrogate(&log_ratio.clamp_max(10.0).exp(), t, c);
    Terms {
        loss,
        kl: Some(-t.log_ratio()),
        clipped: Some(clipped),
        clipped_lower: t.no_flags(),
        ..Terms::default()
    }
}

/// Clips the weight rather than the update, so that every token keeps a gradient.
fn cispo(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let log_ratio = t.bounded_log_ratio().detach();
    let ratio = log_ratio.exp();
    let weight = clip(&ratio, c);
    Terms {
        loss: -&t.advantages * &weight * &t.log_probs,
        kl: Some(-log_ratio),
        clipped: Some(weight.ne_tensor(&ratio)),
        clipped_lower: t.no_flags(),
        ..Terms::default()
    }
}

fn gpg(t: &PolicyInputs, _: &ActorSettings) -> Terms {
    Terms { loss: -&t.advantages * &t.log_probs, ..Terms::default() }
}

fn reinforce(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    Terms { kl: Some(-t.log_ratio()), ..gpg(t, c) }
}

fn dro(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let terms = reinforce(t, c);
    let beta = c.policy_loss.dro_beta.unwrap_or_default();
    Terms { loss: &terms.loss + t.log_ratio().square() * (beta / 2.0), ..terms }
}

/// A smooth gate in place of the clip.
fn sapo(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let log_ratio = t.bounded_log_ratio();
    let tau = t.old.full_like(c.tau_neg).masked_fill(&t.advantages.gt(0.0), c.tau_pos);
    let gate = (&tau * log_ratio.expm1()).sigmoid() * 4.0 / tau;
    Terms {
        loss: -&t.advantages * gate,
        kl: Some(-log_ratio),
        clipped: t.no_flags(),
        clipped_lower: t.no_flags(),
        ..Terms::default()
    }
}

/// The trust region bounds the change in a token's probability.
fn dppo_tv(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let change = t.log_probs.exp() - t.old.exp();
    dppo(t, c, &change.le(c.clip_ratio_high), &change.ge(-c.clip_ratio_low))
}

/// The trust region bounds the KL divergence of "this token or any other".
fn dppo_kl(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let (p, q) = (t.log_probs.exp(), t.old.exp());
    let (not_p, not_q) = (-&p + 1.0, -&q + 1.0);
    let divergence = -&q * t.log_ratio() + &not_q * ((&not_q + 1e-8) / (not_p + 1e-8)).log();
    let may_rise = divergence.le(c.clip_ratio_high).logical_or(&p.le_tensor(&q));
    let may_fall = divergence.le(c.clip_ratio_low).logical_or(&p.ge_tensor(&q));
    dppo(t, c, &may_rise, &may_fall)
}

fn dppo(t: &PolicyInputs, c: &ActorSettings, may_rise: &Tensor, may_fall: &Tensor) -> Terms {
    let log_ratio = t.bounded_log_ratio().detach();
    let ratio = log_ratio.exp();
    let kept = may_rise.where_self(&t.advantages.gt(0.0), may_fall);
    Terms {
        loss: -&t.advantages * ratio.clamp_max(c.clip_ratio_c) * &kept * &t.log_probs,
        kl: Some(-log_ratio),
        clipped: Some(kept.logical_not()),
        clipped_lower: Some(kept.logical_and(&ratio.gt(c.clip_ratio_c))),
        ..Terms::default()
    }
}

/// Drops a few tokens of high covariance, which are those that lower the entropy fastest.
fn clip_cov(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let (loss, clipped) = surrogate(&t.log_ratio().exp(), t, c);
    let covariance = t.covariance();
    let (lower, upper) = (c.policy_loss.clip_cov_lb, c.policy_loss.clip_cov_ub);
    let in_band = covariance.gt(lower).logical_and(&covariance.lt(upper));
    let eligible = numbers(&in_band.logical_and(&clipped.logical_not()));
    let mut candidates: Vec<usize> = (0..eligible.len()).filter(|&i| eligible[i] != 0.0).collect();
    t.stream.shuffle(&mut candidates);
    let dropped = t.flag_first(&candidates, c.policy_loss.clip_cov_ratio);
    Terms {
        loss: loss.masked_fill(&dropped, 0.0),
        kl: Some(-t.log_ratio()),
        clipped: Some(dropped),
        ..Terms::default()
    }
}

/// Holds the tokens of highest covariance near the old policy.
fn kl_cov(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let covariance = numbers(&t.covariance());
    let mut ranking: Vec<usize> = (0..covariance.len()).collect();
    ranking.sort_by(|&a, &b| covariance[b].total_cmp(&covariance[a]));
    let distance = t.log_ratio().abs();
    let held = t.flag_first(&ranking, c.policy_loss.kl_cov_ratio);
    let penalty = &distance * held * c.policy_loss.ppo_kl_coef;
    Terms {
        loss: penalty - &t.advantages * t.log_ratio().exp(),
        kl: Some(distance),
        ..Terms::default()
    }
}

/// GMPO: the geometric mean of a response's clipped ratios. Every token holds its response's loss.
fn geo_mean(t: &PolicyInputs, c: &ActorSettings) -> Terms {
    let log_ratio = t.log_ratio();
    let bounded = log_ratio.clamp(-c.clip_ratio_low, c.clip_ratio_high);
    let sign = t.advantages.sign();
    let pessimistic = &sign * (&sign * &log_ratio).minimum(&(&sign * &bounded));
    let outside = bounded.ne_tensor(&log_ratio);
    Terms {
        loss: -t.tokens.row_means(&t.advantages) * t.tokens.row_means(&pessimistic).exp(),
        weights: t.weights.as_ref().map(|weights| t.tokens.row_means(&weights.log()).exp()),
        kl: Some(-log_ratio),
        clipped: Some(outside.logical_and(&sign.gt(0.0))),
        clipped_lower: Some(outside.logical_and(&sign.lt(0.0))),
    }
}
