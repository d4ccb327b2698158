use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ferl_base::{Error, Result};
use ferl_config::{RewardManager, Settings};
use ferl_plugins::{JobResult, Launcher, seconds};
use serde_json::{Map, Value, json};

use crate::builtin::Rule;
use crate::overlong::Overlong;
use crate::protocol::{Job, RewardProtocol};
use crate::route::{RewardFunction, Route};
use crate::sample::{Outcome, RewardInput};

/// Scores samples in the background. Once it has started, only [`Scorer::wait`] blocks.
///
/// Dropping it ends every process that it started.
pub struct Scorer {
    route: Route,
    description: String,
    timeout_s: f64,
    extra_info_defaults: Map<String, Value>,
    /// What the `batch` manager keeps for the next flush, by id.
    held: BTreeMap<u64, RewardInput>,
    /// The ids of each unfinished job's samples, by the job's id.
    pending: HashMap<u64, Vec<u64>>,
    next_job: u64,
    finished: Receiver<JobResult<RewardProtocol>>,
}

impl Scorer {
    /// Checks that the user's function, if there is one, imports and takes the right arguments.
    ///
    /// `function` takes the place of `reward.custom_reward_function.path`.
    pub fn start(
        settings: &Settings,
        launcher: &Launcher,
        function: Option<Arc<dyn RewardFunction>>,
    ) -> Result<Self> {
        let reward = &settings.reward;
        let overlong = Overlong::new(reward)?;
        let (sender, finished) = mpsc::channel();
        let (route, mut description) = Route::start(reward, launcher, function, sender)?;
        if let Some(Overlong { max_length, buffer, .. }) = overlong {
            description += &format!("; overlong penalty from {} tokens", max_length - buffer);
        }
        Ok(Self {
            route,
            description,
            timeout_s: reward.timeout_s,
            extra_info_defaults: extra_info_defaults(settings),
            held: BTreeMap::new(),
            pending: HashMap::new(),
            next_job: 0,
            finished,
        })
    }

    /// Checks that rows of this source can be scored. `location` names a file and row.
    ///
    /// The first source that needs Math-Verify waits for it to be imported.
    pub fn check_source(&self, data_source: &str, location: &str) -> Result<()> {
        let Route::Builtin { builtins, math_verify, .. } = &self.route else {
            return Ok(());
        };
        let rule = Rule::of(data_source).map_err(|cause| {
            let remedy = format!(
                "set reward.custom_reward_function.path to a Python file that scores it, \
                 or name a built-in source in the rows or in data.default_data_source: {}",
                Rule::EXAMPLES
            );
            Error::new(location, cause, remedy)
        })?;
        builtins.check(rule)?;
        if rule.needs_math_verify() {
            math_verify.wait_ready().map_err(|error| {
                let problem = &error.problems()[0];
                let cause = format!("its scorer needs Math-Verify: {}", problem.cause);
                Error::new(format!("data source {data_source:?}"), cause, &problem.remedy)
            })?;
        }
        Ok(())
    }

    /// Whether every row must have a ground truth.
    pub fn needs_ground_truth(&self) -> bool {
        matches!(self.route, Route::Builtin { .. })
    }

    /// Whether the user's function names the ground truth among its parameters.
    pub fn takes_ground_truth(&self) -> bool {
        matches!(self.route, Route::Custom { takes_ground_truth: true, .. })
    }

    /// One line for the start-up summary.
    pub fn describe(&self) -> String {
        self.description.clone()
    }

    /// `id` must differ from that of every sample still pending.
    pub fn submit(&mut self, id: u64, mut sample: RewardInput) {
        if let Route::Custom { batch, .. } = self.route {
            for (key, value) in &self.extra_info_defaults {
                sample.extra_info.entry(key).or_insert_with(|| value.clone());
            }
            if batch {
                self.held.insert(id, sample);
                return;
            }
        }
        self.dispatch(vec![(id, sample)]);
    }

    /// Has the `batch` manager score the held samples whose ids are ready: one call, in id order.
    pub fn flush(&mut self, is_ready: impl Fn(u64) -> bool) {
        let (batch, held): (BTreeMap<_, _>, _) =
            mem::take(&mut self.held).into_iter().partition(|&(id, _)| is_ready(id));
        self.held = held;
        if !batch.is_empty() {
            self.dispatch(batch.into_iter().collect());
        }
    }

    /// The outcomes that are ready, without [`Overlong`]'s penalty. Waits up to `timeout` for one.
    ///
    /// An error means that nothing more can be scored, as when a replacement process cannot start.
    pub fn wait(&mut self, timeout: Duration) -> Result<Vec<(u64, Outcome)>> {
        let start = Instant::now();
        let mut ready = Vec::new();
        loop {
            let timeout_left = if ready.is_empty() && !self.pending.is_empty() {
                timeout.saturating_sub(start.elapsed())
            } else {
                Duration::ZERO
            };
            let (job, outcomes) = match self.finished.recv_timeout(timeout_left) {
                Ok(scored) => scored?,
                Err(RecvTimeoutError::Timeout) => return Ok(ready),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::internal("reward", "the job queue has ended"));
                }
            };
            // A cancelled job has no entry.
            ready.extend(self.pending.remove(&job).into_iter().flatten().zip(outcomes));
        }
    }

    /// Forgets every pending sample, so that its id is free again. Calls under way run to their end.
    pub fn cancel_all(&mut self) {
        self.held.clear();
        self.pending.clear();
        match &self.route {
            Route::Custom { queue, .. } => queue.clear(),
            Route::Builtin { threads, math_verify, .. } => {
                threads.clear();
                math_verify.clear();
            }
        }
    }

    fn dispatch(&mut self, entries: Vec<(u64, RewardInput)>) {
        let id = self.next_job;
        self.next_job += 1;
        let (ids, samples): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        self.pending.insert(id, ids);
        let (queue, extra_s) = match &self.route {
            Route::Custom { queue, .. } => (queue, 0.0),
            Route::Builtin { builtins, threads, math_verify } => {
                match Rule::of(&samples[0].data_source) {
                    Ok(rule) if rule.needs_math_verify() => (math_verify, 0.0),
                    Ok(Rule::Sql) => (threads, builtins.sql.longest_s()),
                    _ => (threads, 0.0),
                }
            }
        };
        let timeout_s = self.timeout_s + extra_s;
        queue.submit(id, seconds(timeout_s), Arc::new(Job { id, samples, timeout_s }));
    }
}

/// What verl's managers add to `extra_info` after a single turn.
fn extra_info_defaults(settings: &Settings) -> Map<String, Value> {
    let mut defaults = Map::from_iter([
        ("num_turns".into(), json!(2)),
        ("turn_scores".into(), json!([])),
        ("tool_rewards".into(), json!([])),
        ("rollout_reward_scores".into(), json!({})),
    ]);
    if settings.reward.reward_manager.name == RewardManager::Gdpo {
        defaults.insert("experiment_name".into(), json!(settings.trainer.experiment_name));
    }
    defaults
}
