use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One response to score. It serialises to the arguments of a verl reward function.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Sample {
    pub data_source: String,
    #[serde(rename = "solution_str")]
    pub solution: String,
    pub ground_truth: Value,
    /// What verl's managers add is filled in where absent, with the values of a single turn.
    pub extra_info: Map<String, Value>,
    /// All of them, tool turns included.
    #[serde(skip)]
    pub response_tokens: usize,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Reward {
    /// What is trained on, overlong penalty included. Always finite.
    pub value: f64,
    /// The fields of a returned dict, or `acc` for a bare number. They carry no penalty.
    pub fields: Map<String, Value>,
}

/// Why a sample has no reward.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    /// For an exception, the user's traceback.
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    Timeout,
    Exception,
    /// The process that ran the function ended.
    Crash,
    /// The result is not a finite number.
    Invalid,
    /// The function returned `None`, or the ground truth cannot be used. Unlike the other kinds,
    /// this says nothing against the response.
    Skipped,
}

pub type Outcome = Result<Reward, Failure>;

impl Reward {
    /// The fields that are numbers or truth values.
    pub fn numbers(&self) -> impl Iterator<Item = (&str, f64)> {
        self.fields.iter().filter_map(|(name, value)| {
            Some((name.as_str(), value.as_f64().or(value.as_bool().map(f64::from))?))
        })
    }
}

impl Failure {
    pub(crate) fn new(kind: FailureKind, detail: impl Into<String>) -> Self {
        Self { kind, detail: detail.into() }
    }
}

impl fmt::Display for FailureKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Timeout => "timeout",
            Self::Exception => "exception",
            Self::Crash => "crash",
            Self::Invalid => "invalid",
            Self::Skipped => "skipped",
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.detail)
    }
}
