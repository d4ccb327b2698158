//! Sharded weights change no score, update or state.

use ferl_protocol::Classifier;

use super::checkpoints::save;
use super::families::{hybrid, write_random_model};
use super::learning::{assert_learns_alike, assert_same_numbers, score};
use super::toy_tower::{vision_actor, write_vision_models};
use super::vision::{learn, shared_rows};
use super::*;

const fn sharded(data: usize, tensor: usize, shards: usize) -> Mesh {
    Mesh { shards, ..mesh(data, tensor) }
}

/// Shards over all peers, shards that repeat, and shards of a tensor split.
const SHARDED: [Mesh; 3] = [sharded(3, 1, 3), sharded(4, 1, 2), sharded(2, 2, 2)];

#[test]
fn shards_give_the_update_of_one_worker() {
    for family in FAMILIES {
        assert_learns_alike(&actor(&write_model(family)), Precision::Float32, &SHARDED, 1e-5);
    }
    assert_learns_alike(&actor(&write_model("qwen2")), Precision::Bfloat16, &SHARDED, 0.06);
}

#[test]
fn partly_frozen_models_and_critics_that_recompute_learn_alike() {
    let model = write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]));
    let mut critic = Load { role: Role::Critic, output: Output::Value, ..actor(&model) };
    (critic.limits.recompute, critic.freeze_routers) = (Some(true), true);
    for load in [with_lora(actor(&model)), critic] {
        assert_learns_alike(&load, Precision::Float32, &SHARDED[1..], 1e-5);
    }
}

#[test]
fn a_worker_with_no_rows_still_gives_its_shards() {
    let model = write_model("qwen2");
    let load = actor(&model);
    for rows in [1, 0] {
        let [expected, actual] = [Mesh::SINGLE, SHARDED[0]].map(|mesh| {
            let mut worker = start(mesh, &load);
            worker.update(update(&load, sequences(1)[3..3 + rows].to_vec())).unwrap();
            state(worker.as_mut(), load.role)
        });
        assert_close(&actual.0, &expected.0, 0.0, "weights");
        assert_close(&actual.1, &expected.1, 0.0, "moments");
    }
}

#[test]
fn frozen_models_score_alike_and_a_reference_stays_until_it_is_copied() {
    let model = write_model("llama");
    let frozen = |role, load: &Load| Load { role, trained: false, ..load.clone() };
    let (plain, adapted) = (actor(&model), with_lora(actor(&model)));
    let shared = |load| Load { shares_with: Some(Role::Actor), ..frozen(Role::Reference, load) };
    let reward_model = Load { output: Output::Reward, ..frozen(Role::RewardModel, &plain) };
    for (load, reference) in [
        (&plain, frozen(Role::Reference, &plain)),
        (&adapted, shared(&adapted)),
        (&adapted, shared(&plain)),
    ] {
        let numbers = |mesh| {
            let mut workers = start(mesh, load);
            workers.load(Box::new(reference.clone())).unwrap();
            workers.load(Box::new(reward_model.clone())).unwrap();
            let before = score(workers.as_mut(), Role::Actor);
            workers.update(update(load, sequences(1))).unwrap();
            assert_eq!(score(workers.as_mut(), Role::Reference), before);
            if reference.lora == load.lora {
                workers.copy(Role::Actor, Role::Reference).unwrap();
                let after = score(workers.as_mut(), Role::Actor);
                assert!(after != before && score(workers.as_mut(), Role::Reference) == after);
                let folder = TempDir::new().unwrap();
                let saved = workers.save(Role::Reference, folder.path().into()).unwrap();
                let weights = read(saved.digests.keys().next().unwrap());
                assert_close(&weights, &state(workers.as_mut(), Role::Actor).0, 0.0, "the copy");
            }
            let texts = sequences(4).into_iter().map(|sequence| sequence.response).collect();
            [before, workers.classify(texts).unwrap()].concat()
        };
        let expected = numbers(Mesh::SINGLE);
        SHARDED.into_iter().for_each(|mesh| assert_same_numbers(&numbers(mesh), &expected));
    }
}

#[test]
fn a_whole_tower_learns_alike_before_a_sharded_backbone() {
    let [model, ..] = write_vision_models();
    let load = vision_actor(&model);
    let [expected, actual] = [Mesh::SINGLE, SHARDED[1]].map(|mesh| {
        let mut worker = start(mesh, &load);
        let rows = shared_rows(worker.as_mut());
        learn(worker.as_mut(), &load, &rows, true)
    });
    assert_close(&actual, &expected, 1e-3, "vision");
}

#[test]
fn divided_experts_are_sharded_among_the_peers_that_have_them() {
    let model = write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]));
    let meshes = [sharded(4, 1, 1), sharded(4, 1, 2), sharded(4, 1, 4), sharded(2, 2, 2)]
        .map(|mesh| Mesh { expert: 2, ..mesh });
    for load in [actor(&model), with_lora(actor(&model))] {
        assert_learns_alike(&load, Precision::Float32, &meshes, 1e-5);
    }
}

#[test]
fn shards_resume_a_checkpoint_and_write_back_its_bytes() {
    let model = write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]));
    let divided = Mesh { expert: 2, ..sharded(4, 1, 4) };
    for (load, precision) in
        [(actor(&model), Precision::Bfloat16), (with_lora(actor(&model)), Precision::Float32)]
    {
        let mut workers = start_in(precision, SHARDED[1], &load);
        workers.update(update(&load, sequences(1))).unwrap();
        let (folder, digests) = save(workers.as_mut());
        let resumed = Load { resume: Some(folder.path().into()), ..load.clone() };
        for mesh in [Mesh::SINGLE, SHARDED[2], divided] {
            assert_eq!(save(start_in(precision, mesh, &resumed).as_mut()).1, digests, "{mesh:?}");
        }
        let mut restarted = start_in(precision, SHARDED[1], &resumed);
        let [expected, actual] = [&mut workers, &mut restarted].map(|workers| {
            workers.update(update(&load, sequences(2))).unwrap();
            save(workers.as_mut()).1
        });
        assert_eq!(actual, expected);
    }
}

#[test]
fn context_workers_hold_shards_as_replicas_do() {
    let model = write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]));
    let meshes = [sharded(1, 2, 2), sharded(2, 1, 2), Mesh { expert: 2, ..sharded(2, 1, 4) }];
    let meshes = meshes.map(|mesh| Mesh { context: 2, ..mesh });
    let mut load = actor(&model);
    load.limits.recompute = Some(true);
    assert_learns_alike(&load, Precision::Float32, &meshes, 1e-5);
}
