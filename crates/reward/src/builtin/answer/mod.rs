//! Reads and compares answers for all the scorers, so that they agree on what is right.
//!
//! An answer and a ground truth go through the same cleaning, so every truth scores itself.

mod compare;
pub mod find;
mod markup;
mod number;
mod units;

use serde_json::Value;

use self::compare::{compare, sides};
use self::find::{Statement, boxed_answer};
pub use self::markup::clean;
use self::markup::{TEXT, squeeze};
use self::number::Number;
use super::text::{after_last, boxed};
use super::truth;

/// The answers that a row accepts, cleaned. There is at least one, and none is empty.
pub struct Truth(Vec<String>);

impl Truth {
    /// The error says why no response to the row can be scored.
    pub fn read(stored: &Value) -> Result<Self, String> {
        let answers = truth::texts(stored)?.into_iter().map(|text| clean(&final_answer(&text)));
        let answers = Vec::from_iter(answers.filter(|answer| !squeeze(answer).is_empty()));
        if answers.is_empty() { Err(truth::empty(stored)) } else { Ok(Self(answers)) }
    }

    pub fn is_number(&self) -> bool {
        self.0.iter().all(|truth| is_number(truth))
    }

    /// Whether a cleaned answer is right. `None` if only algebra could show that it is.
    pub fn grade(&self, answer: &str) -> Option<bool> {
        let verdicts = Vec::from_iter(self.0.iter().map(|truth| compare(answer, truth)));
        match verdicts.contains(&Some(true)) {
            true => Some(true),
            false => (!verdicts.contains(&None)).then_some(false),
        }
    }

    pub fn accepts(&self, answer: &str) -> bool {
        self.grade(answer) == Some(true)
    }

    /// Like [`Self::grade`], for a line that may hold more than its answer.
    pub fn grade_statement(&self, Statement { whole, part, number }: &Statement) -> Option<bool> {
        // Against any other truth, what follows the number may be what makes it wrong.
        let is_that_number = |number: &String| {
            self.0.iter().any(|truth| is_number(truth) && compare(number, truth) == Some(true))
        };
        if self.accepts(whole) || number.as_ref().is_some_and(is_that_number) {
            return Some(true);
        }
        self.grade(part.as_ref().unwrap_or(whole))
    }

    /// The answers, as Math-Verify is to read them.
    pub fn formulas(&self) -> Vec<String> {
        self.0.iter().map(|truth| formula(truth)).collect()
    }
}

/// The answer of a worked solution, as GSM8K and MATH store them. Any other text is its own.
fn final_answer(text: &str) -> String {
    let text = after_last(text, "####").unwrap_or(text);
    boxed_answer(text).map_or_else(|| text.to_owned(), Into::into)
}

pub fn is_number(cleaned: &str) -> bool {
    Number::parse(cleaned).is_some()
}

/// A cleaned answer without its unit, as Math-Verify is to read it.
pub fn formula(cleaned: &str) -> String {
    let (value, _) = units::split(cleaned);
    let list = regex!(r",? ?~?\b(or|and)\b").replace_all(value, ",");
    boxed(&list.replace(TEXT, "").replace('%', r"\%"))
}

/// A cleaned answer's value in one spelling, so that equal answers vote alike.
pub fn spelling(cleaned: &str) -> String {
    let (value, _) = units::split(sides(cleaned).pop().unwrap_or_default());
    let decimal = Number::parse(value).filter(|_| !value.contains(['/', '\\']));
    decimal.and_then(|number| number.as_decimal()).unwrap_or_else(|| squeeze(value))
}
