use std::fs;

use serde_json::json;
use tempfile::TempDir;

use super::class::Class;
use super::*;
use crate::Endings;
use crate::message::message;
use crate::testing::{assert_mentions, testdata, tokenizer, tokenizer_folder, write};

fn load(folder: &TempDir, template: Option<&str>) -> Result<Tokenizer> {
    Tokenizer::load(folder.path(), template, &Map::new())
}

fn greet(tokenizer: &Tokenizer, tools: &[Value]) -> String {
    tokenizer.render(&[message("user", "hi")], tools, true).unwrap()
}

#[test]
fn templates_render_as_in_transformers() {
    let folder = tokenizer_folder(json!({}));
    for line in fs::read_to_string(testdata("renders.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let source = match case["file"].as_str() {
            Some(file) => fs::read_to_string(testdata(file)).unwrap(),
            None => case["source"].as_str().unwrap().to_owned(),
        };
        let list = |name| case[name].as_array().cloned().unwrap_or_default();
        let variables = case["variables"].as_object().cloned().unwrap_or_default();
        let tokenizer = Tokenizer::load(folder.path(), Some(&source), &variables).unwrap();
        let text = tokenizer.render(&list("messages"), &list("tools"), true).unwrap();
        assert_eq!(text, case["expected"].as_str().unwrap());
    }
}

#[test]
fn text_survives_a_round_trip_with_nothing_added_or_cut() {
    let tokenizer = tokenizer("chatml.jinja", json!({}));
    let mut ids = tokenizer.encode("é ok<|im_end|>").unwrap();
    assert_eq!((ids.len(), ids[5]), (6, 258));
    assert_eq!((tokenizer.eos_id(), tokenizer.vocab_size()), (Some(258), 261));
    ids.insert(2, 9999);
    assert_eq!(tokenizer.decode(&ids, false).unwrap(), "é ok<|im_end|>");
    assert_eq!(tokenizer.decode(&ids, true).unwrap(), "é ok");
}

#[test]
fn the_tokenizer_class_decides_how_words_are_split() {
    let length = |class: &str, text| {
        let folder = tokenizer_folder(json!({"tokenizer_class": class}));
        load(&folder, None).unwrap().encode(text).unwrap().len()
    };
    assert_eq!(length("PreTrainedTokenizerFast", "\n\n1"), 2);
    assert_eq!(length("GPT2Tokenizer", "\n\n1"), 3);
    assert_eq!(length("PreTrainedTokenizerFast", "e\u{301}"), 3);
    assert_eq!(length("Qwen2TokenizerFast", "e\u{301}"), 2);
}

#[test]
fn some_model_types_override_the_declared_class() {
    for (model_type, class, expected) in [
        ("llama", "GPT2Tokenizer", Class::Gpt2),
        ("granitemoe", "GPT2Tokenizer", Class::Other),
        ("mistral", "LlamaTokenizer", Class::Other),
        ("got_ocr2", "Qwen2Tokenizer", Class::Other),
        ("qwen3_5", "Qwen2Tokenizer", Class::Qwen3_5),
        ("qwen3_next", "", Class::Qwen2),
    ] {
        let folder = tokenizer_folder(json!({"tokenizer_class": class}));
        write(&folder, "config.json", json!({"model_type": model_type}).to_string());
        assert_eq!(Class::of(&Files::read(folder.path()).unwrap()), expected, "{model_type}");
    }
}

