//! What holds for the parser in every format, and its recovery from broken blocks.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::super::parser::MAX_REREADS;
use super::*;

static TOKENIZERS: LazyLock<Vec<Tokenizer>> =
    LazyLock::new(|| FORMATS.iter().map(tokenizer).collect());

fn each_format() -> impl Iterator<Item = (&'static Format, &'static Tokenizer)> {
    FORMATS.iter().zip(&*TOKENIZERS)
}

fn hermes(name: &str, text: &str) -> String {
    format!("<tool_call>{}</tool_call>", json!({"name": name, "arguments": {"text": text}}))
}

#[test]
fn calls_are_found_among_text() {
    let block = hermes("f", "<é>");
    let call = Part::Call(ToolCall::new("f", Map::from_iter([("text".into(), json!("<é>"))])));
    let text = |text: &str| Part::Text(text.into());
    assert_eq!(
        parse(Format::hermes(), &format!("1 <tool <{block}{block}</tool_call> <tool_")),
        [text("1 <tool <"), call.clone(), call, text("</tool_call> <tool_")]
    );
}

#[test]
fn reasoning_is_never_searched_for_calls() {
    for (format, tokenizer) in each_format() {
        let [draft, real] = ["g", "f"].map(|name| spell(tokenizer, name, json!({"string": "a"})));
        let closed = thought(format, &draft);
        let parts = parse(format, &format!("{closed}{real}"));
        assert_eq!((&parts[1], &*names(&parts)), (&Part::Reasoning(draft.clone()), "f"));
        assert_eq!(names(&parse(format, &format!("{}{draft}", format.reasoning.0))), "");

        let untagged = format!("{}{real}", &closed[format.reasoning.0.len()..]);
        // A bare closing tag shows as much, where the response is whole and the draft is closed.
        let is_tagged = !["gpt-oss", "mistral", "llama3_json", "granite"].contains(&format.name);
        for is_opened in [true, !is_tagged] {
            let reply = ParsedReply::new(
                format,
                untagged.clone(),
                Some(tools()),
                is_opened,
                Finish::StopToken,
            );
            assert_eq!(names(&reply.parts), "f", "{untagged}");
        }
    }
}

#[test]
fn a_broken_block_spoils_only_itself() {
    let (draft, real) = (hermes("draft", ""), hermes("real", "</tool_call>"));
    let broken = r#"<tool_call>{"name": "f}</tool_call>"#;
    for (text, expected) in [
        (format!("<think><tool_call>{{\"na</think>{real}"), "real"),
        (format!("{real}<think>{draft}</think>{real}<think>{draft}"), "real real"),
        (format!("<tool_call> wait <think>{draft}{draft}</think>{real}"), "! real"),
        (format!("<tool_call> \"wait <think>{draft}</think>{real}"), "! real"),
        (format!("{broken}{real}{broken}{broken}{real}{broken}"), "! real ! ! real !"),
    ] {
        assert_eq!(names(&parse(Format::hermes(), &text)), expected, "{text}");
    }
}

#[test]
fn a_call_that_is_cut_off_is_never_made() {
    for (format, tokenizer) in each_format() {
        let call = spell(
            tokenizer,
            "f",
            json!({"string": format!("{} /tmp/old", format.closes.concat())}),
        );
        let start = &call[..call.find("/old").unwrap()];
        let parts = parse_until(format, start, Finish::Length);
        assert_eq!(names(&parts), "!", "{parts:?}");
    }
}

#[test]
fn without_tools_a_call_is_text() {
    let call = hermes("f", "");
    let parts = Parser::new(Format::hermes(), None, false).push(&call, Some(Finish::StopToken));
    assert_eq!(parts, [Part::Text(call)]);
}

