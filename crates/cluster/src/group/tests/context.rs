//! Context parallelism against one worker. The models have 8 heads in 4 groups, so 3 workers divide
//! them unevenly, 8 repeat each KV head, and 6 repeat only some.

use ferl_algo::MiniBatch;
use ferl_protocol::{Classifier, RouteSource, Routes};

use super::families::{hybrid, write_random_model};
use super::learning::{assert_learns_alike, assert_same_numbers, score};
use super::toy_tower::{vision_actor, write_vision_models};
use super::vision::{learn, shared_rows};
use super::*;

const fn divided(data: usize, context: usize, tensor: usize) -> Mesh {
    Mesh { context, ..mesh(data, tensor) }
}

fn write_hybrid() -> TempDir {
    write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]))
}

/// The tally, and the first moments after one update.
fn step(mesh: Mesh, load: &Load, update: &Update) -> (BTreeMap<String, f64>, Tensors) {
    let mut worker = start(mesh, load);
    let tally = worker.update(Box::new(update.clone())).unwrap().tally.finish();
    (tally, state(worker.as_mut(), load.role).1)
}

pub fn assert_steps_alike(load: &Load, update: &Update, meshes: &[Mesh]) {
    let (tally, moments) = step(Mesh::SINGLE, load, update);
    for &mesh in meshes {
        let (own_tally, own_moments) = step(mesh, load, update);
        assert_close(&own_moments, &moments, 1e-5, &format!("{mesh:?}"));
        assert!(own_tally.keys().eq(tally.keys()));
        for (name, expected) in &tally {
            assert!((own_tally[name] - expected).abs() < 1e-5, "{name} on {mesh:?}");
        }
    }
}

#[test]
fn any_number_of_workers_gives_the_update_of_one() {
    let windowed = json!({
        "model_type": "qwen3", "use_sliding_window": true, "sliding_window": 5,
        "max_window_layers": 1,
    });
    for model in [write_model("llama"), write_random_model(&windowed), write_hybrid()] {
        let meshes = [divided(1, 3, 1), divided(1, 6, 1), divided(2, 2, 1), divided(1, 4, 2)];
        assert_learns_alike(&actor(&model), Precision::Float32, &meshes, 1e-5);
    }
}

#[test]
fn adapters_critics_that_recompute_and_bfloat16_learn_alike() {
    let model = write_random_model(&hybrid("qwen3_5_text", ["linear_attention", "full_attention"]));
    let mut critic = Load { role: Role::Critic, output: Output::Value, ..actor(&model) };
    critic.limits.recompute = Some(true);
    for load in [with_lora(actor(&model)), critic] {
        assert_learns_alike(&load, Precision::Float32, &[divided(1, 3, 2)], 1e-5);
    }
    let model = write_model("qwen2");
    assert_learns_alike(&actor(&model), Precision::Bfloat16, &[divided(1, 8, 1)], 0.06);
}

#[test]
fn context_workers_may_also_shard_the_weights_and_divide_the_experts() {
    let model = write_hybrid();
    let mut load = actor(&model);
    load.limits.recompute = Some(true);
    let meshes = [
        Mesh { shards: 3, ..divided(1, 3, 1) },
        Mesh { expert: 2, ..divided(1, 2, 2) },
        Mesh { expert: 2, shards: 4, ..divided(2, 2, 1) },
    ];
    assert_learns_alike(&load, Precision::Float32, &meshes, 1e-5);
    // One replica is idle, and half of its workers have no row.
    let mut update = update(&load, sequences(1)[3..4].to_vec());
    update.balance_coefficient = 1.0;
    assert_steps_alike(&load, &update, &meshes[2..]);
}

#[test]
fn a_pack_may_have_fewer_rows_and_outputs_than_there_are_workers() {
    for model in [write_model("qwen3"), write_hybrid()] {
        let load = actor(&model);
        let sequence = Sequence::new(tokens(random(1), 3), tokens(random(2), 2));
        let mut update = update(&load, vec![sequence]);
        update.balance_coefficient = load.folder.spec.routers().count() as f64;
        assert_steps_alike(&load, &update, &[divided(1, 8, 1), divided(2, 3, 1)]);
    }
}

