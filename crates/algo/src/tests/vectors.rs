//! verl's own results, from `tests/vectors`.

use ferl_config::{KlEstimator, OptimSettings};
use ferl_protocol::{Aggregation, Loss, Objective, Tally};
use serde::de::DeserializeOwned;
use tch::Tensor;

use super::*;
use crate::advantage::Estimator;
use crate::correction::{Comparison, Correction};
use crate::jagged::numbers;
use crate::kl::KlPenalty;
use crate::row::{Row, credit_masked_rewards};

const F64: f64 = 1e-6;
/// For results that pass through `Scores`.
const F32: f64 = 1e-5;

type Rows = Vec<Vec<f64>>;

#[derive(serde::Deserialize)]
struct Case {
    name: String,
    settings: Value,
    inputs: Value,
    expected: Value,
    quirk: Option<String>,
}

/// `run` must give each case's `expected`, but for the quirks named in `different`, where it must not.
fn check(file: &str, cases: usize, tolerance: f64, different: &[&str], run: fn(&Case) -> Value) {
    let path = format!("{}/tests/vectors/{file}.json", env!("CARGO_MANIFEST_DIR"));
    let mut all: Vec<Case> = serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    assert_eq!(all.len(), cases);
    let mut differences = Vec::new();
    for case in &mut all {
        if let Some(advantages) = case.expected.get("advantages").cloned() {
            // The files leave out returns that equal the advantages.
            case.expected.as_object_mut().unwrap().entry("returns").or_insert(advantages);
        }
        let actual = run(case);
        if !agrees(&actual, &case.expected, tolerance) {
            assert!(case.quirk.is_some(), "{}:\n{actual}\nis not\n{}", case.name, case.expected);
            differences.push(case.name.as_str());
        }
    }
    assert_eq!(differences, different);
}

/// Whether `actual` holds all that `expected` does.
fn agrees(actual: &Value, expected: &Value, tolerance: f64) -> bool {
    match (actual, expected) {
        (Value::Number(a), Value::Number(e)) => {
            is_close(&[a.as_f64().unwrap()], &[e.as_f64().unwrap()], tolerance)
        }
        (Value::Array(a), Value::Array(e)) => {
            a.len() == e.len() && a.iter().zip(e).all(|(a, e)| agrees(a, e, tolerance))
        }
        (Value::Object(a), Value::Object(e)) => {
            e.iter().all(|(key, e)| a.get(key).is_some_and(|a| agrees(a, e, tolerance)))
        }
        _ => actual == expected,
    }
}

fn read<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

fn unprefixed(metrics: &BTreeMap<String, f64>) -> BTreeMap<&str, f64> {
    metrics.iter().map(|(name, &value)| (name.rsplit('/').next().unwrap(), value)).collect()
}

impl Case {
    /// A row of a matrix among the inputs; empty if there is no such matrix.
    fn row(&self, input: &str, row: usize) -> Vec<f64> {
        read::<Option<_>>(&self.inputs[input][row]).unwrap_or_default()
    }

    /// The same, as a model would have given it.
    fn f32_row(&self, input: &str, row: usize) -> Vec<f64> {
        narrow(&self.row(input, row)).into_iter().map(f64::from).collect()
    }

    fn masks(&self) -> Vec<Vec<bool>> {
        let masks: Rows = read(&self.inputs["response_mask"]);
        masks.iter().map(|mask| mask.iter().map(|&kept| kept == 1.0).collect()).collect()
    }

    /// Puts each of the case's settings in the first of `sections` that has such a key.
    fn settings(&self, overrides: &str, sections: &[&str]) -> Settings {
        let mut tree = serde_json::to_value(settings(overrides)).unwrap();
        for (name, value) in self.settings.as_object().unwrap() {
            let value = match (name.as_str(), value.as_str()) {
                ("op" | "batch_num_tokens" | "global_batch_size" | "dp_size", _) => continue,
                ("rollout_rs" | "rollout_rs_threshold", Some(list)) => list.split(',').collect(),
                ("rollout_rs_threshold", None) => json!([value]),
                _ => value.clone(),
            };
            let mut keys = sections.iter().map(|section| format!("{section}.{name}"));
            let key =
                keys.find(|key| tree.pointer(&format!("/{}", key.replace('.', "/"))).is_some());
            set(&mut tree, &key.expect(name), value);
        }
        read(&tree)
    }

