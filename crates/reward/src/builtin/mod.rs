//! The built-in scorers. Each looks for the answer in the form that its prompts ask for, and
//! `answer` decides whether it is the truth.

#[macro_use]
pub mod text;

mod answer;
mod calls;
mod geo3k;
mod gsm8k;
mod math;
mod math_dapo;
mod numina;
mod search;
mod simple_rl;
pub mod sql;
pub mod truth;

pub use calls::{builtin_scorers, call_builtin};
use ferl_base::Result;
use ferl_config::RewardSettings;
use ferl_plugins::{Failure, FailureKind};
use serde::Serialize;
use serde_json::{Map, Value};

use self::answer::Truth;
use self::answer::find::Statement;
use self::sql::SqlReward;
use crate::sample::{Outcome, Reward, RewardInput};

/// The scorer that a `data_source` chooses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    Geo3k,
    Gsm8k,
    Math,
    MathDapo,
    Numina,
    Search,
    SimpleRl,
    Sql,
}

impl Rule {
    pub const EXAMPLES: &str =
        "openai/gsm8k, lighteval/MATH, math_dapo, or another in docs/rewards.md";

    /// The error says why the data source has no built-in scorer.
    pub fn of(data_source: &str) -> Result<Self, String> {
        let missing = |why| {
            Err(format!("there is no built-in scorer for the data source {data_source:?}{why}"))
        };
        Ok(match data_source {
            "hiyouga/geometry3k" => Self::Geo3k,
            "openai/gsm8k" => Self::Gsm8k,
            "lighteval/MATH" | "DigitalLearningGmbH/MATH-lighteval" | "HuggingFaceH4/MATH-500" => {
                Self::Math
            }
            "math_dapo" | "math" | "math_dapo_reasoning" => Self::MathDapo,
            source if source.starts_with("aime") => Self::MathDapo,
            "numina_aops_forum"
            | "numina_synthetic_math"
            | "numina_amc_aime"
            | "numina_synthetic_amc"
            | "numina_cn_k12"
            | "numina_olympiads" => Self::Numina,
            "searchR1_nq"
            | "searchR1_triviaqa"
            | "searchR1_popqa"
            | "searchR1_hotpotqa"
            | "searchR1_2wikimultihopqa"
            | "searchR1_musique"
            | "searchR1_bamboogle" => Self::Search,
            source if source.contains("simplelr") => Self::SimpleRl,
            source if source.contains("synsql") => Self::Sql,
            "codecontests" | "apps" | "codeforces" | "taco" => {
                return missing(
                    ": verl runs the model's code to score it, and ferl has no sandbox",
                );
            }
            _ => return missing(""),
        })
    }

    pub fn needs_math_verify(self) -> bool {
        matches!(self, Self::Geo3k | Self::Numina | Self::SimpleRl)
    }
}

/// What a scorer concludes. `ferl._host.builtin` reads it as JSON.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    /// What verl's function returns.
    Value(Value),
    /// `right` if Math-Verify finds the boxed answer equivalent to any of `golds`, else `wrong`.
    Compare {
        golds: Vec<String>,
        answer: String,
        right: Value,
        wrong: Value,
    },
    NoScorer(String),
    /// The row cannot be scored, through no fault of the response.
    Unscorable(String),
    /// The call itself is at fault.
    Invalid(String),
}

impl Verdict {
    /// Leaves to Math-Verify only what needs algebra, since it rounds numbers before it compares them.
    fn symbolic(statement: &Statement, truth: &Truth, right: Value, wrong: Value) -> Self {
        match truth.grade_statement(statement) {
            Some(is_right) => Self::Value(if is_right { right } else { wrong }),
            None => {
                let answer = answer::formula(statement.part.as_ref().unwrap_or(&statement.whole));
                Self::Compare { golds: truth.formulas(), answer, right, wrong }
            }
        }
    }
}

/// The scorers, with the settings that some of them have.
pub struct Builtins {
    pub sql: SqlReward,
    simple_rl: simple_rl::Scale,
}

impl Builtins {
    pub fn new(settings: &RewardSettings) -> Result<Self> {
        Ok(Self {
            sql: SqlReward::new(&settings.sql),
            simple_rl: simple_rl::Scale::from_environment()?,
        })
    }

    /// Checks what a rule needs from the machine.
    pub fn check(&self, rule: Rule) -> Result<()> {
        if rule == Rule::Sql { self.sql.check() } else { Ok(()) }
    }

    /// Scores a sample whose rule does not need Math-Verify.
    pub fn outcome(&self, sample: &RewardInput) -> Outcome {
        let fields = match self.score(&sample.data_source, &sample.solution, &sample.ground_truth) {
            Verdict::Value(Value::Object(fields)) => fields,
            Verdict::Value(number) => Map::from_iter([("acc".into(), number)]),
            Verdict::NoScorer(cause) | Verdict::Unscorable(cause) | Verdict::Invalid(cause) => {
                return Err(Failure::new(FailureKind::Skipped, cause));
            }
            Verdict::Compare { .. } => unreachable!("such rules are routed to a host"),
        };
        let value = fields.get("score").or(fields.get("acc")).and_then(Value::as_f64);
        Ok(Reward { value: value.expect("every scorer gives a number"), fields })
    }

    /// verl's `default_compute_score`.
    fn score(&self, data_source: &str, solution: &str, truth: &Value) -> Verdict {
        match Rule::of(data_source) {
            Ok(rule) => self.apply(rule, solution, truth).unwrap_or_else(Verdict::Unscorable),
            Err(cause) => Verdict::NoScorer(cause),
        }
    }

    fn apply(&self, rule: Rule, solution: &str, stored: &Value) -> Result<Verdict, String> {
        let truth = || Truth::read(stored);
        Ok(Verdict::Value(match rule {
            Rule::Gsm8k => {
                let verdict = gsm8k::grade(solution, &truth()?, gsm8k::Method::Strict);
                f64::from(verdict == Some(true)).into()
            }
            Rule::Math => f64::from(math::is_right(solution, &truth()?)).into(),
            Rule::MathDapo => math_dapo::score(solution, &truth()?, false, None),
            Rule::Search => search::score(solution, stored)?.into(),
            Rule::Sql => self.sql.score(solution, &truth::structured(stored))?.into(),
            Rule::Geo3k => return Ok(geo3k::score(solution, &truth()?, true, geo3k::FORMAT_SHARE)),
            Rule::Numina => return Ok(numina::score(solution, &truth()?)),
            Rule::SimpleRl => return Ok(simple_rl::score(solution, &truth()?, self.simple_rl)),
        }))
    }
}
