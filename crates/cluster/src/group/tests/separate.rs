//! Samplers and learners with a mesh each, and the weights that move between them.

use std::panic::resume_unwind;
use std::sync::{Arc, Mutex};

use ferl_base::Result;
use ferl_protocol::{Classifier, Completion, Generate, Group, Request, Score, TowerPasses};
use ferl_worker::{Collectives, Parts, Peers, Pending};
use tch::Kind;

use super::families::{hybrid, write_random_model};
use super::sampling::{drain, request};
use super::threads::{Network, spawn_world};
use super::toy_tower::{Gallery, vision_actor, write_vision_models};
use super::*;
use crate::SeparateWorkers;

/// Less than a row of some matrices in f32, and a whole number of rows of none.
const SMALL_BUCKET: u64 = 148;

/// Calls `hook` with the method's name and its input before each exchange.
pub struct Hooked<F> {
    pub network: Network,
    pub hook: F,
}

impl<F: Fn(&str, &Tensor)> Collectives for Hooked<F> {
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        (self.hook)("all_reduce", values);
        self.network.all_reduce(group, values)
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        self.network.all_gather(group, all, own)
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        (self.hook)("reduce_scatter", all);
        self.network.reduce_scatter(group, own, all)
    }

    fn all_to_all(&self, group: Group, received: Parts, sent: Parts) -> Result<Pending> {
        (self.hook)("all_to_all", sent.values);
        self.network.all_to_all(group, received, sent)
    }

    fn transfer(&self, peers: &Peers, values: &Tensor) -> Result<Pending> {
        (self.hook)(if matches!(peers, Peers::Sender(_)) { "receive" } else { "send" }, values);
        self.network.transfer(peers, values)
    }
}

#[derive(Debug, Clone, Copy)]
struct Sides {
    learners: Mesh,
    samplers: Mesh,
    /// The learners' and the samplers'.
    precisions: [Precision; 2],
    bucket_bytes: u64,
}

impl Sides {
    fn new(learners: Mesh, samplers: Mesh) -> Self {
        Self { learners, samplers, precisions: [Precision::Float32; 2], bucket_bytes: 5000 }
    }

    fn start(self, load: &Load) -> Box<dyn Worker> {
        self.start_with(load, |_, _, _| {})
    }

    /// `hook` also gets the world rank.
    fn start_with(
        self,
        load: &Load,
        hook: impl Fn(usize, &str, &Tensor) + Clone + Send + 'static,
    ) -> Box<dyn Worker> {
        let Self { learners, samplers, precisions, bucket_bytes } = self;
        let specs = [
            WorkerSpec { side: Side::Learners { samplers }, ..spec(learners, precisions[0]) },
            WorkerSpec { side: Side::Samplers { learners }, ..spec(samplers, precisions[1]) },
        ];
        let world = specs.iter().flat_map(WorkerSpec::of_each_rank).collect();
        let transport = spawn_world(world, move |rank, network| {
            let hook = hook.clone();
            let hook = move |name: &str, values: &Tensor| hook(rank, name, values);
            Box::new(Hooked { network, hook })
        });
        let mut workers: Box<dyn Worker> =
            Box::new(SeparateWorkers::new(&specs[0], &specs[1], transport, None, bucket_bytes));
        workers.load(Box::new(load.clone())).unwrap();
        workers
    }
}

/// An update that moves every log-prob far beyond rounding.
pub fn large_update(load: &Load, sequences: Vec<Sequence>) -> Box<Update> {
    let mut large = update(load, sequences);
    large.optimiser.learning_rate = 0.03;
    large
}

fn weights(worker: &mut dyn Worker) -> Tensors {
    let folder = TempDir::new().unwrap();
    let saved = worker.save(Role::Actor, folder.path().into()).unwrap();
    read(saved.digests.keys().find(|file| file.starts_with(&saved.weights)).unwrap())
}

