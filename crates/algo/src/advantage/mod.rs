//! Advantage estimators. Each sees the whole batch of a step, group after group.

mod outcome;
mod per_token;
mod per_turn;
mod resampling;

use std::sync::Arc;

use ferl_base::{Error, Result, count};
use ferl_config::{Settings, reads_values};
use ferl_protocol::Role;

pub(crate) use self::resampling::resample;
use crate::batch::Needs;
use crate::names;
use crate::plugins::{CustomEstimator, EstimatorInputs, Matrix, Plugins};
use crate::row::Row;
use crate::statistics::{mean, spread, unmasked, variance};
use crate::turns::Targets;

pub(crate) const GAE: &str = "gae";
const GDPO: &str = "gdpo";
const REMAX: &str = "remax";
const PASS_AT_K: &str = "grpo_passk";
const TURN_WISE_GAE: &str = "turn_wise_gae";
const NO_CONCAT_GAE: &str = "no_concat_gae";
const NO_CONCAT_GAE_LAST: &str = "no_concat_gae_last";

/// The estimators whose baseline comes neither from a critic nor from a response's group.
const WITHOUT_GROUPS: [&str; 2] = ["reinforce_plus_plus", REMAX];

type Rule = fn(&[Row], &Options) -> Estimate;

/// Each estimator's name, its rule, and the models whose outputs the rule reads.
const ESTIMATORS: &[(&str, Rule, &[Role])] = &[
    (GAE, per_token::gae, &[Role::Critic]),
    ("grpo", outcome::grpo, &[]),
    ("grpo_vectorized", outcome::grpo, &[]),
    (PASS_AT_K, outcome::pass_at_k, &[]),
    (GDPO, outcome::gdpo, &[]),
    ("rloo", outcome::rloo, &[]),
    ("rloo_vectorized", outcome::rloo, &[]),
    ("opo", outcome::opo, &[]),
    ("gpg", outcome::gpg, &[]),
    ("reinforce_plus_plus", per_token::reinforce_plus_plus, &[]),
    ("reinforce_plus_plus_baseline", outcome::reinforce_plus_plus_baseline, &[]),
    (REMAX, per_token::remax, &[]),
    ("optimal_token_baseline", per_token::optimal_token_baseline, &[Role::Actor]),
    ("tir_optimal_token_baseline", per_token::tir_optimal_token_baseline, &[Role::Actor]),
    ("masked_gae", per_token::gae, &[Role::Critic]),
    (TURN_WISE_GAE, per_turn::turn_wise_gae, &[Role::Critic]),
    ("bi_level_gae", per_turn::bi_level_gae, &[Role::Critic]),
    (NO_CONCAT_GAE, per_turn::no_concat_gae, &[Role::Critic]),
    (NO_CONCAT_GAE_LAST, per_turn::no_concat_gae_last, &[Role::Critic]),
];

/// The settings that the rules read.
struct Options {
    gamma: f64,
    high_level_gamma: f64,
    lam: f64,
    divide_by_deviation: bool,
    /// GDPO's weight for each of a row's reward fields.
    field_weights: Vec<f64>,
}

/// A vector for each row, with 0 at masked positions.
pub(crate) struct Estimate {
    pub advantages: Vec<Vec<f64>>,
    /// What a critic learns.
    pub returns: Vec<Vec<f64>>,
}

pub(crate) struct Estimator {
    method: Method,
    compares_within_groups: bool,
    pub needs: Needs,
    /// The tokens whose returns the critic learns.
    pub targets: Targets,
    /// The reward fields that the estimator reads.
    pub field_names: Vec<String>,
}

enum Method {
    BuiltIn(Rule, Options),
    Custom(String, Arc<dyn CustomEstimator>),
}

impl Estimator {
    /// Passes if the settings name an estimator, whether or not it could run.
    pub fn check_name(settings: &Settings, plugins: &Plugins) -> Result<()> {
        let name = &settings.algorithm.adv_estimator;
        if plugins.estimators.contains_key(name) { Ok(()) } else { find(name, plugins).map(drop) }
    }

    pub fn new(settings: &Settings, plugins: &Plugins) -> Result<Self> {
        let algorithm = &settings.algorithm;
        let name = &algorithm.adv_estimator;
        let targets = targets(settings)?;
        if let Some(custom) = plugins.estimators.get(name) {
            let method = Method::Custom(name.clone(), custom.clone());
            return Ok(Self {
                method,
                compares_within_groups: true,
                needs: Needs::default(),
                targets,
                field_names: Vec::new(),
            });
        }
        let (rule, needs) = find(name, plugins)?;
        if name == PASS_AT_K && settings.rollout.n < 2 {
            return Err(Error::new(
                "rollout.n",
                "is 1, but `grpo_passk` compares a prompt's best response with its second best",
                "set it to 2 or more",
            ));
        }
        let (field_names, field_weights) = match name.as_str() {
            GDPO => (algorithm.gdpo_reward_keys.clone(), gdpo_weights(settings)?),
            _ => Default::default(),
        };
        let options = Options {
            gamma: algorithm.gamma,
            high_level_gamma: algorithm.high_level_gamma,
            lam: algorithm.lam,
            divide_by_deviation: algorithm.norm_adv_by_std_in_grpo,
            field_weights,
        };
        let compares_within_groups =
            !reads_values(name) && !WITHOUT_GROUPS.contains(&name.as_str());
        let method = Method::BuiltIn(rule, options);
        Ok(Self { method, compares_within_groups, needs, targets, field_names })
    }

