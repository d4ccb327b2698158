//! The process that talks to Ray for the driver: the module `ferl._ray`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Shutdown};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Child};
use std::thread;
use std::time::{Duration, Instant};

use ferl_base::{IoContext, Result, python_module};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::spawn_thread;

/// The time before the process is killed. It gives itself less to leave or remove its cluster.
const EXIT_LIMIT: Duration = Duration::from_secs(10);

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Command<'a> {
    Connect {
        address: Option<&'a str>,
        private: Option<Private<'a>>,
        runtime_env: &'a Map<String, Value>,
    },
    ListNodes {},
    /// Each bundle goes on a different node. `ranks` has the index of each rank's bundle.
    Place {
        bundles: Vec<Value>,
        ranks: Vec<usize>,
    },
    /// Each rank listens at its address, and works in `folder` if its node has that.
    Start {
        addresses: Vec<IpAddr>,
        folder: &'a str,
    },
    Inspect {
        rank: usize,
        timeout_s: f64,
    },
}

#[derive(Serialize)]
pub struct Private<'a> {
    pub folder: &'a str,
    pub workers: usize,
    pub gpus: usize,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// `node` is the id of the driver's own node.
    Connected {
        node: String,
        versions: Versions,
    },
    Nodes(Vec<Node>),
    Placed(Vec<Placed>),
    Started {
        token: String,
        processes: Vec<Started>,
    },
    /// The state of a worker's process, if its actor answers.
    Inspected(Option<String>),
    /// A worker's process has ended. This answers no command.
    Ended {
        rank: usize,
        how: Exit,
    },
    /// The exception that a command raised. No further command is run.
    Failed(String),
}

pub type Versions = BTreeMap<String, String>;

/// A live node of a cluster.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Node {
    pub id: String,
    pub address: String,
    pub cpus: usize,
    pub gpus: usize,
    /// The memory that Ray may allot on the node, in bytes.
    pub memory: u64,
}

#[derive(Debug, Deserialize)]
pub struct Placed {
    pub node: String,
    pub name: String,
    pub versions: Versions,
}

#[derive(Debug, Deserialize)]
pub struct Started {
    pub pid: u32,
    pub port: u16,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    /// A negative code is a signal.
    Process {
        code: i32,
        kernel_killed_for_memory: bool,
        output: String,
    },
    /// Ray's memory monitor killed the actor.
    Evicted {},
    Actor {
        report: String,
    },
}

/// Dropping it ends the actors, and a private cluster with them. So does the driver's death.
pub struct RayProcess {
    process: Child,
    socket: UnixStream,
    /// A private cluster's scratch folder, held here in case the process cannot remove it.
    _folder: Option<TempDir>,
}

impl RayProcess {
    /// A thread passes each of the process's messages to `on_message`, and last a failure.
    pub fn start(
        python: &Path,
        folder: Option<TempDir>,
        on_message: impl Fn(Message) + Send + 'static,
    ) -> Result<Self> {
        const STARTING: &str = "start the process that connects to Ray";
        let (socket, theirs) = UnixStream::pair().at(python, STARTING)?;
        let lines = BufReader::new(socket.try_clone().at(python, STARTING)?).lines();
        // In a group of its own, Ctrl-C does not reach it, and the driver can still save.
        let process = python_module(python, "ferl._ray")
            .stdin(OwnedFd::from(theirs))
            // Ray prints guesses at why a worker died there. Workers' output is on standard error.
            .stdout(process::Stdio::null())
            .process_group(0)
            .spawn()
            .at(python, STARTING)?;
        let ray = Self { process, socket, _folder: folder };
        spawn_thread("ray-reader", move || {
            let messages = lines.map_while(io::Result::ok).map(|line| {
                serde_json::from_str(&line)
                    .unwrap_or_else(|error| Message::Failed(format!("{error}, in {line}")))
            });
            let end = Message::Failed("the process that was connected to it has ended".into());
            messages.chain([end]).for_each(on_message);
        })?;
        Ok(ray)
    }

    /// If the process has ended, the reader reports that.
    pub fn send(&self, command: &Command) {
        let line = serde_json::json!(command).to_string() + "\n";
        let _ = (&self.socket).write_all(line.as_bytes());
    }
}

impl Drop for RayProcess {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let start = Instant::now();
        while matches!(self.process.try_wait(), Ok(None)) {
            if start.elapsed() > EXIT_LIMIT {
                // The kernel then ends a private cluster's processes too: Ray asks it to.
                let _ = self.process.kill();
                let _ = self.process.wait();
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}
