//! Each grammar on responses as models write them, well or badly.

use super::*;

/// Each call as `[name, arguments]`, and each text or cause as a string.
fn read(name: &str, text: &str) -> Value {
    let parts = parse(format(name), text).into_iter().filter_map(|part| match part {
        Part::Call(call) => Some(json!([call.name, call.arguments])),
        Part::Text(text) | Part::Malformed { cause: text, .. } => Some(json!(text)),
        Part::Reasoning(_) | Part::ReasoningTag(_) => None,
    });
    parts.collect()
}

#[test]
fn the_variants_of_each_format_are_read() {
    let f = json!(["f", {"integer": 1}]);
    let (one, two) = (json!([f]), json!([f, f]));
    for (name, text, expected) in [
        ("qwen3_coder", "<tool_call><function=f><parameter=integer>1", &one),
        ("qwen3_coder", "<tool_call><function=f><parameter=integer>1</function></tool_call>", &one),
        ("qwen3_coder", &"<tool_call><function=f><parameter=integer>1</parameter>".repeat(2), &two),
        (
            "glm",
            "<tool_call>f<arg_key>integer</arg_key><arg_value> 1 </arg_value></tool_call>",
            &one,
        ),
        ("glm", "<tool_call>g</tool_call>", &json!([["g", {}]])),
        (
            "minimax",
            "<minimax:tool_call><invoke name='f'><parameter name=integer>1</parameter></invoke>\n\
             <invoke name=\"g\"></invoke></minimax:tool_call>",
            &json!([f, ["g", {}]]),
        ),
        ("deepseek_v3", "<｜tool▁call▁begin｜>f<｜tool▁sep｜>§<｜tool▁call▁end｜>", &one),
        ("gpt-oss", "<|channel|>commentary to=functions.f <|constrain|>json<|message|>§", &one),
        ("gpt-oss", "<|channel|>analysis to=functions.f<|message|>§<|call|>", &one),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>4",
            &json!(["4"]),
        ),
        ("gpt-oss", "the rest of a message", &json!(["the rest of a message"])),
        ("kimi", "<|tool_call_begin|>f<|tool_call_argument_begin|>§<|tool_call_end|>", &one),
        ("kimi", "<|tool_call_begin|>use_f_1<|tool_call_argument_begin|>§<|tool_call_end|>", &one),
        (
            "kimi",
            r#"<|tool_call_begin|>call_1<|tool_call_argument_begin|>{"other": 1}<|tool_call_end|>"#,
            &json!([["g", {"other": 1}]]),
        ),
        ("gemma4", "<|tool_call>call:f{integer:1}", &one),
        (
            "gemma4",
            "<|tool_call>call:g{a: two words,b:None}<tool_call|>",
            &json!([["g", {"a": "two words", "b": null}]]),
        ),
        (
            "mistral",
            r#"[TOOL_CALLS] [{"name": "f", "arguments": §}, {"name": "f", "arguments": §}]"#,
            &two,
        ),
        ("mistral", "Sure.[TOOL_CALLS]f[ARGS]§[TOOL_CALLS]f[ARGS]§", &json!(["Sure.", f, f])),
        (
            "llama3_json",
            r#"<|python_tag|>{"name": "f", "parameters": §}; {"name": "f", "parameters": §}"#,
            &two,
        ),
        ("llama3_json", r#"<tool_call>{"name": "f", "arguments": §}</tool_call>"#, &one),
        ("llama3_json", r#"{"name": "Ann"}"#, &json!([r#"{"name": "Ann"}"#])),
        (
            "llama3_json",
            r#"As in {"name": "f", "parameters": {}}"#,
            &json!([r#"As in {"name": "f", "parameters": {}}"#]),
        ),
        ("granite", r#"<tool_call>[{"name": "f", "arguments": §}]"#, &one),
    ] {
        assert_eq!(&read(name, &text.replace('§', r#"{"integer": 1}"#)), expected, "{text}");
    }
}

#[test]
fn a_malformed_block_is_kept_with_its_cause() {
    let deep = "[".repeat(1000);
    for (name, block, expected) in [
        ("hermes", "<tool_call>{name: f}</tool_call>", "not a JSON object"),
        ("hermes", "<tool_call>[]</tool_call>", "not a JSON object"),
        ("hermes", r#"<tool_call>{"arguments": {}}</tool_call>"#, "`name`"),
        ("hermes", r#"<tool_call>{"name": "f", "arguments": 1}</tool_call>"#, "`arguments`"),
        ("hermes", r#"<tool_call>{"name": "f", "arguments": {}}</tool_"#, "no </tool_call>"),
        ("hermes", &format!(r#"<tool_call>{{"a": {deep}</tool_call>"#), "recursion limit"),
        ("qwen3_coder", r#"<tool_call>{"name": "f"}</tool_call>"#, "no <function="),
        ("glm", r#"<tool_call>{"name": "f"}</tool_call>"#, "name of a tool"),
        ("glm", "<tool_call>f<arg_key>a</arg_key><arg_value>1</tool_call>", "no </arg_value>"),
        ("gpt-oss", " to=functions.f<|channel|>commentary", "no <|message|>"),
        (
            "kimi",
            "<|tool_call_begin|>f<|tool_call_argument_begin|>{<|tool_call_end|>",
            "not a JSON object",
        ),
        ("gemma4", &format!("<|tool_call>call:f{{a:{deep}<tool_call|>"), "not of the form"),
        ("mistral", "[TOOL_CALLS]f", "no [ARGS]"),
        ("llama3_json", r#"{"name": "f", "parameters": {"#, "not JSON"),
    ] {
        let [Part::Malformed { text, cause }] = &parse(format(name), block)[..] else {
            panic!("{block} is not reported");
        };
        assert!(text == block && cause.contains(expected), "{block}: {cause}");
    }
}

#[test]
fn plain_text_gets_its_type_from_the_schema() {
    for (key, text, typed, loose) in [
        ("string", "\n 007 \n\n", json!(" 007 \n"), json!("007")),
        ("string", "12", json!("12"), json!("12")),
        ("string", "null", json!("null"), json!("null")),
        ("string", "a</parameter>b", json!("a</parameter>b"), json!("a</parameter>b")),
        ("optional", "None", json!(null), json!(null)),
        ("unknown", "12", json!("12"), json!(12)),
        ("integer", "NULL", json!(null), json!("NULL")),
        ("integer", "2.5", json!("2.5"), json!(2.5)),
        ("number", "2.0", json!(2), json!(2.0)),
        ("boolean", "TRUE", json!(true), json!("TRUE")),
        ("boolean", "no", json!(false), json!("no")),
        ("array", "[true]", json!([true]), json!([true])),
        ("array", r"(True, '\xe9\'')", json!([true, "é'"]), json!([true, "é'"])),
        ("object", "{1: None,}", json!({"1": null}), json!({"1": null})),
        ("object", "{a b}", json!("{a b}"), json!("{a b}")),
    ] {
        for (name, expected) in [("qwen3_coder", typed), ("seed", loose)] {
            let open = format(name).opens[0];
            let call = format!("{open}<function=f><parameter={key}>{text}</parameter></function>");
            assert_eq!(read(name, &call), json!([["f", {key: expected}]]), "{call}");
        }
    }
}
