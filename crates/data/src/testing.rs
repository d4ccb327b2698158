//! Fixtures that the tests share.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use ferl_base::Result;
use ferl_media::MediaStore;
use ferl_media::testing::StandIn;
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::{MemoryRows, RowSource, Tokenizer};

pub fn testdata(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(name)
}

pub fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    fs::write(&path, content).unwrap();
    path
}

pub fn message_of<T>(result: Result<T>) -> String {
    result.err().expect("an error").to_string()
}

#[track_caller]
pub fn assert_mentions<T>(result: Result<T>, expected: &str) {
    let message = message_of(result);
    assert!(message.contains(expected), "{expected:?} is not in {message:?}");
}

pub fn memory(rows: impl IntoIterator<Item = Value>) -> Box<dyn RowSource> {
    let rows = rows.into_iter().map(|row| row.as_object().unwrap().clone());
    Box::new(MemoryRows::new("rows", rows.collect()))
}

/// A folder whose tokenizer has a token for each byte and one for a pair of newlines. The file
/// asks for truncation and padding, and only the config declares the markers.
pub fn tokenizer_folder(mut config: Value) -> TempDir {
    let mut pieces: Vec<String> = ByteLevel::alphabet().iter().map(char::to_string).collect();
    pieces.sort();
    pieces.push("ĊĊ".to_owned());
    let vocab: Map<_, _> = pieces.into_iter().zip((0..).map(Value::from)).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let digits = json!({"type": "Digits", "individual_digits": true});
    let file = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": [["Ċ", "Ċ"]]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, bytes]},
        "post_processor": bytes,
        "decoder": bytes,
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"},
    });
    let markers = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|bos|>"];
    let declare =
        |(id, text): (u32, &str)| (id.to_string(), json!({"content": text, "special": true}));
    config["added_tokens_decoder"] = Value::Object((257..).zip(markers).map(declare).collect());
    config["eos_token"] = json!("<|im_end|>");
    let folder = tempfile::tempdir().unwrap();
    write(&folder, "tokenizer.json", file.to_string());
    write(&folder, "tokenizer_config.json", config.to_string());
    write(&folder, "special_tokens_map.json", r#"{"bos_token": {"content": "<|bos|>"}}"#);
    folder
}

/// Adds tokens, each special or not, to a [`tokenizer_folder`].
pub fn with_added_tokens(folder: TempDir, tokens: &[(&str, bool)]) -> TempDir {
    let config = fs::read(folder.path().join("tokenizer_config.json")).unwrap();
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    for (id, (text, special)) in (261..).zip(tokens) {
        config["added_tokens_decoder"][id.to_string()] =
            json!({"content": text, "special": special});
    }
    write(&folder, "tokenizer_config.json", config.to_string());
    folder
}

/// A tokenizer with one of the templates in `testdata`.
pub fn tokenizer(template: &str, variables: Value) -> Arc<Tokenizer> {
    let source = fs::read_to_string(testdata(template)).unwrap();
    let folder = tokenizer_folder(json!({"chat_template": source}));
    Arc::new(Tokenizer::load(folder.path(), None, variables.as_object().unwrap()).unwrap())
}

/// A tokenizer that reads images, with a token for each byte of a file, and the number of images
/// that it has processed. Its template is `vision.jinja` unless another's source is given.
pub fn vision_tokenizer(
    template: Option<&str>,
    variables: Value,
) -> (Arc<Tokenizer>, Arc<AtomicUsize>) {
    let source = fs::read_to_string(testdata("vision.jinja")).unwrap();
    let tokens = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"].map(|text| (text, true));
    let folder = with_added_tokens(tokenizer_folder(json!({"chat_template": source})), &tokens);
    let variables = variables.as_object().unwrap();
    let mut tokenizer = Tokenizer::load(folder.path(), template, variables).unwrap();
    let mut processor = StandIn::default();
    processor.placeholder.1 = tokenizer.token_id(processor.placeholder.0).unwrap();
    let processed = processor.processed.clone();
    tokenizer.set_media(Ok(MediaStore::new(Box::new(processor))));
    (Arc::new(tokenizer), processed)
}
