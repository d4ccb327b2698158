//! A run's workers, as the driver holds them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fmt, fs};

use ferl_base::{Error, IoContext, Problems, Result};
use ferl_config::RewardSettings;
use ferl_plugins::Launcher;
use ferl_protocol::{Answer, Failure, Place, Request, Transport, WorkerSpec};
use serde_json::{Value, json};

use crate::launch::{GLANCE, check_interrupt, out_of_turn};
use crate::monitor::Monitor;
use crate::relay::Relays;
use crate::wire::{Order, Said};
use crate::{Fault, Machine, Shape, Waiting, seconds};

/// Dropping it or its transport dismisses the workers. Dropping both waits for their end.
pub struct Crew {
    pub shape: Shape,
    /// By rank.
    pub members: Vec<Member>,
    token: String,
    monitor: Shared,
}

#[derive(Debug, Clone)]
pub struct Member {
    pub rank: usize,
    pub host: String,
    pub address: SocketAddr,
    pub pid: u32,
    /// As Ray counts them.
    pub(crate) node_cpus: usize,
    pub(crate) is_beside_driver: bool,
}

/// A file that every node must see as the driver does.
pub struct Needed {
    /// The setting that names it.
    pub key: String,
    pub file: PathBuf,
}

struct Shared(Rc<RefCell<Monitor>>);

impl Member {
    pub fn record(&self) -> Value {
        json!({"rank": self.rank, "host": self.host, "address": self.address.ip(), "pid": self.pid})
    }

    fn node(&self) -> String {
        format!("{} ({})", self.host, self.address.ip())
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {} on {}, pid {}", self.rank, self.node(), self.pid)
    }
}

