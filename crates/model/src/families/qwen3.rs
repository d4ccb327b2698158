//! Qwen3, which normalises each head's query and key.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::{AttentionSpec, ModelSpec};

use super::{Family, windows};
use crate::backbone::Backbone;
use crate::config::{DecoderConfig, Defaults};
use crate::decoder::Decoder;
use crate::layers::{Attention, AttentionOptions, Mlp};

pub const FAMILY: Family = Family {
    name: "Qwen3",
    model_type: "qwen3",
    fields: &[
        "attention_bias",
        "layer_types",
        "max_window_layers",
        "sliding_window",
        "use_sliding_window",
    ],
    build,
};

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    let defaults = Defaults { head_dim: Some(128), max_position_embeddings: 32_768 };
    let config = DecoderConfig::parse(fields, FAMILY.fields, defaults, spec)?;
    let intermediate = fields.size("intermediate_size", None)?;
    let (bias, qk_norm) = (fields.flag("attention_bias")?, Some(config.norm));
    let options =
        AttentionOptions { qkv_bias: bias, output_bias: bias, qk_norm, output_gate: false };
    let windows = windows::of_qwen(fields, config.layers)?;
    Ok(Rc::new(Decoder::new(spec, &config, |spec, layer, index| {
        let heads = AttentionSpec { window: windows[index], ..config.attention };
        let attention = Attention::new(spec, &format!("{layer}.self_attn"), heads, options);
        (attention, Mlp::new(spec, &format!("{layer}.mlp"), intermediate, false))
    })))
}
