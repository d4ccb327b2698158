//! The bytes that a token stands for, which need not be whole characters.

use ferl_base::Result;
use ferl_data::Tokenizer;

/// `is_first` matters to SentencePiece, which drops the space before a text's first word.
pub fn token_bytes(tokenizer: &Tokenizer, id: u32, is_first: bool) -> Result<Vec<u8>> {
    let alone = tokenizer.decode(&[id], false)?;
    if alone.contains(char::REPLACEMENT_CHARACTER) {
        let bytes = tokenizer.piece(id).and_then(|piece| raw_bytes(&piece));
        return Ok(bytes.unwrap_or(alone.into_bytes()));
    }
    if is_first {
        return Ok(alone.into_bytes());
    }
    let twice = tokenizer.decode(&[id, id], false)?;
    Ok(twice.strip_prefix(&alone).unwrap_or(&alone).into())
}

/// Whether transformers' `skip_special_tokens` leaves it out.
pub fn is_special(tokenizer: &Tokenizer, id: u32) -> Result<bool> {
    Ok(tokenizer.decode(&[id], true)? != tokenizer.decode(&[id], false)?)
}

/// Vocabularies write bytes either as in `<0xE2>`, or each as a letter of GPT-2's alphabet.
fn raw_bytes(piece: &str) -> Option<Vec<u8>> {
    match piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        Some(hex) => u8::from_str_radix(hex, 16).ok().map(|byte| vec![byte]),
        None => piece.chars().map(byte_of_letter).collect(),
    }
}

/// A visible Latin-1 letter is its own byte. The other bytes, in order, are written from U+0100 on.
fn byte_of_letter(letter: char) -> Option<u8> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(is_visible),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_visible(byte)).nth(letter as usize - 0x100),
    }
}
