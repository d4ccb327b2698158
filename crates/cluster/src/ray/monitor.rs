//! Receives the messages of every worker and of Ray, and finds the cause of the first failure.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use ferl_base::{Error, Result};
use ferl_config::Deadlines;
use ferl_protocol::{Failure, Request};

use super::fault::{Cause, Fault};
use super::process::{Command, Message, RayProcess};
use super::waiting::seconds;
use super::worker_info::WorkerInfo;
use crate::transport::heartbeat::{Activity, Heartbeat, stalled};
use crate::transport::wire::{self, FromWorker, ToWorker};
use crate::transport::worker_link::WorkerLink;

/// How long Ray has to say what became of a worker.
const DIAGNOSIS_LIMIT: Duration = Duration::from_secs(5);
/// An idle worker's time to exit by itself.
const EXIT_GRACE: Duration = Duration::from_secs(5);

/// Everything that the driver can receive.
pub enum Event {
    /// A rank's message, or the error that broke its link and is its last event.
    Worker(usize, io::Result<FromWorker>),
    Ray(Message),
}

pub struct Monitor {
    workers: Vec<MonitoredWorker>,
    ray: RayProcess,
    is_shut_down: bool,
    events: (Sender<Event>, Receiver<Event>),
    replies: VecDeque<(usize, FromWorker)>,
    /// The first collective that failed. Some other worker is usually the cause.
    broken_collective: Option<(usize, Error)>,
    pub deadlines: Deadlines,
    pub fault: Option<Fault>,
}

struct MonitoredWorker {
    info: WorkerInfo,
    link: WorkerLink,
    heartbeat: Option<Heartbeat>,
    /// Heartbeats since a collective failed. One may be from before, but two prove life.
    beats: usize,
}

impl Monitor {
    pub fn new(
        ray: RayProcess,
        events: (Sender<Event>, Receiver<Event>),
        deadlines: Deadlines,
    ) -> Self {
        Self {
            ray,
            is_shut_down: false,
            workers: Vec::new(),
            events,
            replies: VecDeque::new(),
            broken_collective: None,
            deadlines,
            fault: None,
        }
    }

    /// Workers are added in the order of their ranks.
    pub fn watch(&mut self, info: WorkerInfo, stream: TcpStream) -> Result<()> {
        let deadline = seconds(self.deadlines.heartbeat_s);
        let (rank, events) = (info.rank, self.events.0.clone());
        let link = WorkerLink::open(stream, deadline, move |message| {
            drop(events.send(Event::Worker(rank, message)))
        })?;
        self.workers.push(MonitoredWorker { info, link, heartbeat: None, beats: 0 });
        Ok(())
    }

    pub fn send(&mut self, ranks: Range<usize>, message: &ToWorker<&Request>) -> Result<()> {
        self.check_open()?;
        let frame = Arc::new(wire::encode(message));
        self.workers[ranks].iter().for_each(|worker| worker.link.send(frame.clone()));
        Ok(())
    }

    /// The next reply and its rank. Heartbeats and failed collectives are handled here instead.
    pub fn receive(&mut self, wait: Duration) -> Result<Option<(usize, FromWorker)>> {
        let end = Instant::now() + wait;
        while self.check_open().map(|()| self.replies.is_empty())? && self.handle_event(end) {}
        Ok(self.replies.pop_front())
    }

    /// Handles the events that have arrived, without waiting for more.
    pub fn catch_up(&mut self) {
        while self.check_open().is_ok() && self.handle_event(Instant::now()) {}
    }

    pub fn check_open(&self) -> Result<()> {
        match (&self.fault, self.is_shut_down) {
            (Some(fault), _) => Err(fault.problem("during the run").into()),
            (None, true) => Err(Error::internal("workers", "they were used after they were ended")),
            (None, false) => Ok(()),
        }
    }

    fn next_event(&self, end: Instant) -> Option<Event> {
        self.events.1.recv_timeout(end.saturating_duration_since(Instant::now())).ok()
    }

