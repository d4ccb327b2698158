//! Takes from an answer the LaTeX and Markdown that change only how it looks.

use regex::Captures;

use crate::builtin::text::{collapse_spaces, replace_each};

/// Stands before what `\text` held, since that is a word and never a product of variables.
pub const TEXT: char = '~';

#[rustfmt::skip]
const SYMBOLS: &[(&str, &str)] = &[
    ("−", "-"), ("–", "-"), ("×", r"\times "), ("·", r"\cdot "), ("π", r"\pi "), ("∞", r"\infty "),
    ("≤", r"\leq "), ("≥", r"\geq "), ("<=", r"\leq "), (">=", r"\geq "), ("≠", r"\neq "),
    ("±", r"\pm "), ("√", r"\sqrt "), ("²", "^2"), ("³", "^3"), ("½", r"\frac12"), ("¼", r"\frac14"),
    ("¾", r"\frac34"), ("，", ", "), ("。", "."), ("（", "("), ("）", ")"), ("°", r"^\circ "), ("~", " "),
    ("{,}", ","), ("`", ""),
];

/// The answer in one way of writing, with single spaces where it had any.
pub fn clean(text: &str) -> String {
    let mut text = replace_each(text, SYMBOLS);
    if !text.contains(r"\begin") {
        // Outside a matrix, two backslashes are one that was escaped once too often.
        text = text.replace(r"\\", r"\");
    }
    text = rewrite(text, regex!(r",\\[!,]\s*([0-9]{3})\b"), ",${1}");
    text = regex!(r"\\([a-zA-Z]+|.)").replace_all(&text, command).into_owned();
    // Twice, for one wrapper inside another.
    for _ in 0..2 {
        let wrapper = regex!(concat!(
            r"\\(text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)|boldsymbol|operatorname|boxed)",
            r"\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
        ));
        text = wrapper.replace_all(&text, unwrapped).into_owned();
    }
    for (pattern, replacement) in [
        (regex!(r"([\w)])\*\*([0-9(])"), "${1}^${2}"),
        (regex!(r"\*\*|[$€£¥₹]|\^\s*(\\circ|\{\s*\\circ\s*\})(\s*~?[CF]\b)?"), ""),
        (regex!(r"(^|\s)__?([^_]+)__?($|[\s.,])"), "${1}${2}${3}"),
        (regex!(r"^\s*[a-z]\s*\\in\b"), ""),
        (regex!(r"(^|[^\\\w])inf(inity)?\b"), r"${1}\infty"),
        (regex!(r"(^|[(,\[])\s*\+\s*\\infty"), r"${1}\infty"),
        (regex!(r"([0-9])\^\{\s*~?(st|nd|rd|th)\s*\}"), "${1}"),
        (regex!(r"\\sqrt\s*([0-9]+|[a-zA-Z]|\\pi)"), r"\sqrt{${1}}"),
        (regex!(r"\\?sqrt\s*\(([^()]*)\)"), r"\sqrt{${1}}"),
        (regex!(r"\\frac\s*(\w|\\pi)"), r"\frac{${1}}"),
        (regex!(r"(\\frac\s*\{(?:[^{}]|\{[^{}]*\})*\})\s*(\w|\\pi)"), "${1}{${2}}"),
        (regex!(r"([\^_])\s*(-?[0-9]+|[a-zA-Z])"), "${1}{${2}}"),
        (regex!(r"\s*\{\s*"), "{"),
        (regex!(r"\s*\}"), "}"),
        (regex!(r"\s*~[\s~]*"), " ~"),
    ] {
        text = rewrite(text, pattern, replacement);
    }
    without_surroundings(&collapse_spaces(&text)).to_owned()
}

fn rewrite(text: String, pattern: &regex::Regex, replacement: &str) -> String {
    if pattern.is_match(&text) {
        pattern.replace_all(&text, replacement).into_owned()
    } else {
        text
    }
}

fn command(found: &Captures<'_>) -> String {
    match &found[1] {
        "left" | "right" | "big" | "Big" | "bigl" | "bigr" | "displaystyle" | "degree" => "",
        "!" | "$" | "(" | ")" | "[" | "]" => "",
        "," | ";" | ":" | " " | "quad" | "qquad" => " ",
        "%" => "%",
        "dfrac" | "tfrac" | "cfrac" => r"\frac",
        "le" | "leqslant" => r"\leq",
        "ge" | "geqslant" => r"\geq",
        "ne" => r"\neq",
        "lt" => "<",
        "gt" => ">",
        _ => &found[0],
    }
    .to_owned()
}

fn unwrapped(found: &Captures<'_>) -> String {
    let content = found[2].trim();
    let is_text = found[1].starts_with("text") || &found[1] == "mbox";
    if is_text && content.starts_with(char::is_alphabetic) {
        format!("{TEXT}{content} ")
    } else {
        format!(" {content} ")
    }
}

/// Without a sentence's punctuation, and without emphasis or quotes around the whole.
fn without_surroundings(mut text: &str) -> &str {
    loop {
        let bare = text.trim_start_matches([' ', ':']).trim_end_matches([' ', '.', ',', ';']);
        let inner = |mark| bare.strip_prefix(mark)?.strip_suffix(mark);
        match ['*', '_', '"', '\''].into_iter().find_map(inner) {
            Some(inner) => text = inner,
            None => return bare,
        }
    }
}

/// A cleaned answer without its spaces, except those that keep two numbers apart.
pub fn squeeze(text: &str) -> String {
    let mut squeezed = String::new();
    for word in text.split([' ', TEXT]) {
        let is_digit = |c: char| c.is_ascii_digit();
        if squeezed.ends_with(is_digit) && word.starts_with(is_digit) {
            squeezed.push(' ');
        }
        squeezed += word;
    }
    squeezed
}
