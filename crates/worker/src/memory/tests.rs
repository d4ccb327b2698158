use ferl_base::{Bytes, Purpose, Stream};
use ferl_model::Families;
use ferl_protocol::{Offload, Output, PassLimits, Role};
use serde_json::json;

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
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Load {
        role: Role::Actor,
        folder: Families::NATIVE.open(folder.path(), &Default::default()).unwrap(),
        base_model: size.into(),
        output: Output::Tokens,
        padding_ids: Vec::new(),
        lora: None,
        adapter: None,
        random: Stream::new(0, Purpose::Initialisation),
        trained: true,
        freeze_routers: false,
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
    let mesh = Mesh { data: 1, tensor: 1 };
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
        let (actor, mesh) = (actor(size), Mesh { data, tensor });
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
    let footprint = Footprint {
        precision: Precision::Bfloat16,
        mesh: Mesh { data: 8, tensor: 1 },
        is_gpu: true,
    };
    let sizes = footprint.sizes(&actor);
    assert_eq!(sizes.resident(), weights * (2 + 16 / 8));
    assert_eq!(
        [sizes.masters, sizes.gradients, sizes.moments],
        [weights / 2, weights / 2, weights]
    );
    assert_eq!(footprint.sizes(&Load { trained: false, ..actor }).resident(), weights * 2);
}
