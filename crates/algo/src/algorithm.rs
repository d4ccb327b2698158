//! The algorithm that the settings describe.

use ferl_base::{Problems, Purpose, Result, Stream};
use ferl_config::{PfPpoSettings, Settings, VarianceFilterSettings};
use ferl_protocol::{ActorLoss, Loss, OldPolicy, PolicyTerm, Role, Scores, Tally, TokenData};
use serde::{Deserialize, Serialize};

use crate::advantage::Estimator;
use crate::combinations::{check_dpo, check_policy_gradient, notes};
use crate::correction::Correction;
use crate::kl::KlPenalty;
use crate::loss::actor::{correction, takes_weights};
use crate::loss::dpo::DPO;
use crate::loss::modes::BYPASS;
use crate::loss::{couples_rows, differentiate, policy};
use crate::mini_batch::MiniBatching;
use crate::{MiniBatch, Needs, Plugins, staleness};

pub struct Algorithm {
    /// `None` for DPO, which ranks responses and estimates no advantages.
    pub(crate) estimator: Option<Estimator>,
    pub(crate) penalty: Option<KlPenalty>,
    pub(crate) resampling: Option<PfPpoSettings>,
    pub(crate) filter: Option<VarianceFilterSettings>,
    pub(crate) loss: ActorLoss,
    pub(crate) actor: MiniBatching,
    pub(crate) critic: MiniBatching,
    pub(crate) value_clip_range: f64,
    needs: Needs,
    notes: Vec<String>,
    stale_correction: Option<String>,
    plugins: Plugins,
}

/// What an exact resume needs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AlgorithmState {
    adaptive_kl_coef: Option<f64>,
}

impl Algorithm {
    /// Reports every problem with the algorithm's settings.
    pub fn new(settings: &Settings, plugins: &Plugins) -> Result<Self> {
        let Settings { actor, algorithm, critic, data, .. } = settings;
        let loss_mode = &actor.policy_loss.loss_mode;
        let is_dpo = loss_mode == DPO && !plugins.losses.contains_key(DPO);
        let bypass = algorithm.rollout_correction.bypass_mode || loss_mode == BYPASS;

        let mut problems = Problems::default();
        let (estimator, term) = if is_dpo {
            problems.check(Estimator::check_name(settings, plugins));
            (None, Some(PolicyTerm::Dpo))
        } else {
            let estimator = problems.check(Estimator::new(settings, plugins));
            (estimator, problems.check(policy::choose(settings, plugins, bypass)))
        };
        let correction = problems.check(Correction::checked(&algorithm.rollout_correction));
        let penalty = algorithm.use_kl_in_reward.then(|| problems.check(KlPenalty::new(settings)));
        let mut needs = estimator.as_ref().map(|found| found.needs.clone()).unwrap_or_default();
        let corrects = correction.as_ref().is_some_and(Correction::is_active);
        match is_dpo {
            true => check_dpo(settings, corrects || bypass, &mut problems),
            false => check_policy_gradient(settings, &needs, bypass, &mut problems),
        }
        problems.finish()?;

        let mut loss = actor_loss(settings, term.expect("no problem was found"), bypass);
        let is_default = staleness::correct_by_default(&mut loss);
        skip_passes(&mut loss, settings, &needs);
        let further_passes = [
            (Role::Actor, loss.old_policy == OldPolicy::Recomputed),
            (Role::Reference, is_dpo || actor.use_kl_loss || algorithm.use_kl_in_reward),
            (Role::Critic, critic.enable == Some(true)),
        ];
        needs.passes.extend(further_passes.into_iter().filter_map(|(role, is)| is.then_some(role)));
        let longest = data.max_response_length as f64;
        Ok(Self {
            notes: notes(settings, &loss, &needs),
            stale_correction: staleness::describe(&loss, is_default),
            needs,
            estimator,
            penalty: penalty.flatten(),
            resampling: algorithm.use_pf_ppo.then(|| algorithm.pf_ppo.clone()),
            filter: settings.filter.enable.then(|| settings.filter.clone()),
            loss,
            actor: MiniBatching {
                groups: actor.ppo_mini_batch_size,
                epochs: actor.ppo_epochs,
                shuffle: actor.shuffle,
                seed: actor.data_loader_seed,
                mode: actor.loss_agg_mode,
                scale_factor: actor.loss_scale_factor.unwrap_or(longest),
            },
            critic: MiniBatching {
                groups: critic.ppo_mini_batch_size,
                epochs: critic.ppo_epochs,
                shuffle: critic.shuffle,
                seed: critic.data_loader_seed,
                mode: critic.loss_agg_mode,
                scale_factor: critic.loss_scale_factor.unwrap_or(longest),
            },
            value_clip_range: critic.cliprange_value,
            plugins: plugins.clone(),
        })
    }

