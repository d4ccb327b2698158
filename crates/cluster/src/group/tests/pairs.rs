//! Each kind of parallelism and each pair of kinds, for each kind of model and of training.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use ferl_base::Result;
use ferl_protocol::{Axis, Group};
use ferl_worker::{Collectives, Parts, Peers, Pending};

use super::families::{hybrid, text_config, write_model_for, write_random_model};
use super::learning::{assert_same_numbers, score};
use super::sampling::drain;
use super::separate::long_request;
use super::threads::{Network, spawn_with};
use super::toy_tower::vision_actor;
use super::vision::shared_rows;
use super::*;

/// The models have two KV heads, so a tensor split of 4 is a kind of its own.
const MESHES: [Mesh; 17] = [
    Mesh { context: 3, ..mesh(1, 1) },
    Mesh { expert: 3, ..mesh(3, 1) },
    Mesh { shards: 3, ..mesh(3, 1) },
    mesh(1, 4),
    // With further replicas.
    Mesh { context: 2, ..mesh(2, 1) },
    Mesh { expert: 2, ..mesh(4, 1) },
    Mesh { shards: 2, ..mesh(4, 1) },
    mesh(2, 4),
    // With a tensor split.
    Mesh { context: 2, ..mesh(1, 2) },
    Mesh { expert: 2, ..mesh(2, 2) },
    Mesh { shards: 2, ..mesh(2, 2) },
    Mesh { context: 2, ..mesh(1, 4) },
    Mesh { expert: 2, ..mesh(2, 4) },
    Mesh { shards: 2, ..mesh(2, 4) },
    // With each other.
    Mesh { context: 3, expert: 3, ..mesh(1, 1) },
    Mesh { context: 3, shards: 3, ..mesh(1, 1) },
    Mesh { expert: 2, shards: 4, ..mesh(4, 1) },
];

/// The collective that each axis adds to a forward pass.
const SIGNATURES: [(Axis, &str); 4] = [
    (Axis::Tensor, "all_reduce"),
    (Axis::Context, "all_to_all"),
    (Axis::Expert, "all_to_all"),
    (Axis::Shard, "all_gather"),
];

type Seen = Arc<Mutex<BTreeSet<(&'static str, Group)>>>;

/// Notes which collectives run in which groups.
struct Watched(Network, Seen);

impl Watched {
    fn note(&self, name: &'static str, group: Group) -> &Network {
        self.1.lock().unwrap().insert((name, group));
        &self.0
    }
}

impl Collectives for Watched {
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        self.note("all_reduce", group).all_reduce(group, values)
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        self.note("all_gather", group).all_gather(group, all, own)
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        self.0.reduce_scatter(group, own, all)
    }

    fn all_to_all(&self, group: Group, received: Parts, sent: Parts) -> Result<Pending> {
        self.note("all_to_all", group).all_to_all(group, received, sent)
    }

    fn transfer(&self, peers: &Peers, values: &Tensor) -> Result<Pending> {
        self.0.transfer(peers, values)
    }
}

/// The workers sample in another mesh than `learners`, and are seen to score in that one.
fn start_watched(learners: Mesh, load: &Load) -> Box<dyn Worker> {
    let side = Side::Alternating { samplers: mesh(learners.workers(), 1), bucket_bytes: 1 << 20 };
    let seen = Seen::default();
    let notes = seen.clone();
    let mut workers: Box<dyn Worker> = Box::new(spawn_with(
        &WorkerSpec { side, ..spec(learners, Precision::Float32) },
        move |_, network| Box::new(Watched(network, notes.clone())),
    ));
    workers.load(Box::new(load.clone())).unwrap();
    seen.lock().unwrap().clear();
    let sequences = sequences(1)[..1].to_vec();
    workers.score(ferl_protocol::Score { role: load.role, sequences, temperature: 1.0 }).unwrap();
    for (axis, name) in SIGNATURES.into_iter().filter(|&(axis, _)| learners.size(axis) > 1) {
        let has_run = seen.lock().unwrap().contains(&(name, learners.group(axis)));
        assert!(has_run, "no {name} along {axis:?} in {learners:?}");
    }
    workers
}

/// The scores, the first moments after some updates, and the tokens that an actor then samples.
fn run(worker: &mut dyn Worker, load: &Load, sees: bool) -> (Vec<f32>, Tensors, Vec<u32>) {
    let scores = score(worker, load.role);
    let rows = if sees { shared_rows(worker) } else { sequences(1) };
    // Two tokens leave a replica and a third context worker without rows, and an expert unchosen.
    let short = vec![Sequence::new(tokens(random(1), 2), tokens(random(2), 1))];
    // A new adapter's A has no gradient in the first update, and one token's may nearly cancel.
    let warm_up = load.lora.is_some().then(|| sequences(2));
    for rows in warm_up.into_iter().chain([rows, short]) {
        worker.update(update(load, rows)).unwrap();
    }
    let mut sampled = Vec::new();
    if load.role == Role::Actor {
        worker.publish(1).unwrap();
        worker.submit(vec![long_request(0, 4)]).unwrap();
        sampled = drain(worker).0.remove(0).tokens;
    }
    (scores, state(worker, load.role).1, sampled)
}

fn assert_every_mesh_agrees(actor: Load, sees: bool) {
    let spec = actor.folder.spec.clone();
    let mut critic = Load { role: Role::Critic, output: Output::Value, ..actor.clone() };
    critic.limits.recompute = Some(true);
    let has_experts = spec.routers().next().is_some();
    for (training, load) in
        [("LoRA", with_lora(actor.clone())), ("actor", actor), ("critic", critic)]
    {
        let expected = run(start(Mesh::SINGLE, &load).as_mut(), &load, sees);
        for mesh in MESHES.into_iter().filter(|mesh| has_experts || mesh.expert == 1) {
            let case = format!("{} {training} {mesh:?}", spec.family);
            assert_eq!(spec.check_mesh(mesh), Ok(()), "{case}");
            let (scores, moments, sampled) = run(start_watched(mesh, &load).as_mut(), &load, sees);
            assert_close(&moments, &expected.1, 1e-5, &case);
            assert_same_numbers(&scores, &expected.0);
            assert_eq!(sampled, expected.2, "{case}");
        }
    }
}

fn mixture() -> serde_json::Value {
    json!({
        "num_key_value_heads": 2, "num_experts": 7, "num_experts_per_tok": 2,
        "moe_intermediate_size": 13,
    })
}

#[test]
fn a_dense_model() {
    let fields =
        json!({"model_type": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": true});
    assert_every_mesh_agrees(actor(&write_random_model(&fields)), false);
}

#[test]
fn a_mixture() {
    let mut fields = mixture();
    fields["model_type"] = "qwen3_moe".into();
    assert_every_mesh_agrees(actor(&write_random_model(&fields)), false);
}

#[test]
fn a_hybrid() {
    let mut fields = hybrid("qwen3_next", ["linear_attention", "full_attention"]);
    (fields["num_key_value_heads"], fields["linear_num_key_heads"]) = (2.into(), 2.into());
    assert_every_mesh_agrees(actor(&write_random_model(&fields)), false);
}

#[test]
fn a_vision_model() {
    let mut text = text_config(&mixture());
    text["head_dim"] = 6.into();
    text["rope_scaling"] = json!({"rope_type": "default", "mrope_section": [1, 1, 1]});
    let vision = json!({"deepstack_visual_indexes": [0]});
    let config =
        json!({"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": vision});
    assert_every_mesh_agrees(vision_actor(&write_model_for(&config, vision_actor)), true);
}
