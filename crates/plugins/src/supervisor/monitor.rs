//! Watches one host: routes its replies to their calls, kills it when it is stuck, and tells each
//! call its part when the host is lost.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use ferl_base::Problems;

use super::Status;
use crate::launcher::KillOnDrop;
use crate::protocol::{Blame, CallEvent, Exit, Loss, Protocol, Reply};

/// The most silence that one wait can add, so that a suspended driver does not kill its hosts.
const TICK: Duration = Duration::from_millis(250);
/// Long enough to import a large library from a network disk.
const START_LIMIT: Duration = Duration::from_secs(600);

type OnStatus<P> = Box<dyn Fn(Status<P>) + Send>;

pub enum Event<P: Protocol> {
    Call(u64, Call<P>),
    Replied(Reply<P>),
    /// The text completes "the process ...".
    Ended(String),
    /// With the time that the host has to exit by itself.
    Close(Duration),
}

pub struct Call<P: Protocol> {
    pub max_silence: Duration,
    pub on_event: Box<dyn Fn(CallEvent<P>) + Send>,
    pub has_begun: bool,
}

enum State {
    Loading,
    Serving,
    /// The host was stuck, in this call if that is known. Its last replies are being read.
    Killed(Option<u64>),
    Lost(Exit),
}

pub struct Monitor<P: Protocol> {
    guard: Option<KillOnDrop>,
    is_open: Arc<AtomicBool>,
    on_status: OnStatus<P>,
    state: State,
    calls: HashMap<u64, Call<P>>,
    /// How long a reply has been awaited, since the last one.
    silence: Duration,
}

impl<P: Protocol> Monitor<P> {
    pub fn new(guard: KillOnDrop, is_open: Arc<AtomicBool>, on_status: OnStatus<P>) -> Self {
        let (state, calls) = (State::Loading, HashMap::new());
        Self { guard: Some(guard), is_open, on_status, state, calls, silence: Duration::ZERO }
    }

    pub fn run(mut self, inbox: &Receiver<Event<P>>) {
        loop {
            match self.next_event(inbox) {
                Some(Event::Call(id, call)) => self.register(id, call),
                Some(Event::Replied(reply)) => self.route(reply),
                Some(Event::Ended(how)) => self.ended(how),
                Some(Event::Close(grace)) => return self.close(grace, inbox),
                None if matches!(self.state, State::Loading) => {
                    self.ended(format!("was stopped after {} s", START_LIMIT.as_secs()));
                }
                None => self.stuck(None),
            }
        }
    }

    /// `None` if the host has been silent for too long.
    fn next_event(&mut self, inbox: &Receiver<Event<P>>) -> Option<Event<P>> {
        let max_silence = match self.state {
            State::Loading => Some(START_LIMIT),
            State::Serving => self.calls.values().map(|call| call.max_silence).max(),
            State::Killed(_) | State::Lost(_) => None,
        };
        let Some(max_silence) = max_silence else {
            return Some(inbox.recv().unwrap_or(Event::Close(Duration::ZERO)));
        };
        loop {
            let start = Instant::now();
            let event = inbox.recv_timeout(TICK.min(max_silence.saturating_sub(self.silence)));
            self.silence += TICK.min(start.elapsed());
            if event.is_ok() || self.silence >= max_silence {
                return event.ok();
            }
        }
    }

    fn register(&mut self, id: u64, call: Call<P>) {
        match &self.state {
            State::Lost(exit) => call.lose(exit, Blame::Queued),
            _ => drop(self.calls.insert(id, call)),
        }
    }

    fn route(&mut self, reply: Reply<P>) {
        self.silence = Duration::ZERO;
        match reply {
            Reply::Ready(ready) if matches!(self.state, State::Loading) => {
                self.state = State::Serving;
                (self.on_status)(Ok(ready));
            }
            Reply::Refused(error) => {
                // `Problems` drops repeats, as when two entries import the same broken file.
                let mut problems = Problems::default();
                problems.add(error);
                problems.finish().unwrap_or_else(|error| self.lose(Exit::StartFailed(error), None));
            }
            Reply::Begun(id) => drop(self.calls.entry(id).and_modify(|call| call.has_begun = true)),
            Reply::Callback { id, request } => {
                if let Some(call) = self.calls.get(&id) {
                    (call.on_event)(CallEvent::Callback(request));
                }
            }
            Reply::Finished { id, outcome } => {
                if let Some(call) = self.calls.remove(&id) {
                    (call.on_event)(CallEvent::Finished(outcome));
                }
            }
            Reply::Draining => self.is_open.store(false, Ordering::Relaxed),
            Reply::Stuck(culprit) => self.stuck(culprit),
            Reply::Ready(_) | Reply::Alive => {}
        }
    }

    fn stuck(&mut self, culprit: Option<u64>) {
        match self.state {
            State::Serving if P::REPORTS_BEGUN => self.kill(State::Killed(culprit)),
            State::Serving => self.lose(Exit::Stuck, culprit),
            _ => {}
        }
    }

    fn ended(&mut self, how: String) {
        match self.state {
            State::Loading => self.lose(Exit::StartFailed(P::start_error(&how)), None),
            State::Killed(culprit) => self.lose(Exit::Stuck, culprit),
            _ => self.lose(Exit::Crashed(how), None),
        }
    }

    fn lose(&mut self, exit: Exit, culprit: Option<u64>) {
        if matches!(self.state, State::Lost(_)) {
            return;
        }
        self.kill(State::Lost(exit.clone()));
        let running = self.calls.values().filter(|call| call.has_begun).count();
        for (id, call) in self.calls.drain() {
            let blame = match culprit {
                _ if !call.has_begun => Blame::Queued,
                Some(culprit) if culprit != id => Blame::Bystander,
                None if running > 1 => Blame::Suspect,
                _ => Blame::Fatal,
            };
            call.lose(&exit, blame);
        }
        (self.on_status)(Err(exit));
    }

    fn kill(&mut self, next: State) {
        self.is_open.store(false, Ordering::Relaxed);
        (self.guard, self.state) = (None, next);
    }

    /// Waits up to `grace` for a serving host to exit. Dropping the guard then kills what is left.
    fn close(self, grace: Duration, inbox: &Receiver<Event<P>>) {
        let start = Instant::now();
        while matches!(self.state, State::Serving)
            && let Some(left) = grace.checked_sub(start.elapsed())
            && let Ok(Event::Replied(_)) = inbox.recv_timeout(left)
        {}
    }
}

impl<P: Protocol> Call<P> {
    fn lose(self, exit: &Exit, blame: Blame) {
        let blame = if matches!(exit, Exit::StartFailed(_)) { Blame::Fatal } else { blame };
        let loss = Loss { exit: exit.clone(), blame, had_begun: self.has_begun };
        (self.on_event)(CallEvent::Lost(loss));
    }
}