    /// The rows are all or part of a mini-batch whose counts the case gives.
    fn mini_batch(
        &self,
        loss: Loss,
        passes: &mini_batch::MiniBatching,
        targets: Vec<TokenData>,
    ) -> MiniBatch {
        let aggregation = Aggregation {
            mode: passes.mode,
            scale_factor: passes.scale_factor,
            tokens: read(&self.settings["batch_num_tokens"]),
            responses: read(&self.settings["global_batch_size"]),
            kept_tokens: self.masks().concat().iter().filter(|&&kept| kept).count(),
        };
        let rows = targets.into_iter().map(|tokens| (ResponseId::default(), tokens)).collect();
        MiniBatch { objective: Objective { loss, aggregation }, rows, probe: None }
    }

    fn evaluate(&self, batch: &MiniBatch, input: &str) -> Evaluation {
        let output = |i| Scores {
            values: narrow(&self.row(input, i)),
            entropy: narrow(&self.row("entropy", i)),
            ..Scores::default()
        };
        let outputs: Vec<Scores> = (0..batch.rows.len()).map(output).collect();
        let targets: Vec<&TokenData> = batch.rows.iter().map(|(_, tokens)| tokens).collect();
        loss::differentiate(&batch.objective, &targets, &outputs, &Plugins::default()).unwrap()
    }
}

#[test]
fn advantages() {
    let different = [
        "grpo_vectorized/no_std/ragged",
        "grpo_passk/singleton",
        "rloo_vectorized/singleton",
        "gdpo/no_std/uneven",
        "reinforce_plus_plus/masked_score",
        "remax/masked_score",
        "gae/masked_score",
        "optimal_token_baseline/tool_turns",
        "optimal_token_baseline/dense",
        "optimal_token_baseline/masked_score",
        "tir_optimal_token_baseline/masked_score",
    ];
    check("advantages", 134, F64, &different, |case| {
        let settings = case.settings("", &["algorithm"]);
        let estimator = Estimator::new(&settings, &Plugins::default()).unwrap();
        let masks = case.masks();
        let row = |(i, mask): (usize, &Vec<bool>)| {
            let field = |name: &String| read::<f64>(&case.inputs["reward_fields"][name][i]);
            let rewards = case.row("token_level_rewards", i);
            let mut row = Row {
                id: ResponseId { group: read(&case.inputs["group"][i]), index: i },
                score: rewards.iter().sum(),
                reward: rewards.iter().sum(),
                fields: estimator.field_names.iter().map(field).collect(),
                greedy_score: case.inputs["reward_baselines"][i].as_f64().unwrap_or(0.0),
                tokens: TokenData {
                    mask: mask.clone(),
                    rewards,
                    old_log_probs: case.row("old_log_probs", i),
                    values: case.row("values", i),
                    sum_pi_squared: case.row("sum_pi_squared", i),
                    rollout_is_weights: case.row("rollout_is_weights", i),
                    ..TokenData::default()
                },
                ..Row::default()
            };
            credit_masked_rewards(std::slice::from_mut(&mut row));
            row
        };
        let mut rows: Vec<Row> = masks.iter().enumerate().map(row).collect();
        rows.sort_by_key(|row| row.id);
        let estimate = estimator.estimate(&rows).unwrap();

        // Back in the case's order. verl leaves arbitrary numbers at masked positions.
        let report = |name: &str, values: &Rows| {
            let mut matrix =
                case.expected.get(name).unwrap_or(&case.inputs["response_mask"]).clone();
            for (row, values) in rows.iter().zip(values) {
                for t in (0..values.len()).filter(|&t| row.tokens.mask[t]) {
                    matrix[row.id.index][t] = json!(values[t]);
                }
            }
            matrix
        };
        json!({
            "advantages": report("advantages", &estimate.advantages),
            "returns": report("returns", &estimate.returns),
        })
    });
}

