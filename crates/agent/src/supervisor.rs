//! Watches one host process: hands its replies to their calls, and settles them when it is lost.
//!
//! The host enforces time limits itself. This is for when it cannot.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use ferl_base::{Error, Problems, Result};
use ferl_reward::{Failure, FailureKind, KillOnDrop};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use crate::protocol::{Ask, Catalogue, Reply};

/// Silence is counted in ticks, so that the time for which the driver is suspended does not count.
const TICK: Duration = Duration::from_millis(250);
/// Long enough to import a large library from a network disk.
const START_LIMIT: Duration = Duration::from_secs(600);
/// How long a host may be silent beyond the time limit of its calls.
const SILENCE_GRACE: Duration = Duration::from_secs(3);
/// A host's time to close environments, flush the user's files and exit by itself.
const EXIT_GRACE: Duration = Duration::from_secs(3);

pub enum Event {
    Send(String),
    Call { id: u64, limit_s: f64, line: String, news: UnboundedSender<News> },
    Replied(String),
    Ended(String),
    Close,
}

pub enum News {
    Generate(u64, Ask),
    Finished(Result<Value, Failure>),
    Lost(Loss),
}

/// What the loss of a process means for one call.
pub struct Loss {
    pub failure: Failure,
    pub part: Part,
    /// Whether the user's code may have run for it.
    pub had_begun: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// It had not begun.
    Queued,
    /// It was running, but another call is known to be the cause.
    Bystander,
    /// It was one of several that were running.
    Suspect,
    /// It is the cause, or no process can be started.
    Fatal,
}

struct Call {
    news: UnboundedSender<News>,
    limit_s: f64,
    has_begun: bool,
}

enum State {
    Loading(Sender<Result<Catalogue>>),
    Serving,
    /// It was stuck, in this call if that is known. Its last replies may still tell of calls that began.
    Killed(Option<u64>),
    /// With what a call that comes too late is told.
    Lost(Failure, Part),
}

pub struct Supervisor {
    lines: Sender<String>,
    guard: Option<KillOnDrop>,
    is_open: Arc<AtomicBool>,
    state: State,
    calls: HashMap<u64, Call>,
    silence: Duration,
}

impl Supervisor {
    pub fn new(
        lines: Sender<String>,
        guard: KillOnDrop,
        is_open: Arc<AtomicBool>,
        loaded: Sender<Result<Catalogue>>,
    ) -> Self {
        let (state, calls) = (State::Loading(loaded), HashMap::new());
        Self { lines, guard: Some(guard), is_open, state, calls, silence: Duration::ZERO }
    }

    pub fn run(mut self, inbox: &Receiver<Event>) {
        loop {
            match inbox.recv_timeout(TICK) {
                Ok(Event::Send(line)) => drop(self.lines.send(line)),
                Ok(Event::Call { id, limit_s, line, news }) => self.call(id, limit_s, line, news),
                Ok(Event::Replied(line)) => match serde_json::from_str(&line) {
                    Ok(reply) => self.take_reply(reply),
                    Err(error) => self.crash(&format!("sent an unreadable reply ({error})")),
                },
                Ok(Event::Ended(how)) => self.crash(&how),
                Ok(Event::Close) => return self.close(inbox),
                Err(_) => self.count_silence(),
            }
        }
    }

    fn call(&mut self, id: u64, limit_s: f64, line: String, news: UnboundedSender<News>) {
        if let State::Lost(failure, part) = &self.state {
            let _ = news.send(News::Lost(Loss {
                failure: failure.clone(),
                part: *part,
                had_begun: false,
            }));
        } else {
            self.calls.insert(id, Call { news, limit_s, has_begun: false });
            let _ = self.lines.send(line);
        }
    }

