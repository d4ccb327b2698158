//! Hosts for stateless calls: each job waits in one queue for the next host with room for it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use ferl_base::{Error, Result};

use crate::protocol::{CallEvent, Exit, Protocol};
use crate::supervisor::{Host, Status, Supervisor};
use crate::util::spawn;

/// A host cancels an overdue async call itself. This is its time to report that.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

/// A protocol whose calls are safe to repeat on another host.
pub trait JobProtocol: Protocol<Request: Clone> {
    /// Whether a host can run several jobs at once.
    fn is_async(ready: &Self::Ready) -> bool;

    /// The output of a job that was alone on a host that was lost.
    fn lost(request: &Self::Request, exit: Exit) -> Self::Output;
}

/// A job's id and output. An error means that no host can start.
pub type JobResult<P> = Result<(u64, <P as Protocol>::Output)>;

#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    pub hosts: usize,
    /// How many jobs each host takes at once, if it is async.
    pub async_calls: usize,
}

/// Hosts are started on demand and replaced when they are lost. Dropping it ends them.
pub struct JobQueue<P: JobProtocol> {
    events: Sender<Event<P>>,
    readiness: Readiness<P>,
    scheduler: Option<JoinHandle<()>>,
}

/// How the first host that finished loading fared.
type Readiness<P> = Arc<OnceLock<Result<<P as Protocol>::Ready>>>;

enum Event<P: Protocol> {
    Submit(Job<P>),
    Clear,
    StartFirstHost,
    Status { host: u64, status: Status<P> },
    Finished { host: u64, job: u64, output: P::Output },
    Stop,
}

struct Job<P: Protocol> {
    id: u64,
    timeout: Duration,
    request: P::Request,
    /// The job shared a host that was lost. It is retried alone, to show whether it was the cause.
    is_suspect: bool,
    /// Its output is no longer wanted, so it is not retried.
    is_cleared: bool,
}

impl<P: JobProtocol> JobQueue<P> {
    pub fn new(
        supervisor: Supervisor<P>,
        capacity: Capacity,
        results: Sender<JobResult<P>>,
    ) -> Result<Self> {
        let ((events, inbox), readiness) = (mpsc::channel(), Readiness::<P>::default());
        let scheduler = Scheduler {
            capacity,
            events: events.clone(),
            results,
            waiting: VecDeque::new(),
            hosts: BTreeMap::new(),
            next_host: 0,
            readiness: readiness.clone(),
            start_error: None,
            supervisor,
        };
        let scheduler = spawn("job-queue", P::WORKERS_KEY, move || scheduler.run(&inbox))?;
        Ok(Self { events, readiness, scheduler: Some(scheduler) })
    }

    /// Waits for a first host to load its plug-ins. Later calls give the same answer at once.
    pub fn wait_ready(&self) -> Result<P::Ready> {
        self.send(Event::StartFirstHost);
        self.readiness.wait().clone()
    }

    /// `id` is the one with which the host will reply. `timeout` runs from when a host gets the job.
    pub fn submit(&self, id: u64, timeout: Duration, request: P::Request) {
        let job = Job { id, timeout, request, is_suspect: false, is_cleared: false };
        self.send(Event::Submit(job));
    }

    /// Drops the jobs that no host has been given.
    pub fn clear(&self) {
        self.send(Event::Clear);
    }

    /// A scheduler that has ended shows as a closed channel of results.
    fn send(&self, event: Event<P>) {
        let _ = self.events.send(event);
    }
}

impl<P: JobProtocol> Drop for JobQueue<P> {
    fn drop(&mut self) {
        self.send(Event::Stop);
        let _ = self.scheduler.take().map(JoinHandle::join);
    }
}

struct Scheduler<P: Protocol> {
    capacity: Capacity,
    events: Sender<Event<P>>,
    results: Sender<JobResult<P>>,
    waiting: VecDeque<Job<P>>,
    hosts: BTreeMap<u64, HostLoad<P>>,
    next_host: u64,
    readiness: Readiness<P>,
    /// Once a host has failed to start, no other is tried.
    start_error: Option<Error>,
    /// Last, so that it is dropped after the hosts.
    supervisor: Supervisor<P>,
}

/// A host and the jobs that it is running.
struct HostLoad<P: Protocol> {
    host: Host<P>,
    /// `None` while the host loads.
    is_async: Option<bool>,
    running: Vec<Job<P>>,
}

