//! Qwen3-VL, dense or with experts: Qwen3 with interleaved M-RoPE and DeepStack, and no windows.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;
use serde_json::json;

use super::{Family, qwen3, qwen3_moe};
use crate::backbone::Backbone;
use crate::layers::StoredExperts;
use crate::multimodal::{NESTED, TextConfig, vision_field};
use crate::rope::Mrope;

pub const DENSE: Family =
    Family { name: "Qwen3VL", model_type: "qwen3_vl", fields: &["attention_bias"], build: dense };

pub const MOE: Family = Family {
    name: "Qwen3VLMoe",
    model_type: "qwen3_vl_moe",
    fields: &["attention_bias", "decoder_sparse_step", "mlp_only_layers"],
    build: moe,
};

/// The stored tensors of the vision tower.
pub(super) const TOWER: &str = r"^model\.visual\.";

fn dense(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    let text = text_config(fields, spec)?.with_defaults(json!({"num_key_value_heads": 32}));
    text.build(spec, NESTED, qwen3::FAMILY.build)
}

fn moe(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    let text = text_config(fields, spec)?.with_defaults(json!({"num_key_value_heads": 16}));
    text.with_constants(json!({"norm_topk_prob": true})).build(spec, NESTED, |fields, spec| {
        qwen3_moe::build(fields, spec, StoredExperts::Transposed)
    })
}

fn text_config<'a>(fields: Fields<'a>, spec: &mut ModelSpec) -> Result<TextConfig<'a>> {
    spec.carried.push(TOWER.into());
    let deepstack: Option<Vec<usize>> = vision_field(fields, "deepstack_visual_indexes")?;
    TextConfig::of(fields)?
        .with_defaults(json!({"rope_theta": 5e5, "max_position_embeddings": 128_000}))
        .with_constants(json!({"use_sliding_window": false, "layer_types": null}))
        .with_deepstack(deepstack.map_or(3, |layers| layers.len()))
        .with_mrope(Mrope { sections: [24, 20, 20], is_interleaved: true }, None)
}
