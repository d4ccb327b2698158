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
use ferl_protocol::{Collectives, Group, Pending};
use ferl_worker::machine;
use tch::Tensor;

use crate::spawn;
use crate::vitals::{Activity, Memory, Vitals};
use crate::wire::{self, Order, Said};

pub const LONGEST_BEAT: Duration = Duration::from_millis(500);

/// The worker's end of its link, which all its threads share.
pub struct Line {
    stream: TcpStream,
    sending: Mutex<()>,
    pulse: Mutex<Pulse>,
}

/// What the computing thread tells the heartbeat.
#[derive(Default, Clone, Copy)]
struct Pulse {
    activity: Activity,
    changes: u64,
    exchanges: u64,
    gpu_memory: Option<u64>,
}

impl Line {
    /// For the thread that will compute, whose progress the heartbeats tell of.
    pub fn open(stream: TcpStream, deadline: Duration) -> Result<(Arc<Self>, Receiver<Order>)> {
        give_up_after(&stream, 2 * deadline);
        let line = Arc::new(Self { stream, sending: Mutex::default(), pulse: Mutex::default() });
        let (orders, inbox) = mpsc::channel();
        let (reading, beating) = (line.clone(), line.clone());
        spawn("worker-reader", move || reading.take_orders(orders))?;
        let transfers = fs::canonicalize("/proc/thread-self/io").unwrap_or_default();
        spawn("worker-heart", move || beating.beat(LONGEST_BEAT.min(deadline / 4), &transfers))?;
        Ok((line, inbox))
    }

    fn pulse(&self) -> MutexGuard<'_, Pulse> {
        self.pulse.lock().expect("nothing panics under this lock")
    }

    pub fn enter(&self, activity: Activity) {
        let mut pulse = self.pulse();
        (pulse.activity, pulse.changes) = (activity, pulse.changes + 1);
    }

    pub fn note_gpu_memory(&self, bytes: Option<u64>) {
        self.pulse().gpu_memory = bytes;
    }

    /// A write fails only when the link has, which ends the process.
    pub fn say(&self, said: &Said) {
        let frame = wire::encode(said);
        let _turn = self.sending.lock();
        let _ = std::io::Write::write_all(&mut &self.stream, &frame);
    }

    /// When the link closes, an idle worker gets a moment to put its things away. A busy one may be
    /// waiting for a peer that has gone.
    fn take_orders(&self, orders: Sender<Order>) {
        let mut reader = BufReader::with_capacity(1 << 16, &self.stream);
        let error = loop {
            match wire::read(&mut reader) {
                Ok(order) => drop(orders.send(order)),
                Err(error) => break error,
            }
        };
        drop(orders);
        let is_garbled = error.kind() == std::io::ErrorKind::InvalidData;
        if is_garbled {
            eprintln!("cannot read the driver's request: {error}");
        } else if self.pulse().activity == Activity::Idle {
            thread::sleep(Duration::from_secs(3));
        }
        // SAFETY: it runs no destructor, so no other thread sees anything half torn down.
        unsafe { libc::_exit(i32::from(is_garbled)) }
    }

    /// The file `transfers` counts what the computing thread has read and written.
    fn beat(&self, period: Duration, transfers: &Path) {
        let (mut progress, mut moved_at) = (None, Instant::now());
        loop {
            let Pulse { activity, changes, exchanges, gpu_memory } = *self.pulse();
            let memory = Memory {
                resident: machine::resident_memory().unwrap_or(0),
                peak: machine::peak_memory().unwrap_or(0),
                free_on_host: machine::available_memory().unwrap_or(0),
                on_gpu: gpu_memory,
            };
            // Where the kernel keeps no such count, reading weights shows only in the memory.
            let loading = (fs::read(transfers).ok(), memory.peak >> 24);
            let now = Some((changes, ferl_kernels::operations(), loading));
            if now != progress {
                (progress, moved_at) = (now, Instant::now());
            }
            let still_for = moved_at.elapsed();
            self.say(&Said::Beat(Vitals { activity, still_for, exchanges, memory }));
            thread::sleep(period);
        }
    }
}

/// Breaks the link once heartbeats go unacknowledged for `limit`, so that a worker that is cut off
/// ends itself. A driver that is only suspended keeps its workers, since its kernel still answers.
fn give_up_after(stream: &TcpStream, limit: Duration) {
    let milliseconds = libc::c_int::try_from(limit.as_millis()).unwrap_or(libc::c_int::MAX);
    let (value, size) = ((&raw const milliseconds).cast(), size_of_val(&milliseconds) as _);
    // SAFETY: the descriptor is open, and `value` has `size` bytes.
    unsafe {
        libc::setsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, value, size)
    };
}

/// Collectives that show in the heartbeat.
pub struct Watched {
    pub inner: Box<dyn Collectives>,
    pub line: Arc<Line>,
}

impl Watched {
    fn watch(&self, pending: Result<Pending>) -> Result<Pending> {
        let (pending, line) = (pending?, self.line.clone());
        line.pulse().exchanges += 1;
        Ok(Box::new(move || {
            line.enter(Activity::Exchanging);
            let outcome = pending();
            line.enter(Activity::Computing);
            outcome
        }))
    }
}

impl Collectives for Watched {
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        self.watch(self.inner.all_reduce(group, values))
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        self.watch(self.inner.all_gather(group, all, own))
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        self.watch(self.inner.reduce_scatter(group, own, all))
    }
}
