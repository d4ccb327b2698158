//! An episode's calls, and how they survive the loss of a process.
//!
//! A call that had not begun goes to another process. One that had may have taken effect, so it is
//! made again only if its plug-in is idempotent. Such an environment or simulated user is rebuilt by
//! repeating its calls, which must give the same answers.

use std::future::poll_fn;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use ferl_reward::{Failure, FailureKind, Outcome};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::hosts::{Pool, lock};
use crate::process::Process;
use crate::protocol::{Answer, Ask, LoopOutput, Request, ToolResult, Turn, Work};
use crate::supervisor::{Loss, News, Part, cannot_start};

/// A call that has been in this many lost processes is made alone, so that it comes to an end.
const MAX_SHARED_ATTEMPTS: usize = 4;

/// One episode's plug-ins. Dropping it finalises its interaction and closes its environment, and
/// dropping a future cancels its call.
///
/// The last line of a [`Failure`]'s detail is fit to show to the model.
pub struct Remote {
    /// Before `pool`, whose drop waits for the processes to be let go.
    home: Mutex<Option<Arc<Visit>>>,
    /// The calls that left state behind, with their results.
    history: Mutex<Vec<(Work, Value)>>,
    /// The conversation so far. Each process is sent each message once.
    messages: Mutex<Vec<Value>>,
    row: Map<String, Value>,
    seed: Option<u64>,
    lost_calls: AtomicUsize,
    pool: Arc<Pool>,
}

/// The episode in one process.
struct Visit {
    process: Arc<Process>,
    episode: u64,
    /// The id and time limit of the call that ends it.
    ending: (u64, f64),
    /// How much of the history this process has seen.
    seen: AtomicUsize,
    /// How many of the messages it has been sent.
    sent: AtomicUsize,
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.process.call(self.ending.0, self.episode, self.ending.1, &Work::End);
    }
}

/// Cancels a call that is dropped before it has finished.
struct Unfinished<'a>(&'a Process, Option<u64>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.1 {
            self.0.send(&Request::Cancel(id));
        }
    }
}

impl Remote {
    pub(crate) fn new(pool: Arc<Pool>, row: Map<String, Value>) -> Self {
        let (home, history, messages, lost_calls) = Default::default();
        Self { home, history, messages, row, seed: None, lost_calls, pool }
    }

