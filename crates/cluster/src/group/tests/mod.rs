//! Groups of real workers against a single worker, which the Python tests hold to transformers.

#![allow(clippy::disallowed_methods)]

mod checkpoints;
mod context;
mod experts;
mod families;
mod gathering;
mod layouts;
mod learning;
mod memory;
mod numbered_checkpoints;
mod pairs;
mod partial;
mod repeated_heads;
mod routes;
mod sampling;
mod separate;
mod sharded;
mod threads;
mod toy_backbone;
mod toy_tower;
mod traffic;
mod vision;

use std::collections::BTreeMap;
use std::path::Path;

use ferl_base::{Purpose, Stream};
use ferl_model::{Families, LoraTargets};
use ferl_protocol::{
    Device, Load, Loss, Mesh, Objective, Offload, Optimiser, Output, PassLimits, Precision, Rank,
    Role, SamplerLimits, Sequence, Side, TokenData, TowerCaches, Update, Worker, WorkerSpec,
};
use ferl_worker::LocalWorker;
use serde_json::json;
use tch::Tensor;
use tempfile::TempDir;

const FAMILIES: [&str; 3] = ["llama", "qwen2", "qwen3"];
/// Neither this nor the feed-forward width divides among workers.
const VOCABULARY: usize = 37;

const fn mesh(data: usize, tensor: usize) -> Mesh {
    Mesh::new(data, tensor)
}

const LAYOUTS: [Mesh; 5] = [mesh(2, 1), mesh(3, 1), mesh(1, 2), mesh(2, 2), mesh(1, 4)];

fn random(key: u64) -> Stream {
    Stream::new(key, Purpose::Initialisation)
}

/// Values within 1 of zero.
fn noise(stream: Stream, len: usize) -> Vec<f32> {
    (0..len as u64).map(|i| 2.0 * stream.uniform(i) as f32 - 1.0).collect()
}

fn tokens(stream: Stream, len: usize) -> std::sync::Arc<[u32]> {
    (0..len as u64).map(|i| stream.below(i, VOCABULARY) as u32).collect()
}

/// Llama has every bias, Qwen2 a tied embedding, and Qwen3 norms of its queries and keys.
fn write_model(family: &str) -> TempDir {
    let (hidden, feed_forward, width, vocabulary) = (24, 45, 4, VOCABULARY as i64);
    let config = json!({
        "model_type": family, "vocab_size": vocabulary, "hidden_size": hidden,
        "intermediate_size": feed_forward, "num_hidden_layers": 2, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": width, "rope_theta": 10.0,
        "tie_word_embeddings": family == "qwen2", "attention_bias": family == "llama", "mlp_bias": true,
    });
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![vocabulary, hidden]),
        ("model.norm.weight".into(), vec![hidden]),
        ("score.weight".into(), vec![1, hidden]),
    ];
    shapes.extend((family != "qwen2").then(|| ("lm_head.weight".into(), vec![vocabulary, hidden])));
    for layer in 0..2 {
        let mut add =
            |name: String, shape| shapes.push((format!("model.layers.{layer}.{name}"), shape));
        for (name, rows, columns) in [
            ("self_attn.q_proj", 8 * width, hidden),
            ("self_attn.k_proj", 4 * width, hidden),
            ("self_attn.v_proj", 4 * width, hidden),
            ("self_attn.o_proj", hidden, 8 * width),
            ("mlp.gate_proj", feed_forward, hidden),
            ("mlp.up_proj", feed_forward, hidden),
            ("mlp.down_proj", hidden, feed_forward),
        ] {
            add(format!("{name}.weight"), vec![rows, columns]);
            add(format!("{name}.bias"), vec![rows]);
        }
        add("input_layernorm.weight".into(), vec![hidden]);
        add("post_attention_layernorm.weight".into(), vec![hidden]);
        add("self_attn.q_norm.weight".into(), vec![width]);
        add("self_attn.k_norm.weight".into(), vec![width]);
    }
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    write_weights(&folder, shapes);
    folder
}

fn write_weights(folder: &TempDir, shapes: impl IntoIterator<Item = (String, Vec<i64>)>) {
    let shapes = Vec::from_iter(shapes);
    // A hybrid's norms add 1 to their weights, but for that of a delta net.
    let is_hybrid = shapes.iter().any(|(name, _)| name.contains("linear_attn"));
    let norm = if is_hybrid { "linear_attn.norm" } else { "norm" };
    let tensors = shapes.into_iter().zip(0..).map(|((name, shape), key)| {
        let values = noise(random(key), shape.iter().product::<i64>() as usize);
        let centre = if name.contains(norm) { 1.0 } else { 0.0 };
        (name, Tensor::from_slice(&values).view(&shape[..]) * 0.4 + centre)
    });
    Tensor::write_safetensors(&Vec::from_iter(tensors), folder.path().join("model.safetensors"))
        .unwrap();
}