fn samplers_weights(workers: &mut dyn Worker) -> Tensors {
    let score = Score { role: Role::Actor, sequences: sequences(1), temperature: 1.0 };
    let mut found = None;
    let mut read = |samplers: Option<&mut dyn Worker>| {
        found.get_or_insert_with(|| weights(samplers.unwrap()));
    };
    workers.call_while(Request::Score { score }, &mut read).unwrap();
    found.unwrap()
}

/// How far each of a response's log-probs is from the one that `worker` computes now.
pub fn errors(worker: &mut dyn Worker, request: &Generate, done: &Completion) -> Vec<f32> {
    let sequences = vec![Sequence::new(request.prompt.clone(), done.tokens[..].into())];
    let score = Score { role: Role::Actor, sequences, temperature: request.params.temperature };
    let learned = worker.score(score).unwrap().remove(0).values;
    learned.iter().zip(&done.log_probs).map(|(a, b)| (a - b).abs()).collect()
}

/// Every replica of the samplers draws with the learners' weights, and calls them `version`.
#[track_caller]
pub fn assert_samples_as_it_scores(
    workers: &mut dyn Worker,
    prompt: &[u32],
    version: u64,
    case: &str,
) {
    let requests = Vec::from_iter((0..3).map(|id| {
        let mut request = Generate { id, prompt: prompt.into(), ..request(4 * id, 1) };
        request.params.max_tokens = 4;
        request
    }));
    workers.submit(requests.clone()).unwrap();
    let completions = drain(workers).0;
    assert_eq!(completions.len(), requests.len());
    for (request, done) in requests.iter().zip(&completions) {
        assert!(done.weight_versions.iter().all(|&it| it == version), "{case}");
        let errors = errors(workers, request, done);
        assert!(errors.iter().all(|&error| error < 1e-4), "{case}: {errors:?}");
    }
}

/// After an update, the samplers get the learners' very weights, each value once, and no others.
fn assert_publishes(load: &Load, sides: Sides) {
    let case = format!("{} on {sides:?}", load.folder.spec.family);
    let received = Arc::new(Mutex::new(Vec::new()));
    let log = received.clone();
    let mut workers = sides.start_with(load, move |_, name, values| {
        let bytes = values.numel() * values.kind().elt_size_in_bytes();
        log.lock().unwrap().extend((name == "receive").then_some(bytes as u64));
    });
    let take_buckets = || std::mem::take(&mut *received.lock().unwrap());
    workers.publish(0).unwrap();
    assert!(take_buckets().is_empty(), "{case}");

    workers.update(large_update(load, sequences(1))).unwrap();
    let initial = samplers_weights(workers.as_mut());
    workers.publish(1).unwrap();
    let (buckets, mesh) = (take_buckets(), sides.samplers);
    let trainable =
        (0..mesh.workers()).map(|global| load.parameter_counts(Rank { mesh, global }).1);
    let bytes = trainable.sum::<u64>() * sides.precisions[1].bytes();
    assert_eq!(buckets.iter().sum::<u64>(), bytes, "{case}");
    assert!(buckets.iter().all(|&bytes| bytes <= sides.bucket_bytes), "{case}");
    let links = mesh.workers() * sides.learners.tensor * sides.learners.expert;
    let partly_full = (links * load.trainable_by_bucket(Rank::ALONE).len()) as u64;
    assert!(buckets.len() as u64 <= 2 * bytes / sides.bucket_bytes + partly_full, "{case}");

    let (mut learned, published) = (weights(workers.as_mut()), samplers_weights(workers.as_mut()));
    if sides.precisions[1] == Precision::Bfloat16 {
        learned.values_mut().for_each(|it| *it = it.to_kind(Kind::BFloat16).to_kind(Kind::Float));
    } else {
        assert_samples_as_it_scores(workers.as_mut(), &tokens(random(7), 9), 1, &case);
    }
    assert!(published == learned && published != initial, "{case}");
    workers.publish(2).unwrap();
    assert!(take_buckets().is_empty(), "{case}");
}