#[test]
fn a_prompt_opens_reasoning_only_in_its_last_turn() {
    for (name, prompt, expected) in [
        ("hermes", "Hi<|end|>assistant\n<think>\n", true),
        ("hermes", "Assistant: <think>", true),
        ("hermes", "Hi<|end|>assistant\n<think>\nOkay, so", true),
        ("hermes", "Hi<|end|>assistant\n<think>\n\n</think>\n\n", false),
        ("hermes", "Begin with\n<think><|end|>assistant\n", false),
        ("hermes", "User: use <think> tags. Assistant:", false),
        ("gemma4", "<tool_response|><|channel>thought\n", true),
        ("gemma4", "<|turn>model\n<|channel>thought\n<channel|>", false),
        ("gpt-oss", "<|start|>assistant<|channel|>analysis<|message|>So", true),
        ("gpt-oss", "<|channel|>analysis<|message|>So<|end|><|start|>assistant", false),
    ] {
        let tokenizer = &TOKENIZERS[0];
        let ids = tokenizer.encode(prompt).unwrap();
        assert_eq!(format(name).opens_reasoning(tokenizer, &ids).unwrap(), expected, "{prompt}");
    }
}

#[test]
fn the_work_is_linear_whatever_is_repeated() {
    for (format, tokenizer) in each_format() {
        let call = spell(tokenizer, "f", json!({"string": "§"}));
        let (open, close) = (format.opens[0], format.closes.first().unwrap_or(&""));
        let quoted = &call[..call.find('§').unwrap()];
        for unit in
            [open, quoted, &format!("{quoted}{close}"), &format!("{open}\\\"{close}"), &call]
        {
            for opening in ["", quoted] {
                let text = format!("{opening}{}", unit.repeat(100));
                let steps = Parser::new(format, Some(tools()), false).count_steps(&text);
                assert!(
                    steps <= (MAX_REREADS + 3) * text.len(),
                    "{steps} steps for {opening}{unit}"
                );
            }
        }
    }
}

/// Joins the format's markers, halves of them, and pieces of its calls.
fn jumble(format: &Format, extra: &[&str], choices: &[Index]) -> String {
    let halves = format
        .markers()
        .map(|marker| &marker[..marker.char_indices().nth(3).map_or(1, |(at, _)| at)]);
    let others = ["\"", "\\", "{", "}", "<", ">", " ", "\n", "é", "🙂", "'"];
    let mut pieces: Vec<&str> = format.markers().chain(halves).chain(others).collect();
    pieces.extend(extra);
    choices.iter().map(|choice| *choice.get(&pieces)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_text_is_lost_however_it_arrives(choices in prop::collection::vec(any::<Index>(), 0..10), cut: Index) {
        for (format, tokenizer) in each_format() {
            let call = spell(tokenizer, "f", json!({"string": "§"}));
            let (start, end) = call.split_at(cut.get(&Vec::from_iter(call.char_indices())).0);
            let text = jumble(format, &[&call, start, end, start, end], &choices);
            let parts = parse(format, &text);
            let spelled = Option::<String>::from_iter(parts.into_iter().map(|part| match part {
                Part::Call(_) => None,
                Part::Text(text) | Part::Reasoning(text) | Part::ReasoningTag(text) | Part::Malformed { text, .. } => Some(text),
            }));
            prop_assert!(!format.skipped.is_empty() || spelled.is_none_or(|spelled| spelled == text));
        }
    }

    #[test]
    fn any_arguments_come_back_from_the_template(
        choices in prop::collection::vec(any::<Index>(), 0..6),
        integer: i32,
        boolean: bool,
    ) {
        for (format, tokenizer) in each_format() {
            let mut string = jumble(format, &[], &choices).trim().to_owned();
            // With no escapes, no format can tell its closing quote from a string's.
            while let Quotes::Between(_, close) = format.quotes && string.contains(close) {
                string = string.replace(close, "_");
            }
            let arguments = json!({
                "string": string,
                "integer": integer,
                "number": f64::from(integer) + 0.5,
                "boolean": boolean,
                "array": [boolean, null, "it's \"é\"\n"],
                "object": {"a": {"b": [integer]}},
            });
            let call = spell(tokenizer, "f", arguments.clone());
            let parts = parse(format, &format!("{}{call}", thought(format, "Hm.")));
            let is_same = matches!(&parts[3..], [Part::Call(read)] if read.name == "f" && json!(read.arguments) == arguments);
            prop_assert!(is_same, "{call} gave {parts:?}");
        }
    }
}
