use ferl_algo::MiniBatch;
use ferl_protocol::{Classifier, Failure, Request, Score, Scores};
use serde_json::Value;

use super::*;

/// Two updates, since a new adapter's A has no gradient in the first.
pub fn assert_learns_alike(load: &Load, precision: Precision, meshes: &[Mesh], tolerance: f64) {
    let learn = |mesh| {
        let mut worker = start_in(precision, mesh, load);
        let (before, _) = state(worker.as_mut(), load.role);
        let norms =
            [1, 2].map(|seed| worker.update(update(load, sequences(seed))).unwrap().gradient_norm);
        let (after, moments) = state(worker.as_mut(), load.role);
        let changes = after.iter().map(|(name, after)| (after - &before[name]).view(-1));
        let changes = Tensors::from([("all".into(), Tensor::cat(&Vec::from_iter(changes), 0))]);
        (before, norms, moments, changes)
    };
    let expected = learn(Mesh::SINGLE);
    assert!(expected.2.values().all(|moment| moment.norm().double_value(&[]) > 0.0));
    for &mesh in meshes {
        let case = format!("{} {mesh:?}", load.folder.spec.family);
        let (before, norms, moments, changes) = learn(mesh);
        assert_close(&before, &expected.0, 0.0, &case);
        for (norm, expected) in norms.into_iter().zip(expected.1) {
            assert!((norm / expected - 1.0).abs() < tolerance, "{case}: {norm} for {expected}");
        }
        assert_close(&moments, &expected.2, tolerance, &case);
        assert_close(&changes, &expected.3, tolerance.sqrt(), &case);
    }
}

#[test]
fn every_layout_gives_the_update_of_one_worker() {
    for family in FAMILIES {
        assert_learns_alike(&actor(&write_model(family)), Precision::Float32, &LAYOUTS, 1e-5);
    }
}

#[test]
fn every_layout_gives_the_same_update_of_an_adapter() {
    let model = write_model("llama");
    assert_learns_alike(&with_lora(actor(&model)), Precision::Float32, &LAYOUTS, 1e-5);
}

#[test]
fn every_layout_gives_the_same_update_of_a_critic_that_recomputes() {
    let model = write_model("qwen3");
    let mut critic = Load { role: Role::Critic, output: Output::Value, ..actor(&model) };
    critic.limits.recompute = Some(true);
    assert_learns_alike(&critic, Precision::Float32, &LAYOUTS, 1e-5);
    assert_learns_alike(&with_lora(critic), Precision::Float32, &[mesh(2, 2)], 1e-5);
}

#[test]
fn every_layout_gives_the_same_update_in_bfloat16_to_its_eight_bits() {
    let model = write_model("qwen2");
    assert_learns_alike(&actor(&model), Precision::Bfloat16, &[mesh(3, 1), mesh(2, 2)], 0.06);
}

#[test]
fn replicas_with_nothing_to_train_on_still_step_their_shards() {
    let model = write_model("qwen2");
    let load = actor(&model);
    for rows in [1, 0] {
        let learn = |mesh| {
            let mut worker = start(mesh, &load);
            worker.update(update(&load, sequences(1)[3..3 + rows].to_vec())).unwrap();
            state(worker.as_mut(), load.role)
        };
        let (expected, actual) = (learn(Mesh::SINGLE), learn(mesh(3, 1)));
        assert_close(&actual.0, &expected.0, 0.0, "weights");
        assert_close(&actual.1, &expected.1, 0.0, "moments");
    }
}

#[test]
fn the_tally_covers_every_replica_once() {
    let model = write_model("qwen2");
    let load = actor(&model);
    let loss = |mesh| {
        let mut update = update(&load, sequences(1));
        let masks = update.rows.iter().map(|(_, tokens)| tokens.mask.clone()).collect();
        update.objective = MiniBatch::supervised(masks).objective;
        start(mesh, &load).update(update).unwrap().tally.finish()["train/loss"]
    };
    assert!((loss(mesh(2, 2)) / loss(Mesh::SINGLE) - 1.0).abs() < 1e-6);
}

#[test]
fn the_optimiser_state_is_sharded() {
    let model = write_model("llama");
    let load = actor(&model);
    let bytes = |mesh| start(mesh, &load).update(update(&load, vec![])).unwrap().optimiser_bytes;
    let alone = bytes(Mesh::SINGLE);
    assert!(alone >= 16 * load.parameter_counts(Rank::ALONE).1);
    for mesh in [mesh(2, 1), mesh(3, 1), mesh(2, 2)] {
        // Padding and the replicated norms count for something in a model this small.
        assert!(bytes(mesh) * mesh.workers() as u64 <= alone * 5 / 4, "{mesh:?}");
    }
}

