//! Mistral: Llama with no biases, whose attention may have a sliding window.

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
    name: "Mistral",
    model_type: "mistral",
    fields: &["layer_types", "sliding_window"],
    build,
};

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    let defaults = Defaults { head_dim: None, max_position_embeddings: 131_072 };
    let config = DecoderConfig::parse(fields, FAMILY.fields, defaults, spec)?;
    let intermediate = fields.size("intermediate_size", None)?;
    let windows = windows::of_mistral(fields, config.layers)?;
    let options =
        AttentionOptions { qkv_bias: false, output_bias: false, qk_norm: None, output_gate: false };
    Ok(Rc::new(Decoder::new(spec, &config, |spec, layer, index| {
        let heads = AttentionSpec { window: windows[index], ..config.attention };
        let attention = Attention::new(spec, &format!("{layer}.self_attn"), heads, options);
        (attention, Mlp::new(spec, &format!("{layer}.mlp"), intermediate, false))
    })))
}
