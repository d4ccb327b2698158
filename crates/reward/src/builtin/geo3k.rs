//! Geometry3K: the last box, compared symbolically, and a share of the score for thinking first.

use super::Verdict;
use super::answer::Truth;
use super::answer::find::{Statement, boxed_answer};

pub const FORMAT_SHARE: f64 = 0.1;

/// Without `is_boxed`, the whole solution is the answer.
pub fn score(solution: &str, truth: &Truth, is_boxed: bool, format_share: f64) -> Verdict {
    let wrong = format_share * f64::from(is_well_formed(solution));
    let answer = if is_boxed { boxed_answer(solution) } else { Some(solution.into()) };
    let Some(answer) = answer else {
        return Verdict::Value(wrong.into());
    };
    let right = 1.0 - format_share + wrong;
    Verdict::symbolic(&Statement::exactly(&answer), truth, right.into(), wrong.into())
}

/// It begins with its reasoning in `<think>` tags, and a box follows.
pub fn is_well_formed(solution: &str) -> bool {
    regex!(r"(?s)^<think>.*</think>.*\\boxed\{.*\}").is_match(solution)
}
