//! Tells the unit after a value from words and variables that are a part of the value.

use super::markup::TEXT;

/// The short and long names of common units, in the singular.
#[rustfmt::skip]
const MEASURES: &[&[&str]] = &[
    &["mm", "millimeter", "millimetre"], &["cm", "centimeter", "centimetre"], &["m", "meter", "metre"],
    &["km", "kilometer", "kilometre"], &["in", "inch", "inche"], &["ft", "foot", "feet"],
    &["yd", "yard"], &["mi", "mile"], &["mg", "milligram"], &["g", "gm", "gram"], &["kg", "kilogram"],
    &["lb", "pound"], &["oz", "ounce"], &["ml", "milliliter", "millilitre"], &["liter", "litre"],
    &["sec", "second"], &["min", "minute"], &["hr", "hour"], &["deg", "degree"], &["sq", "square"],
    &["%", "percent"], &["mph"], &["kmph"], &["usd", "dollar"], &["st", "nd", "rd", "th"],
];

/// Words that change the value before them, or take it back.
#[rustfmt::skip]
const NOT_UNITS: &[&str] = &[
    "or", "and", "not", "no", "plus", "minus", "over", "mod", "squared", "cubed", "factorial", "half",
    "halves", "thirds", "fourths", "fifths", "tenths", "dozen", "hundred", "thousand", "million",
    "billion", "trillion", "pi", "e", "i", "abc", "sin", "cos", "tan", "log", "sqrt", "root",
];

/// A cleaned answer's value, and its unit in one spelling if it has one.
pub fn split(text: &str) -> (&str, Option<String>) {
    let pattern = regex!(concat!(
        r"^(.*(?:[0-9})]|\\pi\b|(?:hundred|thousand|[a-z]+llion)\b))",
        r"([ ~]*[\p{L}%][\p{L} ~./]*(?:\^\{[23]\})?)$"
    ));
    let Some((_, [value, unit])) = pattern.captures(text).map(|parts| parts.extract()) else {
        return (text, None);
    };
    let lowered = unit.to_lowercase().replace('.', "");
    let words =
        Vec::from_iter(lowered.split([' ', TEXT, '/', '^']).filter(|word| !word.is_empty()));
    let (first, is_apart) = (words[0], unit.starts_with(' '));
    let is_unit = unit.trim_start().starts_with([TEXT, '%'])
        || (measure(first).is_some() && (is_apart || first.len() > 1))
        || (is_apart && is_word(first))
        || regex!(r"^[\p{Han}--[或和百千万亿]]+$").is_match(first);
    if !is_unit || words.iter().any(|word| NOT_UNITS.contains(word)) {
        return (text, None);
    }
    let name = |word| match word {
        // Outside a unit these letters are variables.
        "h" => "hr",
        "s" => "sec",
        "mph" => "mihr",
        "per" => "",
        _ => measure(word).unwrap_or(singular(word)),
    };
    let unit = String::from_iter(words.into_iter().map(name));
    let power = |word, power| Some(format!("{}{{{power}}}", unit.strip_prefix(word)?));
    (value, power("sq", 2).or(power("cubic", 3)).or(Some(unit)))
}

/// Whether these letters are more likely a word than a product of variables.
pub fn is_word(text: &str) -> bool {
    text.chars().all(char::is_alphabetic)
        && text.len() >= 3
        && text.to_lowercase().contains(['a', 'e', 'i', 'o', 'u'])
}

fn singular(word: &str) -> &str {
    word.strip_suffix('s').filter(|rest| rest.len() > 1).unwrap_or(word)
}

fn measure(word: &str) -> Option<&'static str> {
    MEASURES.iter().find(|names| names.contains(&singular(word))).map(|names| names[0])
}
