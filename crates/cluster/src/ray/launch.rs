//! From no cluster to running workers, with every wait under a deadline.

use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use ferl_base::{Error, IoContext, Problems, Result, count};
use ferl_config::Deadlines;
use serde_json::{Map, Value};
use tempfile::TempDir;

use super::monitor::{Event, Monitor};
use super::process::{Command, Message, Node, Placed, Private, RayProcess, Versions};
use super::shape::Topology;
use super::waiting::{POLL_PERIOD, Waiting, check_interrupt, seconds, unexpected_reply};
use super::worker_info::WorkerInfo;
use super::workers::RayWorkers;
use crate::transport::wire::{self, Handshake};

/// After this long, a wait says what it is for.
const LONG_WAIT: Duration = Duration::from_secs(30);
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
pub enum ClusterKind<'a> {
    /// A cluster on this machine, for this run alone.
    Private(Topology),
    /// The address of a running cluster's head, or `auto`.
    Joined(&'a str),
}

/// A connection to Ray that has no workers yet.
pub struct Cluster<'a> {
    ray: RayProcess,
    events: (Sender<Event>, Receiver<Event>),
    deadlines: Deadlines,
    waiting: &'a dyn Waiting,
    own_node: String,
    versions: Versions,
}

impl<'a> Cluster<'a> {
    /// The one way to Ray. A cluster that cannot be joined is an error, never a reason to start one.
    pub fn connect(
        kind: ClusterKind,
        python: &Path,
        runtime_env: &Map<String, Value>,
        deadlines: &Deadlines,
        waiting: &'a dyn Waiting,
    ) -> Result<Self> {
        let (address, folder) = match kind {
            ClusterKind::Private(_) => (None, Some(scratch_folder()?)),
            ClusterKind::Joined(address) => (Some(check_reachable(address)?), None),
        };
        let path = folder.as_ref().map(|folder| folder.path().to_string_lossy().into_owned());
        let private = match (kind, &path) {
            (ClusterKind::Private(topology), Some(folder)) => {
                let workers = topology.workers();
                let gpus = if topology.learners.on_gpus { workers } else { 0 };
                Some(Private { folder, workers, gpus })
            }
            _ => None,
        };
        let events = mpsc::channel();
        let sender = events.0.clone();
        let mut cluster = Self {
            ray: RayProcess::start(python, folder, move |message| {
                drop(sender.send(Event::Ray(message)))
            })?,
            events,
            deadlines: deadlines.clone(),
            waiting,
            own_node: String::new(),
            versions: Versions::new(),
        };
        let (goal, remedy) = match address {
            Some(address) => (
                format!("join the cluster at {address}"),
                "check with `ray status` that it is up, that this machine is one of its nodes, and that both have one version of Ray",
            ),
            None => (
                "start a private cluster".into(),
                "check that Ray works in this Python (pip install 'ferl[ray]'), or run one worker",
            ),
        };
        let connect = Command::Connect { address, private, runtime_env };
        let Message::Connected { node, versions } = cluster.ask(&connect, &goal, remedy)? else {
            return Err(unexpected_reply());
        };
        (cluster.own_node, cluster.versions) = (node, versions);
        Ok(cluster)
    }

    pub fn nodes(&self) -> Result<Vec<Node>> {
        match self.ask(&Command::ListNodes {}, "list the nodes", "check it with `ray status`")? {
            Message::Nodes(nodes) => Ok(nodes),
            _ => Err(unexpected_reply()),
        }
    }

    /// Gives nodes that were lost the start deadline to come back or be replaced.
    pub fn await_nodes(&self, topology: Topology) -> Result<()> {
        let (end, mut has_noted) = (Instant::now() + seconds(self.deadlines.start_s), false);
        while let Err(error) = topology.check(&self.nodes()?) {
            if Instant::now() > end {
                return Err(error);
            }
            if !std::mem::replace(&mut has_noted, true) {
                let (limit, cause) = (self.deadlines.start_s, &error.problems()[0].cause);
                self.waiting.note(&format!("Waiting up to {limit} s for nodes: {cause}."));
            }
            thread::sleep(5 * POLL_PERIOD);
        }
        Ok(())
    }

