//! The families beyond `FAMILIES`, on layouts of workers. Their weights follow from their specs.

use serde_json::Value;

use super::learning::assert_learns_alike;
use super::sampling::assert_samples_alike;
use super::*;

/// Each model's own fields. Neither the experts nor their widths divide among workers.
fn configs() -> Vec<Value> {
    vec![
        json!({
            "model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1],
            "num_experts": 7, "num_experts_per_tok": 2, "moe_intermediate_size": 13,
        }),
        json!({
            "model_type": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 3,
            "attention_multiplier": 0.3, "residual_multiplier": 0.5, "embedding_multiplier": 3,
            "logits_scaling": 2, "tie_word_embeddings": true,
        }),
        hybrid("qwen3_5_text", ["linear_attention", "full_attention"]),
        hybrid("qwen3_next", ["full_attention", "linear_attention"]),
    ]
}

/// The large epsilon keeps a head whose output nearly cancels from magnifying its rounding errors.
pub fn hybrid(model_type: &str, layer_types: [&str; 2]) -> Value {
    json!({
        "model_type": model_type, "layer_types": layer_types, "partial_rotary_factor": 0.5,
        "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 5,
        "linear_value_head_dim": 7, "rms_norm_eps": 0.01, "num_experts": 5, "num_experts_per_tok": 2,
        "moe_intermediate_size": 13, "shared_expert_intermediate_size": 11,
    })
}

pub fn text_config(fields: &Value) -> Value {
    let mut config = json!({
        "vocab_size": VOCABULARY, "hidden_size": 24, "intermediate_size": 45, "num_hidden_layers": 2,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4, "rope_theta": 10.0,
    });
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    config
}

pub fn write_random_model(fields: &Value) -> TempDir {
    write_model_for(&text_config(fields), actor)
}

/// A model with the tensors that `load` finds in its config.
pub fn write_model_for(config: &Value, load: fn(&TempDir) -> Load) -> TempDir {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut shapes = BTreeMap::from([("score.weight".to_owned(), vec![1, 24])]);
    let modules = load(&folder).folder.spec.modules_with_head(Output::Tokens);
    for param in modules.iter().flatten().flat_map(|module| module.params(None)) {
        for stored in param.parts.iter().map(|part| &part.forms[0]) {
            let shape = param.experts.iter().chain([&stored.rows]).chain(&param.columns);
            shapes.insert(stored.name.clone(), shape.map(|&len| len as i64).collect());
        }
    }
    write_weights(&folder, shapes);
    folder
}

#[test]
fn every_layout_gives_the_update_of_one_worker() {
    for fields in configs() {
        let model = write_random_model(&fields);
        assert_learns_alike(&actor(&model), Precision::Float32, &LAYOUTS, 1e-5);
    }
}

#[test]
fn adapters_and_critics_that_recompute_learn_alike() {
    for fields in configs() {
        let model = write_random_model(&fields);
        let mut critic = Load { role: Role::Critic, output: Output::Value, ..actor(&model) };
        critic.limits.recompute = Some(true);
        for load in [with_lora(actor(&model)), critic] {
            assert_learns_alike(&load, Precision::Float32, &[mesh(2, 2)], 1e-5);
        }
    }
}

#[test]
fn split_workers_sample_the_tokens_of_one_worker() {
    for fields in configs() {
        assert_samples_alike(&write_random_model(&fields), &[mesh(2, 2)]);
    }
}

#[test]
fn a_hybrids_sequences_have_the_same_gradient_packed_and_alone() {
    let model = write_random_model(&hybrid("qwen3_5_text", ["linear_attention", "full_attention"]));
    let moments = [1000, 1].map(|preferred_tokens| {
        let limits = PassLimits { preferred_tokens, ..PassLimits::NONE };
        let load = Load { limits, ..actor(&model) };
        let sequences = [1, 3, 70]
            .map(|len| Sequence::new(tokens(random(len), len as usize), tokens(random(0), 1)));
        let mut worker = start(Mesh::SINGLE, &load);
        worker.update(update(&load, sequences.into())).unwrap();
        state(worker.as_mut(), load.role).1
    });
    assert_close(&moments[0], &moments[1], 1e-5, "packed");
}