#[test]
fn vagens_advantages() {
    let different = [
        "turn_wise_gae/dense",
        "turn_wise_gae/dense/discounted",
        "turn_wise_gae/dense/one_step",
        "masked_gae/masked_score",
        "turn_wise_gae/masked_score",
        "bi_level_gae/masked_score",
        "turn_wise_gae/cut_turn",
        "bi_level_gae/cut_turn",
        "turn_wise_gae/lone_turn",
    ];
    check("vagen_gae", 41, F64, &different, |case| case.estimate_turns(|_| {}));
    // Without the rewards and the tokens that VAGEN loses, only its errors are left.
    let errors = ["bi_level_gae/cut_turn", "turn_wise_gae/lone_turn"];
    check("vagen_gae", 41, F64, &errors, |case| {
        case.estimate_turns(|TokenData { mask, rewards, turn_ends, .. }| {
            let kept = match case.quirk.as_deref() {
                Some("masked_score") => &*mask,
                Some("inner_rewards_lost") => &*turn_ends,
                Some("cut_turn") => {
                    return mask[turn_ends.iter().rposition(|&end| end).unwrap() + 1..].fill(false);
                }
                _ => return,
            };
            rewards.iter_mut().zip(kept).for_each(|(reward, &kept)| *reward *= f64::from(kept));
        })
    });
}

impl Case {
    /// Runs one of VAGEN's estimators, after `edit` has changed each row.
    fn estimate_turns(&self, edit: impl Fn(&mut TokenData)) -> Value {
        let estimator = Estimator::new(&self.settings("", &["algorithm"]), &Plugins::default());
        let (estimator, masks) = (estimator.unwrap(), self.masks());
        let number = |input: &str, i: usize| self.inputs[input][i].as_u64();
        // Lite's rows come in any order, with copies. Each of Classic's is an episode.
        let place = |i| match number("turn", i) {
            Some(turn) => ((number("group", i), number("trajectory", i)), turn),
            None => ((Some(i as u64), None), 0),
        };
        let mut order = Vec::from_iter(0..masks.len());
        order.sort_by_key(|&i| place(i));
        order.dedup_by_key(|i| place(*i));
        let row = |(at, &i): (usize, &usize)| {
            let mut tokens = TokenData {
                mask: masks[i].clone(),
                rewards: [self.row("token_level_rewards", i), self.row("token_level_scores", i)]
                    .concat(),
                values: self.row("values", i),
                turn_ends: self.row("turn_end_mask", i).iter().map(|&end| end == 1.0).collect(),
                ..TokenData::default()
            };
            edit(&mut tokens);
            let continues_episode = at > 0 && place(order[at - 1]).0 == place(i).0;
            let mut row = Row { tokens, continues_episode, ..Row::default() };
            // The other cases' masked rewards are a KL penalty, which ferl never gives observations.
            if self.quirk.as_deref() == Some("masked_score") {
                credit_masked_rewards(std::slice::from_mut(&mut row));
            }
            row
        };
        let rows = Vec::from_iter(order.iter().enumerate().map(row));
        let estimate = estimator.estimate(&rows).unwrap();

        let fallback = &self.inputs["values"];
        let [mut advantages, mut returns] = ["advantages", "returns"]
            .map(|name| self.expected.get(name).unwrap_or(fallback).clone());
        for i in 0..masks.len() {
            let at = order.iter().position(|&other| place(other) == place(i)).unwrap();
            let no_target = if number("turn", i).is_some() { -100.0 } else { 0.0 };
            let targets = estimator.targets.mask(&rows[at]);
            for t in (0..targets.len()).filter(|&t| rows[at].tokens.mask[t]) {
                advantages[i][t] = json!(estimate.advantages[at][t]);
                returns[i][t] = json!(if targets[t] { estimate.returns[at][t] } else { no_target });
            }
        }
        json!({"advantages": advantages, "returns": returns})
    }
}

