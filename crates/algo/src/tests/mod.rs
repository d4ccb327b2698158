//! Tests of the crate as a whole, and what they share.

mod advantages;
mod dpo;
mod losses;
mod plugins;
mod setup;
mod staleness;
mod turns;
mod vectors;

use std::collections::BTreeMap;

use ferl_base::{Purpose, Stream};
use ferl_config::Settings;
use ferl_protocol::{Role, Scores, TokenData};
use serde_json::{Value, json};

use crate::*;

const ESTIMATORS: [&str; 19] = [
    "gae",
    "grpo",
    "grpo_vectorized",
    "grpo_passk",
    "gdpo",
    "rloo",
    "rloo_vectorized",
    "opo",
    "gpg",
    "reinforce_plus_plus",
    "reinforce_plus_plus_baseline",
    "remax",
    "optimal_token_baseline",
    "tir_optimal_token_baseline",
    "masked_gae",
    "turn_wise_gae",
    "bi_level_gae",
    "no_concat_gae",
    "no_concat_gae_last",
];

const LOSSES: [&str; 13] = [
    "vanilla",
    "gspo",
    "cispo",
    "gpg",
    "sapo",
    "dro",
    "dppo_tv",
    "dppo_kl",
    "clip_cov",
    "kl_cov",
    "geo_mean",
    "bypass_mode",
    "dpo",
];

/// Lets any estimator run with any loss, and makes one update a batch.
const BASE: &str = r#"rollout.n=2 algorithm.adv_estimator=grpo algorithm.gdpo_reward_keys=["acc"]
    actor.policy_loss.dro_beta=0.3 data.train_batch_size=8"#;

fn set(tree: &mut Value, key: &str, value: Value) {
    *key.split('.').fold(tree, |tree, name| &mut tree[name]) = value;
}

/// `BASE`, then `key=value` words.
fn settings(overrides: &str) -> Settings {
    let mut tree = json!({});
    for word in BASE.split_whitespace().chain(overrides.split_whitespace()) {
        let (key, value) = word.split_once('=').unwrap();
        set(&mut tree, key, serde_json::from_str(value).unwrap_or(value.into()));
    }
    serde_json::from_value(tree).unwrap()
}

fn algorithm(overrides: &str) -> Algorithm {
    Algorithm::new(&settings(overrides), &Plugins::default()).unwrap()
}

fn prepare(overrides: &str, groups: &[ResponseGroup]) -> Prepared {
    algorithm(overrides).prepare(groups, 1).unwrap()
}