    fn take_reply(&mut self, reply: Reply) {
        self.silence = Duration::ZERO;
        match reply {
            Reply::Ready(catalogue) => {
                if let State::Loading(loaded) = &self.state {
                    let _ = loaded.send(Ok(catalogue));
                    self.state = State::Serving;
                }
            }
            Reply::Refused(found) => {
                let mut problems = Problems::default();
                found.into_iter().for_each(|problem| problems.add(problem));
                problems.finish().unwrap_or_else(|error| self.fail_to_start(error));
            }
            Reply::Begun(id) => {
                self.calls.entry(id).and_modify(|call| call.has_begun = true);
            }
            Reply::Generate { id, ask, content } => {
                if let Some(call) = self.calls.get(&id) {
                    let _ = call.news.send(News::Generate(ask, content));
                }
            }
            Reply::Finished { id, outcome } => {
                if let Some(call) = self.calls.remove(&id) {
                    let _ = call.news.send(News::Finished(outcome));
                }
            }
            Reply::Alive => {}
            Reply::Spoilt => self.is_open.store(false, Ordering::Relaxed),
            Reply::Stuck(cause) => self.time_out(cause),
        }
    }

    fn count_silence(&mut self) {
        if matches!(self.state, State::Loading(_)) {
            self.silence += TICK;
            if self.silence > START_LIMIT {
                self.crash(&format!("was stopped after {} s", START_LIMIT.as_secs()));
            }
        } else if let Some(limit_s) = self.calls.values().map(|call| call.limit_s).reduce(f64::max)
        {
            self.silence += TICK;
            if self.silence > Duration::from_secs_f64(limit_s) + SILENCE_GRACE {
                self.time_out(None);
            }
        }
    }

    fn time_out(&mut self, cause: Option<u64>) {
        if matches!(self.state, State::Serving) {
            self.is_open.store(false, Ordering::Relaxed);
            self.guard = None;
            self.state = State::Killed(cause);
        }
    }

    /// `how` completes "the process ...".
    fn crash(&mut self, how: &str) {
        if matches!(self.state, State::Loading(_)) {
            return self.fail_to_start(Error::new(
                "rollout.multi_turn and rollout.agent",
                format!("the Python process {how} while it loaded the plug-ins"),
                "see its output above, and check that their files import by themselves",
            ));
        }
        if let State::Killed(cause) = self.state {
            let detail = "the tool process was stuck, and was killed".into();
            return self.lose(Failure { kind: FailureKind::Timeout, detail }, cause);
        }
        let detail = format!("the tool process {how}");
        self.lose(Failure { kind: FailureKind::Crash, detail }, None);
    }

    fn fail_to_start(&mut self, error: Error) {
        let failure = cannot_start(&error);
        if let State::Loading(loaded) = &self.state {
            let _ = loaded.send(Err(error));
        }
        self.settle(failure, Part::Fatal, |_, _| Part::Fatal);
    }

    fn lose(&mut self, failure: Failure, cause: Option<u64>) {
        let running = self.calls.values().filter(|call| call.has_begun).count();
        self.settle(failure, Part::Queued, |id, call| match cause {
            _ if !call.has_begun => Part::Queued,
            Some(cause) if cause != id => Part::Bystander,
            None if running > 1 => Part::Suspect,
            _ => Part::Fatal,
        });
    }

    /// Kills the process, and tells each call its part.
    fn settle(&mut self, failure: Failure, latecomers: Part, part: impl Fn(u64, &Call) -> Part) {
        if matches!(self.state, State::Lost(..)) {
            return;
        }
        self.is_open.store(false, Ordering::Relaxed);
        self.guard = None;
        for (id, call) in self.calls.drain() {
            let (part, had_begun) = (part(id, &call), call.has_begun);
            let loss = Loss { failure: failure.clone(), part, had_begun };
            let _ = call.news.send(News::Lost(loss));
        }
        self.state = State::Lost(failure, latecomers);
    }

    /// Ends the process's input, and kills the process if it lingers.
    fn close(self, inbox: &Receiver<Event>) {
        drop(self.lines);
        let start = Instant::now();
        while matches!(self.state, State::Serving)
            && let Some(left) = EXIT_GRACE.checked_sub(start.elapsed())
            && let Ok(Event::Replied(_)) = inbox.recv_timeout(left)
        {}
        drop(self.guard);
    }
}

pub fn cannot_start(error: &Error) -> Failure {
    let detail = format!("{error}\na new tool process could not be started");
    Failure { kind: FailureKind::Crash, detail }
}
