//! Finds the answer in a box, or in a line of prose.

use std::borrow::Cow;

use super::markup::clean;
use super::number;
use crate::builtin::text::{before, strip, through_closing_brace};

/// No answer has more parts, and a model that repeats itself can write thousands.
const MOST_BOXES: usize = 64;

/// Where the last box begins.
pub fn last_box_start(text: &str) -> Option<usize> {
    text.rfind(r"\boxed").max(text.rfind(r"\fbox"))
}

/// The last box, with its command. `None` if that one is never closed.
pub fn last_box(text: &str) -> Option<&str> {
    box_at_start(&text[last_box_start(text)?..])
}

fn box_at_start(text: &str) -> Option<&str> {
    let rest = after_command(text)?;
    match rest.trim_start().starts_with('{') {
        true => through_closing_brace(text),
        false => rest.starts_with(' ').then(|| before(before(text, "$"), "\n")),
    }
}

fn after_command(text: &str) -> Option<&str> {
    text.strip_prefix(r"\boxed").or_else(|| text.strip_prefix(r"\fbox"))
}

/// What a box holds. `None` if `text` is anything else.
pub fn box_content(text: &str) -> Option<&str> {
    let rest = after_command(text)?;
    match rest.trim_start().strip_prefix('{') {
        Some(content) => content.strip_suffix('}'),
        None => rest.strip_prefix(' '),
    }
}

/// What the last box holds. Boxes that are joined by a comma, `and` or `or` are one list.
pub fn boxed_answer(text: &str) -> Option<Cow<'_, str>> {
    let mut start = last_box_start(text)?;
    let mut contents = vec![box_content(box_at_start(&text[start..])?)?];
    while contents.len() < MOST_BOXES
        && let Some(earlier) = last_box_start(&text[..start])
        && let Some(whole) = box_at_start(&text[earlier..start])
        && is_conjunction(&text[earlier + whole.len()..start])
    {
        contents.extend(box_content(whole));
        start = earlier;
    }
    contents.dedup();
    contents.reverse();
    Some(if let [only] = contents[..] { only.into() } else { contents.join(", ").into() })
}

fn is_conjunction(between: &str) -> bool {
    regex!(r"^(?:,|,? ?~?(?:and|or)) ?(?:\w ?= ?)?$")
        .is_match(clean(&format!("0{between}0")).trim_matches('0').trim())
}

/// A line that follows words such as "Answer:". It may go on after its answer.
pub struct Statement {
    /// The whole line, cleaned.
    pub whole: String,
    /// The part of it that is a box, a formula among words, or what follows "is", cleaned.
    pub part: Option<String>,
    /// The number that the answer begins with, if nothing after it changes or disputes it.
    pub number: Option<String>,
}

impl Statement {
    /// Reads the first line of `text` that has any content.
    pub fn read(text: &str) -> Self {
        let opening = regex!(r"^(?:[\s:]|\*\*|\\\[|\$\$|(?i:(?:final )?answer\**(?::| *\n)))*")
            .find(text)
            .map_or(0, |all| all.end());
        let line = strip(before(&text[opening..], "\n"));
        let whole = clean(line);
        let is_second_guess = regex!(r"[0-9].*\bor\W*$").is_match(before(line, r"\boxed"));
        let part = match boxed_answer(line) {
            Some(content) if !is_second_guess => Some(clean(&content)),
            _ => formula_among_words(line).map(clean),
        };
        let number = leading_number(part.as_ref().unwrap_or(&whole)).map(str::to_owned);
        Self { whole, part, number }
    }

    /// For a text that is all answer, as a box's content is.
    pub fn exactly(text: &str) -> Self {
        Self { whole: clean(text), part: None, number: None }
    }

    /// The narrowest reading.
    pub fn answer(&self) -> &str {
        self.number.as_ref().or(self.part.as_ref()).unwrap_or(&self.whole)
    }
}

/// The formula in "the sum is $x+1$, as shown" or "it is 5", or in "$x+1$, as shown".
fn formula_among_words(line: &str) -> Option<&str> {
    let lead = regex!(r"^\p{L}[\p{L} '+]*?(?:\s\$[^$]+\$[\p{L} ]*?)?\b(?:is|are|be|equals):?\s");
    let rest = lead.find(line).map_or(line, |lead| &line[lead.end()..]);
    let formula = regex!(r"^\s*(\$[^$]+\$|\\\(.+?\\\))[.,]?\s+(\p{L}{2,}|I\b)").captures(rest);
    match formula.map(|parts| parts.extract()) {
        Some((_, [formula, _])) if !regex!(r"\b(or|and|to)\s+(\$|\\\(|[0-9])").is_match(rest) => {
            Some(formula)
        }
        _ => (rest.len() < line.len()).then_some(rest),
    }
}

fn leading_number(text: &str) -> Option<&str> {
    let number =
        regex!(&format!(r"^(?:\pL ?= ?)?({})", number::pattern())).captures(text)?.get(1)?;
    let goes_on = regex!(concat!(
        // Arithmetic, a list, a time of day or a range.
        r"^ ?%? ?(?:[-+*/=:,;&<>]| x |~?(?:and|to|plus|minus|times|over)\b)? ?-?\.?[0-9]|",
        r"^ ?[-+*=<>] ?(?:[(\\]|\pL\b)|^ ?/ ?[(\\]|^ ?[\\^_]|^\(|^!+ ?[-+*/=]|",
        r"^ ?[|÷] ?[0-9]|^ ?\p{No}|^[MB]\b|^[ ~]*and a half|^[\pL ~]*[-+*/÷][^.(,]*=|^ \pL+, [0-9]+ \pL+(?:,|$)|",
        r"^ ?(?:sin|cos|tan|ln|log)\b|^[xyz]{2,}\b|",
        // A variable or a function, but not a unit of one letter.
        r"^ ?(?:[b-fi-knp-rt-z]\b|pi\b|sqrt|squared|cubed|factorial|dozen)|^a\b|^K\b|",
        // A second answer, or the rest of a measure in two units.
        r"^[^.]*\bor\b[^.]*[0-9]|^[ ~]*or\b|^ ?(?:[,;]|~?and) ?\pL ?=|",
        r"^[ ~]*(?:h|hrs?|hours?|min|minutes?|ft|feet|dollars?)[ ~]*(?:and )?[0-9]",
    ));
    (!goes_on.is_match(&text[number.end()..])).then_some(number.as_str())
}

/// The last number of all, as it is written.
pub fn last_number(text: &str) -> Option<&str> {
    // The sign of "3-2" belongs to neither number.
    let pattern = regex!(&format!(r"(?:^|[^\w.)])({})|({})", number::pattern(), number::DECIMAL));
    let found = pattern.captures_iter(text).last()?;
    Some(found.get(1).or(found.get(2))?.as_str())
}