/// `1` is a trained token. Every optional input is there, and NaN at masked positions.
fn response(mask: &str, score: f64) -> Response {
    let mask: Vec<bool> = mask.chars().map(|c| c == '1').collect();
    let stream = Stream::new(score.to_bits(), Purpose::Initialisation).child(mask.len() as u64);
    let column = |key: u64, low: f64, high: f64| -> Vec<f64> {
        let value = |t| f64::from((low + (high - low) * stream.child(key).uniform(t)) as f32);
        (0..).zip(&mask).map(|(t, &kept)| if kept { value(t) } else { f64::NAN }).collect()
    };
    let tokens = TokenData {
        rollout_log_probs: column(0, -1.5, -0.8),
        old_log_probs: column(1, -1.5, -0.8),
        ref_log_probs: column(2, -1.5, -0.8),
        values: column(3, -0.5, 1.0),
        sum_pi_squared: column(4, 0.25, 0.5),
        mask,
        ..TokenData::default()
    };
    let reward_fields = [("acc".into(), score)].into();
    Response { tokens, score, reward_fields, ..Response::default() }
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

fn scores(values: Vec<f32>) -> Scores {
    Scores { values, ..Scores::default() }
}

fn group(responses: &[(&str, f64)]) -> ResponseGroup {
    let responses = responses.iter().map(|&(mask, score)| response(mask, score)).collect();
    ResponseGroup { responses, greedy_score: Some(0.25), left_out: 0 }
}

/// Responses of 1, 2, 8 and 32 tokens, then a constant group, tool output and a masked response.
fn varied_groups() -> Vec<ResponseGroup> {
    vec![
        group(&[("1", 1.0), ("11", 0.0), (&"1".repeat(8), -1.0), (&"1".repeat(32), 0.5)]),
        group(&[("111", 0.7), ("11", 0.7)]),
        group(&[("1tt11", 2.0), ("ttt", 1.0), ("11t", 0.0)]),
    ]
}

fn find(groups: &[ResponseGroup], id: ResponseId) -> &Response {
    &groups[id.group].responses[id.index]
}

/// What a model might give a little way into an update: NaN at masked positions, too.
fn outputs(batch: &MiniBatch, groups: &[ResponseGroup]) -> Vec<Scores> {
    let output = |&(id, _): &(ResponseId, TokenData)| {
        let TokenData { old_log_probs, values, sum_pi_squared, .. } = &find(groups, id).tokens;
        let pairs = narrow(old_log_probs).into_iter().zip(narrow(values));
        let values = pairs.map(|(old, noise)| old + 0.7 * noise).collect();
        Scores { entropy: narrow(sum_pi_squared), ..scores(values) }
    };
    batch.rows.iter().map(output).collect()
}

struct Update {
    gradients: Vec<Scores>,
    metrics: BTreeMap<String, f64>,
}

impl Update {
    fn slopes(&self) -> Vec<f64> {
        let rows = self.gradients.iter();
        let slopes = rows.flat_map(|row| row.values.iter().chain(&row.entropy));
        slopes.map(|&slope| slope.into()).collect()
    }

    fn is_finite(&self) -> bool {
        self.slopes().iter().chain(self.metrics.values()).all(|value| value.is_finite())
    }

    fn has_gradient(&self) -> bool {
        self.slopes().iter().any(|&slope| slope != 0.0)
    }
}

/// Does what the driver and its workers do, `size` rows to a pass.
fn update(algorithm: &Algorithm, batch: &MiniBatch, outputs: &[Scores], size: usize) -> Update {
    let _guard = tch::no_grad_guard();
    let (batch, mut tally) = match algorithm.needs_whole_batch(batch) {
        true => algorithm.linearise(batch.clone(), outputs).unwrap(),
        false => (batch.clone(), empty_tally(&batch.objective)),
    };
    let objective = sent(&batch.objective);
    let targets: Vec<TokenData> = batch.rows.iter().map(|(_, tokens)| sent(tokens)).collect();
    let zeros = |output: &Scores| {
        let values = vec![0.0; output.values.len()];
        let entropy = if objective.needs_entropy() { values.clone() } else { Vec::new() };
        Scores { entropy, ..scores(values) }
    };
    let mut gradients: Vec<Scores> = outputs.iter().map(zeros).collect();
    let live: Vec<usize> = (0..targets.len()).filter(|&i| batch.needs_pass(i)).collect();
    for part in live.rchunks(size) {
        let part_targets: Vec<&TokenData> = part.iter().map(|&i| &targets[i]).collect();
        let part_outputs: Vec<Scores> = part.iter().map(|&i| outputs[i].clone()).collect();
        let evaluation = evaluate(&objective, &part_targets, &part_outputs).unwrap();
        tally.merge(sent(&evaluation.tally));
        for (&i, gradient) in part.iter().zip(evaluation.gradients) {
            gradients[i] = gradient;
        }
    }
    Update { gradients, metrics: tally.finish() }
}

/// The first actor update of a step.
fn first_update(overrides: &str, groups: &[ResponseGroup]) -> Update {
    let mut algorithm = algorithm(overrides);
    let batch = &algorithm.prepare(groups, 1).unwrap().actor[0];
    update(&algorithm, batch, &outputs(batch, groups), usize::MAX)
}

fn sent<T: serde::Serialize + serde::de::DeserializeOwned>(value: &T) -> T {
    serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
}

fn is_close(actual: &[f64], expected: &[f64], tolerance: f64) -> bool {
    let near = |(a, e): (&f64, &f64)| (a - e).abs() <= tolerance * (1.0 + e.abs());
    actual.len() == expected.len() && actual.iter().zip(expected).all(near)
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    assert!(is_close(actual, expected, 1e-6), "{actual:?} is not {expected:?}");
}