#[test]
fn weights_move_between_any_two_meshes() {
    let pairs = [
        (mesh(1, 1), mesh(1, 1)),
        (mesh(2, 1), mesh(3, 2)),
        (mesh(3, 2), mesh(2, 1)),
        (mesh(1, 4), mesh(2, 2)),
        (mesh(2, 2), mesh(1, 4)),
        (mesh(1, 2), mesh(1, 2)),
        (Mesh { shards: 2, ..mesh(4, 1) }, mesh(1, 8)),
        (mesh(1, 8), mesh(1, 2)),
    ];
    for ((learners, samplers), family) in pairs.into_iter().zip(FAMILIES.iter().cycle()) {
        assert_publishes(&actor(&write_model(family)), Sides::new(learners, samplers));
    }
}

#[test]
fn only_what_is_trained_moves_in_buckets_of_any_size_and_the_samplers_dtype() {
    let dense = write_model("llama");
    let experts = write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]));
    let (wider, narrower) =
        (Sides::new(mesh(2, 1), mesh(1, 2)), Sides::new(mesh(1, 4), mesh(1, 2)));
    let divided = Sides::new(Mesh { expert: 2, shards: 4, ..mesh(4, 1) }, mesh(1, 2));
    let (f32, bf16) = (Precision::Float32, Precision::Bfloat16);
    for (load, sides) in [
        (actor(&dense), Sides { bucket_bytes: SMALL_BUCKET, ..wider }),
        (actor(&dense), Sides { precisions: [bf16, bf16], ..wider }),
        (actor(&dense), Sides { precisions: [f32, bf16], bucket_bytes: u64::MAX, ..narrower }),
        (with_lora(actor(&dense)), narrower),
        (actor(&experts), narrower),
        (actor(&experts), divided),
        (with_lora(actor(&experts)), divided),
        (Load { freeze_routers: true, ..actor(&experts) }, wider),
        (with_lora(actor(&experts)), Sides { bucket_bytes: SMALL_BUCKET, ..wider }),
    ] {
        assert_publishes(&load, sides);
    }
}

#[test]
fn a_pictures_features_are_computed_again_if_the_tower_is_trained() {
    let [_, model, _] = write_vision_models();
    let sides = Sides::new(mesh(1, 1), mesh(1, 2));
    assert_publishes(&Load { freeze_tower: true, ..vision_actor(&model) }, sides);
    for freeze_tower in [false, true] {
        let load = Load { freeze_tower, ..vision_actor(&model) };
        let mut workers = sides.start(&load);
        let (role, output) = (Role::RewardModel, Output::Reward);
        workers.load(Box::new(Load { role, output, trained: false, ..load.clone() })).unwrap();
        let mut gallery = Gallery::NEW;
        let prompt = [gallery.add(workers.as_mut(), 0), vec![3, 4]].concat();
        let reward = workers.classify(vec![prompt[..].into()]).unwrap();
        assert_samples_as_it_scores(workers.as_mut(), &prompt, 0, "before");
        // Those of the reward model, the sampler and the learner.
        assert_eq!(workers.take_tower_passes().unwrap(), TowerPasses { forward: 3, backward: 0 });

        let rows = vec![Sequence::new(prompt[..].into(), tokens(random(1), 5))];
        workers.update(large_update(&load, rows)).unwrap();
        workers.publish(1).unwrap();
        workers.take_tower_passes().unwrap();
        assert_samples_as_it_scores(workers.as_mut(), &prompt, 1, "after");
        assert_eq!(workers.take_tower_passes().unwrap().forward, if freeze_tower { 0 } else { 2 });
        // Its tower began as the actor's, and has not followed it.
        assert_eq!(workers.classify(vec![prompt[..].into()]).unwrap(), reward);
    }
}

#[test]
fn samplers_resume_with_the_checkpoints_weights() {
    let (model, sides) = (write_model("qwen3"), Sides::new(mesh(2, 1), mesh(1, 2)));
    for load in [actor(&model), with_lora(actor(&model))] {
        let (mut before, folder) = (start(Mesh::SINGLE, &load), TempDir::new().unwrap());
        before.update(large_update(&load, sequences(1))).unwrap();
        before.save(Role::Actor, folder.path().into()).unwrap();
        let mut workers = sides.start(&Load { resume: Some(folder.path().into()), ..load });
        workers.publish(7).unwrap();
        assert!(samplers_weights(workers.as_mut()) == weights(before.as_mut()));
        assert_samples_as_it_scores(workers.as_mut(), &[1, 2, 3], 7, "resumed");
    }
}

