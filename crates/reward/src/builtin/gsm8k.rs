//! GSM8K: the answer after `####`.

use serde::Deserialize;

use super::answer::find::{Statement, last_number};
use super::answer::{Truth, clean, spelling};

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Strict,
    /// The last number of all.
    Flexible,
}

/// Whether the answer is right. `None` if the response gives none.
pub fn judge(solution: &str, truth: &Truth, method: Method) -> Option<bool> {
    Some(match method {
        Method::Strict => {
            truth.judge_statement(&marked(solution, truth.is_number())?) == Some(true)
        }
        Method::Flexible => truth.accepts(last_number(&clean(solution))?),
    })
}

pub fn extract(solution: &str, method: Method) -> Option<String> {
    match method {
        Method::Strict => Some(spelling(marked(solution, true)?.answer())),
        Method::Flexible => last_number(&clean(solution)).map(str::to_owned),
    }
}

/// What follows the last marker that is not a Markdown heading.
fn marked(solution: &str, wants_number: bool) -> Option<Statement> {
    let (_, rest) = solution.split_once("####")?;
    let is_heading =
        |section: &str| regex!(r"^ \*{0,2}[0-9]+[.)] \D*[^\s.!] *\n\s*\S").is_match(section);
    // Words alone are a heading too, unless the truth may be words.
    let is_answer = |statement: &Statement| match wants_number {
        true => regex!(r"^\W*(\\|[0-9]|\pL\b.*[0-9])").is_match(statement.answer()),
        false => !statement.whole.is_empty(),
    };
    let last = |of_headings: bool| {
        let sections = rest.rsplit("####").filter(|section| is_heading(section) == of_headings);
        sections.map(|section| Statement::read(section.trim_start_matches('#'))).find(is_answer)
    };
    last(false).or_else(|| last(true))
}
