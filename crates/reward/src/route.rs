//! Chooses where responses are scored: in threads of this process, or in Python processes.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;

use ferl_base::{Error, Result, count};
use ferl_config::{RewardManager, RewardSettings};
use ferl_plugins::{Capacity, JobQueue, JobResult, Launcher, Reply, Supervisor};
use serde_json::json;

use crate::builtin::Builtins;
use crate::protocol::{Function, Job, RewardProtocol, Setup, Target};

/// How many calls of an async function one process has under way.
const ASYNC_CALLS: usize = 64;

type Queue = JobQueue<RewardProtocol>;
type Results = Sender<JobResult<RewardProtocol>>;

/// A reward function in this process, such as the callable given to `ferl.train`.
pub trait RewardFunction: Send + Sync {
    /// Passes a request to a `ferl._host.Caller` and returns its reply. Both are JSON.
    ///
    /// The first call comes from `Scorer::start`, the rest from background threads: several at once
    /// if the function is async.
    fn call(&self, request: &str) -> Result<String>;
}

pub enum Route {
    /// The user's function scores every data source.
    Custom { queue: Queue, batch: bool, takes_ground_truth: bool },
    /// `math_verify` starts its processes only if a data source needs them.
    Builtin { builtins: Arc<Builtins>, threads: Queue, math_verify: Queue },
}

impl Route {
    /// Also returns the route's description, for the start-up summary.
    pub fn start(
        settings: &RewardSettings,
        launcher: &Launcher,
        function: Option<Arc<dyn RewardFunction>>,
        results: Results,
    ) -> Result<(Self, String)> {
        let (custom, manager) = (&settings.custom_reward_function, &settings.reward_manager.name);
        let batch = *manager == RewardManager::Batch;
        let is_serial = batch || *manager == RewardManager::RateLimited;
        let mut setup = Setup { target: None, batch, kwargs: custom.reward_kwargs.clone() };
        let hosts = settings.num_workers.unwrap_or_else(default_workers).max(1);
        let (queue, described, place) = if let Some(function) = function {
            let (queue, described) = in_process(function, &setup, is_serial, results)?;
            let place = format!("{}, in this process", described.name);
            (queue, described, place)
        } else if let Some(path) = &custom.path {
            let path = path.to_string_lossy().into_owned();
            setup.target = Some(Target { path: path.clone(), name: custom.name.clone() });
            let (hosts, async_calls) = if is_serial { (1, 1) } else { (hosts, ASYNC_CALLS) };
            let queue = in_hosts(launcher, &setup, Capacity { hosts, async_calls }, results)?;
            let described = queue.wait_ready()?;
            let kind = if described.is_async { "async " } else { "" };
            let place = format!("{kind}{} from {path}, {}", custom.name, count(hosts, "worker"));
            (queue, described, place)
        } else {
            let route = builtin(settings, launcher, Capacity { hosts, async_calls: 1 }, results)?;
            return Ok((route, "built-in scorers, by data source".into()));
        };
        let route = Self::Custom { queue, batch, takes_ground_truth: described.takes_ground_truth };
        Ok((route, format!("{place}, {} s a call", settings.timeout_s)))
    }
}

fn in_hosts(
    launcher: &Launcher,
    setup: &Setup,
    capacity: Capacity,
    results: Results,
) -> Result<Queue> {
    let supervisor = Supervisor::processes(launcher.clone(), json!(setup).to_string());
    Queue::new(supervisor, capacity, results)
}

/// Tells the function how it will be called, which it may refuse, and gives it threads.
fn in_process(
    function: Arc<dyn RewardFunction>,
    setup: &Setup,
    is_serial: bool,
    results: Results,
) -> Result<(Queue, Function)> {
    let call = move |request: String| -> Result<Reply<RewardProtocol>> {
        let reply = function.call(&request)?;
        serde_json::from_str(&reply).map_err(|error| Error::internal("the reward's reply", error))
    };
    let described = match call(json!(setup).to_string())? {
        Reply::Ready(described) => described,
        Reply::Refused(error) => return Err(error),
        _ => return Err(Error::internal("reward", "the function scored before its set-up")),
    };
    // Threads would gain a sync function nothing under the GIL, and it may not be safe in them.
    let hosts = if described.is_async && !is_serial { ASYNC_CALLS } else { 1 };
    let score = move |job: Arc<Job>| call(job.to_string());
    let supervisor = Supervisor::threads(described.clone(), score);
    Ok((Queue::new(supervisor, Capacity { hosts, async_calls: 1 }, results)?, described))
}

fn builtin(
    settings: &RewardSettings,
    launcher: &Launcher,
    capacity: Capacity,
    results: Results,
) -> Result<Route> {
    let builtins = Arc::new(Builtins::new(settings)?);
    let (scorers, name) = (builtins.clone(), "default_compute_score".into());
    let described = Function { name, is_async: false, takes_ground_truth: false };
    let supervisor = Supervisor::<RewardProtocol>::threads(described, move |job: Arc<Job>| {
        let outcome = job.samples.iter().map(|sample| scorers.outcome(sample)).collect();
        Ok(Reply::Finished { id: job.id, outcome })
    });
    let threads = Queue::new(supervisor, capacity, results.clone())?;
    let (path, name) = ("pkg://ferl._host.equivalence".into(), "compute_score".into());
    let setup = Setup { target: Some(Target { path, name }), ..Setup::default() };
    let math_verify = in_hosts(launcher, &setup, capacity, results)?;
    Ok(Route::Builtin { builtins, threads, math_verify })
}

/// At least two, so that one slow sample does not hold up the rest.
fn default_workers() -> usize {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    (cores / 2).clamp(2, 8)
}
