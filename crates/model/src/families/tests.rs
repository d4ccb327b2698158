//! Multimodal configs in the shapes that their makers released.

use std::path::Path;

use ferl_protocol::{MropeSpec, VisualSpec};
use serde_json::{Value, json};

use super::*;

fn merged(mut config: Value, more: Value) -> Value {
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config
}

fn text(more: Value) -> Value {
    let sizes = json!({
        "vocab_size": 10, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1,
    });
    merged(sizes, more)
}

fn spec(config: Value) -> Result<ModelSpec> {
    let fields = Fields { path: Path::new("config.json"), object: config.as_object().unwrap() };
    Families::NATIVE.build(fields).map(|(spec, _)| spec)
}

fn refusal(config: Value) -> String {
    spec(config).unwrap_err().to_string()
}

#[test]
fn flat_and_nested_configs_of_qwen2_5_vl_mean_the_same() {
    let outer = json!({
        "model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "image_token_id": 9, "vision_config": {"tokens_per_second": 2},
        "transformers_version": "99.0",
    });
    let old = json!({"type": "mrope", "mrope_section": [2, 3, 3]});
    let flat = text(json!({"rope_scaling": old, "rope_theta": 1e6, "tie_word_embeddings": true}));
    let new = json!({"rope_type": "default", "mrope_section": [2, 3, 3]});
    let nested = text(json!({"rope_parameters": new, "tie_word_embeddings": true}));
    let nested = merged(outer.clone(), json!({"text_config": nested}));

    let flat = spec(merged(outer, flat)).unwrap();
    assert_eq!(flat, spec(nested.clone()).unwrap());
    let mrope = Some(MropeSpec { tokens_per_second: Some(2.0) });
    assert_eq!(flat.visual, Some(VisualSpec { levels: 1, mrope }));
    assert!(flat.tied_embeddings);
    assert_eq!(
        Vec::from_iter(flat.spellings(flat.embedding())),
        ["model.language_model.embed_tokens.weight", "model.embed_tokens.weight"]
    );
    assert!(refusal(merged(nested, json!({"two_way_images": true}))).contains("two_way_images"));
}

#[test]
fn sections_must_cover_a_head_unless_they_are_interleaved() {
    let config = |model_type| json!({"model_type": model_type, "text_config": text(json!({}))});
    assert!(refusal(config("qwen2_vl")).contains("[16, 24, 24], but a head has 8 frequencies"));
    assert_eq!(spec(config("qwen3_vl")).unwrap().visual.unwrap().levels, 4);
}

#[test]
fn smolvlm_takes_any_native_text_family_but_not_its_head() {
    let config = |text| json!({"model_type": "idefics3", "text_config": text});
    let sparse = json!({"architectures": ["VLlama3ForCausalLM"], "vocab_size": 10, "head_dim": 64});
    let llama = spec(config(sparse)).unwrap();
    assert_eq!(llama.attentions().next().unwrap().query_heads, 32);
    assert_eq!(llama.embedding(), "model.text_model.embed_tokens.weight");
    assert_eq!(llama.visual, Some(VisualSpec { levels: 1, mrope: None }));

    let granite = text(json!({
        "model_type": "granitemoe", "num_local_experts": 2, "num_experts_per_tok": 1,
        "logits_scaling": 4,
    }));
    let granite = spec(config(granite)).unwrap();
    assert_eq!((granite.routers().count(), granite.head.scale), (2, 1.0));
    assert!(refusal(config(text(json!({"model_type": "gemma"})))).contains("`gemma`"));
}
