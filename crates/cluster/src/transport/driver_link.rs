//! A worker's connection to the driver, with the threads that listen and send heartbeats.

use std::io::BufReader;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ferl_base::Result;
use ferl_protocol::Group;
use ferl_worker::{Collectives, Parts, Peers, Pending, machine};
use tch::Tensor;

use super::heartbeat::{Activity, Heartbeat, Memory};
use super::wire::{self, FromWorker, ToWorker};
use crate::spawn_thread;

pub const MAX_HEARTBEAT_PERIOD: Duration = Duration::from_millis(500);

/// The worker's end of its link, which all its threads share.
pub struct DriverLink {
    stream: TcpStream,
    sending: Mutex<()>,
    status: Mutex<Status>,
}

/// What the computing thread tells the heartbeat.
#[derive(Default, Clone, Copy)]
struct Status {
    activity: Activity,
    changes: u64,
    collectives: u64,
    gpu_memory: Option<u64>,
}

impl DriverLink {
    /// Call this on the thread that will compute, since the heartbeats report its progress.
    pub fn open(stream: TcpStream, deadline: Duration) -> Result<(Arc<Self>, Receiver<ToWorker>)> {
        set_user_timeout(&stream, 2 * deadline);
        let link = Arc::new(Self { stream, sending: Mutex::default(), status: Mutex::default() });
        let (messages, inbox) = mpsc::channel();
        let (reading, beating) = (link.clone(), link.clone());
        spawn_thread("worker-reader", move || reading.read_messages(messages))?;
        let transfers = fs::canonicalize("/proc/thread-self/io").unwrap_or_default();
        spawn_thread("heartbeat", move || {
            beating.send_heartbeats(MAX_HEARTBEAT_PERIOD.min(deadline / 4), &transfers)
        })?;
        Ok((link, inbox))
    }

    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().expect("nothing panics under this lock")
    }

    pub fn enter(&self, activity: Activity) {
        let mut status = self.status();
        (status.activity, status.changes) = (activity, status.changes + 1);
    }

    pub fn note_gpu_memory(&self, bytes: Option<u64>) {
        self.status().gpu_memory = bytes;
    }

    /// A write fails only when the link has, which ends the process.
    pub fn send(&self, message: &FromWorker) {
        let frame = wire::encode(message);
        let _turn = self.sending.lock();
        let _ = std::io::Write::write_all(&mut &self.stream, &frame);
    }

    /// When the link closes, an idle worker gets a moment to clean up. A busy one exits at once: it
    /// may be waiting for a peer that has gone.
    fn read_messages(&self, messages: Sender<ToWorker>) {
        let mut reader = BufReader::with_capacity(1 << 16, &self.stream);
        let error = loop {
            match wire::read(&mut reader) {
                Ok(message) => drop(messages.send(message)),
                Err(error) => break error,
            }
        };
        drop(messages);
        let is_garbled = error.kind() == std::io::ErrorKind::InvalidData;
        if is_garbled {
            eprintln!("cannot read the driver's request: {error}");
        } else if self.status().activity == Activity::Idle {
            thread::sleep(Duration::from_secs(3));
        }
        // SAFETY: it runs no destructor, so no other thread sees anything half torn down.
        unsafe { libc::_exit(i32::from(is_garbled)) }
    }

    /// The file `transfers` counts what the computing thread has read and written.
    fn send_heartbeats(&self, period: Duration, transfers: &Path) {
        let (mut progress, mut moved_at) = (None, Instant::now());
        loop {
            let Status { activity, changes, collectives, gpu_memory } = *self.status();
            let memory = Memory {
                resident: machine::resident_memory().unwrap_or(0),
                peak: machine::peak_memory().unwrap_or(0),
                free_on_host: machine::available_memory().unwrap_or(0),
                on_gpu: gpu_memory,
            };
            // Where the kernel keeps no count of I/O, reading weights shows only in the memory.
            let loading = (fs::read(transfers).ok(), memory.peak >> 24);
            let now = Some((changes, ferl_kernels::operations(), loading));
            if now != progress {
                (progress, moved_at) = (now, Instant::now());
            }
            let stalled_for = moved_at.elapsed();
            let heartbeat = Heartbeat { activity, stalled_for, collectives, memory };
            self.send(&FromWorker::Heartbeat(heartbeat));
            thread::sleep(period);
        }
    }
}

/// Breaks the link once heartbeats go unacknowledged for `limit`, so that a worker that is cut off
/// ends itself. A driver that is only suspended keeps its workers, since its kernel still answers.
fn set_user_timeout(stream: &TcpStream, limit: Duration) {
    let milliseconds = libc::c_int::try_from(limit.as_millis()).unwrap_or(libc::c_int::MAX);
    let (value, size) = ((&raw const milliseconds).cast(), size_of_val(&milliseconds) as _);
    // SAFETY: the descriptor is open, and `value` has `size` bytes.
    unsafe {
        libc::setsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, value, size)
    };
}

/// Collectives that show in the heartbeat.
pub struct TrackedCollectives {
    pub inner: Box<dyn Collectives>,
    pub link: Arc<DriverLink>,
}

impl TrackedCollectives {
    fn track(&self, pending: Result<Pending>) -> Result<Pending> {
        let pending = pending?;
        self.link.status().collectives += 1;
        Ok(self.show_waiting(pending))
    }

    fn show_waiting(&self, pending: Pending) -> Pending {
        let link = self.link.clone();
        Box::new(move || {
            link.enter(Activity::InCollective);
            let outcome = pending();
            link.enter(Activity::Computing);
            outcome
        })
    }
}

impl Collectives for TrackedCollectives {
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        self.track(self.inner.all_reduce(group, values))
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        self.track(self.inner.all_gather(group, all, own))
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        self.track(self.inner.reduce_scatter(group, own, all))
    }

    fn all_to_all(&self, group: Group, received: Parts, sent: Parts) -> Result<Pending> {
        self.track(self.inner.all_to_all(group, received, sent))
    }

    /// It is not counted, since the workers of a mesh take part in different numbers of them.
    fn transfer(&self, peers: &Peers, values: &Tensor) -> Result<Pending> {
        Ok(self.show_waiting(self.inner.transfer(peers, values)?))
    }
}
