//! The JSON messages between the driver and `ferl._host`: one set-up, then any number of jobs.

use ferl_base::Problem;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Outcome, Sample};

#[derive(Debug, Serialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request<'a> {
    SetUp(&'a Setup),
    Score(&'a Job),
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Setup {
    /// What a host imports. A function in this process needs none.
    pub target: Option<Target>,
    /// Whether the function takes lists.
    pub batch: bool,
    pub kwargs: Map<String, Value>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Target {
    pub path: String,
    pub name: String,
}

/// One call of a reward function: a sample, or a batch.
#[derive(Debug, Serialize)]
pub struct Job {
    pub ticket: u64,
    pub samples: Vec<Sample>,
    pub timeout_s: f64,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Ready(Function),
    Refused(Problem),
    Scored(Scored),
}

#[derive(Debug, Clone, Deserialize)]
pub struct Function {
    pub name: String,
    pub is_async: bool,
    /// Whether its signature names the ground truth.
    pub takes_ground_truth: bool,
}

/// An outcome for each sample of a job.
#[derive(Debug, Deserialize)]
pub struct Scored {
    pub ticket: u64,
    pub outcomes: Vec<Outcome>,
}

impl Request<'_> {
    /// One line of JSON, without its line break.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("requests hold only JSON values")
    }
}
