//! A worker's process. The calling thread obeys the driver's orders, and another answers the door.

use std::fs;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use ferl_base::{Error, Result};
use ferl_config::RewardSettings;
use ferl_plugins::Launcher;
use ferl_protocol::{Collectives, Device, Failure, WorkerSpec};
use ferl_worker::LocalWorker;

use crate::line::{LONGEST_BEAT, Line, Watched};
use crate::relay::relay;
use crate::vitals::Activity;
use crate::wire::{self, Opening, Order, Said};
use crate::{Gpu, Machine, spawn};

/// Makes the launcher of plug-in hosts on this node, for the reward settings that the driver sends.
type NewLauncher = Arc<dyn Fn(&RewardSettings) -> Result<Launcher> + Send + Sync>;

/// The parts of torch that only Python has.
pub trait Torch {
    fn gpu(&self) -> Result<Gpu>;
    /// The bytes that this process holds on its GPU.
    fn gpu_memory(&self) -> Result<u64>;
    /// Opens a place where the workers meet, and returns its name. With no address it is local.
    fn open_store(&self, address: Option<IpAddr>) -> Result<String>;
    /// Returns once every worker has called it.
    fn join(&self, store: &str, spec: &WorkerSpec) -> Result<Box<dyn Collectives>>;
}

/// Serves the driver that shows `token`, until it closes its link.
pub fn serve(
    listener: TcpListener,
    token: String,
    new_launcher: NewLauncher,
    torch: &dyn Torch,
) -> Result<()> {
    let (control, opened) = mpsc::channel();
    spawn("worker-door", move || answer_door(&listener, &token, &new_launcher, &control))?;
    let (stream, deadline) = opened.recv().map_err(|error| Error::internal("worker", error))?;
    let (line, inbox) = Line::open(stream, deadline)?;

    let mut server = Server { torch, line: line.clone(), worker: None, gpu_read_at: None };
    for order in inbox {
        // The other orders come under the start deadline.
        if matches!(order, Order::Serve(_)) {
            line.enter(Activity::Computing);
        }
        let said = server.obey(order).unwrap_or_else(Said::Failed);
        line.enter(Activity::Idle);
        line.say(&said);
    }
    Ok(())
}

fn answer_door(
    listener: &TcpListener,
    token: &str,
    new_launcher: &NewLauncher,
    control: &Sender<(TcpStream, Duration)>,
) {
    for stream in listener.incoming().flatten() {
        let (token, new_launcher, control) =
            (token.to_owned(), new_launcher.clone(), control.clone());
        // On any failure the connection closes, which the caller sees.
        let _ = spawn("worker-caller", move || match wire::admit(&stream, &token) {
            Ok(Opening::Control { heartbeat_deadline }) => {
                drop(control.send((stream, heartbeat_deadline)));
            }
            Ok(Opening::Process { module, reward }) => {
                drop(relay(stream, new_launcher(&reward), &module));
            }
            Err(_) => {}
        });
    }
}

struct Server<'a> {
    torch: &'a dyn Torch,
    line: Arc<Line>,
    worker: Option<LocalWorker>,
    /// `None` on a CPU.
    gpu_read_at: Option<Instant>,
}

impl Server<'_> {
    fn obey(&mut self, order: Order) -> Result<Said, Failure> {
        Ok(match order {
            Order::Describe { on_gpu } => {
                let gpu = on_gpu.then(|| self.torch.gpu()).transpose();
                Said::Described(gpu.and_then(Machine::here))
            }
            Order::Look { files, folder } => {
                let is_present = |(file, size): &(PathBuf, u64)| {
                    fs::File::open(file)
                        .and_then(|it| it.metadata())
                        .is_ok_and(|it| it.len() == *size)
                };
                Said::Looked {
                    is_present: files.iter().map(is_present).collect(),
                    can_write: folder.is_none_or(|folder| tempfile::tempfile_in(folder).is_ok()),
                }
            }
            Order::OpenStore(address) => {
                Said::Opened(self.torch.open_store(address).map_err(Failure::Own)?)
            }
            Order::Join { store, spec } => {
                let inner = self.torch.join(&store, &spec).map_err(Failure::Collective)?;
                let watched = Watched { inner, line: self.line.clone() };
                self.worker = Some(LocalWorker::with_collectives(&spec, Box::new(watched)));
                self.gpu_read_at = (spec.device != Device::Cpu).then(Instant::now);
                Said::Joined
            }
            Order::Serve(request) => {
                let early = || {
                    Failure::Own(Error::internal("worker", "it has not joined its process groups"))
                };
                let reply = self.worker.as_mut().ok_or_else(early)?.serve(request);
                if self.gpu_read_at.is_some_and(|at| at.elapsed() > LONGEST_BEAT) {
                    let used = self.torch.gpu_memory().ok();
                    self.line.note_gpu_memory(used);
                    self.gpu_read_at = Some(Instant::now());
                }
                Said::Served(Box::new(reply?))
            }
        })
    }
}
