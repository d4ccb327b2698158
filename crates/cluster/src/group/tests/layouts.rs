//! Workers that learn in one mesh and sample in another.

use std::cell::Cell;
use std::panic::resume_unwind;
use std::rc::Rc;

use ferl_params::{Params, ProcessGroups, TensorOptions};
use ferl_protocol::{Classifier, Generate, ParamKind, ParamSpec, RouteSource, Score, TowerPasses};
use tch::Kind;

use super::families::{hybrid, write_random_model};
use super::sampling::{drain, request};
use super::separate::{Hooked, assert_samples_as_it_scores, errors, large_update, long_request};
use super::threads::{networks, spawn_with};
use super::toy_tower::{Gallery, vision_actor, write_vision_models};
use super::*;

/// Less than a layer, so that one takes several messages.
const BUCKET_BYTES: u64 = 1000;

fn alternating(learners: Mesh, samplers: Mesh) -> WorkerSpec {
    let side = Side::Alternating { samplers, bucket_bytes: BUCKET_BYTES };
    WorkerSpec { side, ..spec(learners, Precision::Float32) }
}

fn sharded(data: usize, tensor: usize, shards: usize) -> Mesh {
    Mesh { shards, ..mesh(data, tensor) }
}

fn write_mixture() -> TempDir {
    write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]))
}

/// The values of a parameter that `to` holds and `from` does not.
fn lacking(param: &ParamSpec, from: Rank, to: Rank) -> usize {
    let both = |a: std::ops::Range<usize>, b: std::ops::Range<usize>| {
        a.filter(|index| b.contains(index)).count()
    };
    let rows: usize =
        param.local_rows(from).zip(param.local_rows(to)).map(|(a, b)| both(a, b)).sum();
    let experts = both(param.local_experts(from), param.local_experts(to));
    param.local_len(to) - experts * rows * both(param.local_columns(from), param.local_columns(to))
}

/// On each worker, the rearranged weights are those that it would read from the files in the
/// sampler's mesh. It receives just the values that it lacks, and holds one layout at a time.
fn assert_rearranges(load: &Load, learners: Mesh, samplers: Mesh, kind: Kind) {
    let case = format!("{} from {learners:?} to {samplers:?}", load.folder.spec.family);
    let modules = load.folder.spec.modules_with_head(load.output).concat();
    let params = Vec::from_iter(modules.iter().flat_map(|it| it.params(load.lora.as_ref())));
    let values = |params: &Params| {
        Vec::from_iter(params.weights().iter().map(|it| it.storage.tensor().copy()))
    };
    let held = |params: &Params| values(params).iter().map(Tensor::numel).sum::<usize>();
    let check = |network, rank: Rank| {
        let received = Rc::new(Cell::new(0));
        let counter = received.clone();
        let hook = move |name: &str, values: &Tensor| {
            let bytes = values.numel() * values.kind().elt_size_in_bytes();
            if name == "receive" {
                assert!(bytes as u64 <= BUCKET_BYTES);
                counter.set(counter.get() + bytes);
            }
        };
        let groups = ProcessGroups::new(rank, tch::Device::Cpu, Box::new(Hooked { network, hook }));
        let read = |groups, train| {
            let mut params = Params::new(&load.folder, load.output, load.lora.as_ref(), groups);
            let options = TensorOptions { device: tch::Device::Cpu, kind };
            params.load(None, options, train, load.random).unwrap();
            params
        };
        let mut learner = read(groups.clone(), true);
        let mut twin = learner.in_mesh(groups.in_mesh(samplers));
        let (initial, expected) =
            (values(&learner), values(&read(groups.in_mesh(samplers), false)));

        let in_samplers = Rank { mesh: samplers, ..rank };
        let bytes = |param: &ParamSpec, from, to| {
            let kind = if param.kind == ParamKind::Buffer { Kind::Float } else { kind };
            lacking(param, from, to) * kind.elt_size_in_bytes()
        };
        let is_returned = |param: &&ParamSpec| match param.kind {
            ParamKind::Buffer => true,
            ParamKind::LoraA | ParamKind::LoraB => false,
            _ if param.experts.is_some() => {
                load.lora.is_some() && learners.shards <= learners.expert
            }
            _ => load.lora.is_some() && learners.shards == 1,
        };
        let there: usize = params.iter().map(|it| bytes(it, rank, in_samplers)).sum();
        let back: usize =
            params.iter().filter(is_returned).map(|it| bytes(it, in_samplers, rank)).sum();
        let kept = params.iter().filter(|param| !param.is_rearranged(learners, samplers));
        let kept: usize = kept.map(|param| param.local_len(rank)).sum();
        for _ in 0..2 {
            learner.lend_to(&mut twin, BUCKET_BYTES, || {});
            assert!(values(&twin) == expected, "{case}");
            assert_eq!(received.take(), there, "{case}");
            let keeps_shards = load.lora.is_some() && learners.shards > 1;
            assert!(kept > 0 || keeps_shards || held(&learner) == 0, "{case}");

            learner.take_back(&mut twin, BUCKET_BYTES, || {});
            assert!(values(&learner) == initial, "{case}");
            assert_eq!((received.take(), held(&twin)), (back, kept), "{case}");
        }
    };
    let specs = Vec::from_iter(alternating(learners, samplers).of_each_rank());
    std::thread::scope(|scope| {
        for (network, spec) in networks(&specs).into_iter().zip(&specs) {
            scope.spawn(|| check(network, spec.rank));
        }
    });
}

