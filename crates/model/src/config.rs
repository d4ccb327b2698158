//! The fields of `config.json` that decoder families have in common, and those that are refused.

use ferl_base::{Problems, Result};
use ferl_kernels::Norm;
use ferl_params::json::{Fields, Object};
use ferl_protocol::{AttentionSpec, ModelSpec};
use serde_json::json;

use crate::rope::Rope;

/// What a decoder's layers are built from, beside the sizes in its [`ModelSpec`].
pub struct DecoderConfig {
    pub layers: usize,
    pub norm: Norm,
    pub attention: AttentionSpec,
    /// The leading features of each head that RoPE turns.
    pub rotary_width: usize,
    /// What the token embeddings are multiplied by.
    pub embedding_multiplier: f64,
    /// What each branch is multiplied by before it joins the residual stream.
    pub residual_multiplier: f64,
    pub(crate) rope: Rope,
}

/// transformers' values for absent fields, where families differ.
pub struct Defaults {
    /// `None` divides the hidden width among the query heads.
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
}

/// The fields that are read or refused here, which an override may add to any family's config.
pub(crate) const FIELDS: [&str; 11] = [
    "attention_dropout",
    "eos_token_id",
    "head_dim",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rms_norm_eps",
    "rope_scaling",
    "rope_theta",
    "tie_word_embeddings",
    "use_sliding_window",
];

/// The other fields that are read or refused here, and those that transformers ignores in a family
/// that does not list them as its own. Llama ignores `sliding_window`, and Mistral lists it.
const OTHER_KNOWN_FIELDS: &str = "\
    architectures dual_chunk_attention_config hidden_act hidden_size is_causal layer_types \
    model_type num_attention_heads num_hidden_layers num_key_value_heads per_layer_config \
    rope_interleaved transformers_weights vocab_size \
    _name_or_path attention_bias auto_map bos_token_id chunk_size_feed_forward classifier_dropout \
    dtype id2label initializer_range intermediate_size is_llama_config label2id max_window_layers \
    mlp_bias num_labels output_attentions output_hidden_states output_router_logits pad_token_id \
    pretraining_tp problem_type return_dict router_aux_loss_coef sliding_window torch_dtype \
    transformers.js_config transformers_version unsloth_fixed unsloth_version use_cache";

/// The newest transformers whose code for these families is known to read no other field.
const CHECKED_TRANSFORMERS: [u32; 2] = [5, 27];

impl DecoderConfig {
    /// Also fills in the sizes of `spec`. The family reads or refuses its `own` fields itself.
    pub fn parse(
        config: Fields,
        own: &[&str],
        defaults: Defaults,
        spec: &mut ModelSpec,
    ) -> Result<Self> {
        refuse_what_we_would_misread(config, own)?;
        spec.hidden = config.size("hidden_size", None)?;
        let attention = parse_attention(config, spec.hidden, defaults.head_dim)?;
        let max_positions =
            config.size("max_position_embeddings", Some(defaults.max_position_embeddings))?;
        let rope = Rope::parse(config, max_positions)?;
        if spec.visual.is_some() {
            rope.check_sections(config, attention.head_width)?;
        }
        spec.max_positions = max_positions.max(rope.extended_length());
        spec.vocabulary = config.size("vocab_size", None)?;
        spec.tied_embeddings = config.flag("tie_word_embeddings")?;
        Ok(Self {
            layers: config.size("num_hidden_layers", None)?,
            norm: Norm::new(config.get("rms_norm_eps")?.unwrap_or(1e-6)),
            attention,
            rotary_width: attention.head_width,
            embedding_multiplier: 1.0,
            residual_multiplier: 1.0,
            rope,
        })
    }
}

fn parse_attention(
    config: Fields,
    hidden: usize,
    head_dim: Option<usize>,
) -> Result<AttentionSpec> {
    let query_heads = config.size("num_attention_heads", None)?;
    let kv_heads = config.size("num_key_value_heads", Some(query_heads))?;
    let head_width = config.size("head_dim", head_dim.or(Some(hidden / query_heads)))?;
    if !query_heads.is_multiple_of(kv_heads) || head_width == 0 || head_width % 2 == 1 {
        return Err(config.error(
            format!(
                "{query_heads} heads of width {head_width} cannot share {kv_heads} key/value heads"
            ),
            "`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` must be even",
        ));
    }
    Ok(AttentionSpec::new(query_heads, kv_heads, head_width))
}

fn refuse_what_we_would_misread(config: Fields, own: &[&str]) -> Result<()> {
    let layer_types = config.get::<Vec<String>>("layer_types")?.unwrap_or_default();
    let only_full = json!(vec!["full_attention"; layer_types.len()]);
    let other_model = "choose a model without it";
    let mut problems = Problems::default();
    for (name, supported, remedy) in [
        ("hidden_act", vec![json!("silu"), json!("swish")], "choose a model that uses silu"),
        (
            "attention_dropout",
            vec![json!(0)],
            "turn it off with +model.override_config.attention_dropout=0",
        ),
        ("use_sliding_window", vec![json!(false)], "choose a model with full attention"),
        ("layer_types", vec![only_full], "choose a model with full attention"),
        ("partial_rotary_factor", vec![json!(1)], other_model),
        ("rope_interleaved", vec![json!(false)], other_model),
        ("is_causal", vec![json!(true)], other_model),
        ("per_layer_config", vec![json!({})], other_model),
        ("dual_chunk_attention_config", vec![], other_model),
        (
            "transformers_weights",
            vec![json!("model.safetensors")],
            "save the model again in transformers, without that field",
        ),
    ] {
        if !own.contains(&name) {
            problems.check(config.allow_only(name, &supported, remedy));
        }
    }
    problems.check(refuse_unknown_fields(config, own));
    problems.finish()
}

/// Refuses a field that is neither common nor a family's `own`, if some code may read it.
pub(crate) fn refuse_unknown_fields(config: Fields, own: &[&str]) -> Result<()> {
    if !may_read_unknown_fields(config)? {
        return Ok(());
    }
    let known = OTHER_KNOWN_FIELDS.split(' ').chain(FIELDS).chain(own.iter().copied());
    let is_known = |name: &str| known.clone().any(|known| known == name);
    let remedy = "upgrade ferl, or remove the field if you know that it changes no result";
    config.refuse_unknown(is_known, remedy)
}

/// Whether a native family's refusal must stand, because transformers would pass over a field that
/// other code reads.
pub(crate) fn is_beyond_transformers(config: Fields) -> Result<bool> {
    Ok(may_read_unknown_fields(config)?
        || config.flag("rope_interleaved")?
        || config.get::<Object>("dual_chunk_attention_config")?.is_some())
}

/// Tools leave all sorts of fields in a config, and transformers ignores them. But a later version
/// may have added one, and the model's own code may read one.
fn may_read_unknown_fields(config: Fields) -> Result<bool> {
    let version = config.get::<String>("transformers_version")?.unwrap_or_default();
    let version = version.split('.').map_while(|number| number.parse::<u32>().ok()).take(2);
    let own_classes = config.get::<Object>("auto_map")?.unwrap_or_default();
    Ok(version.gt(CHECKED_TRANSFORMERS)
        || own_classes.keys().any(|name| name.starts_with("AutoModel")))
}