    /// Acts on one event. Returns whether there was any before `end`.
    fn handle_event(&mut self, end: Instant) -> bool {
        let Some(event) = self.next_event(end) else {
            return false;
        };
        match event {
            Event::Worker(rank, Ok(FromWorker::Heartbeat(heartbeat))) => {
                self.handle_heartbeat(rank, heartbeat)
            }
            Event::Worker(rank, Ok(FromWorker::Failed(Failure::Collective(error)))) => {
                if self.broken_collective.is_none() {
                    self.broken_collective = Some((rank, error));
                    self.workers.iter_mut().for_each(|worker| worker.beats = 0);
                }
            }
            Event::Worker(rank, Ok(reply)) => {
                if matches!(reply, FromWorker::Failed(_)) {
                    self.broken_collective = None;
                }
                self.replies.push_back((rank, reply));
            }
            Event::Worker(rank, Err(error)) => {
                let finding = self.diagnose(rank, &error);
                self.record_fault(Some(rank), finding);
            }
            Event::Ray(Message::Ended { rank, how }) => {
                self.record_fault(Some(rank), Cause::of(how))
            }
            Event::Ray(Message::Failed(text)) => {
                self.record_fault(None, (Cause::RayLost(text), String::new()));
            }
            Event::Ray(_) => {}
        }
        true
    }

    fn handle_heartbeat(&mut self, rank: usize, heartbeat: Heartbeat) {
        self.workers[rank].heartbeat = Some(heartbeat);
        self.workers[rank].beats += 1;
        let limit = seconds(self.deadlines.stall_s);
        let all = Vec::from_iter(self.workers.iter().map(|it| it.heartbeat.unwrap_or_default()));
        if let Some(rank) = stalled(&all, limit) {
            let in_collective = all[rank].activity == Activity::InCollective;
            self.record_fault(Some(rank), (Cause::Stalled { limit, in_collective }, String::new()));
        } else if self.workers.iter().all(|worker| worker.beats >= 2)
            && let Some((rank, error)) = self.broken_collective.take()
        {
            // NCCL gives its reason on the last line, and torch may add a C++ stack after that.
            let lines = error.problems()[0].cause.lines();
            let lines = lines.take_while(|line| !line.starts_with("Exception raised from"));
            let text = Vec::from_iter(lines).join(" ");
            self.record_fault(Some(rank), (Cause::Collective(text), String::new()));
        }
    }

    /// Asks Ray why a link broke. The other workers' messages meanwhile are only its consequences.
    fn diagnose(&self, rank: usize, error: &io::Error) -> (Cause, String) {
        use ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut, WouldBlock};
        let silent = |state| Cause::Silent(seconds(self.deadlines.heartbeat_s), state);
        let mut cause = match error.kind() {
            ErrorKind::InvalidData => return (Cause::Garbled(error.to_string()), String::new()),
            WouldBlock | TimedOut | HostUnreachable | NetworkUnreachable => {
                let timeout_s = DIAGNOSIS_LIMIT.as_secs_f64() - 2.0;
                self.ray.send(&Command::Inspect { rank, timeout_s });
                silent(None)
            }
            _ => Cause::Vanished,
        };
        let end = Instant::now() + DIAGNOSIS_LIMIT;
        while let Some(event) = self.next_event(end) {
            match event {
                Event::Ray(Message::Ended { rank: ended, how }) if ended == rank => {
                    return Cause::of(how);
                }
                Event::Ray(Message::Inspected(state)) => cause = silent(state),
                Event::Ray(Message::Failed(text)) => cause = Cause::ActorDied(text),
                _ => continue,
            }
            break;
        }
        (cause, String::new())
    }

    fn record_fault(&mut self, rank: Option<usize>, (cause, output): (Cause, String)) {
        let worker = rank.map(|rank| &self.workers[rank]);
        self.fault = Some(Fault {
            worker: worker.map(|worker| worker.info.clone()),
            memory: worker.and_then(|worker| Some(worker.heartbeat?.memory)),
            cause,
            output,
        });
        self.workers.iter().for_each(|worker| worker.link.shut_down());
    }

    /// Tells the workers to exit. A fault that came before is kept.
    pub fn shut_down(&mut self) {
        self.catch_up();
        self.workers.iter().for_each(|worker| worker.link.shut_down());
        self.is_shut_down = true;
    }
}

impl Drop for Monitor {
    /// Lets healthy workers exit by themselves, before Ray kills what is left.
    fn drop(&mut self) {
        self.shut_down();
        let end = Instant::now() + EXIT_GRACE;
        // A worker that has sent no heartbeat is still importing, and has nothing to clean up.
        let mut living = self.workers.iter().filter(|worker| worker.heartbeat.is_some()).count();
        while self.fault.is_none()
            && living > 0
            && let Some(event) = self.next_event(end)
        {
            living -= usize::from(matches!(event, Event::Worker(_, Err(_))));
        }
    }
}
