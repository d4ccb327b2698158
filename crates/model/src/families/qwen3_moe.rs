//! Qwen3-MoE: Qwen3 with experts in place of the MLP, in all of its layers or in some.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;

use super::{Family, windows};
use crate::backbone::Backbone;
use crate::config::{DecoderConfig, Defaults};
use crate::decoder::Decoder;
use crate::layers::{
    Attention, AttentionOptions, FeedForward, Mlp, Moe, MoeOptions, StoredExperts,
};

pub const FAMILY: Family = Family {
    name: "Qwen3Moe",
    model_type: "qwen3_moe",
    fields: &[
        "attention_bias",
        "decoder_sparse_step",
        "mlp_only_layers",
        "moe_intermediate_size",
        "norm_topk_prob",
        "num_experts",
        "num_experts_per_tok",
        "num_local_experts",
        "sliding_window",
        "use_sliding_window",
    ],
    build: |fields, spec| build(fields, spec, StoredExperts::Apart),
};

pub(super) fn build(
    fields: Fields,
    spec: &mut ModelSpec,
    stored: StoredExperts,
) -> Result<Rc<dyn Backbone>> {
    let defaults = Defaults { head_dim: None, max_position_embeddings: 32_768 };
    let mut config = DecoderConfig::parse(fields, FAMILY.fields, defaults, spec)?;
    config.attention.window = windows::switched(fields)?;
    let (bias, qk_norm) = (fields.flag("attention_bias")?, Some(config.norm));
    let options =
        AttentionOptions { qkv_bias: bias, output_bias: bias, qk_norm, output_gate: false };
    // The hub has the second name, and transformers saves the first.
    let count = match fields.object.contains_key("num_local_experts") {
        true => "num_local_experts",
        false => "num_experts",
    };
    let experts = MoeOptions::parse(fields, count, "moe_intermediate_size")?;
    let experts = MoeOptions { normalises: fields.flag("norm_topk_prob")?, stored, ..experts };
    let feed_forward = sparse_or_dense(fields, experts)?;
    Ok(Rc::new(Decoder::new(spec, &config, |spec, layer, index| {
        let attention =
            Attention::new(spec, &format!("{layer}.self_attn"), config.attention, options);
        (attention, feed_forward(spec, &format!("{layer}.mlp"), index))
    })))
}

/// What builds the feed-forward part of a layer, given the part's prefix and the layer's index.
/// Every `decoder_sparse_step`th layer has `experts`, unless it is one of `mlp_only_layers`.
pub(super) fn sparse_or_dense(
    fields: Fields,
    experts: MoeOptions,
) -> Result<impl Fn(&mut ModelSpec, &str, usize) -> FeedForward> {
    let step = fields.size("decoder_sparse_step", Some(1))?;
    let dense_layers: Vec<usize> = fields.get("mlp_only_layers")?.unwrap_or_default();
    let intermediate = fields.size("intermediate_size", None)?;
    Ok(move |spec: &mut ModelSpec, prefix: &str, index: usize| {
        match (index + 1).is_multiple_of(step) && !dense_layers.contains(&index) {
            true => Moe::new(spec, prefix, experts).into(),
            false => Mlp::new(spec, prefix, intermediate, false).into(),
        }
    })
}
