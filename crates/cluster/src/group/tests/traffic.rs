//! The bytes that go through the collectives are those that the planner counts on.

use std::sync::{Arc, Mutex};

use ferl_base::Result;
use ferl_protocol::{Group, Score};
use ferl_worker::memory::{Collective, Exchange, Footprint, Inventory};
use ferl_worker::{Collectives, Parts, Peers, Pending};
use tch::Kind;

use super::families::{hybrid, write_random_model};
use super::threads::{Network, Wrap, spawn_with};
use super::*;
use crate::SeparateWorkers;

/// Each replica has this many micro-batches, each of one group of [`rows`].
const PASSES: usize = 2;
const TOKENS: f64 = 9.0;
const OUTPUTS: f64 = 8.0;

/// The bytes of all workers together. Point-to-point transfers have the key `None`.
type Bytes = BTreeMap<Option<(Collective, Group)>, f64>;

#[derive(Clone, Default)]
struct Counter(Arc<Mutex<Bytes>>);

struct Counted {
    network: Network,
    counter: Counter,
}

impl Counter {
    fn add(&self, key: Option<(Collective, Group)>, values: &Tensor) {
        let bytes = values.numel() * values.kind().elt_size_in_bytes();
        *self.0.lock().unwrap().entry(key).or_default() += bytes as f64;
    }

    fn wrap(&self) -> impl Wrap + use<> {
        let counter = self.clone();
        move |_, network| Box::new(Counted { network, counter: counter.clone() }) as _
    }

    fn take(&self) -> Bytes {
        let mut bytes = std::mem::take(&mut *self.0.lock().unwrap());
        bytes.retain(|_, bytes| *bytes > 0.0);
        bytes
    }
}

impl Collectives for Counted {
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        // The model leaves out the routers' statistics.
        if values.kind() != Kind::Double {
            self.counter.add(Some((Collective::AllReduce, group)), values);
        }
        self.network.all_reduce(group, values)
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        // It also leaves out the single numbers by which workers agree.
        if own.numel() > 1 {
            self.counter.add(Some((Collective::AllGather, group)), all);
        }
        self.network.all_gather(group, all, own)
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        self.counter.add(Some((Collective::ReduceScatter, group)), all);
        self.network.reduce_scatter(group, own, all)
    }

    fn all_to_all(&self, group: Group, received: Parts, sent: Parts) -> Result<Pending> {
        self.counter.add(Some((Collective::AllToAll, group)), sent.values);
        self.network.all_to_all(group, received, sent)
    }

    fn transfer(&self, peers: &Peers, values: &Tensor) -> Result<Pending> {
        if matches!(peers, Peers::Sender(_)) {
            self.counter.add(None, values);
        }
        self.network.transfer(peers, values)
    }
}

/// Groups of [`TOKENS`] and [`OUTPUTS`]. A response's last token is an output but no input.
fn rows(mesh: Mesh) -> Vec<Sequence> {
    let group = |id: usize| {
        let prompt: Arc<[u32]> = vec![id as u32; 3].into();
        [vec![1, 2, 3], vec![4, 5, 6, 7, 8]].map(|it| Sequence::new(prompt.clone(), it.into()))
    };
    (0..PASSES * mesh.data).flat_map(group).collect()
}

/// Of all workers of `mesh`, if each of the `stages` occurs so many times.
fn predicted(mesh: Mesh, stages: &[(&Vec<Exchange>, usize)]) -> Bytes {
    let mut bytes = Bytes::new();
    for &(exchanges, times) in stages.iter().filter(|(_, times)| *times > 0) {
        for it in exchanges {
            *bytes.entry(Some((it.collective, mesh.group(it.axis)))).or_default() +=
                (times * mesh.workers()) as f64 * it.bytes(TOKENS, OUTPUTS);
        }
    }
    bytes
}

#[track_caller]
fn assert_same_bytes(counted: Bytes, mut predicted: Bytes, case: &str) {
    predicted.values_mut().for_each(|bytes| *bytes = bytes.round());
    predicted.retain(|_, bytes| *bytes > 0.0);
    assert_eq!(counted, predicted, "{case}");
}

fn assert_exchanges_as_predicted(load: &Load, precision: Precision, meshes: &[Mesh]) {
    for &mesh in meshes {
        let case = format!("{} {mesh:?}", load.folder.spec.family);
        let (counter, mut load) = (Counter::default(), load.clone());
        load.limits.preferred_tokens = 1;
        let traffic = Footprint { precision, mesh, is_gpu: false }.sizes(&load).traffic;
        let workers: &mut dyn Worker = &mut spawn_with(&spec(mesh, precision), counter.wrap());
        workers.load(Box::new(load.clone())).unwrap();
        counter.take();

        workers.score(Score { role: load.role, sequences: rows(mesh), temperature: 1.0 }).unwrap();
        let mut stages = vec![(&traffic.request, 1), (&traffic.forward, PASSES)];
        assert_same_bytes(counter.take(), predicted(mesh, &stages), &format!("scoring {case}"));
        if load.trained {
            workers.update(update(&load, rows(mesh))).unwrap();
            let recomputed = if load.limits.recompute == Some(true) { PASSES } else { 0 };
            stages.extend([(&traffic.backward, PASSES), (&traffic.recomputation, recomputed)]);
            stages.push((&traffic.step, 1));
            assert_same_bytes(counter.take(), predicted(mesh, &stages), &case);
        }
    }
}

