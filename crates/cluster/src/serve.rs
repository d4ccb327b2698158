//! A worker's process. The calling thread serves the driver, and another accepts connections.

use std::fs;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use ferl_base::{Error, Result};
use ferl_config::RewardSettings;
use ferl_plugins::Launcher;
use ferl_protocol::{Device, Failure, WorkerSpec};
use ferl_worker::{Collectives, LocalWorker};

use crate::transport::driver_link::{DriverLink, MAX_HEARTBEAT_PERIOD, TrackedCollectives};
use crate::transport::heartbeat::Activity;
use crate::transport::relay::relay;
use crate::transport::wire::{self, FromWorker, Handshake, ToWorker};
use crate::{Gpu, Machine, spawn_thread};

/// Makes the launcher of plug-in hosts on this node, for the reward settings that the driver sends.
type NewLauncher = Arc<dyn Fn(&RewardSettings) -> Result<Launcher> + Send + Sync>;

/// The parts of torch that only Python has.
pub trait Torch {
    fn gpu(&self) -> Result<Gpu>;
    /// The bytes that this process holds on its GPU.
    fn gpu_memory(&self) -> Result<u64>;
    /// Opens a rendezvous store, and returns its name. With no address it serves only this node.
    fn open_store(&self, address: Option<IpAddr>) -> Result<String>;
    /// Joins the process groups. Returns once every worker has called it.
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
    spawn_thread("worker-listener", move || {
        accept_connections(&listener, &token, &new_launcher, &control)
    })?;
    let (stream, deadline) = opened.recv().map_err(|error| Error::internal("worker", error))?;
    let (link, inbox) = DriverLink::open(stream, deadline)?;

    let mut server = Server { torch, link: link.clone(), worker: None, gpu_read_at: None };
    for message in inbox {
        // The other messages come under the start deadline.
        if matches!(message, ToWorker::Serve(_)) {
            link.enter(Activity::Computing);
        }
        let reply = server.handle(message).unwrap_or_else(FromWorker::Failed);
        link.enter(Activity::Idle);
        link.send(&reply);
    }
    Ok(())
}

fn accept_connections(
    listener: &TcpListener,
    token: &str,
    new_launcher: &NewLauncher,
    control: &Sender<(TcpStream, Duration)>,
) {
    for stream in listener.incoming().flatten() {
        let (token, new_launcher, control) =
            (token.to_owned(), new_launcher.clone(), control.clone());
        // On any failure the connection closes, which the caller sees.
        let _ = spawn_thread("worker-caller", move || match wire::accept(&stream, &token) {
            Ok(Handshake::Control { heartbeat_deadline }) => {
                drop(control.send((stream, heartbeat_deadline)));
            }
            Ok(Handshake::Process { module, reward }) => {
                drop(relay(stream, new_launcher(&reward), &module));
            }
            Err(_) => {}
        });
    }
}

struct Server<'a> {
    torch: &'a dyn Torch,
    link: Arc<DriverLink>,
    worker: Option<LocalWorker>,
    /// When the GPU's memory was last read. `None` on a CPU.
    gpu_read_at: Option<Instant>,
}

impl Server<'_> {
    fn handle(&mut self, message: ToWorker) -> Result<FromWorker, Failure> {
        Ok(match message {
            ToWorker::Describe { on_gpu } => {
                let gpu = on_gpu.then(|| self.torch.gpu()).transpose();
                FromWorker::Described(gpu.and_then(Machine::here))
            }
            ToWorker::ProbeFiles { files, folder } => {
                let is_present = |(file, size): &(PathBuf, u64)| {
                    fs::File::open(file)
                        .and_then(|it| it.metadata())
                        .is_ok_and(|it| it.len() == *size)
                };
                FromWorker::Probed {
                    is_present: files.iter().map(is_present).collect(),
                    can_write: folder.is_none_or(|folder| tempfile::tempfile_in(folder).is_ok()),
                }
            }
            ToWorker::OpenStore(address) => {
                FromWorker::Opened(self.torch.open_store(address).map_err(Failure::Own)?)
            }
            ToWorker::Join { store, spec } => {
                let inner = self.torch.join(&store, &spec).map_err(Failure::Collective)?;
                let tracked = TrackedCollectives { inner, link: self.link.clone() };
                self.worker = Some(LocalWorker::with_collectives(&spec, Box::new(tracked)));
                self.gpu_read_at = (spec.device != Device::Cpu).then(Instant::now);
                FromWorker::Joined
            }
            ToWorker::Serve(request) => {
                let early = || {
                    Failure::Own(Error::internal("worker", "it has not joined its process groups"))
                };
                let reply = self.worker.as_mut().ok_or_else(early)?.serve(request);
                if self.gpu_read_at.is_some_and(|at| at.elapsed() > MAX_HEARTBEAT_PERIOD) {
                    let used = self.torch.gpu_memory().ok();
                    self.link.note_gpu_memory(used);
                    self.gpu_read_at = Some(Instant::now());
                }
                FromWorker::Served(Box::new(reply?))
            }
        })
    }
}
