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
pub fn grade(solution: &str, truth: &Truth, method: Method) -> Option<bool> {
    Some(match method {
        Method::Strict => {
            truth.grade_statement(&marked(solution, truth.is_number())?) == Some(true)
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
    let is_numbered = |section: &str| regex!(r"^#* \**[0-9]{1,2}[.)] +\**\pL").is_match(section);
    let is_outline = rest.split("####").filter(|section| is_numbered(section)).count() > 1;
    // Alone, `5. That is it.` is an answer and a sentence. A title has no full stop, and text below.
    let is_heading = |section: &str| {
        is_numbered(section) && (is_outline || regex!(r"^.*[^\s.!] *\n\s*\S").is_match(section))
    };
    // Words alone are a heading too, unless the truth may be words.
    let is_answer = |statement: &Statement| match wants_number {
        true => regex!(r"^\W*(\\|[0-9]|\pL\b.*[0-9])").is_match(statement.answer()),
        false => !statement.whole.is_empty(),
    };
    let read = |section: &str| {
        let titled = regex!(r"(?s)^#* \**[0-9]{1,2}[.)] +(\**(?i:(?:final )?answer)\b.*)");
        match titled.captures(section) {
            Some(title) => Some(Statement::read(&title[1])),
            None => {
                (!is_heading(section)).then(|| Statement::read(section.trim_start_matches('#')))
            }
        }
    };
    rest.rsplit("####").filter_map(read).find(is_answer)
}