impl Crew {
    pub(crate) fn new(shape: Shape, members: Vec<Member>, token: String, monitor: Monitor) -> Self {
        Self { shape, members, token, monitor: Shared(Rc::new(RefCell::new(monitor))) }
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

    /// The least that any rank has to compute with.
    pub fn least_machine(&self, waiting: &dyn Waiting) -> Result<Machine> {
        let on_gpu = self.shape.on_gpus;
        let answers = self.ask(&self.members, |_| Order::Describe { on_gpu }, waiting)?;
        let mut problems = Problems::default();
        let machines = self.members.iter().zip(answers).filter_map(|(member, said)| {
            let Said::Described(machine) = said else { return problems.check(Err(out_of_turn())) };
            problems.check(machine.map(|it| it.on_node_of(member.node_cpus)).map_err(|error| {
                let problem = &error.problems()[0];
                Error::new(member, &problem.cause, &problem.remedy)
            }))
        });
        let least = machines.reduce(Machine::least);
        problems.finish().and_then(|()| least.ok_or_else(out_of_turn))
    }

    /// Checks that every node sees these files, and shares the run's folder with the driver.
    pub fn check_files(
        &self,
        needed: Vec<Needed>,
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
        let marked = run_folder.zip(mark.as_ref()).map(|(folder, mark)| Needed {
            key: FOLDER_KEY.into(),
            file: folder.join(mark.path().file_name().unwrap_or_default()),
        });
        let needed = Vec::from_iter(needed.into_iter().chain(marked));
        let files = Vec::from_iter(needed.iter().map(|needed| needed.file.as_path()));

        let mut problems = Problems::default();
        for (member, is_present, can_write) in self.look(&files, run_folder, waiting)? {
            let absent = needed.iter().zip(&is_present).filter(|(_, is_present)| !**is_present);
            let by_key = BTreeMap::from_iter(absent.rev().map(|(it, _)| (it.key.as_str(), it)));
            for (&key, Needed { file, .. }) in &by_key {
                let path = if key == FOLDER_KEY { run_folder.unwrap_or(file) } else { file };
                problems.add(Error::new(
                    key,
                    format!("{} does not see the driver's {}", member.node(), path.display()),
                    "use a file system that every node mounts at the same path; for a model from the hub, set HF_HOME to a folder there",
                ));
            }
            if member.rank == 0 && !can_write && !by_key.contains_key(FOLDER_KEY) {
                let cause = format!("{} cannot write to it", member.node());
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
        for (member, is_present, _) in self.look(files, None, waiting)? {
            match (member.is_beside_driver, is_present.contains(&false)) {
                (true, _) => {}
                (false, false) => able.push(member.address),
                (false, true) => unable.push(member.node()),
            }
        }
        launcher.spread_over(Box::new(Relays::new(able, &self.token, reward)));
        Ok(unable)
    }

    /// Has the workers form their groups. `spec` is rank 0's.
    pub fn assemble(&self, spec: &WorkerSpec, waiting: &dyn Waiting) -> Result<Box<dyn Transport>> {
        let address = Some(self.members[0].address.ip()).filter(|_| self.shape.nodes > 1);
        let opened = self.ask(&self.members[..1], |_| Order::OpenStore(address), waiting)?;
        let [Said::Opened(store)] = &opened[..] else {
            return Err(out_of_turn());
        };
        let join = |rank| Order::Join {
            store: store.clone(),
            spec: Box::new(WorkerSpec { place: Place { rank, ..spec.place }, ..spec.clone() }),
        };
        self.ask(&self.members, join, waiting)?;
        Ok(Box::new(Shared(self.monitor.0.clone())))
    }

    /// For the first worker of each node: which files it sees, and whether it can write to `folder`.
    fn look(
        &self,
        files: &[&Path],
        folder: Option<&Path>,
        waiting: &dyn Waiting,
    ) -> Result<Vec<(&Member, Vec<bool>, bool)>> {
        let size = |file: &Path| fs::metadata(file).map_or(0, |metadata| metadata.len());
        let files = Vec::from_iter(files.iter().map(|&file| (file.to_owned(), size(file))));
        let look = |_| Order::Look { files: files.clone(), folder: folder.map(Path::to_owned) };
        let firsts = || self.members.iter().step_by(self.shape.workers_per_node);
        let answers = firsts().zip(self.ask(firsts(), look, waiting)?);
        answers
            .map(|(member, said)| match said {
                Said::Looked { is_present, can_write } => Ok((member, is_present, can_write)),
                _ => Err(out_of_turn()),
            })
            .collect()
    }

    /// Gives each of `members` its order, and waits for all the answers until the start deadline.
    fn ask<'m>(
        &self,
        members: impl IntoIterator<Item = &'m Member>,
        order: impl Fn(usize) -> Order<&'static Request>,
        waiting: &dyn Waiting,
    ) -> Result<Vec<Said>> {
        let mut monitor = self.monitor.0.borrow_mut();
        let mut answers = BTreeMap::new();
        for &Member { rank, .. } in members {
            monitor.send(rank..rank + 1, &order(rank))?;
            answers.insert(rank, None);
        }
        let (start, limit) = (Instant::now(), monitor.deadlines.start_s);
        while let Some((&late, _)) = answers.iter().find(|(_, said)| said.is_none()) {
            check_interrupt(waiting)?;
            match monitor.receive(GLANCE)? {
                Some((_, Said::Failed(Failure::Own(error)))) => return Err(error),
                Some((rank, said)) => drop(answers.insert(rank, Some(said))),
                None if start.elapsed() < seconds(limit) => {}
                None => {
                    return Err(Error::new(
                        &self.members[late],
                        format!("it was not ready within {limit} s"),
                        "check that the nodes reach each other on every TCP port; if they are only slow, raise trainer.deadlines.start_s",
                    ));
                }
            }
        }
        Ok(answers.into_values().flatten().collect())
    }
}

impl Transport for Shared {
    fn send(&mut self, ranks: Range<usize>, request: &Request) -> Result<()> {
        self.0.borrow_mut().send(ranks, &Order::Serve(request))
    }

    fn receive(&mut self, wait: Duration) -> Result<Option<Answer>> {
        let answer = self.0.borrow_mut().receive(wait)?.map(|(rank, said)| {
            let reply = match said {
                Said::Served(reply) => Ok(*reply),
                Said::Failed(Failure::Own(error)) => Err(error),
                _ => Err(out_of_turn()),
            };
            Answer { rank, reply }
        });
        Ok(answer)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.0.borrow_mut().dismiss();
    }
}
