//! `tokenizer.json`, with the changes that transformers makes as it loads the file.

use serde_json::{Value, json};
use tokenizers::normalizers::{NFC, NormalizerWrapper};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    AddedToken, DecoderWrapper, PostProcessorWrapper, Result, SplitDelimiterBehavior, Tokenizer,
};

use super::class::Class;
use super::files::Files;

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Qwen2's rule, but a combining mark belongs to its word.
const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The tokenizer, and the token that the model's processor has it put before a text.
pub(super) fn load(files: &Files) -> Result<(Tokenizer, Option<u32>)> {
    let mut tokenizer = Tokenizer::from_bytes(&files.vocabulary)?;
    tokenizer.with_truncation(None)?.with_padding(None);
    let bos = files.special_tokens.get("bos_token").and_then(Value::as_str);
    let mut first_id =
        bos.and_then(|bos| tokenizer.token_to_id(bos)).filter(|_| files.has_processor);
    if first_id.is_some() && tokenizer.encode_fast("", true)?.get_ids().first() != first_id.as_ref()
    {
        first_id = None;
    }
    // Templates write their own special tokens, and a post-processor would trim the offsets.
    tokenizer.with_post_processor(None::<PostProcessorWrapper>);
    if matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_))) {
        split_words_by_class(&mut tokenizer, files)?;
    } else if matches!(Class::of(files), Class::Llama | Class::CodeLlama) {
        mark_spaces_as_llama_does(&mut tokenizer, files)?;
    }
    add_declared_tokens(&mut tokenizer, files)?;
    Ok((tokenizer, first_id))
}

/// For these classes transformers 5 takes only the vocabulary and merges from the file. SmolLM2
/// is affected: its file splits digits off first, which changes the ids of `"\n\n1"`.
fn split_words_by_class(tokenizer: &mut Tokenizer, files: &Files) -> Result<()> {
    let prefix_space = files.flag("add_prefix_space").unwrap_or(false);
    match Class::of(files) {
        class @ (Class::Qwen2 | Class::Qwen3_5) => {
            let pattern = if class == Class::Qwen2 { QWEN2_WORDS } else { QWEN3_5_WORDS };
            let pattern = SplitPattern::Regex(pattern.to_owned());
            let words = Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?;
            let bytes = ByteLevel::new(prefix_space, true, false);
            tokenizer.with_normalizer(Some(NFC))?;
            tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
        }
        Class::Gpt2 => {
            tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
            tokenizer.with_pre_tokenizer(Some(ByteLevel::new(prefix_space, true, true)));
        }
        _ => {}
    }
    Ok(())
}

/// Older files put `▁` before the text after each special token. transformers 5 does that only
/// with `legacy`, whatever the file says. Byte-level files that name Llama's class keep their rule.
fn mark_spaces_as_llama_does(tokenizer: &mut Tokenizer, files: &Files) -> Result<()> {
    let stages = json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()]);
    if stages.to_string().contains("ByteLevel") {
        return Ok(());
    }
    let is_legacy = Class::of(files) == Class::Llama && files.flag("legacy") == Some(true);
    let scheme = match files.flag("add_prefix_space") {
        Some(false) => PrependScheme::Never,
        _ if is_legacy => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if scheme != PrependScheme::Never {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let decoder = json!({"type": "Sequence", "decoders": decoders});
    tokenizer.with_decoder(Some(serde_json::from_value::<DecoderWrapper>(decoder)?));
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    Ok(())
}

/// The config may declare tokens that the file lacks, or mark more of them as special.
fn add_declared_tokens(tokenizer: &mut Tokenizer, files: &Files) -> Result<()> {
    let table = files.config.get("added_tokens_decoder").and_then(Value::as_object);
    let mut declared = Vec::new();
    for (id, token) in table.into_iter().flatten() {
        let flag = |name: &str| token[name] == true;
        let token =
            AddedToken::from(token["content"].as_str().unwrap_or_default(), flag("special"))
                .single_word(flag("single_word"))
                .lstrip(flag("lstrip"))
                .rstrip(flag("rstrip"))
                .normalized(flag("normalized"));
        declared.push((id.parse::<u32>()?, token));
    }
    declared.sort_by_key(|(id, _)| *id);
    tokenizer.add_tokens(declared.into_iter().map(|(_, token)| token))?;

    let added = tokenizer.get_added_vocabulary().get_vocab();
    let named = files.special_tokens.values().filter_map(Value::as_str);
    let missing: Vec<_> = named
        .filter(|text| !added.contains_key(*text))
        .map(|text| AddedToken::from(text, true))
        .collect();
    tokenizer.add_special_tokens(missing)?;
    Ok(())
}