    /// Seeds the global random generators that the episode's plug-ins see.
    pub fn seeded(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// How many of its calls were under way when their process or MCP server was lost.
    pub fn lost_calls(&self) -> usize {
        self.lost_calls.load(Ordering::Relaxed)
    }

    /// Creates, executes and releases a tool. Several calls may run at once.
    ///
    /// `messages` begins with those of the episode's earlier calls, here and in [`Self::interact`].
    pub async fn tool(
        &self,
        name: &str,
        arguments: Map<String, Value>,
        messages: &[Value],
    ) -> Result<ToolResult, Failure> {
        self.call(Work::Tool { name: name.into(), arguments, messages: self.note(messages) }).await
    }

    /// Starts the interaction at its first use.
    pub async fn interact(&self, name: &str, messages: &[Value]) -> Result<Turn, Failure> {
        self.call(Work::Interact { name: name.into(), messages: self.note(messages) }).await
    }

    /// Makes the environment, and gives its first observation.
    pub async fn reset(&self, agent: &str, seed: u64) -> Result<String, Failure> {
        self.call(Work::Reset { agent: agent.into(), seed }).await
    }

    pub async fn step(&self, action: &str) -> Result<Turn, Failure> {
        self.call(Work::Step { action: action.into() }).await
    }

    pub async fn run_function(&self, agent: &str, base_url: &str) -> Outcome {
        self.call(Work::RunFunction { agent: agent.into(), base_url: base_url.into() }).await
    }

    /// Several calls of `generate` may be under way at once. An error of one is raised in the loop.
    pub async fn run_loop(
        &self,
        agent: &str,
        sampling_params: Value,
        generate: impl AsyncFn(Ask) -> Result<Answer, String>,
    ) -> Result<LoopOutput, Failure> {
        self.call_with(Work::RunLoop { agent: agent.into(), sampling_params }, &generate).await
    }

    /// Keeps the new messages, and gives the number of all.
    fn note(&self, messages: &[Value]) -> usize {
        let mut known = lock(&self.messages);
        let new = messages.get(known.len()..).unwrap_or_default();
        known.extend_from_slice(new);
        messages.len()
    }

    async fn call<T: DeserializeOwned>(&self, work: Work) -> Result<T, Failure> {
        self.call_with(work, &async |_| Err("only an agent loop can generate".into())).await
    }

    async fn call_with<T: DeserializeOwned>(
        &self,
        work: Work,
        generate: &impl AsyncFn(Ask) -> Result<Answer, String>,
    ) -> Result<T, Failure> {
        let value = self.persist(&work, generate).await.map_err(|f| self.explain(&work, f))?;
        if work.leaves_state() {
            lock(&self.history).push((work, value.clone()));
        }
        serde_json::from_value(value).map_err(|error| Failure {
            kind: FailureKind::Invalid,
            detail: format!("the result cannot be read: {error}"),
        })
    }

    /// Makes a call until it has an outcome of its own.
    async fn persist(
        &self,
        work: &Work,
        generate: &impl AsyncFn(Ask) -> Result<Answer, String>,
    ) -> Result<Value, Failure> {
        let is_idempotent = self.is_idempotent(work);
        let mut may_reconnect = is_idempotent;
        for _ in 0..MAX_SHARED_ATTEMPTS {
            let visit = self.home()?;
            let Loss { failure, part, .. } = match self.attempt(&visit, work, generate).await {
                Ok(outcome) if lost_its_server(&outcome) && mem::take(&mut may_reconnect) => {
                    continue;
                }
                Ok(outcome) => return outcome,
                Err(loss) => loss,
            };
            lock(&self.home).take_if(|home| Arc::ptr_eq(home, &visit));
            match part {
                Part::Queued => {}
                Part::Fatal => return Err(failure),
                Part::Bystander if is_idempotent => {}
                Part::Suspect if is_idempotent => break,
                Part::Bystander => {
                    let detail = format!("{}, because of another call", failure.detail);
                    return Err(Failure { kind: FailureKind::Skipped, detail });
                }
                Part::Suspect => {
                    let detail = format!("{}, while it ran other calls too", failure.detail);
                    return Err(Failure { kind: FailureKind::Crash, detail });
                }
            }
        }
        let (process, _alone) =
            self.pool.quarantine().await.map_err(|error| cannot_start(&error))?;
        let outcome = self.attempt(&self.visit(process), work, generate).await;
        outcome.unwrap_or_else(|loss| Err(loss.failure))
    }

    fn is_idempotent(&self, work: &Work) -> bool {
        let idempotent = &self.pool.idempotent;
        match work {
            Work::Tool { name, .. } => idempotent.tools.contains(name),
            Work::Interact { name, .. } => idempotent.interactions.contains(name),
            Work::Reset { agent, .. } => idempotent.environments.contains(agent),
            Work::Step { .. } => matches!(
                lock(&self.history).first(),
                Some((Work::Reset { agent, .. }, _)) if idempotent.environments.contains(agent)
            ),
            Work::RunFunction { .. } | Work::RunLoop { .. } | Work::End => false,
        }
    }

    /// Brings the process up to date, if the call depends on earlier ones, and makes it.
    async fn attempt(
        &self,
        visit: &Visit,
        work: &Work,
        generate: &impl AsyncFn(Ask) -> Result<Answer, String>,
    ) -> Result<Result<Value, Failure>, Loss> {
        if !work.leaves_state() {
            return self.exchange(visit, work, generate).await;
        }
        let missed = lock(&self.history)[visit.seen.load(Ordering::Relaxed)..].to_vec();
        if !missed.is_empty() && !self.is_idempotent(work) {
            self.lost_calls.fetch_add(1, Ordering::Relaxed);
            let detail = "the tool process was lost, and with it the state of the episode";
            return Ok(Err(Failure { kind: FailureKind::Skipped, detail: detail.into() }));
        }
        for (earlier, expected) in missed {
            let repeated = self.exchange(visit, &earlier, generate).await?;
            if !repeated.is_ok_and(|repeated| is_same_answer(&repeated, &expected)) {
                let detail = "the tool process was lost, and the episode went differently in \
                              another when its turns were repeated";
                return Ok(Err(Failure { kind: FailureKind::Skipped, detail: detail.into() }));
            }
            visit.seen.fetch_add(1, Ordering::Relaxed);
        }
        let outcome = self.exchange(visit, work, generate).await?;
        visit.seen.fetch_add(usize::from(outcome.is_ok()), Ordering::Relaxed);
        Ok(outcome)
    }

    /// Sends a call, and serves its requests for tokens until it has finished.
    async fn exchange(
        &self,
        Visit { process, episode, sent, .. }: &Visit,
        work: &Work,
        generate: &impl AsyncFn(Ask) -> Result<Answer, String>,
    ) -> Result<Result<Value, Failure>, Loss> {
        if matches!(work, Work::Tool { .. } | Work::Interact { .. }) {
            let known = lock(&self.messages);
            let messages = &known[sent.swap(known.len(), Ordering::Relaxed)..];
            process.send(&Request::Extend { episode: *episode, messages });
        }
        let id = self.pool.next_id();
        let mut inbox = process.call(id, *episode, self.pool.limit_s(work), work);
        let mut unfinished = Unfinished(process, Some(id));
        let mut generating = FuturesUnordered::new();
        loop {
            let news = poll_fn(|context| {
                while let Poll::Ready(Some((ask, answer))) = generating.poll_next_unpin(context) {
                    process.send(&Request::Generated { id, ask, answer: &answer });
                }
                inbox.poll_recv(context)
            });
            match news.await.expect("a supervisor settles every call") {
                News::Generate(ask, content) => {
                    generating.push(async move { (ask, generate(content).await) });
                }
                News::Finished(outcome) => {
                    unfinished.1 = None;
                    self.lost_calls.fetch_add(lost_its_server(&outcome).into(), Ordering::Relaxed);
                    return Ok(outcome);
                }
                News::Lost(loss) => {
                    self.lost_calls.fetch_add(loss.had_begun.into(), Ordering::Relaxed);
                    return Err(loss);
                }
            }
        }
    }

    fn home(&self) -> Result<Arc<Visit>, Failure> {
        let mut home = lock(&self.home);
        if let Some(visit) = &*home {
            return Ok(visit.clone());
        }
        let process = self.pool.least_busy().map_err(|error| cannot_start(&error))?;
        Ok(home.insert(Arc::new(self.visit(process))).clone())
    }

    fn visit(&self, process: Arc<Process>) -> Visit {
        let episode = self.pool.next_id();
        process.send(&Request::Begin { episode, row: &self.row, seed: self.seed });
        let ending = (self.pool.next_id(), self.pool.limit_s(&Work::End));
        Visit { process, episode, ending, seen: AtomicUsize::new(0), sent: AtomicUsize::new(0) }
    }

    /// Tells the user which setting a timeout comes from, and the model only that it happened.
    fn explain(&self, work: &Work, failure: Failure) -> Failure {
        if failure.kind != FailureKind::Timeout {
            return failure;
        }
        let key =
            if work.is_whole_episode() { "agent.timeout_s" } else { "multi_turn.tool_timeout_s" };
        let (what, limit_s) = (failure.detail, self.pool.limit_s(work));
        Failure {
            detail: format!("{what} (rollout.{key})\nno result within {limit_s} s"),
            ..failure
        }
    }
}

/// A host reports a crash only of an MCP server.
fn lost_its_server(outcome: &Result<Value, Failure>) -> bool {
    outcome.as_ref().is_err_and(|failure| failure.kind == FailureKind::Crash)
}

/// Whether the model would see and earn the same. `info` may hold times or ids.
fn is_same_answer(a: &Value, b: &Value) -> bool {
    if a.is_object() {
        ["text", "reward", "done"].iter().all(|key| a[key] == b[key])
    } else {
        a == b
    }
}
