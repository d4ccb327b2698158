//! What Qwen's hybrids share: delta nets among gated attention layers, and zero-centred norms.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::{ModelSpec, RecurrenceSpec};
use serde_json::json;

use crate::backbone::Backbone;
use crate::config::{DecoderConfig, Defaults};
use crate::decoder::Decoder;
use crate::layers::{
    Attention, AttentionOptions, DeltaNet, FeedForward, MoeOptions, Projections, TokenMixer,
};

pub const FIELDS: &[&str] = &[
    "attention_bias",
    "attn_output_gate",
    "full_attention_interval",
    "layer_types",
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "partial_rotary_factor",
];

/// The fields that [`experts`] reads.
pub const EXPERT_FIELDS: &[&str] = &[
    "moe_intermediate_size",
    "num_experts",
    "num_experts_per_tok",
    "shared_expert_intermediate_size",
];

/// Other engines' fields, which transformers ignores. The state is always f32 here.
const IGNORED: &[&str] =
    &["mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"];

pub struct Hybrid {
    pub config: DecoderConfig,
    attention: AttentionOptions,
    recurrence: RecurrenceSpec,
    /// For each layer, whether it is attention.
    attends: Vec<bool>,
}

impl Hybrid {
    /// The family reads its `own` further fields itself.
    pub fn parse(fields: Fields, own: &[&str], spec: &mut ModelSpec) -> Result<Self> {
        let defaults = Defaults { head_dim: Some(256), max_position_embeddings: 32_768 };
        let mut config =
            DecoderConfig::parse(fields, &[FIELDS, IGNORED, own].concat(), defaults, spec)?;
        config.norm.offset = 1.0;
        config.rotary_width = rotary_width(fields, config.attention.head_width)?;
        fields.allow_only("attn_output_gate", &[json!(true)], "choose a model with the gate")?;
        let (bias, qk_norm) = (fields.flag("attention_bias")?, Some(config.norm));
        let attention =
            AttentionOptions { qkv_bias: bias, output_bias: bias, qk_norm, output_gate: true };
        // The layers that predict further tokens are only for speculative decoding.
        spec.carried.push(r"^mtp\.".into());
        let (recurrence, attends) = (recurrence(fields)?, attends(fields, config.layers)?);
        Ok(Self { config, attention, recurrence, attends })
    }

    /// `feed_forward` builds a layer's other part, given its prefix in tensor names and its index.
    pub fn build<F: Into<FeedForward>>(
        &self,
        spec: &mut ModelSpec,
        projections: Projections,
        feed_forward: impl Fn(&mut ModelSpec, &str, usize) -> F,
    ) -> Rc<dyn Backbone> {
        Rc::new(Decoder::new(spec, &self.config, |spec, layer, index| {
            let mixer: TokenMixer = if self.attends[index] {
                let prefix = format!("{layer}.self_attn");
                Attention::new(spec, &prefix, self.config.attention, self.attention).into()
            } else {
                let (prefix, eps) = (format!("{layer}.linear_attn"), self.config.norm.eps);
                DeltaNet::new(spec, &prefix, self.recurrence, projections, eps).into()
            };
            (mixer, feed_forward(spec, &format!("{layer}.mlp"), index))
        }))
    }
}

/// Routed experts, and a shared one behind a gate.
pub fn experts(fields: Fields) -> Result<MoeOptions> {
    let routed = MoeOptions::parse(fields, "num_experts", "moe_intermediate_size")?;
    let shared = fields.size("shared_expert_intermediate_size", Some(512))?;
    Ok(MoeOptions { shared_intermediate: Some(shared), ..routed })
}

fn rotary_width(fields: Fields, head_width: usize) -> Result<usize> {
    let factor: f64 = fields.get("partial_rotary_factor")?.unwrap_or(0.25);
    let width = (head_width as f64 * factor) as usize;
    if !(2..=head_width).contains(&width) || width % 2 == 1 {
        let cause =
            format!("`partial_rotary_factor` gives RoPE {width} of a head's {head_width} features");
        return Err(fields.error(cause, "it must give a positive, even number of them"));
    }
    Ok(width)
}

