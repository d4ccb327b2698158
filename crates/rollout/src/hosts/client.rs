//! An episode's calls, and how they survive the loss of a process.
//!
//! A call that had not begun goes to another process. One that had may have taken effect, so it is
//! made again only if its plug-in is idempotent. Such an environment or simulated user is rebuilt by
//! repeating its calls, which must give the same answers.

use std::future::poll_fn;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::mem;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use ferl_media::in_background;
use ferl_plugins::{Blame, CallEvent, Exit, Failure, FailureKind, Host, Loss, lock, seconds};
use ferl_reward::Outcome;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::watch;

use super::AgentHosts;
use super::media::{EpisodeMedia, files_of};
use super::protocol::{
    AgentProtocol, GenerateRequest, LoopOutput, Method, Request, ResetResult, StepResult,
    TokenOutput, ToolResult,
};

/// A host enforces time limits itself. It is killed if it is silent for this much longer.
const SILENCE_GRACE: Duration = Duration::from_secs(3);
/// After losing this many shared hosts, a call is retried alone, so that the retries end.
const MAX_SHARED_ATTEMPTS: usize = 4;

/// One episode's plug-ins. Dropping it finalises its interaction and closes its environment, and
/// dropping a future cancels its call.
///
/// The last line of a [`Failure`]'s detail is fit to show to the model.
pub struct HostClient {
    /// Declared before `hosts`, whose drop waits until every session has released its host.
    pinned: Mutex<Option<Arc<Session>>>,
    /// The calls that left state behind, with the hashes of their answers.
    history: Mutex<Vec<(Method, u64)>>,
    /// The conversation so far. Each process is sent each message once.
    messages: Mutex<Vec<Value>>,
    row: Map<String, Value>,
    pub media: EpisodeMedia,
    seed: Option<u64>,
    lost_calls: AtomicUsize,
    hosts: Arc<AgentHosts>,
}

/// A host's own answer to a call, as opposed to the [`Loss`] of the host.
type Output = Result<Value, Failure>;
type CallEvents = UnboundedReceiver<CallEvent<AgentProtocol>>;

/// Samples from the policy for a custom loop. An error is raised inside the loop.
trait Generate: AsyncFn(GenerateRequest) -> Result<TokenOutput, String> {}
impl<F: AsyncFn(GenerateRequest) -> Result<TokenOutput, String>> Generate for F {}

/// The episode's state in one host. Dropping it ends the episode there.
struct Session {
    host: Arc<Host<AgentProtocol>>,
    episode: u64,
    /// The id and the timeout of the call that will end the episode.
    end_call: (u64, f64),
    /// How many calls of the history this host has run.
    replayed: AtomicUsize,
    /// How many of the conversation's messages this host has been sent.
    sent: AtomicUsize,
    /// How many of the episode's images and videos this host has been sent.
    sent_files: AtomicUsize,
}

impl Session {
    fn send(&self, request: &Request<'_>) {
        self.host.send(request.encode());
    }

    /// Another thread encodes them. Calls that run at once may each send the same ones.
    async fn send_files(&self, media: &EpisodeMedia) {
        let known = self.sent_files.load(Ordering::Relaxed);
        let (items, episode) = (media.items_after(known), self.episode);
        if items.is_empty() {
            return;
        }
        let sent = known + items.len();
        let encode = move || Ok(Request::Files { episode, files: &files_of(&items) }.encode());
        self.host.send(in_background(encode).await.expect("encoding cannot fail"));
        self.sent_files.fetch_max(sent, Ordering::Relaxed);
    }

    fn call(&self, id: u64, limit_s: f64, method: &Method) -> CallEvents {
        let (sender, events) = unbounded_channel();
        let line = Request::Call { id, episode: self.episode, limit_s, method }.encode();
        let max_silence = seconds(limit_s) + SILENCE_GRACE;
        self.host.call(id, max_silence, line, move |event| drop(sender.send(event)));
        events
    }

