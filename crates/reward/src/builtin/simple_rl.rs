//! simpleRL's maths reward: a lenient search for the answer, then a symbolic comparison.

use std::env;

use ferl_base::{Error, Result};
use serde_json::json;

use super::Verdict;
use super::answer::find::{Statement, boxed_answer, last_number};
use super::answer::{Truth, clean};
use super::text::{after_last, before};

/// How verdicts become scores. simpleRL's users choose it through the environment.
#[derive(Debug, Clone, Copy)]
pub enum Scale {
    /// 1 or 0.
    Mix,
    /// Being right and using a box each count.
    Independent { format_penalty: f64 },
}

impl Scale {
    pub fn from_environment() -> Result<Self> {
        const KIND: &str = "REWORD_FUNCTION_TYPE"; // simpleRL's spelling.
        const PENALTY: &str = "FORMAT_PENALTY_VALUE";
        let wrong = |name, value: &str, remedy| {
            Error::new(name, format!("this environment variable is {value:?}"), remedy)
        };
        match env::var(KIND).unwrap_or_default().as_str() {
            "" | "mix" => Ok(Self::Mix),
            "independent" => {
                let value = env::var(PENALTY).unwrap_or_else(|_| "-1".into());
                match value.trim().parse::<f64>() {
                    Ok(format_penalty) if format_penalty.is_finite() => {
                        Ok(Self::Independent { format_penalty })
                    }
                    _ => Err(wrong(PENALTY, &value, "set it to a number, such as -1")),
                }
            }
            other => Err(wrong(KIND, other, "set it to mix or independent")),
        }
    }
}

pub fn score(solution: &str, truth: &Truth, scale: Scale) -> Verdict {
    let reply = assistant_text(solution);
    let has_box = has_closed_box(reply);
    let (right, wrong) = match scale {
        Scale::Mix => (1.0, 0.0),
        Scale::Independent { .. } if has_box => (1.0, -0.5),
        Scale::Independent { format_penalty } => (0.5, format_penalty),
    };
    Verdict::symbolic(
        &extract(reply),
        truth,
        json!({"score": right, "correctness": true}),
        json!({"score": wrong, "correctness": false}),
    )
}

/// In one pass, since a model that repeats itself can open thousands of boxes.
fn has_closed_box(text: &str) -> bool {
    let mut open_is_box = Vec::new();
    text.match_indices(['{', '}']).any(|(at, brace)| {
        if brace == "{" {
            open_is_box.push(text[..at].ends_with(r"\boxed"));
        }
        brace == "}" && open_is_box.pop() == Some(true)
    })
}

fn assistant_text(solution: &str) -> &str {
    let reply = solution.split_once("<|im_start|>assistant").map_or(solution, |(_, reply)| reply);
    ["</s>", "<|im_end|>", "<|endoftext|>"].into_iter().fold(reply, before)
}

fn extract(reply: &str) -> Statement {
    // A box that is never closed runs to the end.
    let unclosed = || after_last(reply, r"\boxed{").map(Into::into);
    if let Some(content) = boxed_answer(reply).or_else(unclosed) {
        return Statement::exactly(&content);
    }
    match regex!("(?i)(the|final) answer is|答案是").find_iter(reply).last() {
        Some(lead) => Statement::read(&reply[lead.end()..]),
        None => Statement::exactly(last_number(&clean(reply)).unwrap_or_default()),
    }
}

#[test]
fn a_box_counts_once_it_is_closed() {
    let unclosed = r"\boxed{".repeat(100_000);
    assert!(!has_closed_box(&format!("}}{unclosed}{{1}}")));
    assert!(has_closed_box(&format!("{unclosed}{{1}}}}")));
}