fn actor(model: &TempDir) -> Load {
    Load {
        role: Role::Actor,
        folder: Families::NATIVE.open(model.path(), &Default::default()).unwrap(),
        base_model: "tiny".into(),
        output: Output::Tokens,
        padding_ids: Vec::new(),
        lora: None,
        adapter: None,
        random: random(1),
        file_bytes: ferl_protocol::FILE_BYTES,
        trained: true,
        freeze_routers: false,
        freeze_tower: false,
        shares_with: None,
        resume: None,
        offload: Offload::NONE,
        // Small enough that replicas have several packs, and not the same number.
        limits: PassLimits { preferred_tokens: 30, max_tokens: 60, ..PassLimits::NONE },
    }
}

fn with_lora(load: Load) -> Load {
    let lora = LoraTargets::default().resolve(3, 6.0, &load.folder.spec).unwrap();
    Load { lora: Some(lora), ..load }
}

fn spec(mesh: Mesh, precision: Precision) -> WorkerSpec {
    WorkerSpec {
        predicted: None,
        tower_caches: TowerCaches { features: 1 << 20, tapes: 1 << 20 },
        rank: Rank { mesh, global: 0 },
        side: Side::Both,
        device: Device::Cpu,
        precision,
        threads: 1,
        sampler: SamplerLimits {
            max_sequences: 5,
            max_prefill_tokens: 16,
            kv_blocks: 40,
            resident_sequences: 8,
        },
    }
}

fn start_in(precision: Precision, mesh: Mesh, load: &Load) -> Box<dyn Worker> {
    start_as(&spec(mesh, precision), load)
}

fn start_as(spec: &WorkerSpec, load: &Load) -> Box<dyn Worker> {
    let mut worker: Box<dyn Worker> = match spec.rank.mesh {
        Mesh::SINGLE => Box::new(LocalWorker::new(spec)),
        _ => Box::new(threads::spawn(spec)),
    };
    worker.load(Box::new(load.clone())).unwrap();
    worker
}

fn start(mesh: Mesh, load: &Load) -> Box<dyn Worker> {
    start_in(Precision::Float32, mesh, load)
}

/// Groups of uneven sizes and lengths.
fn sequences(seed: u64) -> Vec<Sequence> {
    let groups =
        [(9, &[1, 2, 8, 32][..]), (3, &[5]), (14, &[7, 7, 2]), (2, &[20, 1]), (6, &[3, 4])];
    let rows = groups.into_iter().zip(0..).flat_map(|((prompt, responses), group)| {
        let stream = random(seed).child(group);
        let response = move |len: usize| tokens(stream.child(len as u64), len);
        responses.iter().map(move |&len| Sequence::new(tokens(stream, prompt), response(len)))
    });
    rows.collect()
}

/// A loss with a random slope in each token's output and entropy, and no clipping.
fn update(load: &Load, sequences: Vec<Sequence>) -> Box<Update> {
    let has_entropy = load.output == Output::Tokens;
    let rows = sequences.into_iter().zip(0..).map(|(sequence, row)| {
        let length = sequence.scored().count();
        let slopes = |key| noise(random(row).child(key), length);
        let tokens = TokenData {
            mask: vec![true; length],
            log_prob_gradients: slopes(0),
            entropy_gradients: if has_entropy { slopes(1) } else { Vec::new() },
            ..TokenData::default()
        };
        (sequence, tokens)
    });
    Box::new(Update {
        role: load.role,
        rows: rows.collect(),
        objective: Objective { loss: Loss::Fixed { has_entropy }, aggregation: Default::default() },
        balance_coefficient: 0.0,
        temperature: 0.7,
        is_last: false,
        optimiser: Optimiser {
            learning_rate: 1e-3,
            betas: (0.9, 0.99),
            weight_decay: 0.1,
            max_gradient_norm: 1e9,
        },
    })
}

type Tensors = BTreeMap<String, Tensor>;

fn read(file: &Path) -> Tensors {
    Tensor::read_safetensors(file).unwrap().into_iter().collect()
}

/// The weights, and the first moments, which are linear in the gradients.
fn state(worker: &mut dyn Worker, role: Role) -> (Tensors, Tensors) {
    let folder = TempDir::new().unwrap();
    let saved = worker.save(role, folder.path().into()).unwrap();
    let weights = saved.digests.keys().find(|file| file.starts_with(&saved.weights)).unwrap();
    let mut moments = read(&folder.path().join("optimizer.safetensors"));
    moments.retain(|name, _| name.ends_with(".exp_avg"));
    (read(weights), moments)
}

/// Tensor by tensor, so that a small one cannot hide behind the large.
#[track_caller]
fn assert_close(actual: &Tensors, expected: &Tensors, tolerance: f64, case: &str) {
    assert!(actual.keys().eq(expected.keys()), "{case}");
    for (name, expected) in expected {
        let [error, size] =
            [&(&actual[name] - expected), expected].map(|x| x.norm().double_value(&[]));
        assert!(error <= tolerance * size, "{case}: {name} is off by {error} of {size}");
    }
}