/// It ends only at its limit.
pub fn long_request(id: u64, max_tokens: usize) -> Generate {
    let mut request = request(id, 1);
    (request.params.max_tokens, request.params.stop_tokens) = (max_tokens, Vec::new());
    request
}

#[test]
fn sampling_goes_on_during_an_update_and_across_a_publication() {
    let model = write_model("qwen2");
    let (load, gate) = (actor(&model), Arc::new(Mutex::new(())));
    let (mut closed, learners_gate) = (Some(gate.lock().unwrap()), gate.clone());
    let mut workers = Sides::new(mesh(2, 1), mesh(1, 2)).start_with(&load, move |_, name, _| {
        if name == "reduce_scatter" {
            drop(learners_gate.lock());
        }
    });
    let (short, long) = (long_request(4, 40), long_request(0, 90));
    workers.submit(vec![short.clone(), long.clone()]).unwrap();
    workers.pause().unwrap();

    // The update cannot end before the short response has, which takes several bursts.
    let mut ended = Vec::new();
    let update = Request::Update { update: large_update(&load, sequences(1)) };
    let mut sample = |samplers: Option<&mut dyn Worker>| {
        if ended.is_empty() {
            ended = samplers.unwrap().advance().unwrap();
        } else {
            closed = None;
        }
    };
    workers.call_while(update, &mut sample).unwrap();
    workers.publish(1).unwrap();
    let spanning = drain(workers.as_mut()).0.remove(0);

    let mut initial = start(Mesh::SINGLE, &load);
    assert!(errors(initial.as_mut(), &short, &ended[0]).iter().all(|&error| error < 1e-4));
    let by_version = [initial, workers].map(|mut it| errors(it.as_mut(), &long, &spanning));
    let versions = &spanning.weight_versions;
    assert!(versions.is_sorted() && (versions[0], versions[89]) == (0, 1), "{versions:?}");
    assert!(versions.iter().enumerate().all(|(at, &it)| by_version[it as usize][at] < 1e-4));
}

#[test]
fn the_learners_still_save_after_a_samplers_error() {
    let model = write_model("qwen2");
    let load = actor(&model);
    // Weights that are not finite end a burst. Running out of memory also ends a split replica.
    for (samplers, cause) in [(mesh(2, 1), "not finite"), (mesh(1, 2), "out of memory")] {
        let mut workers = Sides::new(mesh(1, 1), samplers).start_with(&load, |_, name, _| {
            if name == "all_reduce" {
                resume_unwind(Box::new("CUDA out of memory"));
            }
        });
        let mut ruinous = update(&load, sequences(1));
        ruinous.optimiser.learning_rate = 1e300;
        workers.update(ruinous.clone()).unwrap();
        workers.publish(1).unwrap();
        // The error reaches the driver in the middle of other work.
        workers.submit(vec![request(0, 1)]).unwrap();
        workers.update(ruinous).unwrap();
        let error = workers.publish(2).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        state(workers.as_mut(), Role::Actor);
    }
}

#[test]
fn an_error_within_a_transfer_is_a_loss_to_both_sides() {
    let model = write_model("qwen2");
    let load = actor(&model);
    for failing in [0, 1] {
        let sides = Sides::new(mesh(1, 1), mesh(1, 1));
        let mut workers = sides.start_with(&load, move |rank, _, _| {
            if rank == failing {
                resume_unwind(Box::new("CUDA error"));
            }
        });
        workers.update(update(&load, sequences(1))).unwrap();
        let error = workers.publish(1).unwrap_err().to_string();
        assert!(error.contains("CUDA error"), "{error}");
        assert_eq!(workers.advance().unwrap_err().to_string(), error);
        assert_eq!(workers.update(update(&load, sequences(1))).unwrap_err().to_string(), error);
    }
}
