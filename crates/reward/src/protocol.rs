//! The JSON messages between the driver and `ferl._host`: one set-up, then any number of jobs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferl_base::Error;
use ferl_plugins::{Exit, Failure, FailureKind, JobProtocol, Protocol};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::sample::{Outcome, RewardInput};

/// The protocol of a host that serves one reward function.
pub struct RewardProtocol;

impl Protocol for RewardProtocol {
    type Request = Arc<Job>;
    type Ready = Function;
    type Callback = ();
    /// One for each sample of the job.
    type Output = Vec<Outcome>;

    const MODULE: &str = "ferl._host";
    const WORKERS_KEY: &str = "reward.num_workers";
    const EXIT_GRACE: Duration = Duration::from_secs(2);
    const REPORTS_BEGUN: bool = false;

    fn start_error(how: &str) -> Error {
        Error::new(
            "reward.custom_reward_function.path",
            format!("the Python process {how} while it imported the reward function"),
            "see its output above, and check that the file imports by itself in this Python",
        )
    }
}

impl JobProtocol for RewardProtocol {
    fn is_async(function: &Function) -> bool {
        function.is_async
    }

    fn lost(job: &Arc<Job>, exit: Exit) -> Vec<Outcome> {
        let (kind, detail) = match exit {
            Exit::StartFailed(error) => (FailureKind::Crash, error.to_string()),
            Exit::Crashed(how) => (FailureKind::Crash, format!("the reward worker {how}")),
            Exit::Stuck => {
                let detail = format!("no result within {} s (reward.timeout_s)", job.timeout_s);
                (FailureKind::Timeout, detail)
            }
        };
        vec![Err(Failure::new(kind, detail)); job.samples.len()]
    }
}

#[derive(Debug, Clone, Default, Serialize)]
#[serde(tag = "request", rename = "set_up")]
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
#[serde(tag = "request", rename = "score")]
pub struct Job {
    pub id: u64,
    pub samples: Vec<RewardInput>,
    pub timeout_s: f64,
}

/// A host's description of its reward function.
#[derive(Debug, Clone, Deserialize)]
pub struct Function {
    pub name: String,
    pub is_async: bool,
    /// Whether its signature names the ground truth.
    pub takes_ground_truth: bool,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).expect("a job holds only JSON values"))
    }
}
