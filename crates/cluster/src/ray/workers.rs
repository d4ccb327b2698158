//! A run's workers, as the driver holds them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ferl_base::{Error, IoContext, Problems, Result};
use ferl_config::RewardSettings;
use ferl_plugins::Launcher;
use ferl_protocol::{Answer, Failure, Request, Transport, WorkerSpec};

use super::fault::Fault;
use super::monitor::Monitor;
use super::shape::{Topology, WorkerKind};
use super::waiting::{POLL_PERIOD, Waiting, check_interrupt, seconds, unexpected_reply};
use super::worker_info::WorkerInfo;
use crate::Machine;
use crate::transport::relay::Relays;
use crate::transport::wire::{FromWorker, ToWorker};

/// Ray's worker processes. Dropping this or its transport shuts them down, and dropping both waits
/// for them to exit.
pub struct RayWorkers {
    pub topology: Topology,
    pub ranks: Vec<WorkerInfo>,
    token: String,
    monitor: SharedMonitor,
}

/// A file that every node must see as the driver does.
pub struct RequiredFile {
    /// The setting that names the file.
    pub key: String,
    pub file: PathBuf,
}

/// The monitor, which the workers' handle and their transport share.
struct SharedMonitor(Rc<RefCell<Monitor>>);

impl RayWorkers {
    pub(super) fn new(
        topology: Topology,
        ranks: Vec<WorkerInfo>,
        token: String,
        monitor: Monitor,
    ) -> Self {
        Self { topology, ranks, token, monitor: SharedMonitor(Rc::new(RefCell::new(monitor))) }
    }

    /// Why the workers are lost, if they are. It waits only to learn the cause of a loss.
    pub fn fault(&self) -> Option<Fault> {
        let mut monitor = self.monitor.0.borrow_mut();
        monitor.catch_up();
        monitor.fault.clone()
    }

    pub fn check(&self) -> Result<()> {
        let mut monitor = self.monitor.0.borrow_mut();
        monitor.catch_up();
        monitor.check_open()
    }

    /// The least memory, cores and GPU that any worker of `side` has.
    pub fn least_machine(&self, side: WorkerKind, waiting: &dyn Waiting) -> Result<Machine> {
        let on_gpu = self.topology.learners.on_gpus;
        let workers = || self.ranks.iter().filter(|worker| worker.side == side);
        let replies = self.ask(workers(), |_| ToWorker::Describe { on_gpu }, waiting)?;
        let mut problems = Problems::default();
        let machines = workers().zip(replies).filter_map(|(worker, reply)| {
            let FromWorker::Described(machine) = reply else {
                return problems.check(Err(unexpected_reply()));
            };
            problems.check(machine.map(|it| it.on_node_of(worker.node_cpus)).map_err(|error| {
                let problem = &error.problems()[0];
                Error::new(worker, &problem.cause, &problem.remedy)
            }))
        });
        let least = machines.reduce(Machine::least);
        problems.finish().and_then(|()| least.ok_or_else(unexpected_reply))
    }

    /// Checks that every node sees these files, and can write to the driver's run folder.
    pub fn check_files(
        &self,
        needed: Vec<RequiredFile>,
        run_folder: Option<&Path>,
        waiting: &dyn Waiting,
    ) -> Result<()> {
        const FOLDER_KEY: &str = "trainer.default_local_dir";
        // A folder of the same name is not enough, so the nodes look for a file that is new.
        let mark = |folder| {
            let mark = tempfile::Builder::new().prefix(".mark").tempfile_in(folder);
            mark.at(folder, "write to the run's folder")
        };
        let mark = run_folder.map(mark).transpose()?;
        let marked = run_folder.zip(mark.as_ref()).map(|(folder, mark)| RequiredFile {
            key: FOLDER_KEY.into(),
            file: folder.join(mark.path().file_name().unwrap_or_default()),
        });
        let needed = Vec::from_iter(needed.into_iter().chain(marked));
        let files = Vec::from_iter(needed.iter().map(|needed| needed.file.as_path()));

        let mut problems = Problems::default();
        for (worker, is_present, can_write) in self.probe_files(&files, run_folder, waiting)? {
            let absent = needed.iter().zip(&is_present).filter(|(_, is_present)| !**is_present);
            let by_key = BTreeMap::from_iter(absent.rev().map(|(it, _)| (it.key.as_str(), it)));
            for (&key, RequiredFile { file, .. }) in &by_key {
                let path = if key == FOLDER_KEY { run_folder.unwrap_or(file) } else { file };
                problems.add(Error::new(
                    key,
                    format!("{} does not see the driver's {}", worker.node(), path.display()),
                    "use a file system that every node mounts at the same path; for a model from the hub, set HF_HOME to a folder there",
                ));
            }
            if !can_write && !by_key.contains_key(FOLDER_KEY) {
                let cause = format!("{} cannot write to it", worker.node());
                problems.add(Error::new(FOLDER_KEY, cause, "let Ray's user on that node do so"));
            }
        }
        problems.finish()
    }