    /// Stops the clock of the call `id` whenever sampling is paused. It runs until it is dropped.
    async fn forward_pauses(&self, id: u64, pauses: &watch::Sender<bool>) {
        let (mut pauses, mut is_paused) = (pauses.subscribe(), false);
        while pauses.wait_for(|&now| now != is_paused).await.is_ok() {
            is_paused = !is_paused;
            self.send(&Request::Pause { id, is_paused });
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.call(self.end_call.0, self.end_call.1, &Method::End);
    }
}

/// Cancels the call with this id, unless the id has been taken out because the call finished.
struct CancelOnDrop<'a>(&'a Session, Option<u64>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.1 {
            self.0.send(&Request::Cancel(id));
        }
    }
}

impl HostClient {
    pub(super) fn new(hosts: Arc<AgentHosts>, row: Map<String, Value>) -> Self {
        let (pinned, history, messages, media, lost_calls) = Default::default();
        Self { pinned, history, messages, row, media, seed: None, lost_calls, hosts }
    }

    /// Seeds the global random generators that the episode's plug-ins see.
    pub fn seeded(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Lets the row and the plug-ins' results have images.
    pub fn with_media(self, media: EpisodeMedia) -> Self {
        Self { media, ..self }
    }

    /// How many of its calls were under way when their process or MCP server was lost.
    pub fn lost_calls(&self) -> usize {
        self.lost_calls.load(Ordering::Relaxed)
    }

    /// Creates, executes and releases a tool. Several calls may run at once.
    ///
    /// Here and in [`Self::interact`], `messages` must extend the messages of every earlier call.
    pub async fn tool(
        &self,
        name: &str,
        arguments: Map<String, Value>,
        messages: &[Value],
    ) -> Result<ToolResult, Failure> {
        let messages = self.extend_messages(messages);
        self.call(Method::Tool { name: name.into(), arguments, messages }).await
    }

    /// Starts the interaction at its first use.
    pub async fn interact(&self, name: &str, messages: &[Value]) -> Result<StepResult, Failure> {
        let messages = self.extend_messages(messages);
        self.call(Method::Interact { name: name.into(), messages }).await
    }

    /// Makes the environment.
    pub async fn reset(&self, agent: &str, seed: u64) -> Result<ResetResult, Failure> {
        let mut result: ResetResult =
            self.call(Method::Reset { agent: agent.into(), seed }).await?;
        self.media.load(&mut result.system_prompt).await?;
        Ok(result)
    }

    pub async fn step(&self, action: &str) -> Result<StepResult, Failure> {
        self.call(Method::Step { action: action.into() }).await
    }

    pub async fn final_reward(&self) -> Result<f64, Failure> {
        self.call(Method::FinalReward).await
    }

    pub async fn run_function(&self, agent: &str, base_url: &str) -> Outcome {
        self.call(Method::RunFunction { agent: agent.into(), base_url: base_url.into() }).await
    }

    /// Several calls of `generate` may be under way at once. An error of one is raised in the loop.
    pub async fn run_loop(
        &self,
        agent: &str,
        sampling_params: Value,
        generate: impl AsyncFn(GenerateRequest) -> Result<TokenOutput, String>,
    ) -> Result<LoopOutput, Failure> {
        self.call_with(Method::RunLoop { agent: agent.into(), sampling_params }, &generate).await
    }

    /// Stores the messages that are new, and returns how many the call sees.
    fn extend_messages(&self, messages: &[Value]) -> usize {
        let mut known = lock(&self.messages);
        let new = messages.get(known.len()..).unwrap_or_default();
        known.extend_from_slice(new);
        messages.len()
    }

    async fn call<T: DeserializeOwned>(&self, method: Method) -> Result<T, Failure> {
        self.call_with(method, &async |_| Err("only an agent loop can generate".into())).await
    }

    /// The images in the result's `content`, if it has one, are processed before it returns.
    async fn call_with<T: DeserializeOwned>(
        &self,
        method: Method,
        generate: &impl Generate,
    ) -> Result<T, Failure> {
        let output = self.call_with_retries(&method, generate).await;
        let mut value = output.map_err(|failure| self.explain(&method, failure))?;
        if method.leaves_state() {
            lock(&self.history).push((method, hash_of_answer(&value)));
        }
        if let Some(content) = value.get_mut("content") {
            self.media.load(content).await?;
        }
        serde_json::from_value(value).map_err(|error| Failure {
            kind: FailureKind::Invalid,
            detail: format!("the result cannot be read: {error}"),
        })
    }

    /// Retries a call whose host is lost, where that is safe, until it has an outcome.
    async fn call_with_retries(&self, method: &Method, generate: &impl Generate) -> Output {
        let is_idempotent = self.is_idempotent(method);
        let mut may_reconnect = is_idempotent;
        for _ in 0..MAX_SHARED_ATTEMPTS {
            let session = self.pinned_session()?;
            let Loss { exit, blame, .. } = match self.attempt(&session, method, generate).await {
                Ok(outcome) if lost_its_server(&outcome) && mem::take(&mut may_reconnect) => {
                    continue;
                }
                Ok(outcome) => return outcome,
                Err(loss) => loss,
            };
            lock(&self.pinned).take_if(|pinned| Arc::ptr_eq(pinned, &session));
            match blame {
                Blame::Queued => {}
                Blame::Bystander if is_idempotent => {}
                Blame::Suspect if is_idempotent => break,
                _ => return Err(failure(exit, blame)),
            }
        }
        let (host, _alone) = self.hosts.pool.quarantine().await.map_err(cannot_start)?;
        let outcome = self.attempt(&self.begin_session(host), method, generate).await;
        outcome.unwrap_or_else(|loss| Err(failure(loss.exit, Blame::Fatal)))
    }

    fn is_idempotent(&self, method: &Method) -> bool {
        let idempotent = &self.hosts.catalogue.idempotent;
        match method {
            Method::Tool { name, .. } => idempotent.tools.contains(name),
            Method::Interact { name, .. } => idempotent.interactions.contains(name),
            Method::Reset { agent, .. } => idempotent.environments.contains(agent),
            Method::Step { .. } | Method::FinalReward => matches!(
                lock(&self.history).first(),
                Some((Method::Reset { agent, .. }, _)) if idempotent.environments.contains(agent)
            ),
            Method::RunFunction { .. } | Method::RunLoop { .. } | Method::End => false,
        }
    }

    /// Makes a call, after replaying the earlier calls whose state it needs and this host lacks.
    async fn attempt(
        &self,
        session: &Session,
        method: &Method,
        generate: &impl Generate,
    ) -> Result<Output, Loss> {
        if !method.leaves_state() {
            return self.exchange(session, method, generate).await;
        }
        let missed = lock(&self.history)[session.replayed.load(Ordering::Relaxed)..].to_vec();
        if !missed.is_empty() && !self.is_idempotent(method) {
            self.lost_calls.fetch_add(1, Ordering::Relaxed);
            let detail = "the tool process was lost, and with it the state of the episode";
            return Ok(Err(Failure::new(FailureKind::Skipped, detail)));
        }
        for (earlier, expected) in missed {
            let repeated = self.exchange(session, &earlier, generate).await?;
            if !repeated.is_ok_and(|repeated| hash_of_answer(&repeated) == expected) {
                let detail = "the tool process was lost, and the episode went differently in \
                              another when its turns were repeated";
                return Ok(Err(Failure::new(FailureKind::Skipped, detail)));
            }
            session.replayed.fetch_add(1, Ordering::Relaxed);
        }
        let outcome = self.exchange(session, method, generate).await?;
        session.replayed.fetch_add(usize::from(outcome.is_ok()), Ordering::Relaxed);
        Ok(outcome)
    }

    /// Sends a call, and serves its requests for tokens until it has finished.
    async fn exchange(
        &self,
        session: &Session,
        method: &Method,
        generate: &impl Generate,
    ) -> Result<Output, Loss> {
        let sees_images = match method {
            Method::Tool { name, .. } => self.hosts.catalogue().seeing_tools.contains(name),
            Method::Step { .. } | Method::End => false,
            _ => true,
        };
        if sees_images {
            session.send_files(&self.media).await;
        }
        if matches!(method, Method::Tool { .. } | Method::Interact { .. }) {
            let known = lock(&self.messages);
            let messages = &known[session.sent.swap(known.len(), Ordering::Relaxed)..];
            session.send(&Request::Extend { episode: session.episode, messages });
        }
        let id = self.hosts.pool.next_id();
        let mut events = session.call(id, self.hosts.timeout_s(method), method);
        let mut cancel = CancelOnDrop(session, Some(id));
        let mut generating = FuturesUnordered::new();
        let mut pauses = pin!(session.forward_pauses(id, &self.hosts.is_paused));
        loop {
            let event = poll_fn(|cx| {
                if method.is_whole_episode() {
                    let _ = pauses.as_mut().poll(cx);
                }
                while let Poll::Ready(Some((request_id, output))) = generating.poll_next_unpin(cx) {
                    session.send(&Request::Generated { id, request_id, output: &output });
                }
                events.poll_recv(cx)
            });
            match event.await.expect("a monitor settles every call") {
                CallEvent::Callback(request) => {
                    generating.push(async move { (request.request_id, generate(request).await) });
                }
                CallEvent::Finished(outcome) => {
                    cancel.1 = None;
                    self.lost_calls.fetch_add(lost_its_server(&outcome).into(), Ordering::Relaxed);
                    return Ok(outcome);
                }
                CallEvent::Lost(loss) => {
                    self.lost_calls.fetch_add(loss.had_begun.into(), Ordering::Relaxed);
                    return Err(loss);
                }
            }
        }
    }

    fn pinned_session(&self) -> Result<Arc<Session>, Failure> {
        let mut pinned = lock(&self.pinned);
        if let Some(session) = &*pinned {
            return Ok(session.clone());
        }
        let host = self.hosts.pool.least_busy().map_err(cannot_start)?;
        Ok(pinned.insert(Arc::new(self.begin_session(host))).clone())
    }

    fn begin_session(&self, host: Arc<Host<AgentProtocol>>) -> Session {
        let episode = self.hosts.pool.next_id();
        host.send(Request::Begin { episode, row: &self.row, seed: self.seed }.encode());
        let end_call = (self.hosts.pool.next_id(), self.hosts.timeout_s(&Method::End));
        let (replayed, sent, sent_files) = Default::default();
        Session { host, episode, end_call, replayed, sent, sent_files }
    }

    /// Tells the user which setting a timeout comes from, and the model only that it happened.
    fn explain(&self, method: &Method, failure: Failure) -> Failure {
        if failure.kind != FailureKind::Timeout {
            return failure;
        }
        let key =
            if method.is_whole_episode() { "agent.timeout_s" } else { "multi_turn.tool_timeout_s" };
        let (what, limit_s) = (failure.detail, self.hosts.timeout_s(method));
        let detail = format!("{what} (rollout.{key})\nno result within {limit_s} s");
        Failure::new(FailureKind::Timeout, detail)
    }
}

/// The failure of a call that lost its host, and is not retried.
fn failure(exit: Exit, blame: Blame) -> Failure {
    let (kind, detail) = match exit {
        Exit::StartFailed(error) => return cannot_start(error),
        Exit::Crashed(how) => (FailureKind::Crash, format!("the tool process {how}")),
        Exit::Stuck => (FailureKind::Timeout, "the tool process was stuck, and was killed".into()),
    };
    let (kind, context) = match blame {
        Blame::Bystander => (FailureKind::Skipped, ", because of another call"),
        Blame::Suspect => (FailureKind::Crash, ", while it ran other calls too"),
        Blame::Queued | Blame::Fatal => (kind, ""),
    };
    Failure::new(kind, detail + context)
}

fn cannot_start(error: ferl_base::Error) -> Failure {
    Failure::new(FailureKind::Crash, format!("{error}\na new tool process could not be started"))
}

/// Whether an MCP server was lost: the only crash that a host reports itself.
fn lost_its_server(outcome: &Output) -> bool {
    outcome.as_ref().is_err_and(|failure| failure.kind == FailureKind::Crash)
}

/// Of what the model would see and earn. `info` may hold times or ids.
fn hash_of_answer(answer: &Value) -> u64 {
    let parts = ["content", "reward", "done"].map(|key| &answer[key]);
    BuildHasherDefault::<DefaultHasher>::new().hash_one(parts)
}
