//! NuminaMath: the answer is found by its box or its wording, then compared symbolically.

use super::Verdict;
use super::answer::Truth;
use super::answer::find::{Statement, boxed_answer};
use super::text::strip;

pub fn score(solution: &str, truth: &Truth) -> Verdict {
    let statement = match boxed_answer(solution) {
        Some(content) => Statement::exactly(&content),
        None => Statement::read(worded(solution)),
    };
    Verdict::symbolic(&statement, truth, 1.0.into(), 0.0.into())
}

/// What follows the last "answer is" or the like, else the end of the last sentence.
fn worded(solution: &str) -> &str {
    if let Some(lead) = regex!(r"(?i)answers?(\**:| is| are)").find_iter(solution).last() {
        return &solution[lead.end()..];
    }
    let closer = regex!("(?i)(is|are) (the )?answer").find_iter(solution).last();
    let text = strip(closer.map_or(solution, |closer| &solution[..closer.start()]));
    let leads = regex!(r"(?i)\b(be|is|are|get|so|thus|hence|therefore),?\s|[.:]\s");
    leads.find_iter(text).last().map_or(text, |lead| &text[lead.end()..])
}