    /// A response that has lost its group has nothing to be compared with. It gets an advantage of
    /// 0, and the rule never sees it, so that whitening cannot give it another.
    pub fn estimate(&self, rows: &[Row]) -> Result<Estimate> {
        if !(self.compares_within_groups && rows.iter().any(|row| row.is_sole_survivor)) {
            return self.apply(rows);
        }
        let compared = Vec::from_iter(rows.iter().filter(|row| !row.is_sole_survivor).cloned());
        let estimate =
            if compared.is_empty() { Estimate::of(Vec::new()) } else { self.apply(&compared)? };
        let with_zeros = |values: Vec<Vec<f64>>| {
            let mut values = values.into_iter();
            let of_row = |row: &Row| match row.is_sole_survivor {
                true => vec![0.0; row.tokens.mask.len()],
                false => values.next().expect("a vector for each row that was compared"),
            };
            rows.iter().map(of_row).collect()
        };
        Ok(Estimate {
            advantages: with_zeros(estimate.advantages),
            returns: with_zeros(estimate.returns),
        })
    }

    fn apply(&self, rows: &[Row]) -> Result<Estimate> {
        match &self.method {
            Method::BuiltIn(rule, options) => Ok(rule(rows, options)),
            Method::Custom(name, custom) => call(name, custom.as_ref(), rows),
        }
    }
}

impl Estimate {
    /// For estimators whose returns are their advantages.
    fn of(advantages: Vec<Vec<f64>>) -> Self {
        Self { returns: advantages.clone(), advantages }
    }
}

fn find(name: &str, plugins: &Plugins) -> Result<(Rule, Needs)> {
    let found = ESTIMATORS.iter().find(|entry| entry.0 == name).map(|&(_, rule, passes)| {
        (rule, Needs { passes: passes.iter().copied().collect(), greedy_baseline: name == REMAX })
    });
    found.ok_or_else(|| {
        let registered = plugins.estimators.keys().map(String::as_str);
        let known: Vec<&str> = ESTIMATORS.iter().map(|entry| entry.0).chain(registered).collect();
        names::unknown("algorithm.adv_estimator", "advantage estimator", name, &known)
    })
}

fn targets(settings: &Settings) -> Result<Targets> {
    match (settings.algorithm.adv_estimator.as_str(), settings.critic.use_reward_mask) {
        (NO_CONCAT_GAE, true) => Err(Error::new(
            "critic.use_reward_mask",
            "trains the critic on each turn's last token, but `no_concat_gae` reads its first",
            "turn it off, or set `algorithm.adv_estimator=no_concat_gae_last`",
        )),
        (NO_CONCAT_GAE, false) => Ok(Targets::TurnStarts),
        (TURN_WISE_GAE | NO_CONCAT_GAE_LAST, _) | (_, true) => Ok(Targets::TurnEnds),
        _ => Ok(Targets::EveryToken),
    }
}

fn gdpo_weights(settings: &Settings) -> Result<Vec<f64>> {
    let weights = &settings.algorithm.gdpo_reward_weights;
    match (settings.algorithm.gdpo_reward_keys.len(), weights.len()) {
        (0, _) => Err(Error::new(
            "algorithm.gdpo_reward_keys",
            "is empty, but `gdpo` needs the reward fields that it is to normalise apart",
            "list fields that your reward function returns, as in `[acc,format]`",
        )),
        (keys, 0) => Ok(vec![1.0; keys]),
        (keys, given) if keys == given => Ok(weights.clone()),
        (keys, given) => Err(Error::new(
            "algorithm.gdpo_reward_weights",
            format!("has {} for {}", count(given, "weight"), count(keys, "key")),
            "give one for each of `algorithm.gdpo_reward_keys`, or none",
        )),
    }
}

fn call(name: &str, custom: &dyn CustomEstimator, rows: &[Row]) -> Result<Estimate> {
    let masks: Vec<&[bool]> = rows.iter().map(|row| row.tokens.mask.as_slice()).collect();
    let rewards: Vec<&[f64]> = rows.iter().map(|row| row.tokens.rewards.as_slice()).collect();
    let outputs = custom.estimate(&EstimatorInputs {
        token_level_rewards: Matrix::pad(&rewards),
        response_mask: Matrix::pad(&masks),
        index: rows.iter().map(|row| row.id.group).collect(),
    })?;
    let plugin = format!("the advantage estimator `{name}`");
    Ok(Estimate {
        advantages: outputs.advantages.unpad(&masks, &plugin, "advantages")?,
        returns: outputs.returns.unpad(&masks, &plugin, "returns")?,
    })
}

/// The values of all the batch's trained tokens, end to end.
pub(crate) fn of_trained_tokens<'a>(
    values: impl IntoIterator<Item = &'a Vec<f64>>,
    rows: &[Row],
) -> Vec<f64> {
    values
        .into_iter()
        .zip(rows)
        .flat_map(|(values, row)| unmasked(values, &row.tokens.mask))
        .collect()
}

/// Gives the batch's trained tokens a mean of 0 and a variance of 1.
fn whiten(values: &[Vec<f64>], rows: &[Row]) -> Vec<Vec<f64>> {
    let mut whitened = standardise(&of_trained_tokens(values, rows)).into_iter();
    rows.iter().map(|row| spread(&mut whitened, &row.tokens.mask)).collect()
}

fn standardise(values: &[f64]) -> Vec<f64> {
    let (centre, deviation) = (mean(values), (variance(values) + 1e-8).sqrt());
    values.iter().map(|value| (value - centre) / deviation).collect()
}
