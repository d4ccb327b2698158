//! Whether two cleaned answers say the same, as far as that can be told without algebra.

use super::markup::{TEXT, squeeze};
use super::number::{DECIMAL, Number};
use super::units::{self, is_word};

/// Longer answers are only compared as text, which bounds the depth of the recursion.
const LONGEST: usize = 1000;

/// `None` if they differ in a way that algebra might explain.
pub fn compare(answer: &str, truth: &str) -> Option<bool> {
    if let Some(verdict) = numbers(answer, truth) {
        return Some(verdict);
    }
    let (squeezed, squeezed_truth) = (squeeze(answer), squeeze(truth));
    if squeezed.is_empty() || squeezed == squeezed_truth {
        return Some(!squeezed.is_empty());
    }
    if answer.len().max(truth.len()) > LONGEST {
        return None;
    }
    let rules = [lists, equations, choices, brackets, quantities, words, sums, quotients];
    let verdict = rules.into_iter().find_map(|rule| rule(answer, truth));
    verdict.or_else(|| differ_in_one_number(&squeezed, &squeezed_truth).then_some(false))
}

fn is_same(answer: &str, truth: &str) -> bool {
    compare(answer, truth) == Some(true)
}

/// For a rule that can prove two answers equal, and never unequal.
fn proof(holds: bool) -> Option<bool> {
    holds.then_some(true)
}

fn numbers(answer: &str, truth: &str) -> Option<bool> {
    let number = Number::parse(truth)?;
    let Some(answer) = Number::parse(answer) else {
        // Numbers side by side are several answers, which Math-Verify would add up.
        return regex!("^[0-9.]+( [0-9.]+)+$").is_match(answer).then_some(false);
    };
    Some(answer == number || number.is_float_of(truth, &answer))
}

/// Several values, in any order. One that offers more or fewer than the truth is wrong.
fn lists(answer: &str, truth: &str) -> Option<bool> {
    let (answers, truths) = (items(answer), items(truth));
    if answers == [answer] && truths == [truth] {
        return None;
    }
    let covers = |some: &[&str], others: &[&str], is_same: fn(&str, &str) -> bool| {
        some.iter().all(|one| others.iter().any(|other| is_same(one, other)))
    };
    if answers.len() == truths.len()
        && covers(&answers, &truths, is_same)
        && covers(&truths, &answers, |truth, answer| is_same(answer, truth))
        && repeats(&answers) == repeats(&truths)
    {
        return Some(true);
    }
    // One item may stand for several, as a range, a pair or a value with both signs does.
    let may_hold_more = |text: &str, items: &[&str]| {
        regex!(r"[<>]|\\(pm|mp|leq|geq|cup|in|begin)\b").is_match(text)
            || matches!(items, [only] if only.contains(['(', '[']) && only.contains(','))
    };
    let is_decided = answers.len() != truths.len()
        && !may_hold_more(answer, &answers)
        && !may_hold_more(truth, &truths);
    let are_numbers = answers.iter().chain(&truths).all(|item| Number::parse(item).is_some());
    (is_decided || are_numbers).then_some(false)
}

/// How often each item occurs, in rising order.
fn repeats(items: &[&str]) -> Vec<usize> {
    let count = |item: &&str| items.iter().filter(|other| squeeze(other) == squeeze(item)).count();
    let mut counts = Vec::from_iter(items.iter().map(count));
    counts.sort_unstable();
    counts
}

/// The members of a list or of a set, or else the whole.
fn items(text: &str) -> Vec<&str> {
    let set = text.strip_prefix(r"\{").and_then(|rest| rest.strip_suffix(r"\}"));
    let text = set.filter(|inner| is_balanced(inner)).unwrap_or(text).trim();
    // The comma of 100,200 may separate two numbers, unless the list has other separators.
    let groups_digits = regex!(r"[0-9],0[0-9]{2}\b").is_match(text)
        || (regex!(r"[0-9],[0-9]{3}\b").is_match(text)
            && regex!(r", |;|\b(or|and)\b").is_match(text));
    // Between inequalities, `and` and `or` mean different things.
    let separator = match (groups_digits, regex!(r"[<>]|\\[lg]eq").is_match(text)) {
        (true, true) => regex!(", |;"),
        (false, true) => regex!("[,;]"),
        (true, false) => regex!(r"(?:[,;] ?)?~?(?:\b(?:or|and)\b|或|和)|, |;"),
        (false, false) => regex!(r"(?:[,;] ?)?~?(?:\b(?:or|and)\b|或|和)|[,;]"),
    };
    split_outside_brackets(text, separator)
}