#[test]
fn the_loss_sees_whole_responses_in_every_run_of_the_head() {
    let model = write_model("qwen2");
    let load = Load { limits: PassLimits::NONE, ..actor(&model) };
    // Two workers have logits for 16,384 outputs at once, so a second run begins at an odd one.
    let sequence = |row| Sequence::new(tokens(random(0), 2), tokens(random(row), 41));
    let mut update = update(&load, (0..403).map(sequence).collect());
    assert_steps_alike(&load, &update, &[divided(1, 2, 1)]);

    update.rows.truncate(3);
    let masks = update.rows.iter().map(|(_, tokens)| tokens.mask.clone()).collect();
    update.objective = MiniBatch::supervised(masks).objective;
    assert_steps_alike(&load, &update, &[divided(2, 2, 1)]);
}

#[test]
fn scores_and_rewards_are_those_of_one_worker() {
    let model = write_model("llama");
    let frozen = |role, output| Box::new(Load { role, output, trained: false, ..actor(&model) });
    let numbers = |mesh| {
        let mut worker = start(mesh, &frozen(Role::Reference, Output::Tokens));
        worker.load(frozen(Role::RewardModel, Output::Reward)).unwrap();
        let texts = sequences(4).into_iter().map(|sequence| sequence.response).collect();
        [worker.classify(texts).unwrap(), score(worker.as_mut(), Role::Reference)].concat()
    };
    let expected = numbers(Mesh::SINGLE);
    for mesh in [divided(1, 8, 1), Mesh { shards: 6, ..divided(2, 3, 2) }] {
        assert_same_numbers(&numbers(mesh), &expected);
    }
}

#[test]
fn routes_are_recorded_replayed_and_balanced_as_on_one_worker() {
    const WIDTH: usize = 2 * 2;
    let model = write_hybrid();
    let load = actor(&model);
    let [routes, gathered] = [Mesh::SINGLE, divided(1, 3, 1)].map(|mesh| {
        let mut worker = start(mesh, &load);
        worker.record_routes(RouteSource::Scoring).unwrap();
        score(worker.as_mut(), Role::Actor);
        let tree = worker.take_routes(RouteSource::Scoring).unwrap();
        let along = |it: Sequence| tree.along(&Vec::from_iter(it.inputs()), &[], WIDTH);
        Vec::from_iter(sequences(3).into_iter().map(along))
    });
    assert!(gathered == routes && routes.concat().iter().all(|&expert| expert >= 0));

    // Other experts than the routers would choose.
    let rows = sequences(3).into_iter().zip(routes).map(|(sequence, experts)| {
        let experts = experts.iter().map(|expert| (expert + 1) % 5).collect();
        Sequence { routes: Routes { experts, width: WIDTH, is_replayed: true }, ..sequence }
    });
    let mut update = update(&load, rows.collect());
    update.balance_coefficient = 20.0;
    assert!(step(Mesh::SINGLE, &load, &update).0["actor/moe/route_mismatch"] > 0.5);
    assert_steps_alike(&load, &update, &[divided(2, 3, 1)]);
}

#[test]
fn a_mesh_that_leaves_a_worker_no_head_is_refused() {
    let spec = actor(&write_hybrid()).folder.spec;
    assert_eq!(spec.check_mesh(divided(1, 4, 2)), Ok(()));
    assert!(spec.check_mesh(divided(1, 5, 2)).unwrap_err().ends_with("heads (4)"));
}

#[test]
fn a_picture_may_lie_on_the_rows_of_several_workers_and_of_not_all() {
    for model in write_vision_models() {
        let load = vision_actor(&model);
        let [expected, actual] = [Mesh::SINGLE, divided(1, 8, 1)].map(|mesh| {
            let mut worker = start(mesh, &load);
            let rows = shared_rows(worker.as_mut());
            learn(worker.as_mut(), &load, &rows, true)
        });
        assert_close(&actual, &expected, 1e-3, &load.folder.spec.family);
    }
}
