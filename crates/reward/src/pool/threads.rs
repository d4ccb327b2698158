//! Workers that are threads of this process.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use ferl_base::{Error, Result};

use super::{Launch, spawn};
use crate::builtin::Builtins;
use crate::protocol::{Function, Job, Reply, Request, Scored, Setup};

/// A reward function in this process, such as the callable given to `ferl.train`.
pub trait RewardFunction: Send + Sync {
    /// Passes a request to a `ferl._host.Caller` and returns its reply. Both are JSON.
    ///
    /// The first call comes from [`Scorer::start`](crate::Scorer::start), the rest from background
    /// threads: several at once if the function is async.
    fn call(&self, request: &str) -> Result<String>;
}

/// Tells the function how it will be called, which it may refuse.
pub fn set_up(function: &dyn RewardFunction, setup: &Setup) -> Result<Function> {
    match ask(function, &Request::SetUp(setup))? {
        Reply::Ready(described) => Ok(described),
        Reply::Refused(problem) => Err(problem.into()),
        Reply::Scored(_) => Err(Error::internal("reward", "the function scored before its set-up")),
    }
}

pub fn function_threads(function: Arc<dyn RewardFunction>, described: Function) -> Launch {
    threads(described, move |job| ask(&*function, &Request::Score(job)))
}

pub fn builtin_threads(builtins: Arc<Builtins>) -> Launch {
    let name = "default_compute_score".into();
    threads(Function { name, is_async: false, takes_ground_truth: false }, move |job| {
        let outcomes = job.samples.iter().map(|sample| builtins.outcome(sample)).collect();
        Ok(Reply::Scored(Scored { ticket: job.ticket, outcomes }))
    })
}

fn ask(function: &dyn RewardFunction, request: &Request<'_>) -> Result<Reply> {
    let reply = function.call(&request.encode())?;
    serde_json::from_str(&reply).map_err(|error| Error::internal("the reward's reply", error))
}

fn threads(
    described: Function,
    answer: impl Fn(&Job) -> Result<Reply> + Send + Sync + 'static,
) -> Launch {
    let answer = Arc::new(answer);
    Box::new(move |jobs, reporter| {
        let (answer, described) = (answer.clone(), described.clone());
        spawn("reward-worker", move || {
            reporter.reply(Reply::Ready(described));
            let serve =
                || jobs.iter().try_for_each(|job| answer(&job).map(|reply| reporter.reply(reply)));
            reporter.ended(match panic::catch_unwind(AssertUnwindSafe(serve)) {
                Ok(Ok(())) => "finished".into(),
                Ok(Err(error)) => format!("failed: {error}"),
                Err(panic) => format!("panicked: {}", ferl_base::panic_text(&*panic)),
            });
        })?;
        Ok(Box::new(()))
    })
}