/// `x = 5` states 5. The truth `x + y = 5` is not stated by 5 alone.
fn equations(answer: &str, truth: &str) -> Option<bool> {
    let is_name = |text: &str| regex!(r"^\\?\p{L}+(_\{\w+\})?(\([\w, ]+\))?$").is_match(text);
    match (&sides(answer)[..], &sides(truth)[..]) {
        ([_], [_]) => None,
        // Every equation can be written as `... = 0`.
        ([left, "0"], [_]) if !is_name(left) && regex!(r"(^|[^\\\pL])\pL").is_match(left) => {
            Some(false)
        }
        ([.., value], [_]) => compare(value, truth),
        ([_], [name, value]) if is_name(name) => compare(answer, value),
        ([_], _) => Some(false),
        ([left, .., right], [a, b]) => proof(
            (is_same(left, a) && is_same(right, b)) || (is_same(left, b) && is_same(right, a)),
        ),
        _ => None,
    }
}

pub fn sides(text: &str) -> Vec<&str> {
    // The sign of `!=`, or one in a list or an inequality, makes no equation of the whole.
    if regex!(r"!=|[<>]|\\([lgn]eq)").is_match(text) || items(text).len() > 1 {
        return vec![text];
    }
    split_outside_brackets(text, regex!("="))
}

/// `(B) 12` is an option's letter and its value, and either states it.
fn choices(answer: &str, truth: &str) -> Option<bool> {
    let option = |text| regex!(r"^\(([A-E])\) (.+)$").captures(text).map(|parts| parts.extract().1);
    match (option(answer), option(truth)) {
        (Some([letter, value]), None) => proof(is_same(letter, truth) || is_same(value, truth)),
        (None, Some([letter, value])) => proof(is_same(answer, letter) || is_same(answer, value)),
        _ => None,
    }
}

/// Points and intervals are compared in order. Parentheses around one value say nothing.
fn brackets(answer: &str, truth: &str) -> Option<bool> {
    match (bracketed(answer), bracketed(truth)) {
        (Some((("(", ")"), values)), _) if values.len() == 1 => compare(values[0], truth),
        (_, Some((("(", ")"), values))) if values.len() == 1 => compare(answer, values[0]),
        (Some((ends, answers)), Some((true_ends, truths))) => {
            if ends != true_ends || answers.len() != truths.len() {
                return Some(false);
            }
            let verdicts = Vec::from_iter(answers.iter().zip(truths).map(|(a, b)| compare(a, b)));
            match verdicts.contains(&Some(false)) {
                true => Some(false),
                false => proof(!verdicts.contains(&None)),
            }
        }
        _ => None,
    }
}

/// The opening and the closing bracket around the whole, and the values between them.
fn bracketed(text: &str) -> Option<((&str, &str), Vec<&str>)> {
    let (_, [open, inner, close]) = regex!(r"^([(\[])(.*)([)\]])$").captures(text)?.extract();
    is_balanced(inner).then(|| ((open, close), split_outside_brackets(inner, regex!(","))))
}

/// A unit may be left off, but not replaced by another.
fn quantities(answer: &str, truth: &str) -> Option<bool> {
    let ((value, unit), (true_value, true_unit)) = (units::split(answer), units::split(truth));
    // Nobody writes a count of 25 as 2500%.
    let is_percent_of = |percent, share| {
        !regex!(r"^0*([2-9]|[1-9][0-9,]+)(\.0*)?$").is_match(share)
            && Number::parse(percent)
                .is_some_and(|n| Some(n.times_ten_to(-2)) == Number::parse(share))
    };
    match (unit.as_deref(), true_unit.as_deref()) {
        (None, None) => None,
        (Some(unit), Some(true_unit)) if unit != true_unit => Some(false),
        (Some("%"), None) if is_percent_of(value, true_value) => Some(true),
        (None, Some("%")) if is_percent_of(true_value, value) => Some(true),
        _ => compare(value, true_value),
    }
}

