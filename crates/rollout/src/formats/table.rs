//! The formats. A new one is a row here, and a row in the manual's table.

use super::elements::Elements;
use super::values::Values;
use super::{Format, Layout, Quotes, THINK, json, literal};

const HERMES: Format = Format {
    name: "hermes",
    opens: &["<tool_call>"],
    closes: &["</tool_call>"],
    may_stay_open: false,
    call_end: "",
    layout: Layout::Tagged,
    quotes: Quotes::Json,
    grammar: |block, _| json::object(block),
    inner: &[],
    skipped: &[],
    reasoning: THINK,
    stops: &[],
    rewritten_stop: None,
    is_verbatim: true,
};

/// The defaults of the formats whose templates need a reply's calls apart from its content.
const STRUCTURED: Format = Format { is_verbatim: false, ..HERMES };

const FUNCTION_END: &str = "</function>";
/// Qwen3-Coder's `<function=N><parameter=K>V</parameter></function>`.
const FUNCTION: Elements = Elements {
    call: Some(("<function=", FUNCTION_END)),
    key: ("<parameter=", ">"),
    value_end: "</parameter>",
    may_stay_open: true,
    values: Values::Typed,
};
const SEED: Elements = Elements { values: Values::Loose, ..FUNCTION };
const GLM: Elements = Elements {
    call: None,
    key: ("<arg_key>", "<arg_value>"),
    value_end: "</arg_value>",
    may_stay_open: false,
    values: Values::Loose,
};
const MINIMAX: Elements = Elements {
    call: Some(("<invoke name=", "</invoke>")),
    key: ("<parameter name=", ">"),
    value_end: "</parameter>",
    ..GLM
};
const DSML: Elements = Elements {
    call: Some(("<｜DSML｜invoke name=", "</｜DSML｜invoke>")),
    key: ("<｜DSML｜parameter name=", ">"),
    value_end: "</｜DSML｜parameter>",
    may_stay_open: false,
    values: Values::Marked,
};
const SPACED_DSML: Elements = Elements {
    call: Some(("<｜DSML｜ invoke name=", "</｜DSML｜ invoke>")),
    key: ("<｜DSML｜ parameter name=", ">"),
    value_end: "</｜DSML｜ parameter>",
    ..DSML
};

/// Hermes comes first, since it wins where a template fits several.
pub(super) static FORMATS: [Format; 14] = [
    HERMES,
    Format {
        name: "qwen3_coder",
        may_stay_open: true,
        call_end: FUNCTION_END,
        quotes: FUNCTION.quotes(),
        grammar: |block, tools| FUNCTION.read(block, tools),
        ..STRUCTURED
    },
    Format {
        name: "seed",
        opens: &["<seed:tool_call>"],
        closes: &["</seed:tool_call>"],
        may_stay_open: true,
        call_end: FUNCTION_END,
        quotes: SEED.quotes(),
        grammar: |block, tools| SEED.read(block, tools),
        reasoning: ("<seed:think>", "</seed:think>"),
        ..STRUCTURED
    },
    Format {
        name: "glm",
        quotes: GLM.quotes(),
        grammar: |block, tools| GLM.read(block, tools),
        inner: &["</arg_key>", "<arg_value>"],
        stops: &["<|observation|>"],
        ..STRUCTURED
    },
    Format {
        name: "minimax",
        opens: &["<minimax:tool_call>"],
        closes: &["</minimax:tool_call>"],
        quotes: MINIMAX.quotes(),
        grammar: |block, tools| MINIMAX.read(block, tools),
        ..STRUCTURED
    },
    Format {
        name: "deepseek_v3",
        opens: &["<｜tool▁call▁begin｜>"],
        closes: &["<｜tool▁call▁end｜>"],
        grammar: |block, _| json::deepseek(block),
        inner: &[json::DEEPSEEK_SEPARATOR],
        skipped: &["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
        ..STRUCTURED
    },
    Format {
        name: "deepseek_v4",
        opens: &["<｜DSML｜tool_calls>", "<｜DSML｜function_calls>"],
        closes: &["</｜DSML｜tool_calls>", "</｜DSML｜function_calls>"],
        quotes: DSML.quotes(),
        grammar: |block, tools| DSML.read(block, tools),
        ..STRUCTURED
    },
    Format {
        name: "deepseek_v41",
        opens: &["<｜DSML｜ calls>"],
        closes: &["</｜DSML｜ calls>"],
        quotes: SPACED_DSML.quotes(),
        grammar: |block, tools| SPACED_DSML.read(block, tools),
        ..STRUCTURED
    },
    Format {
        name: "gpt-oss",
        opens: &["<|start|>"],
        closes: &["<|call|>", "<|end|>"],
        may_stay_open: true,
        layout: Layout::Harmony,
        grammar: |block, _| json::harmony(block),
        inner: &[json::HARMONY_BODY, "<|constrain|>"],
        skipped: &["<|end|>"],
        reasoning: ("<|channel|>analysis<|message|>", "<|end|>"),
        stops: &["<|call|>", "<|return|>"],
        rewritten_stop: Some("<|end|>"),
        ..STRUCTURED
    },
    Format {
        name: "kimi",
        opens: &["<|tool_call_begin|>"],
        closes: &["<|tool_call_end|>"],
        grammar: json::kimi,
        inner: &[json::KIMI_SEPARATOR],
        skipped: &["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
        stops: &["<|im_end|>"],
        ..STRUCTURED
    },
    Format {
        name: "gemma4",
        opens: &["<|tool_call>"],
        closes: &["<tool_call|>"],
        may_stay_open: true,
        quotes: Quotes::Between(literal::GEMMA_QUOTE, literal::GEMMA_QUOTE),
        grammar: |block, _| literal::gemma(block),
        reasoning: ("<|channel>thought", "<channel|>"),
        stops: &["<tool_call|>"],
        ..STRUCTURED
    },
    Format {
        name: "mistral",
        opens: &["[TOOL_CALLS]"],
        closes: &[],
        may_stay_open: true,
        grammar: |block, _| json::mistral(block),
        inner: &[json::MISTRAL_ID, json::MISTRAL_SEPARATOR],
        reasoning: ("[THINK]", "[/THINK]"),
        ..STRUCTURED
    },
    // Prompts and fine-tuning often have these two families write Hermes' tags, so both read them.
    Format {
        name: "llama3_json",
        opens: &["<|python_tag|>", "<tool_call>"],
        closes: &["</tool_call>", "<|eom_id|>"],
        may_stay_open: true,
        layout: Layout::BareJson,
        grammar: |block, _| json::objects(block),
        stops: &["<|eom_id|>", "<|eot_id|>"],
        ..HERMES
    },
    Format {
        name: "granite",
        opens: &["<|tool_call|>", "<tool_call>"],
        may_stay_open: true,
        grammar: |block, _| json::objects(block),
        ..HERMES
    },
];
