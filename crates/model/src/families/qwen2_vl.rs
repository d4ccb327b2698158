//! Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE in sections. They differ in their towers, and in that
//! the later one counts a video's time in seconds.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;
use serde_json::json;

use super::{Family, qwen2};
use crate::backbone::Backbone;
use crate::multimodal::{NESTED, TextConfig, vision_field};
use crate::rope::Mrope;

pub const QWEN2_VL: Family = Family {
    name: "Qwen2VL",
    model_type: "qwen2_vl",
    fields: qwen2::FAMILY.fields,
    build: |fields, spec| build(fields, spec, None),
};

pub const QWEN2_5_VL: Family = Family {
    name: "Qwen2_5_VL",
    model_type: "qwen2_5_vl",
    build: |fields, spec| {
        build(fields, spec, vision_field(fields, "tokens_per_second")?.or(Some(4.0)))
    },
    ..QWEN2_VL
};

fn build(
    fields: Fields,
    spec: &mut ModelSpec,
    tokens_per_second: Option<f32>,
) -> Result<Rc<dyn Backbone>> {
    spec.carried.push(r"^(model\.)?visual\.".into());
    let defaults = json!({
        "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80,
    });
    let mrope = Mrope { sections: [16, 24, 24], is_interleaved: false };
    let text = TextConfig::of(fields)?.with_defaults(defaults);
    // transformers 4 saved this flag in `text_config` alone.
    let inner = fields.object.get("text_config").and_then(|text| text.get("tie_word_embeddings"));
    let is_tied = fields.flag("tie_word_embeddings")? || inner.is_some_and(|flag| flag == true);
    let text = text.with_constants(json!({"tie_word_embeddings": is_tied}));
    text.with_mrope(mrope, tokens_per_second)?.build(spec, NESTED, qwen2::FAMILY.build)
}