fn write_mixture() -> TempDir {
    write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]))
}

fn recomputing_critic(model: &TempDir) -> Load {
    let mut critic = Load { role: Role::Critic, output: Output::Value, ..actor(model) };
    critic.limits.recompute = Some(true);
    critic
}

#[test]
fn dense_models_exchange_the_predicted_bytes() {
    let meshes = [
        mesh(3, 1),
        mesh(2, 2),
        // The key heads repeat.
        mesh(1, 8),
        Mesh { shards: 3, ..mesh(3, 1) },
        Mesh { shards: 2, ..mesh(4, 1) },
        Mesh { context: 4, ..mesh(1, 1) },
        Mesh { context: 4, shards: 4, ..mesh(1, 2) },
    ];
    let (biased, tied) = (write_model("llama"), write_model("qwen2"));
    assert_exchanges_as_predicted(&actor(&biased), Precision::Float32, &meshes);
    assert_exchanges_as_predicted(&with_lora(actor(&tied)), Precision::Bfloat16, &meshes);
    assert_exchanges_as_predicted(&recomputing_critic(&biased), Precision::Float32, &meshes[6..]);
    let frozen = Load { trained: false, ..actor(&tied) };
    assert_exchanges_as_predicted(&frozen, Precision::Float32, &meshes[4..5]);
}

#[test]
fn hybrid_mixtures_exchange_the_predicted_bytes() {
    let meshes = [
        mesh(2, 2),
        Mesh { expert: 3, ..mesh(3, 1) },
        Mesh { expert: 2, shards: 4, ..mesh(4, 1) },
        Mesh { expert: 2, shards: 2, context: 2, ..mesh(2, 2) },
    ];
    let model = write_mixture();
    assert_exchanges_as_predicted(&actor(&model), Precision::Bfloat16, &meshes);
    assert_exchanges_as_predicted(&with_lora(actor(&model)), Precision::Float32, &meshes[2..]);
    assert_exchanges_as_predicted(&recomputing_critic(&model), Precision::Float32, &meshes[3..]);
}

#[test]
fn new_weights_reach_the_samplers_in_the_predicted_bytes() {
    let (dense, mixture, precision) = (write_model("llama"), write_mixture(), Precision::Bfloat16);
    let cases = [
        (&dense, mesh(2, 2), mesh(1, 4)),
        (&dense, Mesh { shards: 2, ..mesh(4, 1) }, mesh(2, 2)),
        (&mixture, Mesh { expert: 2, ..mesh(4, 1) }, mesh(4, 1)),
        (&mixture, Mesh { expert: 2, shards: 2, ..mesh(2, 2) }, mesh(4, 1)),
    ];
    for (model, learners, samplers) in cases {
        for mut load in [actor(model), with_lora(actor(model))] {
            load.limits.preferred_tokens = 1;
            let (counter, bucket_bytes) = (Counter::default(), 1000);
            let footprint = Footprint { precision, mesh: learners, is_gpu: false };
            let assert_predicted = |side, others: &[(&Vec<Exchange>, usize)]| {
                let publication = footprint.publication(&Inventory::new(&load), side);
                let mut bytes =
                    predicted(learners, &[others, &[(&publication.gathers, 1)]].concat());
                bytes.insert(None, publication.received * samplers.workers() as f64);
                assert_same_bytes(counter.take(), bytes, &format!("{learners:?} {side:?}"));
            };
            let on = |side, mesh| WorkerSpec { side, ..spec(mesh, precision) };

            let shared = on(Side::Alternating { samplers, bucket_bytes }, learners);
            let workers: &mut dyn Worker = &mut spawn_with(&shared, counter.wrap());
            workers.load(Box::new(load.clone())).unwrap();
            counter.take();
            workers.rearrange(true).unwrap();
            // Scoring takes the weights back.
            let score = Score { role: load.role, sequences: rows(learners), temperature: 1.0 };
            workers.score(score).unwrap();
            let traffic = footprint.sizes(&load).traffic;
            assert_predicted(shared.side, &[(&traffic.request, 1), (&traffic.forward, PASSES)]);

            let sides = [
                on(Side::Learners { samplers }, learners),
                on(Side::Samplers { learners }, samplers),
            ];
            let world = sides.iter().flat_map(WorkerSpec::of_each_rank).collect();
            let transport = threads::spawn_world(world, counter.wrap());
            let workers: &mut dyn Worker =
                &mut SeparateWorkers::new(&sides[0], &sides[1], transport, None, bucket_bytes);
            workers.load(Box::new(load.clone())).unwrap();
            workers.update(update(&load, rows(learners))).unwrap();
            counter.take();
            workers.publish(1).unwrap();
            assert_predicted(sides[0].side, &[]);
        }
    }
}
