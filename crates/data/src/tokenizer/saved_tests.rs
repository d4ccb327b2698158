use std::fs;

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::testing::{assert_mentions, tokenizer_folder, with_added_tokens, write};

fn load(folder: &Path, arguments: Value) -> Tokenizer {
    Tokenizer::load(folder, None, arguments.as_object().unwrap()).unwrap()
}

fn with_template(template: &str, arguments: Value) -> Tokenizer {
    load(tokenizer_folder(json!({"chat_template": template})).path(), arguments)
}

fn saved(tokenizer: &Tokenizer) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    tokenizer.save(folder.path()).unwrap();
    folder
}

fn render(folder: &Path, arguments: Value) -> Result<String> {
    load(folder, arguments).render(&[], &[], true)
}

fn read(folder: &TempDir, name: &str) -> Value {
    serde_json::from_slice(&fs::read(folder.path().join(name)).unwrap()).unwrap()
}

#[test]
fn template_arguments_follow_the_files_and_explicit_ones_win() {
    let arguments = json!({"tone": "dry", "style": "short", "continue_final_message": true});
    let mut tokenizer = with_template("{{ tone }} {{ style }}", arguments.clone());
    tokenizer.store_arguments(&arguments);
    let export = saved(&load(saved(&tokenizer).path(), json!({})));
    assert_eq!(render(export.path(), json!({})).unwrap(), "dry short");
    assert!(!load(export.path(), json!({})).continues_final_message());

    let mut next = load(export.path(), json!({"tone": "warm"}));
    next.store_arguments(&json!({"tone": "warm"}));
    assert_eq!(render(saved(&next).path(), json!({})).unwrap(), "warm short");
}

#[test]
fn a_secret_argument_is_named_and_not_stored() {
    let mut tokenizer = with_template("{{ badge }}", json!({"badge": "canary", "key": "canary"}));
    tokenizer.store_arguments(&json!({"badge": "${oc.env:BADGE}", "key": "${oc.env:KEY}"}));
    let folder = saved(&tokenizer);
    assert!(!read(&folder, "tokenizer_config.json").to_string().contains("canary"));
    assert_mentions(render(folder.path(), json!({})), "the template argument `badge`");
    assert_eq!(render(folder.path(), json!({"badge": "new"})).unwrap(), "new");
}

#[test]
fn the_date_follows_the_files() {
    let mut tokenizer = with_template("{{ strftime_now('%d %b %Y') }}", json!({}));
    tokenizer.set_date("2024-02-29T23:30:00-08:00").unwrap();
    assert_eq!(render(saved(&tokenizer).path(), json!({})).unwrap(), "29 Feb 2024");
    assert_mentions(tokenizer.set_date("today"), "`today` cannot be read");
}

#[test]
fn a_checkpoint_without_the_entry_is_completed_from_its_manifest() {
    let checkpoint = tempfile::tempdir().unwrap();
    let weights = checkpoint.path().join("actor/huggingface");
    fs::create_dir(weights.parent().unwrap()).unwrap();
    let template = "{{ tone }}{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}";
    fs::rename(tokenizer_folder(json!({"chat_template": template})).keep(), &weights).unwrap();
    let data = json!({"apply_chat_template_kwargs": {"tone": "dry", "key": "canary"}});
    write(
        &checkpoint,
        "checkpoint.json",
        json!({"command": "sft", "settings": {"data": data}}).to_string(),
    );
    let export = saved(&load(&weights, json!({})));
    assert_eq!(render(export.path(), json!({})).unwrap(), "dry");
    assert_eq!(read(&export, "generation_config.json"), json!({"eos_token_id": [259]}));
    assert!(!read(&export, "tokenizer_config.json").to_string().contains("canary"));
}

#[test]
fn sft_declares_the_end_marker_beside_those_that_the_model_had() {
    let template = "{% for m in messages %}{{ m.content }}</answer><|eot_id|>\n{% endfor %}";
    let base = tokenizer_folder(json!({"chat_template": template}));
    let base = with_added_tokens(base, &[("</answer>", false)]);
    write(&base, "config.json", r#"{"eos_token_id": 7, "pad_token_id": 3}"#);
    let mut tokenizer = load(base.path(), json!({}));
    assert!(!saved(&tokenizer).path().join("generation_config.json").exists());
    assert!(tokenizer.prepare_for_sft(&SftDataSettings::default()).unwrap());

    let adapter = saved(&tokenizer);
    let expected = json!({"pad_token_id": 3, "eos_token_id": [7, 259]});
    assert_eq!(read(&adapter, "generation_config.json"), expected);

    let export = tempfile::tempdir().unwrap();
    write(&export, "generation_config.json", r#"{"top_k": 5, "eos_token_id": [8]}"#);
    load(adapter.path(), json!({})).save(export.path()).unwrap();
    let expected = json!({"top_k": 5, "eos_token_id": [8, 259]});
    assert_eq!(read(&export, "generation_config.json"), expected);
    assert_eq!(load(export.path(), json!({})).eos_ids(), [258, 259]);
}

#[test]
fn sft_keeps_its_default_for_thinking_and_says_when_turns_have_no_end_marker() {
    let template = "{{ enable_thinking }}{% for m in messages %}{{ m.content }}.{% endfor %}";
    let data = SftDataSettings { enable_thinking_default: Some(false), ..Default::default() };
    let mut tokenizer = with_template(template, json!({"enable_thinking": true}));
    assert!(!tokenizer.prepare_for_sft(&data).unwrap());
    tokenizer.store_arguments(&json!({"enable_thinking": true}));
    assert_eq!(render(saved(&tokenizer).path(), json!({})).unwrap(), "False");

    let mut continuing = with_template(template, json!({"continue_final_message": true}));
    assert_mentions(continuing.prepare_for_sft(&data), "SFT learns whole turns");
}
