use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ferl_base::{Error, Result, count};
use ferl_config::{RewardManager, RewardSettings, Settings};
use serde_json::{Map, Value, json};

use crate::builtin::{Builtins, Rule};
use crate::overlong::Overlong;
use crate::pool::{self, Capacity, Finished, Pool, RewardFunction};
use crate::protocol::{Function, Job, Scored, Setup, Target};
use crate::{Launcher, Outcome, Sample};

/// How many calls of an async function one process has under way.
const ASYNC_CALLS: usize = 64;

/// Scores samples in the background. Once it has started, only [`Scorer::wait`] blocks.
///
/// Dropping it ends every process that it started.
pub struct Scorer {
    route: Route,
    description: String,
    timeout_s: f64,
    overlong: Option<Overlong>,
    extra_info_defaults: Map<String, Value>,
    /// What the `batch` manager keeps for the next flush, by id.
    held: BTreeMap<u64, Sample>,
    /// The id and response length of each sample, by its job's ticket.
    pending: HashMap<u64, Vec<(u64, usize)>>,
    next_ticket: u64,
    finished: Receiver<Result<Scored>>,
}

enum Route {
    /// The user's function scores every source.
    Custom { pool: Pool, batch: bool, takes_ground_truth: bool },
    /// `math_verify` starts its processes only if a source needs them.
    Builtin { builtins: Arc<Builtins>, threads: Pool, math_verify: Pool },
}

impl Scorer {
    /// Proves that the user's function, if there is one, imports and takes the right arguments.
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
            overlong,
            extra_info_defaults: extra_info_defaults(settings),
            held: BTreeMap::new(),
            pending: HashMap::new(),
            next_ticket: 0,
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
            math_verify.prove().map_err(|error| {
                let problem = &error.problems()[0];
                let cause = format!("its scorer needs Math-Verify: {}", problem.cause);
                Error::new(format!("data source {data_source:?}"), cause, &problem.remedy)
            })?;
        }
        Ok(())
    }

    /// Whether no row can be scored without a ground truth.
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
    pub fn submit(&mut self, id: u64, mut sample: Sample) {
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

    /// Has the `batch` manager score what was submitted since the last flush: one call, in id order.
    pub fn flush(&mut self) {
        if !self.held.is_empty() {
            let batch = mem::take(&mut self.held);
            self.dispatch(batch.into_iter().collect());
        }
    }

    /// All the outcomes that are ready, after waiting up to `timeout` for the first.
    ///
    /// An error means that nothing more can be scored, as when a replacement process cannot start.
    pub fn wait(&mut self, timeout: Duration) -> Result<Vec<(u64, Outcome)>> {
        let start = Instant::now();
        let mut ready = Vec::new();
        loop {
            let patience = if ready.is_empty() && !self.pending.is_empty() {
                timeout.saturating_sub(start.elapsed())
            } else {
                Duration::ZERO
            };
            let Scored { ticket, outcomes } = match self.finished.recv_timeout(patience) {
                Ok(scored) => scored?,
                Err(RecvTimeoutError::Timeout) => return Ok(ready),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::internal("reward", "the pool's supervisor has ended"));
                }
            };
            // A cancelled job has no entry.
            let samples = self.pending.remove(&ticket).unwrap_or_default();
            for ((id, response_tokens), mut outcome) in samples.into_iter().zip(outcomes) {
                if let (Some(overlong), Ok(reward)) = (&self.overlong, &mut outcome) {
                    overlong.apply(reward, response_tokens);
                }
                ready.push((id, outcome));
            }
        }
    }

    /// Forgets every pending sample, so that its id is free again. Calls under way run to their end.
    pub fn cancel_all(&mut self) {
        self.held.clear();
        self.pending.clear();
        match &self.route {
            Route::Custom { pool, .. } => pool.clear(),
            Route::Builtin { threads, math_verify, .. } => {
                threads.clear();
                math_verify.clear();
            }
        }
    }

    fn dispatch(&mut self, entries: Vec<(u64, Sample)>) {
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        let lengths = entries.iter().map(|(id, sample)| (*id, sample.response_tokens));
        self.pending.insert(ticket, lengths.collect());

        let samples: Vec<Sample> = entries.into_iter().map(|(_, sample)| sample).collect();
        let (pool, extra_s) = match &self.route {
            Route::Custom { pool, .. } => (pool, 0.0),
            Route::Builtin { builtins, threads, math_verify } => {
                match Rule::of(&samples[0].data_source) {
                    Ok(rule) if rule.needs_math_verify() => (math_verify, 0.0),
                    Ok(Rule::Sql) => (threads, builtins.sql.longest_s()),
                    _ => (threads, 0.0),
                }
            }
        };
        pool.submit(Job { ticket, samples, timeout_s: self.timeout_s + extra_s });
    }
}

impl Route {
    /// The route, and its description.
    fn start(
        settings: &RewardSettings,
        launcher: &Launcher,
        function: Option<Arc<dyn RewardFunction>>,
        finished: Finished,
    ) -> Result<(Self, String)> {
        let custom = &settings.custom_reward_function;
        let batch = settings.reward_manager.name == RewardManager::Batch;
        let serial = batch || settings.reward_manager.name == RewardManager::RateLimited;
        let mut setup = Setup { target: None, batch, kwargs: custom.reward_kwargs.clone() };
        let builtins = launcher.builtins();
        let workers = settings.num_workers.unwrap_or_else(default_workers).max(1);
        let limit = format!("{} s a call", settings.timeout_s);

        if let Some(function) = function {
            let described = pool::set_up(&*function, &setup)?;
            // Threads would gain a sync function nothing under the GIL, and it may not be safe in them.
            let threads = if described.is_async && !serial { ASYNC_CALLS } else { 1 };
            let launch = pool::function_threads(function, described.clone());
            let pool = Pool::new(launch, Capacity::one_call_each(threads), finished)?;
            let description = format!("{}, in this process, {limit}", described.name);
            let takes_ground_truth = described.takes_ground_truth;
            return Ok((Self::Custom { pool, batch, takes_ground_truth }, description));
        }

        if let Some(path) = &custom.path {
            let path = path.to_string_lossy().into_owned();
            setup.target = Some(Target { path: path.clone(), name: custom.name.clone() });
            let capacity = if serial {
                Capacity::one_call_each(1)
            } else {
                Capacity { workers, async_calls: ASYNC_CALLS }
            };
            let pool = Pool::new(pool::hosts(launcher, setup), capacity, finished)?;
            let Function { is_async, takes_ground_truth, .. } = pool.prove()?;
            let kind = if is_async { "async " } else { "" };
            let workers = count(capacity.workers, "worker");
            let description = format!("{kind}{} from {path}, {workers}, {limit}", custom.name);
            return Ok((Self::Custom { pool, batch, takes_ground_truth }, description));
        }

        let capacity = Capacity::one_call_each(workers);
        let threads =
            Pool::new(pool::builtin_threads(builtins.clone()), capacity, finished.clone())?;
        let target =
            Target { path: "pkg://ferl._host.equivalence".into(), name: "compute_score".into() };
        let setup = Setup { target: Some(target), ..Setup::default() };
        let math_verify = Pool::new(pool::hosts(launcher, setup), capacity, finished)?;
        Ok((
            Self::Builtin { builtins, threads, math_verify },
            "built-in scorers, by data source".into(),
        ))
    }
}

/// At least two, so that one slow sample does not hold up the rest.
fn default_workers() -> usize {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    (cores / 2).clamp(2, 8)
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
