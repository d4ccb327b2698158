//! DAPO's maths scorer: the line after `Answer:`, else the last box.

use regex::Match;
use serde_json::{Value, json};

use super::answer::find::{Statement, boxed_answer, last_box_start};
use super::answer::{Truth, clean, spelling};
use super::text::{after_last, tail};

const NO_ANSWER: &str = "[INVALID]";

/// A label that is further from the end, in characters, gives way to a later box: it was a draft.
const ENDING: usize = 300;

/// `pause` limits the search for a box to what follows 100 characters before it, within the ending.
pub fn score(solution: &str, truth: &Truth, box_only: bool, pause: Option<i64>) -> Value {
    let searched = pause.map_or(solution, |pause| box_window(tail(solution, ENDING), pause));
    let (acc, pred) = match (labelled(solution).filter(|_| !box_only), boxed_answer(searched)) {
        (Some(line), _) => {
            (truth.grade_statement(&line) == Some(true), Some(spelling(line.answer())))
        }
        (None, Some(content)) => {
            let answer = clean(&content);
            (truth.accepts(&answer), Some(spelling(&answer)))
        }
        (None, None) => (false, (!box_only).then(|| NO_ANSWER.to_owned())),
    };
    json!({"score": if acc { 1.0 } else { -1.0 }, "acc": acc, "pred": pred})
}

/// The line after the last label, unless a later box holds the answer.
fn labelled(solution: &str) -> Option<Statement> {
    // A label in the reasoning is a draft.
    let solution = after_last(solution, "</think>").unwrap_or(solution);
    let labels = regex!(r"(?i)answer[\s*_}]*[:：](?:\*\*|__|\*\s| ?\})?").find_iter(solution);
    let labels = Vec::from_iter(labels.filter(|label| label.end() < solution.len()));
    // "Let me check the answer: it fits" takes nothing back.
    let is_remark = |label: &Match<'_>| {
        let introduces_a_check = regex!(r"(?i)(verify|check|confirm)\w* (the|this|our|my) $");
        introduces_a_check.is_match(tail(&solution[..label.start()], 20))
            || (label.as_str().starts_with('a')
                && regex!(r"^ \pL+ [\pL ,.'!]+(\n|$)").is_match(&solution[label.end()..]))
    };
    let label = labels.iter().rfind(|label| !is_remark(label)).or(labels.last())?;
    let rest = &solution[label.end()..];
    let is_draft = tail(rest, ENDING).len() < rest.len();
    let later_lines = rest.trim_start().split_once('\n').map_or("", |(_, later)| later);
    let line = Statement::read(rest);
    let is_working =
        line.number.is_none() && regex!(r"^$|=|(^| )\pL{3,} \pL+").is_match(line.answer());
    let is_retracted =
        regex!(r"(?i)\b(wait|wrong|mistake|actually|correction)\b").is_match(later_lines);
    let gives_way = (is_draft && last_box_start(rest).is_some())
        || ((is_working || is_retracted) && last_box_start(later_lines).is_some());
    (!gives_way).then_some(line)
}

/// Python's `text[pause - 100:]`, where a negative start counts from the end.
fn box_window(text: &str, pause: i64) -> &str {
    let start = pause.saturating_sub(100);
    let distance = start.unsigned_abs() as usize;
    tail(text, if start < 0 { distance } else { text.chars().count().saturating_sub(distance) })
}