impl<P: Protocol> HostLoad<P> {
    fn accepts(&self, job: &Job<P>, async_calls: usize) -> bool {
        let can_share = |other: &Job<P>| {
            self.running.len() < async_calls && !other.is_suspect && !job.is_suspect
        };
        (self.is_async)
            .is_some_and(|is_async| self.running.first().is_none_or(|j| is_async && can_share(j)))
    }
}

impl<P: JobProtocol> Scheduler<P> {
    fn run(mut self, inbox: &Receiver<Event<P>>) {
        for event in inbox {
            match event {
                Event::Submit(job) => self.waiting.push_back(job),
                Event::Clear => self.clear(),
                Event::StartFirstHost => self.grow(self.readiness.get().is_none().into()),
                Event::Status { host, status: Ok(ready) } => self.ready(host, ready),
                Event::Status { host, status: Err(exit) } => self.lose(host, exit),
                Event::Finished { host, job, output } => self.finish(host, job, output),
                Event::Stop => break,
            }
            self.assign();
            self.grow(self.waiting.len());
            if let Some(error) = &self.start_error
                && !mem::take(&mut self.waiting).is_empty()
            {
                let _ = self.results.send(Err(error.clone()));
            }
        }
        // Only an idle host gets time to flush the user's files.
        let is_busy = |load: &HostLoad<P>| !load.running.is_empty();
        self.hosts.into_values().filter(is_busy).for_each(|load| load.host.kill());
    }

    fn clear(&mut self) {
        self.waiting.clear();
        let running = self.hosts.values_mut().flat_map(|load| &mut load.running);
        running.for_each(|job| job.is_cleared = true);
    }

    fn ready(&mut self, host: u64, ready: P::Ready) {
        self.hosts.entry(host).and_modify(|load| load.is_async = Some(P::is_async(&ready)));
        self.readiness.get_or_init(|| Ok(ready));
    }

    fn finish(&mut self, host: u64, id: u64, output: P::Output) {
        self.hosts.entry(host).and_modify(|load| load.running.retain(|job| job.id != id));
        let _ = self.results.send(Ok((id, output)));
    }

    /// A job that was alone on the host fails. Jobs that shared it go back to the queue's front.
    fn lose(&mut self, host: u64, exit: Exit) {
        let running = self.hosts.remove(&host).map_or_else(Vec::new, |load| load.running);
        match (exit, &running[..]) {
            (Exit::StartFailed(error), _) => self.give_up(error),
            (exit, [job]) => drop(self.results.send(Ok((job.id, P::lost(&job.request, exit))))),
            _ => {
                for job in running.into_iter().rev().filter(|job| !job.is_cleared) {
                    self.waiting.push_front(Job { is_suspect: true, ..job });
                }
            }
        }
    }

    fn assign(&mut self) {
        while let Some(job) = self.waiting.pop_front() {
            let async_calls = self.capacity.async_calls;
            let free = self.hosts.iter_mut().filter(|(_, load)| load.accepts(&job, async_calls));
            let Some((&host, load)) = free.min_by_key(|(_, load)| load.running.len()) else {
                return self.waiting.push_front(job);
            };
            let grace = if load.is_async == Some(true) { CANCEL_GRACE } else { Duration::ZERO };
            let (events, id) = (self.events.clone(), job.id);
            // A loss is handled for all of a host's jobs together, when its status arrives.
            load.host.call(id, job.timeout + grace, job.request.clone(), move |event| {
                if let CallEvent::Finished(output) = event {
                    let _ = events.send(Event::Finished { host, job: id, output });
                }
            });
            load.running.push(job);
        }
    }

    /// Starts hosts until `wanted` of them are loading, as far as the capacity allows.
    fn grow(&mut self, wanted: usize) {
        while self.start_error.is_none()
            && self.hosts.len() < self.capacity.hosts
            && self.hosts.values().filter(|load| load.is_async.is_none()).count() < wanted
        {
            let (events, id) = (self.events.clone(), self.next_host);
            self.next_host += 1;
            let on_status = move |status| drop(events.send(Event::Status { host: id, status }));
            match self.supervisor.start(on_status) {
                Ok(host) => {
                    self.hosts.insert(id, HostLoad { host, is_async: None, running: Vec::new() });
                }
                Err(error) => self.give_up(error),
            }
        }
    }

    /// A host could not start. If it was the first, `wait_ready` or the next job reports that.
    fn give_up(&mut self, error: Error) {
        if self.readiness.set(Err(error.clone())).is_err() {
            let _ = self.results.send(Err(error.clone()));
        }
        self.start_error = Some(error);
    }
}
