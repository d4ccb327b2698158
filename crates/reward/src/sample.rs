use ferl_plugins::Failure;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One response to score. It serialises to the arguments of a verl reward function.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct RewardInput {
    pub data_source: String,
    #[serde(rename = "solution_str")]
    pub solution: String,
    pub ground_truth: Value,
    /// The keys that verl's reward managers add default to their values for a single turn.
    pub extra_info: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Reward {
    /// What is trained on, overlong penalty included. Always finite.
    pub value: f64,
    /// The fields of a returned dict, or `acc` for a bare number. They carry no penalty.
    pub fields: Map<String, Value>,
}

/// A reward, or the reason that a response has none.
pub type Outcome = Result<Reward, Failure>;

impl Reward {
    /// The fields that are numbers or truth values.
    pub fn numbers(&self) -> impl Iterator<Item = (&str, f64)> {
        self.fields.iter().filter_map(|(name, value)| {
            Some((name.as_str(), value.as_f64().or(value.as_bool().map(f64::from))?))
        })
    }
}