#[test]
fn policy_losses() {
    let different = [
        "geo_mean/token-mean/clipped/micro_batch",
        "geo_mean/seq-mean-token-mean/clipped/is/zero_weight",
    ];
    check("policy_losses", 114, F32, &different, |case| {
        let mut overrides = "actor.ppo_epochs=2 data.max_response_length=5".to_owned();
        if !case.inputs["rollout_is_weights"].is_null() {
            overrides += " algorithm.rollout_correction.rollout_is=token";
        }
        let sections = ["actor", "actor.policy_loss", "algorithm.rollout_correction"];
        let settings = case.settings(&overrides, &sections);
        let algorithm = Algorithm::new(&settings, &Plugins::default()).unwrap();
        let tokens = |(i, mask)| TokenData {
            mask,
            advantages: case.row("advantages", i),
            old_log_probs: case.f32_row("old_log_prob", i),
            rollout_log_probs: case.f32_row("old_log_prob", i),
            ref_log_probs: case.f32_row("ref_log_prob", i),
            rollout_is_weights: case.row("rollout_is_weights", i),
            ..TokenData::default()
        };
        let targets = case.masks().into_iter().enumerate().map(tokens).collect();
        let loss = Loss::Actor(Box::new(algorithm.loss.clone()));
        let batch = case.mini_batch(loss, &algorithm.actor, targets);
        let Evaluation { gradients, tally } = case.evaluate(&batch, "log_prob");

        // verl's ranks average their gradients, so each scales its share up. Ours add them.
        let ranks = case.settings["dp_size"].as_f64().unwrap_or(1.0);
        let scaled =
            |row: &Scores| Vec::from_iter(row.values.iter().map(|&x| f64::from(x) * ranks));
        let metrics = tally.finish();
        let term = |name| metrics.get(name).unwrap_or(&0.0);
        let loss = term("actor/pg_loss")
            - settings.actor.entropy_coeff * term("actor/entropy_loss")
            + settings.actor.kl_loss_coef * term("actor/kl_loss");
        json!({
            "loss": loss * ranks,
            "metrics": unprefixed(&metrics),
            "grad_log_prob": Vec::from_iter(gradients.iter().map(scaled)),
            "grad_entropy": Vec::from_iter(gradients.iter().map(|row| &row.entropy)),
        })
    });
}

#[test]
fn value_loss() {
    check("value_loss", 10, F32, &[], |case| {
        let settings = case.settings("", &["critic"]);
        let algorithm = Algorithm::new(&settings, &Plugins::default()).unwrap();
        let tokens = |(i, mask)| TokenData {
            mask,
            values: case.f32_row("values", i),
            returns: case.row("returns", i),
            ..TokenData::default()
        };
        let targets = case.masks().into_iter().enumerate().map(tokens).collect();
        let loss = Loss::Value { clip_range: algorithm.value_clip_range };
        let evaluation =
            case.evaluate(&case.mini_batch(loss, &algorithm.critic, targets), "vpreds");
        let metrics = evaluation.tally.finish();
        json!({
            "loss": metrics["critic/vf_loss"],
            "metrics": unprefixed(&metrics),
            "grad_vpreds": Vec::from_iter(evaluation.gradients.iter().map(|row| &row.values)),
        })
    });
}

#[test]
fn kl() {
    check("kl", 24, F64, &[], |case| match case.settings["op"].as_str().unwrap() {
        "estimator" => kl_estimator(case),
        "controller" => kl_controller(case),
        _ => kl_in_reward(case),
    });
}

fn kl_estimator(case: &Case) -> Value {
    let Ok(estimator) = serde_json::from_value::<KlEstimator>(case.settings["kl_penalty"].clone())
    else {
        return json!({"error": true});
    };
    let tensor = |name| Tensor::from_slice(&read::<Vec<f64>>(&case.inputs[name]));
    let log_probs = tensor("log_prob").set_requires_grad(true);
    let divergence = kl::estimate(estimator, &(&log_probs - tensor("ref_log_prob")));
    divergence.sum(None).backward();
    json!({"kl": numbers(&divergence), "grad_log_prob": numbers(&log_probs.grad())})
}

fn kl_controller(case: &Case) -> Value {
    let mut penalty = KlPenalty::new(&case.settings("", &["algorithm"])).unwrap();
    let step = |(observed, sequences): (f64, usize)| {
        let tokens = TokenData {
            old_log_probs: vec![observed],
            ref_log_probs: vec![0.0],
            ..TokenData::sampled(&[0.0])
        };
        let row = Row { tokens, sampled: 1, ..Row::default() };
        penalty.apply(&mut vec![row; sequences], &mut Tally::default());
        penalty.coefficient
    };
    let observed: Vec<f64> = read(&case.inputs["observed_kl"]);
    let steps = observed.into_iter().zip(read::<Vec<usize>>(&case.inputs["sequences"]));
    json!({"kl_coef_after": Vec::from_iter(steps.map(step))})
}

fn kl_in_reward(case: &Case) -> Value {
    let mut penalty = KlPenalty::new(&case.settings("", &["algorithm"])).unwrap();
    let row = |(i, mask): (usize, Vec<bool>)| Row {
        sampled: statistics::count_unmasked(&mask),
        tokens: TokenData {
            mask,
            rewards: case.row("token_level_scores", i),
            old_log_probs: case.row("old_log_probs", i),
            ref_log_probs: case.row("ref_log_prob", i),
            ..TokenData::default()
        },
        ..Row::default()
    };
    let mut rows: Vec<Row> = case.masks().into_iter().enumerate().map(row).collect();
    let mut tally = Tally::default();
    penalty.apply(&mut rows, &mut tally);
    json!({
        "token_level_rewards": Vec::from_iter(rows.iter().map(|row| &row.tokens.rewards)),
        "metrics": unprefixed(&tally.finish()),
        "kl_coef_after": penalty.coefficient,
    })
}

