//! The one way to start a Python process that runs users' code, here or on a cluster's node.

mod files;
mod local;
mod server;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use ferl_base::Result;

pub use self::files::{FileKind, PluginFile, PluginFiles};
pub use self::server::BuiltinScorers;
use self::server::Server;
use crate::util::lock;

/// The setting that an error names if a helper thread cannot start.
const WORKERS_KEY: &str = "reward.num_workers";

/// Dropping it kills a host.
pub type KillOnDrop = Box<dyn Send>;

/// Starts host processes. Its clones share its nodes and its plug-in files.
#[derive(Clone)]
pub struct Launcher {
    python: PathBuf,
    scorers: BuiltinScorers,
    files: PluginFiles,
    /// Started with the first process on this machine.
    server: Arc<Mutex<Option<Server>>>,
    nodes: Arc<OnceLock<Box<dyn Nodes>>>,
    is_local_only: bool,
}

/// Other machines that can run a process.
pub trait Nodes: Send + Sync {
    /// Starts `module` on the next node in turn. `None` if it is this machine's turn.
    fn launch(&self, module: &str, files: &PluginFiles) -> Option<Process>;
}

/// A process that reads and writes lines. Each part may go to a thread of its own.
pub struct Process {
    /// It fails only once the process has ended, which `receive` reports.
    pub send: SendLine,
    pub receive: ReceiveLine,
    /// Also ends all that the process started, and wakes `receive`.
    pub guard: KillOnDrop,
}

/// Sends a line, given without its newline. Dropping it ends the process's input.
pub type SendLine = Box<dyn FnMut(&str) -> io::Result<()> + Send>;
/// Waits for the next line.
pub type ReceiveLine = Box<dyn FnMut() -> Result<String, Ended> + Send>;

/// Completes "the process ...", as in `"exited with status 1"`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ended(pub String);

impl Launcher {
    /// Its processes can call `scorers`, and read the versions that `files` has or comes to have.
    pub fn new(python: &Path, scorers: BuiltinScorers, files: PluginFiles) -> Self {
        let (server, nodes) = Default::default();
        Self { python: python.to_owned(), scorers, files, server, nodes, is_local_only: false }
    }

    /// A clone whose processes stay on this machine, so that they can call its loopback ports.
    pub fn local_only(&self) -> Self {
        Self { is_local_only: true, ..self.clone() }
    }

    /// Runs `python -m MODULE`, whose standard input is the socket. It waits for no import.
    pub fn launch(&self, module: &str) -> Result<Process> {
        let Self { python, scorers, files, server, nodes, is_local_only } = self;
        let nodes = nodes.get().filter(|_| !is_local_only);
        if let Some(process) = nodes.and_then(|nodes| nodes.launch(module, files)) {
            return Ok(process);
        }
        let mut server = lock(server);
        let server = match &mut *server {
            Some(server) => server,
            None => server.insert(Server::start(scorers.clone(), files.clone())?),
        };
        local::launch(python, module, &server.name)
    }

    /// From now on new processes go to `nodes`. Only the first call counts.
    pub fn spread_over(&self, nodes: Box<dyn Nodes>) {
        let _ = self.nodes.set(nodes);
    }

    /// The plug-in files that its processes have read.
    pub fn plugin_files(&self) -> &PluginFiles {
        &self.files
    }
}