/// Words are compared without regard to case. Variables are not.
fn words(answer: &str, truth: &str) -> Option<bool> {
    let is_text = |text: &str| text.starts_with(TEXT) || text.eq_ignore_ascii_case("no");
    let (one, other) = (squeeze(answer).to_lowercase(), squeeze(truth).to_lowercase());
    let are_letters = one.chars().chain(other.chars()).all(char::is_alphabetic);
    (are_letters && (is_text(truth) || is_word(&other))).then_some(one == other)
}

/// The terms of a sum may come in any order.
fn sums(answer: &str, truth: &str) -> Option<bool> {
    let terms = terms(answer)?;
    proof(terms.len() > 1 && Some(terms) == self::terms(truth))
}

/// Each with its sign, sorted. `None` for anything but an algebraic expression.
fn terms(text: &str) -> Option<Vec<String>> {
    let binds_more_loosely =
        regex!(r"[<>=|:,]|\\([lgn]eq|cup|cap|in|to|pm|mp|sum|int|lim|p?mod)\b");
    if binds_more_loosely.is_match(text) || !text.contains(char::is_alphabetic) {
        return None;
    }
    let signed = squeeze(text).replace('-', "+-");
    let terms = split_outside_brackets(signed.trim_start_matches('+'), regex!(r"\+"));
    let is_whole = |term: &&str| !regex!(r"([*/]|\\cdot|\\times|\\div)$").is_match(term);
    let mut sorted = Vec::from_iter(terms.iter().map(|&term| term.to_owned()));
    sorted.sort();
    terms.iter().all(is_whole).then_some(sorted)
}

/// `-\frac{\pi}{2}`, `\frac{-\pi}{2}` and `-\pi/2` are one quotient.
fn quotients(answer: &str, truth: &str) -> Option<bool> {
    fn parts(text: &str) -> Option<String> {
        let text = squeeze(text);
        const FACTORS: &str = r"((?:[\w.^\\]|\{\w+\})+)";
        let fraction = regex!(&format!(r"^(-?)\\frac\{{(-?){FACTORS}\}}\{{([\w.]+)\}}$"));
        let slash = regex!(&format!(r"^(-?)(){FACTORS}/([0-9.]+|\pL)$"));
        let (_, [sign, own_sign, top, bottom]) =
            fraction.captures(&text).or_else(|| slash.captures(&text))?.extract();
        Some(format!("{}{top}/{bottom}", if sign == own_sign { "" } else { "-" }))
    }
    proof(parts(answer)? == parts(truth)?)
}

/// Whether they are the same text but for one number's value, which no algebra can make up for.
fn differ_in_one_number(answer: &str, truth: &str) -> bool {
    let number = regex!(DECIMAL);
    let values = |text| number.find_iter(text).map(|found| Number::parse(found.as_str()));
    number.split(answer).eq(number.split(truth))
        && values(answer).zip(values(truth)).filter(|(one, other)| one != other).count() == 1
}

fn depth_change(c: char) -> isize {
    isize::from("([{".contains(c)) - isize::from(")]}".contains(c))
}

fn is_balanced(text: &str) -> bool {
    let mut depth = 0;
    text.chars().all(|c| {
        depth += depth_change(c);
        depth >= 0
    }) && depth == 0
}

fn split_outside_brackets<'a>(text: &'a str, separator: &regex::Regex) -> Vec<&'a str> {
    let (mut parts, mut start, mut counted, mut depth) = (Vec::new(), 0, 0, 0);
    for found in separator.find_iter(text) {
        depth += text[counted..found.start()].chars().map(depth_change).sum::<isize>();
        counted = found.start();
        if depth == 0 {
            parts.push(text[start..found.start()].trim());
            start = found.end();
        }
    }
    parts.push(text[start..].trim());
    parts
}