    /// Has `launcher` start its processes on every node that sees `files`. Returns the other nodes.
    pub fn spread(
        &self,
        launcher: &Launcher,
        reward: &RewardSettings,
        files: &[&Path],
        waiting: &dyn Waiting,
    ) -> Result<Vec<String>> {
        let (mut able, mut unable) = (Vec::new(), Vec::new());
        for (worker, is_present, _) in self.probe_files(files, None, waiting)? {
            match (worker.is_on_driver_node, is_present.contains(&false)) {
                (true, _) => {}
                (false, false) => able.push(worker.address),
                (false, true) => unable.push(worker.node()),
            }
        }
        launcher.spread_over(Box::new(Relays::new(able, &self.token, reward)));
        Ok(unable)
    }

    /// Has the workers form their process groups, and returns the transport to them. `specs` has
    /// each rank's.
    pub fn init_process_groups(
        &self,
        specs: &[WorkerSpec],
        waiting: &dyn Waiting,
    ) -> Result<Box<dyn Transport>> {
        let address = Some(self.ranks[0].address.ip()).filter(|_| self.topology.nodes() > 1);
        let opened = self.ask(&self.ranks[..1], |_| ToWorker::OpenStore(address), waiting)?;
        let [FromWorker::Opened(store)] = &opened[..] else {
            return Err(unexpected_reply());
        };
        let join = |rank: usize| ToWorker::Join {
            store: store.clone(),
            spec: Box::new(specs[rank].clone()),
        };
        self.ask(&self.ranks, join, waiting)?;
        Ok(Box::new(SharedMonitor(self.monitor.0.clone())))
    }

    /// For the first worker of each node: which files it sees, and whether it can write to `folder`.
    fn probe_files(
        &self,
        files: &[&Path],
        folder: Option<&Path>,
        waiting: &dyn Waiting,
    ) -> Result<Vec<(&WorkerInfo, Vec<bool>, bool)>> {
        let size = |file: &Path| fs::metadata(file).map_or(0, |metadata| metadata.len());
        let files = Vec::from_iter(files.iter().map(|&file| (file.to_owned(), size(file))));
        let probe =
            |_| ToWorker::ProbeFiles { files: files.clone(), folder: folder.map(Path::to_owned) };
        let mut seen = BTreeSet::new();
        let firsts = Vec::from_iter(self.ranks.iter().filter(|it| seen.insert(it.node_index)));
        let firsts = || firsts.iter().copied();
        let replies = firsts().zip(self.ask(firsts(), probe, waiting)?);
        replies
            .map(|(worker, reply)| match reply {
                FromWorker::Probed { is_present, can_write } => Ok((worker, is_present, can_write)),
                _ => Err(unexpected_reply()),
            })
            .collect()
    }

    /// Sends each of `workers` its message, and waits for all the replies until the start deadline.
    fn ask<'m>(
        &self,
        workers: impl IntoIterator<Item = &'m WorkerInfo>,
        message: impl Fn(usize) -> ToWorker<&'static Request>,
        waiting: &dyn Waiting,
    ) -> Result<Vec<FromWorker>> {
        let mut monitor = self.monitor.0.borrow_mut();
        let mut replies = BTreeMap::new();
        for &WorkerInfo { rank, .. } in workers {
            monitor.send(rank..rank + 1, &message(rank))?;
            replies.insert(rank, None);
        }
        let (start, limit) = (Instant::now(), monitor.deadlines.start_s);
        while let Some((&late, _)) = replies.iter().find(|(_, reply)| reply.is_none()) {
            check_interrupt(waiting)?;
            match monitor.receive(POLL_PERIOD)? {
                Some((_, FromWorker::Failed(Failure::Own(error)))) => return Err(error),
                Some((rank, reply)) => drop(replies.insert(rank, Some(reply))),
                None if start.elapsed() < seconds(limit) => {}
                None => {
                    return Err(Error::new(
                        &self.ranks[late],
                        format!("it was not ready within {limit} s"),
                        "check that the nodes reach each other on every TCP port; if they are only slow, raise trainer.deadlines.start_s",
                    ));
                }
            }
        }
        Ok(replies.into_values().flatten().collect())
    }
}

impl Transport for SharedMonitor {
    fn send(&mut self, ranks: Range<usize>, request: &Request) -> Result<()> {
        self.0.borrow_mut().send(ranks, &ToWorker::Serve(request))
    }

    fn receive(&mut self, wait: Duration) -> Result<Option<Answer>> {
        let Some((rank, reply)) = self.0.borrow_mut().receive(wait)? else { return Ok(None) };
        let reply = match reply {
            FromWorker::Served(reply) => Ok(*reply),
            FromWorker::Failed(failure) => Err(failure),
            _ => Err(Failure::Own(unexpected_reply())),
        };
        Ok(Some(Answer { rank, reply }))
    }
}

impl Drop for SharedMonitor {
    fn drop(&mut self) {
        self.0.borrow_mut().shut_down();
    }
}
