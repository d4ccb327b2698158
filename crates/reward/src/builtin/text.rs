//! String operations that the scorers share.

/// A regular expression that is compiled on first use.
macro_rules! regex {
    ($pattern:expr) => {{
        static REGEX: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($pattern).expect("a valid pattern"));
        &*REGEX
    }};
}

/// Python counts the four ASCII separators as whitespace too.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

pub fn strip(text: &str) -> &str {
    text.trim_matches(is_space)
}

/// The words of a text, with one space between them.
pub fn collapse_spaces(text: &str) -> String {
    let words: Vec<&str> = text.split(is_space).filter(|word| !word.is_empty()).collect();
    words.join(" ")
}

/// The last `count` characters.
pub fn tail(text: &str, count: usize) -> &str {
    let start = text.char_indices().rev().take(count).last();
    start.map_or("", |(index, _)| &text[index..])
}

/// What precedes the first `marker`, or the whole text.
pub fn before<'a>(text: &'a str, marker: &str) -> &'a str {
    text.split_once(marker).map_or(text, |(head, _)| head)
}

/// What follows the last `marker`.
pub fn after_last<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    text.rsplit_once(marker).map(|(_, rest)| rest)
}

/// The first group of the last match.
pub fn last_capture<'a>(pattern: &regex::Regex, text: &'a str) -> Option<&'a str> {
    Some(pattern.captures_iter(text).last()?.get(1)?.as_str())
}

/// Makes each replacement in turn, so a later one sees the results of those before it.
pub fn replace_each(text: &str, pairs: &[(&str, &str)]) -> String {
    pairs.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to))
}

/// The text up to and including the brace that closes its first group. `\{` opens none.
pub fn through_closing_brace(text: &str) -> Option<&str> {
    let (mut depth, mut is_escaped) = (0_isize, false);
    let end = text.bytes().position(|byte| {
        if std::mem::take(&mut is_escaped) {
            return false;
        }
        is_escaped = byte == b'\\';
        depth += isize::from(byte == b'{') - isize::from(byte == b'}');
        byte == b'}' && depth == 0
    })?;
    Some(&text[..=end])
}

/// An expression in the form that Math-Verify extracts whole.
pub fn boxed(expression: &str) -> String {
    format!(r"\boxed{{{expression}}}")
}