pub fn score(worker: &mut dyn Worker, role: Role) -> Vec<f32> {
    let scores = worker.score(Score { role, sequences: sequences(3), temperature: 0.5 }).unwrap();
    let numbers = |scores: Scores| [scores.values, scores.entropy, scores.sum_pi_squared].concat();
    scores.into_iter().flat_map(numbers).collect()
}

#[track_caller]
pub fn assert_same_numbers(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() < 2e-5, "{actual} for {expected}");
    }
}

#[test]
fn scores_and_rewards_come_back_in_order() {
    let model = write_model("llama");
    let reward_model =
        Load { role: Role::RewardModel, output: Output::Reward, trained: false, ..actor(&model) };
    let numbers = |mesh| {
        let mut worker = start(mesh, &actor(&model));
        worker.load(Box::new(reward_model.clone())).unwrap();
        let texts = sequences(4).into_iter().map(|sequence| sequence.response).collect();
        [worker.classify(texts).unwrap(), score(worker.as_mut(), Role::Actor)].concat()
    };
    let expected = numbers(Mesh::SINGLE);
    LAYOUTS.into_iter().for_each(|mesh| assert_same_numbers(&numbers(mesh), &expected));
}

#[test]
fn a_reference_stays_until_it_is_copied() {
    let model = write_model("qwen2");
    for load in [actor(&model), with_lora(actor(&model))] {
        let mut workers = start(mesh(2, 2), &load);
        let shares_with = load.lora.is_some().then_some(Role::Actor);
        let reference = Load { role: Role::Reference, trained: false, shares_with, ..load.clone() };
        workers.load(Box::new(reference)).unwrap();
        let before = score(workers.as_mut(), Role::Actor);
        workers.update(update(&load, sequences(1))).unwrap();
        assert_eq!(score(workers.as_mut(), Role::Reference), before);
        workers.copy(Role::Actor, Role::Reference).unwrap();
        assert_ne!(score(workers.as_mut(), Role::Reference), before);
        assert_eq!(score(workers.as_mut(), Role::Reference), score(workers.as_mut(), Role::Actor));
    }
}

#[test]
fn a_failed_collective_is_told_from_a_workers_own_error() {
    let model = write_model("qwen2");
    let without_its_peer =
        threads::networks(&Vec::from_iter(spec(mesh(2, 1), Precision::Float32).of_each_rank()))
            .remove(0);
    let mut worker = LocalWorker::with_collectives(
        &spec(mesh(2, 1), Precision::Float32),
        Box::new(without_its_peer),
    );
    let load = Request::Load { load: Box::new(actor(&model)) };
    assert!(matches!(worker.serve(Request::Sample {}), Err(Failure::Own(_))));
    assert!(matches!(worker.serve(load), Err(Failure::Collective(_))));
    assert!(matches!(worker.serve(Request::Sample {}), Err(Failure::Collective(_))));
}

#[test]
fn denominators_cover_the_whole_step_for_any_micro_batch_size_and_worker_count() {
    let model = write_model("qwen2");
    let lens = [1, 2, 8, 32];
    let gradient = |mesh, max_sequences, change: &dyn Fn(&mut Value)| {
        let mut load = actor(&model);
        load.limits.asked_sequences = max_sequences;
        let mut fields = json!(update(&load, sequences(1)[..lens.len()].to_vec()));
        change(&mut fields);
        let mut worker = start(mesh, &load);
        worker.update(serde_json::from_value(fields).unwrap()).unwrap();
        state(worker.as_mut(), load.role).1
    };
    for (mode, divisors) in [
        ("token-mean", [43; 4]),
        ("token-sum", [1; 4]),
        ("seq-mean-token-sum", [4; 4]),
        ("seq-mean-token-mean", lens.map(|len| 4 * len)),
        ("seq-mean-token-sum-norm", [4 * 50; 4]),
    ] {
        let expected = gradient(Mesh::SINGLE, None, &|update| {
            update["objective"]["loss"] = json!({"Fixed": {"has_entropy": false}});
            for (row, (len, divisor)) in lens.into_iter().zip(divisors).enumerate() {
                let tokens = &mut update["rows"][row][1];
                tokens["log_prob_gradients"] = json!(vec![-1.0 / divisor as f32; len]);
                tokens["entropy_gradients"] = json!([]);
            }
        });
        for (workers, micro_batch) in [(1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (2, 4)] {
            let actual = gradient(mesh(workers, 1), Some(micro_batch), &|update| {
                update["objective"] = json!({"loss": "Supervised", "aggregation": {
                    "mode": mode, "scale_factor": 50, "tokens": 43, "kept_tokens": 43, "responses": 4,
                }});
            });
            assert_close(&actual, &expected, 1e-5, mode);
        }
    }
}
