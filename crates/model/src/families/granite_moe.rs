//! GraniteMoE: Llama with experts in every layer, and four constant multipliers.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;

use super::Family;
use crate::backbone::Backbone;
use crate::config::{DecoderConfig, Defaults};
use crate::decoder::Decoder;
use crate::layers::{Attention, AttentionOptions, Moe, MoeOptions};

pub const FAMILY: Family = Family {
    name: "GraniteMoe",
    model_type: "granitemoe",
    fields: &[
        "attention_bias",
        "attention_multiplier",
        "embedding_multiplier",
        "logits_scaling",
        "num_experts_per_tok",
        "num_local_experts",
        "residual_multiplier",
    ],
    build,
};

/// transformers' names for three tensors, and those that they have in checkpoints.
const ALIASES: &[(&str, &str)] = &[
    ("router.weight", "router.layer.weight"),
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
];

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    let defaults = Defaults { head_dim: None, max_position_embeddings: 2048 };
    let mut config = DecoderConfig::parse(fields, FAMILY.fields, defaults, spec)?;
    config.embedding_multiplier = fields.factor("embedding_multiplier")?;
    config.residual_multiplier = fields.factor("residual_multiplier")?;
    config.attention.scale = fields.factor("attention_multiplier")?;
    spec.head.scale = 1.0 / fields.factor("logits_scaling")?;

    let bias = fields.flag("attention_bias")?;
    let options =
        AttentionOptions { qkv_bias: bias, output_bias: bias, qk_norm: None, output_gate: false };
    let experts = MoeOptions::parse(fields, "num_local_experts", "intermediate_size")?;
    let experts = MoeOptions { router: "router", aliases: ALIASES, ..experts };
    Ok(Rc::new(Decoder::new(spec, &config, |spec, layer, _| {
        let attention =
            Attention::new(spec, &format!("{layer}.self_attn"), config.attention, options);
        (attention, Moe::new(spec, &format!("{layer}.block_sparse_moe"), experts))
    })))
}
