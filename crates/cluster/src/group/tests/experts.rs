//! Expert parallelism, and the lock-step of its replicas.

use ferl_protocol::{RouteSource, Routes, Score};
use ferl_worker::memory::Footprint;

use super::context::assert_steps_alike;
use super::families::{hybrid, write_random_model};
use super::learning::{assert_learns_alike, assert_same_numbers};
use super::*;

const LAYERS: usize = 2;
const TOP_K: usize = 2;

const fn divided(data: usize, tensor: usize, expert: usize) -> Mesh {
    Mesh { expert, ..mesh(data, tensor) }
}

/// Seven experts divide among no number of workers here.
fn write_mixture() -> TempDir {
    write_random_model(&json!({
        "model_type": "qwen3_moe", "num_hidden_layers": LAYERS, "num_experts": 7,
        "num_experts_per_tok": TOP_K, "moe_intermediate_size": 13,
    }))
}

/// One update on `sequences` with an auxiliary loss, and its metrics of the load.
fn assert_same_step(meshes: &[Mesh], load: &Load, sequences: &[Sequence]) {
    let update = Update { balance_coefficient: 20.0, ..*update(load, sequences.to_vec()) };
    assert_steps_alike(load, &update, meshes);
}

#[test]
fn divided_experts_give_the_update_of_one_worker() {
    let meshes = [divided(3, 1, 3), divided(4, 1, 2), divided(2, 2, 2)];
    let model = write_mixture();
    assert_learns_alike(&actor(&model), Precision::Float32, &meshes, 1e-5);
    assert_learns_alike(&with_lora(actor(&model)), Precision::Float32, &meshes[1..], 1e-5);
    let spec = actor(&model).folder.spec;
    assert!(spec.check_mesh(divided(7, 1, 7)).is_ok());
    assert!(spec.check_mesh(divided(8, 1, 8)).unwrap_err().contains("outnumber the experts"));
}

#[test]
fn a_hybrid_critic_with_a_shared_expert_recomputes_alike() {
    let model = write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]));
    let mut critic = Load { role: Role::Critic, output: Output::Value, ..actor(&model) };
    critic.limits.recompute = Some(true);
    let every_kind = Mesh { context: 2, shards: 4, ..divided(2, 2, 2) };
    assert_learns_alike(&critic, Precision::Float32, &[every_kind, divided(5, 1, 5)], 1e-5);
}

#[test]
fn replicas_without_rows_and_experts_without_tokens_change_nothing() {
    let model = write_mixture();
    // Every token replays the two experts of the second worker of three.
    let replayed = sequences(1).into_iter().map(|sequence| {
        let experts = [3, 4].repeat(LAYERS * sequence.inputs().count()).into();
        Sequence {
            routes: Routes { experts, width: LAYERS * TOP_K, is_replayed: true },
            ..sequence
        }
    });
    let replayed = Vec::from_iter(replayed);
    let with_context = Mesh { context: 3, ..divided(2, 1, 6) };
    // Two rows leave the third context worker without a token.
    let short = [Sequence::new(tokens(random(1), 2), tokens(random(2), 1))];
    for rows in [&replayed[..], &replayed[3..4], &short] {
        assert_same_step(&[divided(3, 1, 3), with_context], &actor(&model), rows);
    }
}

#[test]
fn all_replicas_recompute_if_one_must() {
    let model = write_mixture();
    let mut load = actor(&model);
    let footprint =
        Footprint { precision: Precision::Float32, mesh: divided(2, 1, 2), is_gpu: false };
    // The first sequence has 40 rows, and the second 7.
    load.limits.bytes = 39 * footprint.training_per_token(&load.folder.spec, false);
    assert_same_step(&[footprint.mesh], &load, &sequences(1)[3..5]);
}

#[test]
fn scoring_in_lock_step_gives_the_scores_and_routes_of_one_worker() {
    let model = write_mixture();
    let load = Load { trained: false, ..actor(&model) };
    for sequences in [sequences(2), sequences(2)[..1].to_vec()] {
        let score = |mesh| {
            let mut worker = start(mesh, &load);
            worker.record_routes(RouteSource::Scoring).unwrap();
            let score = Score { role: Role::Actor, sequences: sequences.clone(), temperature: 1.0 };
            let scores = worker.score(score).unwrap().into_iter().flat_map(|it| it.values);
            let tree = worker.take_routes(RouteSource::Scoring).unwrap();
            // The last is the token of an idle pass.
            let texts = sequences.iter().map(|it| it.inputs().collect()).chain([vec![0]]);
            let routes = texts.map(|text: Vec<u32>| tree.along(&text, &[], LAYERS * TOP_K));
            (Vec::from_iter(scores), Vec::from_iter(routes))
        };
        let expected = score(Mesh::SINGLE);
        for mesh in [divided(3, 1, 3), Mesh { context: 2, ..divided(2, 2, 4) }] {
            let (scores, routes) = score(mesh);
            assert_same_numbers(&scores, &expected.0);
            assert_eq!(routes, expected.1);
        }
    }
}
