use ferl_base::{Bytes, Purpose, Stream};
use ferl_model::Families;
use ferl_protocol::{Offload, Output, PassLimits, Role};
use serde_json::{Value, json};

use super::*;

/// With the published sizes of Qwen2.5.
fn actor(size: &str) -> Load {
    let (hidden, feed_forward, layers, heads, key_value_heads, vocabulary) = match size {
        "0.5B" => (896, 4864, 24, 14, 2, 151_936),
        "7B" => (3584, 18_944, 28, 28, 4, 152_064),
        _ => (5120, 27_648, 64, 40, 8, 152_064),
    };
    let config = json!({
        "model_type": "qwen2", "vocab_size": vocabulary, "hidden_size": hidden,
        "intermediate_size": feed_forward, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads, "tie_word_embeddings": size == "0.5B",
    });
    load(size, &config)
}

fn load(name: &str, config: &Value) -> Load {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Load {
        role: Role::Actor,
        folder: Families::NATIVE.open(folder.path(), &Default::default()).unwrap(),
        base_model: name.into(),
        output: Output::Tokens,
        padding_ids: Vec::new(),
        lora: None,
        adapter: None,
        random: Stream::new(0, Purpose::Initialisation),
        file_bytes: ferl_protocol::FILE_BYTES,
        trained: true,
        freeze_routers: false,
        freeze_tower: false,
        shares_with: None,
        resume: None,
        offload: Offload::NONE,
        limits: PassLimits::NONE,
    }
}

fn limits(kv_blocks: usize, resident_sequences: usize) -> SamplerLimits {
    SamplerLimits { max_sequences: 8, max_prefill_tokens: 64, kv_blocks, resident_sequences }
}

#[test]
fn the_weights_take_four_bytes_for_each_published_parameter() {
    let mesh = Mesh::new(1, 1);
    let footprint = Footprint { precision: Precision::Float32, mesh, is_gpu: false };
    assert_eq!(footprint.sizes(&actor("0.5B")).weights, 4 * 494_032_768);
}

#[test]
fn the_manuals_table_is_what_the_plan_calculates() {
    let manual = include_str!("../../../../docs/parallelism.md");
    let meshes = [
        ("0.5B", 1, 1),
        ("0.5B", 8, 1),
        ("7B", 4, 1),
        ("7B", 8, 1),
        ("7B", 4, 2),
        ("7B", 2, 4),
        ("32B", 2, 8),
        ("32B", 8, 4),
        ("32B", 4, 8),
    ];
    let rows = meshes.map(|(size, data, tensor)| {
        let (actor, mesh) = (actor(size), Mesh::new(data, tensor));
        let footprint = Footprint { precision: Precision::Bfloat16, mesh, is_gpu: true };
        let spec = &actor.folder.spec;
        let sizes = [
            footprint.sizes(&actor).resident(),
            footprint.sizes(&Load { trained: false, ..actor.clone() }).resident(),
            footprint.sizes(&actor).in_transit,
            footprint.training_per_token(spec, true) * 16_384,
            footprint.cache(spec).bytes(limits(kv_blocks(100_000), 1)),
        ];
        let sizes =
            sizes.map(|bytes| if bytes == 0 { "none".into() } else { Bytes(bytes).to_string() });
        format!("| {size} | {} | {data} x {tensor} | {} |\n", mesh.workers(), sizes.join(" | "))
    });
    assert!(manual.contains(&rows.concat()), "the table should be:\n{}", rows.concat());
}

#[test]
fn a_trained_weight_takes_two_bytes_and_its_share_of_sixteen() {
    let actor = actor("7B");
    let weights = 7_615_616_512;
    let footprint =
        Footprint { precision: Precision::Bfloat16, mesh: Mesh::new(8, 1), is_gpu: true };
    let sizes = footprint.sizes(&actor);
    assert_eq!(sizes.resident(), weights * (2 + 16 / 8));
    assert_eq!(
        [sizes.masters, sizes.gradients, sizes.moments],
        [weights / 2, weights / 2, weights]
    );
    assert_eq!(footprint.sizes(&Load { trained: false, ..actor }).resident(), weights * 2);
}

const ONE_GPU: Footprint =
    Footprint { precision: Precision::Bfloat16, mesh: Mesh::SINGLE, is_gpu: true };

#[test]
fn a_token_computes_with_its_own_experts_alone() {
    // Qwen3-30B-A3B, which is published as 30.5 billion parameters with 3.3 billion active.
    let config = json!({
        "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "head_dim": 128,
        "intermediate_size": 6144, "num_hidden_layers": 48, "num_attention_heads": 32,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    });
    let sizes = ONE_GPU.sizes(&load("experts", &config));
    let tenths_of_billions = |twice: u64| twice / 2 / 100_000_000;
    assert_eq!([sizes.weights, sizes.flops_per_token].map(tenths_of_billions), [305, 33]);
    assert_eq!(sizes.read_per_pass(1.0), sizes.flops_per_token as f64);
    assert_eq!(sizes.read_per_pass(1e4), sizes.weights as f64);
}

/// 8 layers of attention, and 24 with transformers' default sizes for the gated delta rule.
fn hybrid() -> CacheSizes {
    let config = json!({
        "model_type": "qwen3_5_text", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
    });
    ONE_GPU.cache(&load("hybrid", &config).folder.spec)
}

#[test]
fn a_state_takes_the_same_at_any_length() {
    let (cache, token, state) =
        (hybrid(), 8 * 2 * 4 * 256 * 2, 24 * (32 * 128 * 128 + 3 * 8192) * 4);
    assert_eq!(cache.bytes(limits(10, 3)), 320 * token + 3 * state);
    assert_eq!(cache.traffic(100.0), (100 * token + 2 * state) as f64);
    assert_eq!(cache.flops(100.0), f64::from(100 * 8 * 4 * 16 * 256 + 24 * 6 * 32 * 128 * 128));
}

#[test]
fn a_window_bounds_memory_and_work() {
    let config = json!({
        "model_type": "mistral", "vocab_size": 8, "hidden_size": 256, "intermediate_size": 8,
        "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 128,
    });
    let (cache, block) =
        (ONE_GPU.cache(&load("windows", &config).folder.spec), 3 * 2 * 128 * 2 * 32);
    // Six blocks for each sequence, and two for the prompt tokens of a pass.
    assert_eq!(cache.bytes(limits(10_000, 5)), (5 * 6 + 2) * block);
    assert_eq!(cache.bytes(limits(9, 5)), 9 * block);
    assert_eq!([cache.traffic(1e4), cache.flops(1e4)], [4.0 * block as f64, cache.flops(128.0)]);
}

#[test]
fn pools_that_do_not_fit_shrink_together_and_fill_the_memory() {
    let (cache, wanted) = (hybrid(), limits(1_000_000, 1000));
    let sizes = |limits: SamplerLimits| (limits.kv_blocks, limits.resident_sequences);
    assert_eq!(sizes(cache.fit(wanted, 1001, u64::MAX)), sizes(wanted));
    assert_eq!(sizes(cache.fit(wanted, 1001, 0)), (1001, 2));
    for bytes in [2 << 30, 50 << 30, 900 << 30] {
        let fitted = cache.fit(wanted, 1001, bytes);
        let states = cache.bytes(limits(0, fitted.resident_sequences));
        assert!((bytes - bytes / 100..=bytes).contains(&cache.bytes(fitted)));
        assert!(fitted.resident_sequences == 1000 || states > bytes / 7);
    }
}