    pub fn needs(&self) -> &Needs {
        &self.needs
    }

    /// False for a loss that compares responses directly.
    pub fn estimates_advantages(&self) -> bool {
        self.estimator.is_some()
    }

    /// For the start-up summary: a line for each setting that this algorithm does not read.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// For the start-up summary: how stale tokens are corrected. `None` if there can be none.
    pub fn stale_correction(&self) -> Option<&str> {
        self.stale_correction.as_deref()
    }

    pub fn state(&self) -> AlgorithmState {
        let adaptive = self.penalty.as_ref().filter(|penalty| penalty.is_adaptive());
        AlgorithmState { adaptive_kl_coef: adaptive.map(|penalty| penalty.coefficient) }
    }

    /// A fixed KL coefficient always comes from the settings.
    pub fn restore(&mut self, state: AlgorithmState) {
        let adaptive = self.penalty.as_mut().filter(|penalty| penalty.is_adaptive());
        if let (Some(penalty), Some(saved)) = (adaptive, state.adaptive_kl_coef) {
            penalty.coefficient = saved;
        }
    }

    /// Whether `batch` must go through [`Self::linearise`] before workers can split it.
    pub fn needs_whole_batch(&self, batch: &MiniBatch) -> bool {
        couples_rows(&batch.objective)
    }

    /// Evaluates the loss on the current `outputs` of all the rows. Returns a mini-batch with the
    /// same gradient at the current weights, whose rows are independent and which tallies nothing.
    pub fn linearise(
        &self,
        mut batch: MiniBatch,
        outputs: &[Scores],
    ) -> Result<(MiniBatch, Tally)> {
        let rows = Vec::from_iter(batch.rows.iter().map(|(_, tokens)| tokens));
        let evaluation = differentiate(&batch.objective, &rows, outputs, &self.plugins)?;
        for ((_, tokens), gradient) in batch.rows.iter_mut().zip(evaluation.gradients) {
            *tokens = TokenData {
                mask: std::mem::take(&mut tokens.mask),
                log_prob_gradients: gradient.values,
                entropy_gradients: gradient.entropy,
                ..TokenData::default()
            };
        }
        batch.objective.loss = Loss::Fixed { has_entropy: batch.objective.needs_entropy() };
        Ok((batch, evaluation.tally))
    }
}

fn actor_loss(settings: &Settings, term: PolicyTerm, bypass: bool) -> ActorLoss {
    ActorLoss {
        term,
        old_policy: if bypass { OldPolicy::Sampler } else { OldPolicy::Recomputed },
        // Each step puts in its own.
        fresh_version: (settings.asynchrony().max_staleness > 0).then_some(0),
        actor: settings.actor.clone(),
        algorithm: settings.algorithm.clone(),
        stream: Stream::new(settings.actor.data_loader_seed, Purpose::Loss),
    }
}

/// Spares `loss` the forward passes whose results are known or unused. `needs` are the estimator's.
fn skip_passes(loss: &mut ActorLoss, settings: &Settings, needs: &Needs) {
    let Settings { actor, algorithm, data, .. } = settings;
    // Weights that are only logged are not worth the extra pass that normalising them takes.
    loss.algorithm.rollout_correction.rollout_is_batch_normalize &= takes_weights(loss);
    let correction = correction(loss);
    // An on-policy run corrects beforehand in any case, so that its metrics cover every response.
    let corrects_first = match loss.fresh_version {
        Some(_) => correction.changes_whole_batch(),
        None => correction.is_active(),
    };
    let reads_old = needs.pass_of(Role::Actor) || algorithm.use_kl_in_reward || corrects_first;
    let updates_once = loss.term == PolicyTerm::Dpo
        || (actor.ppo_epochs == 1 && data.train_batch_size <= actor.ppo_mini_batch_size);
    if loss.old_policy == OldPolicy::Recomputed && updates_once && !reads_old {
        loss.old_policy = OldPolicy::Current;
    }
}