#[test]
fn the_samplers_weights_are_the_learners_bit_for_bit() {
    let (dense, mixture) = (write_model("llama"), write_mixture());
    let mut with_buffer = actor(&dense);
    with_buffer.folder.spec.buckets[1].modules[1].weight.kind = ParamKind::Buffer;
    let pairs = [
        (mesh(4, 1), mesh(1, 4)),
        (mesh(1, 4), mesh(2, 2)),
        (mesh(3, 2), mesh(6, 1)),
        (sharded(3, 1, 3), mesh(3, 1)),
        (sharded(4, 2, 2), mesh(1, 8)),
        (mesh(1, 8), mesh(4, 2)),
        (Mesh { context: 2, ..mesh(1, 2) }, mesh(2, 2)),
    ];
    for (learners, samplers) in pairs {
        assert_rearranges(&with_lora(actor(&dense)), learners, samplers, Kind::Float);
        assert_rearranges(&with_buffer, learners, samplers, Kind::BFloat16);
    }
    let pairs = [
        (Mesh { expert: 3, ..mesh(3, 1) }, mesh(3, 1)),
        (Mesh { expert: 2, ..mesh(2, 2) }, mesh(1, 4)),
        (Mesh { expert: 2, ..sharded(4, 1, 4) }, mesh(2, 2)),
        (Mesh { expert: 2, context: 2, ..sharded(2, 1, 2) }, mesh(2, 2)),
    ];
    for (learners, samplers) in pairs {
        assert_rearranges(&actor(&mixture), learners, samplers, Kind::Float);
        assert_rearranges(&with_lora(actor(&mixture)), learners, samplers, Kind::BFloat16);
    }
}

#[test]
fn steps_give_the_tokens_routes_and_weights_of_one_worker() {
    let (dense, mixture) = (write_model("qwen2"), write_mixture());
    let experts = Mesh { expert: 2, ..mesh(4, 1) };
    for (load, learners, samplers) in [
        (actor(&dense), sharded(4, 1, 4), mesh(2, 2)),
        (with_lora(actor(&dense)), mesh(1, 2), mesh(2, 1)),
        (actor(&mixture), Mesh { context: 2, ..mesh(1, 1) }, mesh(2, 1)),
        (Load { freeze_routers: true, ..actor(&mixture) }, experts, mesh(2, 2)),
        (with_lora(actor(&mixture)), Mesh { shards: 2, ..experts }, mesh(4, 1)),
    ] {
        let shares_with = load.lora.is_some().then_some(Role::Actor);
        let reference =
            Load { role: Role::Reference, lora: None, trained: false, shares_with, ..load.clone() };
        let source = RouteSource::Sampler { requests: usize::MAX };
        let run = |spec: &WorkerSpec| {
            let mut worker = start_as(spec, &load);
            worker.load(Box::new(reference.clone())).unwrap();
            worker.record_routes(source).unwrap();
            let (mut drawn, mut log_probs) = (Vec::new(), Vec::new());
            for step in 0..2 {
                worker.publish(step).unwrap();
                let requests = Vec::from_iter((0..3).map(|id| long_request(id, 5)));
                worker.submit(requests.clone()).unwrap();
                let completions = drain(worker.as_mut()).0;
                let (routes, mut rows) = (worker.take_routes(source).unwrap(), Vec::new());
                let width = if load.folder.spec.routers().count() > 0 { 4 } else { 0 };
                for (request, done) in requests.into_iter().zip(completions) {
                    let row = Sequence::new(request.prompt, done.tokens[..].into());
                    let inputs = Vec::from_iter(row.inputs());
                    drawn.push((
                        done.tokens,
                        (width > 0).then(|| routes.along(&inputs, &[], width)),
                    ));
                    log_probs.extend(done.log_probs);
                    rows.push(row);
                }
                let score =
                    Score { role: reference.role, sequences: rows.clone(), temperature: 1.0 };
                log_probs.extend(worker.score(score).unwrap().into_iter().flat_map(|it| it.values));
                worker.update(update(&load, rows)).unwrap();
            }
            // As for a validation before a checkpoint.
            worker.submit(vec![long_request(0, 2)]).unwrap();
            drain(worker.as_mut());
            (drawn, Tensor::from_slice(&log_probs), state(worker.as_mut(), Role::Actor).1)
        };
        let case = format!("{} from {learners:?} to {samplers:?}", load.folder.spec.family);
        let expected = run(&spec(Mesh::SINGLE, Precision::Float32));
        let (drawn, log_probs, moments) = run(&alternating(learners, samplers));
        assert_eq!(drawn, expected.0, "{case}");
        assert!(log_probs.allclose(&expected.1, 0.0, 1e-4, false), "{case}");
        assert_close(&moments, &expected.2, 1e-4, &case);
    }
}

