//! A tensor split with more workers than key heads.

use super::families::{hybrid, text_config, write_random_model};
use super::learning::assert_learns_alike;
use super::sampling::assert_samples_alike;
use super::*;

/// Two KV heads with biases and norms, and a hybrid with one KV head and two key heads.
fn write_models() -> [TempDir; 2] {
    let dense = json!({"model_type": "qwen3", "num_key_value_heads": 2, "attention_bias": true});
    let mut hybrid = hybrid("qwen3_next", ["linear_attention", "full_attention"]);
    (hybrid["num_key_value_heads"], hybrid["linear_num_key_heads"]) = (json!(1), json!(2));
    [dense, hybrid].each_ref().map(write_random_model)
}

#[test]
fn repeated_heads_give_the_update_of_one_worker() {
    let every_kind = Mesh { context: 2, expert: 2, shards: 2, ..mesh(1, 4) };
    for model in write_models() {
        // The replicas' shards of the optimiser's state end inside the keys' rows.
        assert_learns_alike(&actor(&model), Precision::Float32, &[mesh(3, 4), every_kind], 1e-5);
        assert_learns_alike(&with_lora(actor(&model)), Precision::Float32, &[mesh(1, 4)], 1e-5);
    }
}

#[test]
fn repeated_heads_sample_the_tokens_of_one_worker() {
    write_models().iter().for_each(|model| assert_samples_alike(model, &[mesh(1, 4)]));
}

#[test]
fn a_split_has_whole_heads_or_is_refused() {
    let allowed = |heads: usize, kv_heads: usize| {
        let fields = json!({
            "model_type": "qwen3_moe", "num_attention_heads": heads, "num_key_value_heads": kv_heads,
            "head_dim": 2, "vocab_size": 4096, "moe_intermediate_size": 1536, "num_experts": 128,
            "num_experts_per_tok": 8,
        });
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("config.json"), text_config(&fields).to_string())
            .unwrap();
        let spec = actor(&folder).folder.spec;
        Vec::from_iter((1..=32).filter(|&tensor| spec.check_mesh(mesh(1, tensor)).is_ok()))
    };
    assert_eq!(allowed(64, 4), [1, 2, 4, 8, 16, 32]);
    assert_eq!(allowed(24, 4), [1, 2, 4, 8, 12, 24]);
}
