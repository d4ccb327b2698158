//! Llama, whose config may give the attention and the MLP biases.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;

use super::Family;
use crate::backbone::Backbone;
use crate::config::{DecoderConfig, Defaults};
use crate::decoder::Decoder;
use crate::layers::{Attention, AttentionOptions, Mlp};

pub const FAMILY: Family =
    Family { name: "Llama", model_type: "llama", fields: &["attention_bias", "mlp_bias"], build };

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    let defaults = Defaults { head_dim: None, max_position_embeddings: 2048 };
    let config = DecoderConfig::parse(fields, FAMILY.fields, defaults, spec)?;
    let intermediate = fields.size("intermediate_size", None)?;
    let (bias, mlp_bias) = (fields.flag("attention_bias")?, fields.flag("mlp_bias")?);
    let options =
        AttentionOptions { qkv_bias: bias, output_bias: bias, qk_norm: None, output_gate: false };
    Ok(Rc::new(Decoder::new(spec, &config, |spec, layer, _| {
        let attention =
            Attention::new(spec, &format!("{layer}.self_attn"), config.attention, options);
        (attention, Mlp::new(spec, &format!("{layer}.mlp"), intermediate, mlp_bias))
    })))
}