#[test]
fn an_adapters_words_are_split_as_those_of_its_base() {
    let folder = tokenizer_folder(json!({"tokenizer_class": "LlamaTokenizerFast"}));
    let length = || load(&folder, None).unwrap().encode("e\u{301}").unwrap().len();
    assert_eq!(length(), 3);
    write(&folder, "base_model.json", r#"{"config": {"model_type": "qwen2"}}"#);
    assert_eq!(length(), 2);
}

#[test]
fn a_turn_suffix_does_not_start_with_llamas_space() {
    let folder = tempfile::tempdir().unwrap();
    let model = json!({"type": "BPE", "vocab": {"▁": 0, "a": 1, "\n": 2}, "merges": []});
    write(&folder, "tokenizer.json", json!({"model": model}).to_string());
    write(&folder, "tokenizer_config.json", r#"{"tokenizer_class": "LlamaTokenizer"}"#);
    let tokenizer =
        load(&folder, Some("{% for m in messages %}{{ m.content }}\n{% endfor %}")).unwrap();
    let messages = ["user", "assistant", "user"].map(|role| message(role, "a"));
    let conversation = Conversation::new(&messages, &[], Speakers::Client);
    assert_eq!(tokenizer.encode("\na\n").unwrap(), [0, 2, 1, 2]);
    assert_eq!(
        tokenizer.turn_suffix(conversation, 1, Endings::default()).unwrap().ids.unwrap(),
        [2, 1, 2]
    );
}

#[test]
fn text_may_not_give_a_token_that_the_model_lacks() {
    let mut tokenizer = load(&tokenizer_folder(json!({})), None).unwrap();
    tokenizer.limit_to(260);
    assert_eq!(tokenizer.encode("<|eot_id|>").unwrap(), [259]);
    assert_mentions(tokenizer.encode("a<|bos|>"), "`<|bos|>` (id 260), and the model has only 260");
}

#[test]
fn a_template_is_taken_from_the_place_with_the_highest_rank() {
    let folder = tokenizer_folder(json!({}));
    assert_mentions(load(&folder, None).unwrap().render(&[], &[], true), "has no chat template");
    for (file, content, expected) in [
        ("chat_template.json", r#"{"chat_template": "processor"}"#, "processor"),
        ("tokenizer_config.json", r#"{"chat_template": "config"}"#, "config"),
        ("chat_template.jinja", "file\n", "file"),
    ] {
        write(&folder, file, content);
        assert_eq!(greet(&load(&folder, None).unwrap(), &[]), expected);
    }
    assert_eq!(greet(&load(&folder, Some("{{ 'custom' }}")).unwrap(), &[]), "custom");
}

#[test]
fn saving_keeps_the_templates_in_force_after_the_source_is_gone() {
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    for (custom, expected) in
        [(None, ["plain", "tools"]), (Some("{{ bos_token }}"), ["<|bos|>"; 2])]
    {
        let original = load(&tokenizer_folder(json!({"chat_template": named})), custom).unwrap();
        let copy = tempfile::tempdir().unwrap();
        original.save(copy.path()).unwrap();
        let saved = load(&copy, None).unwrap();
        assert_eq!([greet(&saved, &[]), greet(&saved, &[json!({})])], expected);
    }
}

#[test]
fn mistakes_name_their_cause() {
    let folder = tokenizer_folder(json!({}));
    assert_mentions(
        load(&folder, Some("{% if %}")),
        "model.custom_chat_template: the chat template does not compile",
    );
    assert_mentions(load(&folder, Some("my.jinja")), "not the name of its file");
    let raising = load(&folder, Some("{{ raise_exception('Roles must alternate') }}")).unwrap();
    assert_mentions(raising.render(&[], &[], true), "Roles must alternate");
    let options = Map::from_iter([("add_generation_prompt".to_owned(), json!(true))]);
    assert_mentions(Tokenizer::load(folder.path(), None, &options), "kwargs.add_generation_prompt");
    write(&folder, "tokenizer.json", "{");
    assert_mentions(load(&folder, None), "tokenizer.json: is not a tokenizer");
    let empty = tempfile::tempdir().unwrap();
    assert_mentions(load(&empty, None), "has no tokenizer.json");
    write(&empty, "tiktoken.model", "");
    assert_mentions(load(&empty, None), "convert_tiktoken_to_fast");
}

#[test]
fn byte_order_marks_reach_no_prompt() {
    let folder = tokenizer_folder(json!({}));
    write(&folder, "chat_template.jinja", "{{ messages[0].content }}\r\n");
    for file in fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()) {
        fs::write(&file, format!("\u{feff}{}", fs::read_to_string(&file).unwrap())).unwrap();
    }
    let tokenizer = Tokenizer::load(folder.path(), None, &Map::new()).unwrap();
    let messages = [json!({"role": "user", "content": "q"})];
    assert_eq!(tokenizer.render(&messages, &[], true).unwrap(), "q");
}
