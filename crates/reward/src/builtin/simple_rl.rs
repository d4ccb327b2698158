//! simpleRL's maths reward: a lenient search for the answer, then a symbolic comparison.

use std::env;

use ferl_base::{Error, Result};
use serde_json::json;

use super::Verdict;
use super::text::{
    after_last, before, boxed, last_capture, replace_each, strip, through_closing_brace,
};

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

pub fn score(solution: &str, truth: &str, scale: Scale) -> Verdict {
    let reply = assistant_text(solution);
    let has_box = has_closed_box(reply);
    let (right, wrong) = match scale {
        Scale::Mix => (1.0, 0.0),
        Scale::Independent { .. } if has_box => (1.0, -0.5),
        Scale::Independent { format_penalty } => (0.5, format_penalty),
    };
    Verdict::Compare {
        gold: boxed(truth),
        answer: boxed(&normalise(&extract(reply))),
        right: json!({"score": right, "correctness": true}),
        wrong: json!({"score": wrong, "correctness": false}),
    }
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

fn extract(reply: &str) -> String {
    if let Some(answer) = last_capture(regex!(r"(?s)^.*?final answer is \$(.*?)\$\. I hope"), reply)
    {
        return answer.into();
    }
    if let Some(rest) = after_last(reply, "boxed") {
        // A box that is never closed runs to the end.
        let end = through_closing_brace(rest).map_or(rest.len(), |group| group.len() - 1);
        return if rest.starts_with('{') { &rest[1..end] } else { before(rest, "$") }.into();
    }
    let stated = after_last(reply, "he answer is")
        .or_else(|| after_last(reply, "final answer is"))
        .or_else(|| Some(before(strip(reply.split("答案是").nth(1)?), "\n\n")));
    let without_commas = reply.replace(',', "");
    let last_number = || last_capture(regex!(r"(-?\d*\.?\d+)"), &without_commas);
    stated.or_else(last_number).unwrap_or_default().into()
}

/// Removes what surrounds a value: punctuation, delimiters, units and the variable's name.
fn normalise(answer: &str) -> String {
    let text = regex!(r"\n\s*").replace_all(strip(answer), "");
    let text = strip(text.trim_start_matches(':').trim_end_matches(['.', '/']));
    let mut text = replace_each(
        text,
        &[(r"\$", ""), ("$", ""), (r"\(", ""), (r"\)", ""), (r"\%", ""), ("%", "")],
    );
    for (pattern, replacement) in [
        (regex!(r"\\text\{.*\}$"), ""),
        (regex!(r"\\text\{(.*?)\}"), "${1}"),
        (regex!(r"\\mbox\{.*?\}|\\mathbf"), ""),
        (
            regex!(concat!(
                r"\b(acre|cm|cubic|day|deg|degree|feet|ft|gallon|hour|hr|inch|inches|kg|km|kmph|lb|",
                r"liter|litre|meter|metre|mile|minute|mm|month|mph|percent|second|sq|square|unit|",
                r"yard|year)s?\b"
            )),
            "",
        ),
        (regex!(r"[xyz](=|\\in\b|\\to\b)"), ""),
        (regex!(r"\binf(inity)?\b"), r"\infty"),
        (regex!(r"\\sqrt(\w+)"), r"\sqrt{${1}}"),
    ] {
        let changed = pattern.replace_all(&text, replacement);
        // An answer that is nothing but a unit or a word stays.
        if !strip(&changed).is_empty() {
            text = changed.into_owned();
        }
    }
    text
}

#[test]
fn a_box_counts_once_it_is_closed() {
    let unclosed = r"\boxed{".repeat(100_000);
    assert!(!has_closed_box(&format!("}}{unclosed}{{1}}")));
    assert!(has_closed_box(&format!("{unclosed}{{1}}}}")));
}