fn recurrence(fields: Fields) -> Result<RecurrenceSpec> {
    let heads = RecurrenceSpec {
        key_heads: fields.size("linear_num_key_heads", Some(16))?,
        value_heads: fields.size("linear_num_value_heads", Some(32))?,
        key_width: fields.size("linear_key_head_dim", Some(128))?,
        value_width: fields.size("linear_value_head_dim", Some(128))?,
        conv_width: fields.size("linear_conv_kernel_dim", Some(4))?,
    };
    if !heads.value_heads.is_multiple_of(heads.key_heads) {
        let cause =
            format!("{} value heads cannot share {} key heads", heads.value_heads, heads.key_heads);
        return Err(
            fields.error(cause, "`linear_num_key_heads` must divide `linear_num_value_heads`")
        );
    }
    if heads.conv_width == 1 {
        let cause = "`linear_conv_kernel_dim` is 1, which ferl does not support".into();
        return Err(fields.error(cause, "choose a model whose convolution sees earlier tokens"));
    }
    Ok(heads)
}

/// [`Hybrid::attends`].
fn attends(fields: Fields, layers: usize) -> Result<Vec<bool>> {
    let is_attention = |name: String| match name.as_str() {
        "full_attention" => Ok(true),
        "linear_attention" => Ok(false),
        _ => Err(fields.error(
            format!("`layer_types` has `{name}`, which ferl does not support"),
            "choose a model with full and linear attention",
        )),
    };
    let interval = fields.size("full_attention_interval", Some(4))?;
    let attends: Vec<bool> = match fields.get::<Vec<String>>("layer_types")? {
        Some(types) => types.into_iter().map(is_attention).collect::<Result<_>>()?,
        None => (1..=layers).map(|count| count.is_multiple_of(interval)).collect(),
    };
    if attends.len() != layers {
        let cause = format!("`layer_types` has {} entries for {layers} layers", attends.len());
        return Err(fields.error(cause, "give it one for each of `num_hidden_layers`"));
    }
    // A GPU's self-check runs once for each shape of attention.
    if !attends.contains(&true) {
        let cause = "`layer_types` has no `full_attention`, which ferl does not support".into();
        return Err(fields.error(cause, "choose a model with at least one such layer"));
    }
    Ok(attends)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::Value;

    use super::*;

    fn parse(changes: Value) -> Result<Hybrid> {
        let mut config = json!({
            "vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 5, "num_attention_heads": 2,
            "transformers_version": "99.0", "mamba_ssm_dtype": "float32", "attn_output_gate": true,
        });
        let object = config.as_object_mut().unwrap();
        object.extend(changes.as_object().unwrap().clone());
        Hybrid::parse(
            Fields { path: Path::new("config.json"), object },
            &[],
            &mut ModelSpec::default(),
        )
    }

    #[test]
    fn absent_fields_have_transformers_defaults() {
        let hybrid = parse(json!({})).unwrap();
        assert_eq!(hybrid.attends, [false, false, false, true, false]);
        assert_eq!(hybrid.config.rotary_width, 64);
        let every_second = parse(json!({"full_attention_interval": 2})).unwrap();
        assert_eq!(every_second.attends, [false, true, false, true, false]);
    }

    #[test]
    fn what_would_be_misread_is_refused_by_name() {
        for (changes, named) in [
            (json!({"attn_output_gate": false}), "`attn_output_gate`"),
            (json!({"partial_rotary_factor": 2}), "`partial_rotary_factor`"),
            (json!({"head_dim": 12}), "RoPE 3 of"),
            (json!({"linear_num_value_heads": 24}), "`linear_num_key_heads`"),
            (json!({"linear_conv_kernel_dim": 1}), "`linear_conv_kernel_dim`"),
            (json!({"layer_types": ["sliding_attention"]}), "`sliding_attention`"),
            (json!({"layer_types": ["full_attention"]}), "1 entries for 5 layers"),
            (json!({"full_attention_interval": 6}), "no `full_attention`"),
            (json!({"linear_new_gate": "tanh"}), "`linear_new_gate`"),
        ] {
            let message = parse(changes).err().unwrap().to_string();
            assert!(message.contains(named), "{message}");
        }
    }
}