#[test]
fn responses_go_on_through_a_reward_models_scoring_and_across_an_update() {
    let model = write_model("qwen2");
    let load = actor(&model);
    let mut workers = start_as(&alternating(sharded(2, 1, 2), mesh(1, 2)), &load);
    let mut initial = start(Mesh::SINGLE, &load);
    let (role, output) = (Role::RewardModel, Output::Reward);
    let long = long_request(0, 90);
    workers.load(Box::new(Load { role, output, trained: false, ..load.clone() })).unwrap();
    let reward = workers.classify(vec![long.prompt.clone()]).unwrap();

    workers.submit(vec![long.clone()]).unwrap();
    assert_eq!(workers.classify(vec![long.prompt.clone()]).unwrap(), reward);
    workers.pause().unwrap();
    workers.update(large_update(&load, sequences(1))).unwrap();
    workers.publish(1).unwrap();
    let spanning = drain(workers.as_mut()).0.remove(0);

    let by_version = [&mut initial, &mut workers].map(|it| errors(it.as_mut(), &long, &spanning));
    let versions = &spanning.weight_versions;
    assert!(versions.is_sorted() && (versions[0], versions[89]) == (0, 1), "{versions:?}");
    assert!(versions.iter().enumerate().all(|(at, &it)| by_version[it as usize][at] < 1e-4));
}

#[test]
fn pictures_reach_the_replicas_of_both_meshes_and_follow_a_trained_tower() {
    let [_, model, _] = write_vision_models();
    for (learners, samplers, freeze_tower) in [
        (sharded(2, 1, 2), mesh(2, 1), false),
        (mesh(4, 1), mesh(2, 2), false),
        (mesh(1, 2), mesh(2, 1), true),
        (Mesh { context: 2, ..mesh(1, 1) }, mesh(1, 2), false),
    ] {
        let load = Load { freeze_tower, ..vision_actor(&model) };
        let (spec, mut gallery) = (alternating(learners, samplers), Gallery::NEW);
        let (mut workers, case) = (start_as(&spec, &load), format!("{learners:?}"));
        let prompt = [gallery.add(workers.as_mut(), 0), vec![3, 4]].concat();
        workers.submit(vec![Generate { prompt: prompt[..].into(), ..request(0, 1) }]).unwrap();
        drain(workers.as_mut());
        let rows = vec![Sequence::new(prompt[..].into(), tokens(random(1), 5))];
        workers.update(large_update(&load, rows)).unwrap();
        // The picture is on the rows of every context worker.
        let learned = learners.context as u64;
        let forward = learned + u64::from(learners.tensor != samplers.tensor);
        let passes = TowerPasses { forward, backward: if freeze_tower { 0 } else { learned } };
        assert_eq!(workers.take_tower_passes().unwrap(), passes, "{case}");
        workers.publish(1).unwrap();
        assert_samples_as_it_scores(workers.as_mut(), &prompt, 1, &case);
    }
}

#[test]
fn an_error_while_weights_are_rearranged_is_a_loss_of_the_workers() {
    let model = write_model("qwen2");
    let group = spawn_with(&alternating(mesh(1, 2), mesh(2, 1)), |rank, network| {
        let hook = move |name: &str, _: &Tensor| {
            if (rank, name) == (1, "send") {
                resume_unwind(Box::new("CUDA error"));
            }
        };
        Box::new(Hooked { network, hook })
    });
    let mut workers: Box<dyn Worker> = Box::new(group);
    workers.load(Box::new(actor(&model))).unwrap();
    workers.submit(vec![request(0, 1)]).unwrap();
    let error = std::iter::repeat_with(|| workers.advance()).find_map(Result::err).unwrap();
    assert!(error.to_string().contains("CUDA error"), "{error}");
    assert_eq!(workers.pause().unwrap_err().to_string(), error.to_string());
}
