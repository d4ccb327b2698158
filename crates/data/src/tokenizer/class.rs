//! Which tokenizer class transformers' `AutoTokenizer` gives a folder.

use super::files::Files;

/// The classes that change how the words of `tokenizer.json` are split.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Gpt2,
    Llama,
    CodeLlama,
    Qwen2,
    Qwen3_5,
    /// The file is used as it is.
    Other,
}

/// Model types that get one class, whichever their configs declare.
const IMPOSED: [(Class, &str); 3] = [
    (Class::Qwen2, "qwen2"),
    (Class::Qwen3_5, "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp"),
    (
        Class::Other,
        "beam bigbird_pegasus ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe glm4_moe_lite \
         got_ocr2 gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared hyperclovax \
         internlm3 iquestcoder jamba kimi_k25 kimi_linear mimo_v2_flash minicpm3 minimax_m2 \
         ministral ministral3 mistral mistral3 mixtral modernbert-decoder nemotron olmo2 olmo3 \
         olmo_hybrid persimmon phi3 phimoe stablelm xlm-roberta-xl",
    ),
];

/// Model types' own classes, for configs that declare none.
const DEFAULTS: [(Class, &str); 3] = [
    (Class::Gpt2, "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2"),
    (Class::Qwen2, "dots3_note qwen2_moe qwen3 qwen3_moe qwen3_next"),
    (Class::Qwen3_5, "qwen3_5_text qwen4 qwen4_moe qwen4_moe_text qwen4_text"),
];

impl Class {
    pub(super) fn of(files: &Files) -> Self {
        let look_up = |table: &[(Self, &str)]| {
            let lists = |types: &str| types.split(' ').any(|name| Some(name) == files.model_type());
            table.iter().find(|(_, types)| lists(types)).map(|(class, _)| *class)
        };
        look_up(&IMPOSED).unwrap_or_else(|| match files.class() {
            "" => look_up(&DEFAULTS).unwrap_or(Self::Other),
            "GPT2Tokenizer" => Self::Gpt2,
            "LlamaTokenizer" => Self::Llama,
            "CodeLlamaTokenizer" => Self::CodeLlama,
            "Qwen2Tokenizer" => Self::Qwen2,
            "Qwen3_5Tokenizer" => Self::Qwen3_5,
            _ => Self::Other,
        })
    }
}
