//! The one way to start a Python process that runs users' code, here or on a cluster's node.

mod builtin_server;
mod local;
mod sources;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use ferl_base::Result;
use ferl_config::RewardSettings;

use self::builtin_server::BuiltinServer;
pub use self::sources::{Source, SourceKind, Sources};
use crate::builtin::Builtins;

/// Ends a worker, as far as that can be done: a stuck thread is only abandoned.
pub type KillOnDrop = Box<dyn Send>;

/// Starts processes that can call the built-in scorers. Its clones place them as it does.
#[derive(Clone)]
pub struct Launcher {
    shared: Arc<Shared>,
    stays_here: bool,
}

struct Shared {
    python: PathBuf,
    builtins: Arc<Builtins>,
    sources: Sources,
    /// Started with the first process on this machine.
    server: Mutex<Option<BuiltinServer>>,
    nodes: OnceLock<Box<dyn Nodes>>,
}

/// Other machines that can run a process.
pub trait Nodes: Send + Sync {
    /// Starts `module` on the next node in turn. `None` if it is this machine's turn.
    fn launch(&self, module: &str, sources: &Sources) -> Option<Process>;
}

/// A process that reads and writes lines. Each part may go to a thread of its own.
pub struct Process {
    pub requests: Requests,
    pub replies: Replies,
    /// Also ends all that the process started, and wakes [`Replies::receive`].
    pub guard: KillOnDrop,
}

/// Dropping it ends the process's input.
pub struct Requests(Box<SendLine>);
type SendLine = dyn FnMut(&str) -> io::Result<()> + Send;

pub struct Replies(Box<dyn FnMut() -> Result<String, Ended> + Send>);

/// Completes "the process ...", as in `"exited with status 1"`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ended(pub String);

impl Launcher {
    pub fn new(python: &Path, settings: &RewardSettings) -> Result<Self> {
        Self::with_sources(python, settings, Sources::default())
    }

    /// One whose processes see the files that `sources` already has, as after a lost worker.
    pub fn with_sources(
        python: &Path,
        settings: &RewardSettings,
        sources: Sources,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            python: python.to_owned(),
            builtins: Arc::new(Builtins::new(settings)?),
            sources,
            server: Mutex::default(),
            nodes: OnceLock::new(),
        });
        Ok(Self { shared, stays_here: false })
    }

    /// One whose processes never leave this machine, so that they can call its loopback ports.
    pub fn staying_here(&self) -> Self {
        Self { stays_here: true, ..self.clone() }
    }

    /// Runs `python -m MODULE`, whose standard input is the socket. It waits for no import.
    pub fn launch(&self, module: &str) -> Result<Process> {
        let nodes = self.shared.nodes.get().filter(|_| !self.stays_here);
        if let Some(process) = nodes.and_then(|nodes| nodes.launch(module, self.sources())) {
            return Ok(process);
        }
        let mut server = self.shared.server.lock().expect("starting a server does not panic");
        let server = match &mut *server {
            Some(server) => server,
            None => server.insert(BuiltinServer::start(self.builtins(), self.sources().clone())?),
        };
        local::launch(&self.shared.python, module, server.name())
    }

    /// From now on new processes go to `nodes`. Only the first call counts.
    pub fn spread_over(&self, nodes: Box<dyn Nodes>) {
        let _ = self.shared.nodes.set(nodes);
    }

    /// The plug-in files that its processes have read.
    pub fn sources(&self) -> &Sources {
        &self.shared.sources
    }

    pub(crate) fn builtins(&self) -> Arc<Builtins> {
        self.shared.builtins.clone()
    }
}

impl Requests {
    pub fn new(send: impl FnMut(&str) -> io::Result<()> + Send + 'static) -> Self {
        Self(Box::new(send))
    }

    /// `line` has no newline. It fails only once the process has ended, which the replies tell of.
    pub fn send(&mut self, line: &str) -> io::Result<()> {
        (self.0)(line)
    }
}

impl Replies {
    pub fn new(receive: impl FnMut() -> Result<String, Ended> + Send + 'static) -> Self {
        Self(Box::new(receive))
    }

    /// Waits for the next line.
    pub fn receive(&mut self) -> Result<String, Ended> {
        (self.0)()
    }
}
