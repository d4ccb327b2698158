//! What the tests share: a parse that must not depend on chunks, and a template for each format.

mod grammars;
mod parsing;
mod templates;

use std::sync::Arc;

use ferl_data::Tokenizer;
use ferl_protocol::Finish;
use serde_json::{Value, json};

use super::table::FORMATS;
use super::*;
use crate::episode::testing::byte_tokenizer_with;

fn format(name: &str) -> &'static Format {
    Format::named(name, "test").unwrap()
}

/// The tool `f`, whose parameters are named for their types, and `g`.
fn tools() -> Arc<[Value]> {
    let types = ["string", "integer", "number", "boolean", "array", "object"];
    let mut properties = Map::from_iter(types.map(|name| (name.to_owned(), json!({"type": name}))));
    properties.insert("optional".into(), json!({"anyOf": [{"type": "string"}, {"type": "null"}]}));
    let tool = |name, properties, required| {
        let parameters =
            json!({"type": "object", "properties": properties, "required": [required]});
        json!({"type": "function", "function": {"name": name, "parameters": parameters}})
    };
    [tool("f", properties, "string"), tool("g", Map::new(), "other")].into()
}

/// The parts of a response that ends with `finish`, which must be the same however it is cut.
fn parse_until(format: &'static Format, text: &str, finish: Finish) -> Vec<Part> {
    let (letters, tools) = (Vec::from_iter(text.chars()), tools());
    let in_pieces = |size| {
        let (mut parser, mut parts) = (Parser::new(format, Some(tools.clone()), false), Vec::new());
        for piece in letters.chunks(size) {
            parts.extend(parser.push(&String::from_iter(piece), None));
        }
        parts.extend(parser.push("", Some(finish)));
        joined(parts)
    };
    let whole = joined(Parser::new(format, Some(tools.clone()), false).push(text, Some(finish)));
    for size in [1, 2, 3, 7, 20] {
        assert_eq!(in_pieces(size), whole, "{} in pieces of {size}: {text}", format.name);
    }
    whole
}

fn joined(mut parts: Vec<Part>) -> Vec<Part> {
    parts.dedup_by(|next, last| match (last, next) {
        (Part::Text(last), Part::Text(next)) | (Part::Reasoning(last), Part::Reasoning(next)) => {
            last.push_str(next);
            true
        }
        _ => false,
    });
    parts
}

fn parse(format: &'static Format, text: &str) -> Vec<Part> {
    parse_until(format, text, Finish::StopToken)
}

/// The name of each call, and `!` for a malformed block.
fn names(parts: &[Part]) -> String {
    let names = parts.iter().filter_map(|part| match part {
        Part::Call(call) => Some(call.name.as_str()),
        Part::Malformed { .. } => Some("!"),
        _ => None,
    });
    Vec::from_iter(names).join(" ")
}

/// `CALL` prints the call `c`, and `STOP` ends a turn with calls.
const FRAME: &str = "{% for m in messages %}<|{{ m.role }}|>{{ m.tool_call_id }}{{ m.content }}\
    {% for c in m.tool_calls %}{% set n, a = c.function.name, c.function.arguments %}CALL{% endfor %}\
    {% if m.tool_calls %}STOP{% else %}<|end|>{% endif %}{% endfor %}\
    {% if add_generation_prompt %}<|assistant|>{% endif %}";

/// A template in the format, with its markers as special tokens.
fn tokenizer(format: &Format) -> Tokenizer {
    let each = |element: &str| {
        let element = element.replace("VALUE", "{{ v if v is string else v | tojson }}");
        format!("{{% for k, v in a | items %}}{element}{{% endfor %}}")
    };
    let dsml = |tag: &str, calls: &str| {
        let string = "{{ (v is string) | tojson }}";
        let one = each(&format!(
            "<{tag}parameter name=\"{{{{ k }}}}\" string=\"{string}\">VALUE</{tag}parameter>\n"
        ));
        format!(
            "<{tag}{calls}>\n<{tag}invoke name=\"{{{{ n }}}}\">\n{one}</{tag}invoke>\n</{tag}{calls}>"
        )
    };
    let call = match format.name {
        "hermes" => "<tool_call>\n{{ c.function | tojson }}\n</tool_call>".into(),
        "qwen3_coder" => ["<tool_call>\n<function={{ n }}>\n", &each("<parameter={{ k }}>\nVALUE\n</parameter>\n"), "</function>\n</tool_call>"].concat(),
        "seed" => ["<seed:tool_call><function={{ n }}>", &each("<parameter={{ k }}>{{ v }}</parameter>"), "</function></seed:tool_call>"].concat(),
        "glm" => ["<tool_call>{{ n }}\n", &each("<arg_key>{{ k }}</arg_key>\n<arg_value>VALUE</arg_value>\n"), "</tool_call>"].concat(),
        "minimax" => ["<minimax:tool_call><invoke name=\"{{ n }}\">", &each("<parameter name=\"{{ k }}\">VALUE</parameter>"), "</invoke></minimax:tool_call>"].concat(),
        // Adding a mapping to text fails, so this template takes its arguments as text.
        "deepseek_v3" => "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ n }}\n\
                          ```json\n{{ '' + a }}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>".into(),
        "deepseek_v4" => dsml("｜DSML｜", "tool_calls"),
        "deepseek_v41" => dsml("｜DSML｜ ", "calls"),
        "kimi" => "<|tool_calls_section_begin|><|tool_call_begin|>functions.{{ n }}:0\
                   <|tool_call_argument_begin|>{{ a | tojson }}<|tool_call_end|><|tool_calls_section_end|>".into(),
        "mistral" => "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}\
                      [TOOL_CALLS]{{ n }}[CALL_ID]{{ c.id }}[ARGS]{{ a | tojson }}".into(),
        "llama3_json" => "{{ {'name': n, 'parameters': a} | tojson }}".into(),
        "granite" => "<|tool_call|>{{ [c.function] | tojson }}".into(),
        _ => String::new(),
    };
    let frame = FRAME.replace("CALL", &call);
    let template = match format.name {
        "gpt-oss" => include_str!("../../../../data/testdata/harmony.jinja").into(),
        "gemma4" => include_str!("../../../../data/testdata/one_turn.jinja").into(),
        "glm" => {
            frame.replace("STOP", "").replace("m.role", "m.role | replace('tool', 'observation')")
        }
        _ => frame.replace("STOP", "<|end|>"),
    };
    let others = ["<|user|>", "<|assistant|>", "<|tool|>", "<|channel|>", "<|turn>", "<turn|>"];
    let listed = [format.opens, format.closes, format.inner, format.skipped, format.stops, &others];
    byte_tokenizer_with(&template, &listed.concat())
}

/// A call as the format's template writes it.
fn spell(tokenizer: &Tokenizer, name: &str, arguments: Value) -> String {
    let call = ToolCall::new(name, arguments.as_object().unwrap().clone());
    tokenizer.spell_call(&tools(), call.numbered(0)).unwrap()
}

/// Reasoning as the format has it at the start of a response, up to where a call may begin.
fn thought(format: &Format, text: &str) -> String {
    let next = if format.layout == Layout::Harmony { "<|start|>assistant" } else { "" };
    [format.reasoning.0, text, format.reasoning.1, next].concat()
}
