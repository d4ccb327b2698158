use std::num::NonZeroU32;

use ferl_base::{Problems, Result};
use ferl_kernels::Heads;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::json::{Fields, Object};
use crate::rope::Rope;

/// What `config.json` says about the arithmetic.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Architecture {
    family: Family,
    pub vocabulary: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    pub layers: usize,
    /// The longest sequence that the model is meant for.
    pub max_positions: usize,
    query_heads: usize,
    key_value_heads: usize,
    head_width: usize,
    pub(crate) norm_eps: f64,
    pub(crate) rope: Rope,
    pub(crate) tied_embeddings: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) attention_output_bias: bool,
    pub(crate) feed_forward_bias: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Family {
    Llama,
    Qwen2,
    Qwen3,
}

/// The fields that are read or refused here, which an override may therefore add.
pub(crate) const FIELDS: [&str; 13] = [
    "attention_bias",
    "attention_dropout",
    "eos_token_id",
    "head_dim",
    "max_position_embeddings",
    "mlp_bias",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rms_norm_eps",
    "rope_scaling",
    "rope_theta",
    "tie_word_embeddings",
    "use_sliding_window",
];

/// The other fields that are read or refused, and those known to leave the arithmetic as it is.
const OTHER_KNOWN_FIELDS: &str = "\
    architectures dual_chunk_attention_config hidden_act hidden_size intermediate_size is_causal layer_types \
    model_type num_attention_heads num_hidden_layers num_key_value_heads per_layer_config \
    quantization_config rope_interleaved transformers_weights vocab_size \
    _name_or_path auto_map bos_token_id chunk_size_feed_forward classifier_dropout dtype id2label \
    initializer_range is_llama_config label2id max_window_layers num_labels output_attentions \
    output_hidden_states pad_token_id pretraining_tp problem_type return_dict sliding_window \
    torch_dtype transformers.js_config transformers_version unsloth_fixed unsloth_version use_cache";

/// The newest transformers whose code for these families is known to read no field but those above.
const CHECKED_TRANSFORMERS: [u32; 2] = [5, 27];

const SUPPORTED: &str = "ferl trains Llama, Qwen2, Qwen2.5 and Qwen3 models; choose one of those";

impl Architecture {
    pub(crate) fn parse(config: Fields) -> Result<Self> {
        let family = Family::parse(config)?;
        refuse_what_we_would_misread(config)?;
        let size = |name| {
            Ok::<_, ferl_base::Error>(config.get::<NonZeroU32>(name)?.map(|n| n.get() as usize))
        };
        let required = |name| config.require::<NonZeroU32>(name).map(|n| n.get() as usize);
        let flag = |name| config.get(name).map(|flag| flag.unwrap_or(false));
        let (hidden, query_heads) = (required("hidden_size")?, required("num_attention_heads")?);
        let key_value_heads = size("num_key_value_heads")?.unwrap_or(query_heads);
        let head_width = size("head_dim")?.unwrap_or(if family == Family::Qwen3 {
            128
        } else {
            hidden / query_heads
        });
        if !query_heads.is_multiple_of(key_value_heads) || head_width == 0 || head_width % 2 == 1 {
            return Err(config.error(
                format!("{query_heads} heads of width {head_width} cannot share {key_value_heads} key/value heads"),
                "`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` must be even",
            ));
        }
        let max_positions = size("max_position_embeddings")?
            .unwrap_or(if family == Family::Llama { 2048 } else { 32_768 });
        let rope = Rope::parse(config, max_positions)?;
        let attention_bias = family != Family::Qwen2 && flag("attention_bias")?;
        Ok(Self {
            family,
            vocabulary: required("vocab_size")?,
            hidden,
            feed_forward: required("intermediate_size")?,
            layers: required("num_hidden_layers")?,
            max_positions: max_positions.max(rope.extended_length()),
            query_heads,
            key_value_heads,
            head_width,
            norm_eps: config.get("rms_norm_eps")?.unwrap_or(1e-6),
            rope,
            tied_embeddings: flag("tie_word_embeddings")?,
            qkv_bias: attention_bias || family == Family::Qwen2,
            attention_output_bias: attention_bias,
            feed_forward_bias: family == Family::Llama && flag("mlp_bias")?,
        })
    }

    /// The family's name, as transformers' classes begin with it.
    pub fn family(&self) -> &'static str {
        self.family.name()
    }

    pub fn heads(&self) -> Heads {
        Heads { query: self.query_heads, key_value: self.key_value_heads, width: self.head_width }
    }

    /// Whether `workers` can share the model by tensor parallelism. Each needs as many key/value
    /// heads as the others; the feed-forward width and the vocabulary need not divide.
    pub fn splits_over(&self, workers: usize) -> bool {
        // The second condition leaves the last worker at least one row.
        self.key_value_heads.is_multiple_of(workers)
            && (workers - 1).pow(2) < self.feed_forward.min(self.vocabulary)
    }

    /// The heads of each of `workers` that share the model.
    pub fn heads_of_each(&self, workers: usize) -> Heads {
        let Heads { query, key_value, width } = self.heads();
        Heads { query: query / workers, key_value: key_value / workers, width }
    }

    pub fn normalises_queries_and_keys(&self) -> bool {
        self.family == Family::Qwen3
    }
}

impl Family {
    fn name(self) -> &'static str {
        match self {
            Self::Llama => "Llama",
            Self::Qwen2 => "Qwen2",
            Self::Qwen3 => "Qwen3",
        }
    }

    fn parse(config: Fields) -> Result<Self> {
        let model_type: String = config.require("model_type")?;
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let refuse = || {
            let class = classes.first().map_or(String::new(), |class| format!(" ({class})"));
            config.error(
                format!("the architecture `{model_type}`{class} is not supported"),
                SUPPORTED,
            )
        };
        let mut families = [Self::Llama, Self::Qwen2, Self::Qwen3].into_iter();
        let family = families
            .find(|family| family.name().to_lowercase() == model_type)
            .ok_or_else(refuse)?;
        let is_known = |class: &String| {
            let task = class.to_lowercase();
            let task = task.strip_prefix(&model_type);
            matches!(
                task,
                Some("forcausallm" | "forsequenceclassification" | "fortokenclassification")
            )
        };
        if classes.iter().all(is_known) { Ok(family) } else { Err(refuse()) }
    }
}

fn refuse_what_we_would_misread(config: Fields) -> Result<()> {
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
        ("quantization_config", vec![], "use the model's unquantised weights"),
        (
            "transformers_weights",
            vec![json!("model.safetensors")],
            "save the model again in transformers, without that field",
        ),
    ] {
        problems.check(config.allow_only(name, &supported, remedy));
    }
    if may_read_unknown_fields(config)? {
        let is_known = |name: &str| {
            FIELDS.contains(&name) || OTHER_KNOWN_FIELDS.split(' ').any(|known| known == name)
        };
        let remedy = "upgrade ferl, or remove the field if you know that it changes no result";
        problems.check(config.refuse_unknown(is_known, remedy));
    }
    problems.finish()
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
