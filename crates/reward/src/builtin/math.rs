//! MATH: the last box.

use super::answer::find::boxed_answer;
use super::answer::{Truth, clean};

pub fn is_right(solution: &str, truth: &Truth) -> bool {
    boxed_answer(solution).is_some_and(|answer| truth.accepts(&clean(&answer)))
}