#[test]
fn rollout_correction() {
    check("rollout_correction", 29, F64, &[], |case| {
        let settings = case.settings("", &["algorithm.rollout_correction"]);
        let correction = Correction::checked(&settings.algorithm.rollout_correction).unwrap();
        let masks = case.masks();
        let old: Rows = read(&case.inputs["old_log_prob"]);
        let rollout: Rows = read(&case.inputs["rollout_log_prob"]);
        let row = |i: usize| Comparison {
            mask: &masks[i],
            trainer: &old[i],
            rollout: &rollout[i],
            weight_versions: &[],
        };
        let mut tally = Tally::default();
        let corrected =
            correction.apply(&Vec::from_iter((0..masks.len()).map(row)), None, &mut tally);
        let as_numbers = |mask: &Vec<bool>| Vec::from_iter(mask.iter().map(|&kept| u8::from(kept)));
        json!({
            "rollout_is_weights": corrected.weights,
            "response_mask": Vec::from_iter(corrected.masks.iter().map(as_numbers)),
            "metrics": unprefixed(&tally.finish()),
        })
    });
}

#[test]
fn lr_schedules() {
    check("lr_schedules", 11, F64, &[], |case| {
        let mut keys = case.settings.as_object().unwrap().clone();
        let total = read(&keys.remove("total_training_steps").unwrap());
        let optim = OptimSettings { lr: 0.5, ..read(&keys.into()) };
        let factor = |step: u64| learning_rate(&optim, step - 1, total) / 0.5;
        json!({"lr_factor": Vec::from_iter(read::<Vec<u64>>(&case.inputs["step"]).into_iter().map(factor))})
    });
}

#[test]
fn online_dpo() {
    check("online_dpo", 18, F32, &["pairing/ties", "pairing/masked_score"], |case| {
        if case.settings["op"] == "loss" { dpo_loss(case) } else { dpo_pairing(case) }
    });
}

fn dpo_loss(case: &Case) -> Value {
    let Case { settings, inputs, .. } = case;
    let mut algorithm = algorithm(&format!(
        "actor.policy_loss.loss_mode=dpo algorithm.dpo_loss_type={} actor.dpo_beta={} \
         algorithm.dpo_label_smoothing={}",
        settings["loss_type"], settings["beta"], settings["label_smoothing"]
    ));
    let (mut groups, mut outputs) = (Vec::new(), Vec::new());
    for pair in 0..inputs["policy_chosen_logps"].as_array().unwrap().len() {
        let mut group = group(&[("1", 1.0), ("1", 0.0)]);
        for (response, side) in group.responses.iter_mut().zip(["chosen", "rejected"]) {
            let of = |model| vec![read::<f32>(&inputs[format!("{model}_{side}_logps")][pair])];
            response.tokens.ref_log_probs = vec![of("reference")[0].into()];
            outputs.push(scores(of("policy")));
        }
        groups.push(group);
    }
    let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
    let update = update(&algorithm, batch, &outputs, 1);
    let side = |first| Vec::from_iter(update.slopes().into_iter().skip(first).step_by(2));
    json!({"loss": update.metrics["actor/dpo_loss"], "grad_chosen": side(0), "grad_rejected": side(1)})
}

fn dpo_pairing(case: &Case) -> Value {
    let scored = |(i, mask): (usize, Vec<bool>)| {
        let mask: String = mask.iter().map(|&kept| if kept { '1' } else { 't' }).collect();
        response(&mask, case.row("token_level_rewards", i).iter().sum())
    };
    let responses: Vec<Response> = case.masks().into_iter().enumerate().map(scored).collect();
    let mut chosen = vec![false; responses.len()];
    let prepared = prepare(
        "actor.policy_loss.loss_mode=dpo",
        &[ResponseGroup { responses, ..ResponseGroup::default() }],
    );
    for (id, _) in prepared.actor[0].rows.iter().step_by(2) {
        chosen[id.index] = true;
    }
    json!({"chosen": chosen})
}