    /// Places the actors, checks their versions, and starts their processes.
    pub fn spawn(self, topology: Topology) -> Result<RayWorkers> {
        topology.check(&self.nodes()?)?;
        let node_of_rank = topology.node_of_each_rank();
        let place = Command::Place { bundles: topology.bundles(), ranks: node_of_rank.clone() };
        let goal = format!("place {}", count(topology.workers(), "worker"));
        let remedy = "see with `ray status` whether other jobs hold the resources";
        let Message::Placed(placed) = self.ask(&place, &goal, remedy)? else {
            return Err(unexpected_reply());
        };
        let nodes = self.nodes()?;
        let nodes =
            placed.iter().map(|placed| resolve_node(&nodes, placed)).collect::<Result<Vec<_>>>()?;
        compare_versions(&self.versions, &placed, &nodes)?;

        let addresses = Vec::from_iter(nodes.iter().map(|&(_, address)| address));
        let folder = env::current_dir().unwrap_or_default();
        let start = Command::Start { addresses, folder: &folder.to_string_lossy() };
        let remedy = "read Ray's logs on the nodes";
        let Message::Started { token, processes } =
            self.ask(&start, "start the workers", remedy)?
        else {
            return Err(unexpected_reply());
        };

        let handshake =
            Handshake::Control { heartbeat_deadline: seconds(self.deadlines.heartbeat_s) };
        let mut monitor = Monitor::new(self.ray, self.events, self.deadlines);
        let mut workers = Vec::new();
        let sides = topology.sides().into_iter();
        let names = sides.flat_map(|(side, shape)| (0..shape.workers()).map(move |it| (side, it)));
        let names = Vec::from_iter(names);
        for (rank, (placed, process)) in placed.into_iter().zip(processes).enumerate() {
            let (node, address) = nodes[rank];
            let (side, rank_in_side) = names[rank];
            let worker = WorkerInfo {
                rank,
                side,
                rank_in_side,
                node_index: node_of_rank[rank],
                host: placed.name,
                address: SocketAddr::new(address, process.port),
                pid: process.pid,
                node_cpus: node.cpus,
                is_on_driver_node: node.id == self.own_node,
            };
            let stream = wire::connect(worker.address, &token, &handshake).map_err(|error| {
                let cause = format!("cannot reach its port {}: {error}", process.port);
                Error::new(&worker, cause, "let the nodes reach each other on every TCP port")
            })?;
            monitor.watch(worker.clone(), stream)?;
            workers.push(worker);
        }
        Ok(RayWorkers::new(topology, workers, token, monitor))
    }

    /// Sends Ray a command and waits for its reply. `goal` completes "cannot ...".
    fn ask(&self, command: &Command, goal: &str, remedy: &str) -> Result<Message> {
        self.ray.send(command);
        let (start, limit, mut has_noted) = (Instant::now(), self.deadlines.start_s, false);
        let mut early = Vec::new();
        while start.elapsed() < seconds(limit) {
            check_interrupt(self.waiting)?;
            match self.events.1.recv_timeout(POLL_PERIOD) {
                Ok(Event::Ray(Message::Failed(text))) => {
                    return Err(Error::new("Ray", format!("cannot {goal}: {text}"), remedy));
                }
                Ok(ended @ Event::Ray(Message::Ended { .. })) => early.push(ended),
                Ok(Event::Ray(message)) => {
                    // The workers' exits are for the monitor, which starts later.
                    early.into_iter().for_each(|ended| drop(self.events.0.send(ended)));
                    return Ok(message);
                }
                _ => {}
            }
            if start.elapsed() > LONG_WAIT && !std::mem::replace(&mut has_noted, true) {
                self.waiting.note(&format!("Waiting up to {limit} s for Ray to {goal}."));
            }
        }
        let remedy = format!("{remedy}; to wait longer, raise trainer.deadlines.start_s");
        Err(Error::new("Ray", format!("cannot {goal} within {limit} s"), remedy))
    }
}

/// A folder with a short path: Ray keeps sockets in it, whose paths have at most 107 bytes.
fn scratch_folder() -> Result<TempDir> {
    let parent =
        Some(env::temp_dir()).filter(|path| path.is_absolute() && path.as_os_str().len() <= 20);
    let parent = parent.unwrap_or("/tmp".into());
    tempfile::Builder::new().prefix("ferl-ray-").tempdir_in(&parent).at(&parent, "make a folder")
}

/// Fails at once if nothing listens at `address`. Ray would retry for many minutes.
fn check_reachable(address: &str) -> Result<&str> {
    if address.contains("://") {
        return Err(Error::new(
            address,
            "this is the address of Ray's dashboard or client server, and ferl's driver must run on a node",
            "submit the command with `ray job submit`, or on a node set RAY_ADDRESS=auto",
        ));
    }
    let try_each = || {
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for head in address.to_socket_addrs()? {
            outcome =
                outcome.or_else(|_| TcpStream::connect_timeout(&head, CONNECT_LIMIT).map(drop));
        }
        outcome
    };
    if address != "auto" {
        try_each().map_err(|error: io::Error| {
            Error::new(
                "Ray",
                format!("cannot reach the cluster at {address}: {error}"),
                "give the HOST:PORT that `ray start --head` printed, or unset RAY_ADDRESS and ray_kwargs.ray_init.address to run on this machine alone",
            )
        })?;
    }
    Ok(address)
}

/// An actor's node and its IP address. Ray may know the node by a host name, as on Kubernetes.
fn resolve_node<'n>(nodes: &'n [Node], placed: &Placed) -> Result<(&'n Node, IpAddr)> {
    let node = nodes.iter().find(|node| node.id == placed.node);
    let found = node.and_then(|node| {
        Some((node, (node.address.as_str(), 0).to_socket_addrs().ok()?.next()?.ip()))
    });
    found.ok_or_else(|| {
        let cause = "it has left the cluster, or its address is unknown here";
        Error::new(&placed.name, cause, "check it with `ray status`, and run the command again")
    })
}

fn compare_versions(ours: &Versions, placed: &[Placed], nodes: &[(&Node, IpAddr)]) -> Result<()> {
    let mut problems = Problems::default();
    for (Placed { name, versions, .. }, (_, address)) in placed.iter().zip(nodes) {
        for (package, theirs) in versions {
            if let Some(ours) = ours.get(package).filter(|&ours| ours != theirs) {
                problems.add(Error::new(
                    format!("{name} ({address})"),
                    format!("its version of {package} is {theirs}, and the driver's is {ours}"),
                    "install the same ferl, torch and Python on every node",
                ));
            }
        }
    }
    problems.finish()
}
