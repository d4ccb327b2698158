//! Starts a run's workers, and when one is lost says why and runs the command again.
//!
//! A restart plans afresh and resumes from the last checkpoint, exactly as a second command would.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};

use chrono::{Local, SecondsFormat};
use ferl_base::{Error, IoContext, Problem, Problems, Result, count};
use ferl_cluster::{
    Cause, Cluster, ClusterKind, Fault, RayWorkers, SeparateWorkers, Topology, Waiting,
    WorkerGroup, WorkerInfo,
};
use ferl_config::{RewardSettings, scrub};
use ferl_plugins::{Launcher, PluginFiles};
use ferl_protocol::{Worker, WorkerSpec};
use ferl_runs::{ERROR, FAULTS, Lock, WORKERS, append_line, latest_checkpoint, write_atomically};
use serde_json::json;

use crate::loggers::Loggers;
use crate::plan::{Joined, Models, Placement, Placer, WorkerSettings, WorkerSpecs, Workload};
use crate::{Ending, Host, Job, Outcome, Progress, Reporter, Summary};

/// What lasts from one attempt at a run to the next.
pub(crate) struct Supervisor<'a> {
    pub host: &'a dyn Host,
    pub reporter: &'a dyn Reporter,
    settings: WorkerSettings,
    placement: Placement,
    /// `None` until a run has begun.
    pub loggers: RefCell<Option<Loggers>>,
    /// The one version of the plug-ins' files that every attempt uses.
    pub sources: PluginFiles,
    /// The run's folder. `None` for an evaluation.
    folder: Option<PathBuf>,
    /// Held from one attempt to the next, and until the loggers have finished.
    lock: OnceCell<Lock>,
    workers: RefCell<Option<RayWorkers>>,
    /// The nodes and workers that the first attempt got. Later attempts wait for as many.
    topology: Cell<Option<Topology>>,
    position: Cell<Position>,
    faults: RefCell<Vec<(Position, Cause)>>,
    /// Whether the user gave up waiting for the workers.
    has_given_up: Cell<bool>,
}

/// The step and the phase that a run is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Position {
    /// `None` outside the training steps.
    step: Option<u64>,
    phase: &'static str,
}

impl Position {
    const START: Self = Self { step: None, phase: "starting" };
}

impl<'a> Supervisor<'a> {
    pub fn new(
        mut settings: WorkerSettings,
        folder: Option<PathBuf>,
        host: &'a dyn Host,
        reporter: &'a dyn Reporter,
    ) -> Result<Self> {
        // An evaluation has nothing for learners to do.
        settings.sides.separate.take_if(|_| folder.is_none());
        Ok(Self {
            host,
            reporter,
            placement: settings.placement(host)?,
            settings,
            loggers: RefCell::default(),
            sources: PluginFiles::default(),
            folder,
            lock: OnceCell::new(),
            workers: RefCell::default(),
            topology: Cell::default(),
            position: Cell::new(Position::START),
            faults: RefCell::default(),
            has_given_up: Cell::default(),
        })
    }

    /// Calls `attempt` until it ends for another reason than a lost worker, or may not be repeated.
    pub fn supervise(
        &self,
        job: Job,
        attempt: impl FnMut(Job) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let outcome = self.attempts(job, attempt).inspect_err(|error| self.record_error(error))?;
        if let Some(loggers) = &mut *self.loggers.borrow_mut() {
            loggers.record_ending(outcome.ending);
        }
        Ok(outcome)
    }

    /// The terminal may be gone, so the folder of a run that has begun also says why it failed.
    fn record_error(&self, error: &Error) {
        if let Some(folder) = self.locate_folder().filter(|_| self.has_begun()) {
            // The disk may be the cause, and the first error is the one to show.
            let text = scrub(&error.to_string());
            let _ = write_atomically(&folder.join(ERROR), |file| writeln!(file, "{text}"));
        }
    }

    fn attempts(
        &self,
        job: Job,
        mut attempt: impl FnMut(Job) -> Result<Outcome>,
    ) -> Result<Outcome> {
        if let Some(folder) = self.folder.as_ref().filter(|_| !job.dry_run)
            && let Some(lock) = Lock::of_used_folder(folder, &self.reporter)?
        {
            self.lock.get_or_init(|| lock);
        }
        if matches!(self.placement, Placement::ThisProcess) {
            return attempt(job);
        }
        loop {
            let outcome = attempt(job.clone());
            // Whatever error came out, a lost worker is what led to it.
            let workers = self.workers.take();
            match (outcome, workers.as_ref().and_then(RayWorkers::fault)) {
                (Err(_), _) if self.has_given_up.get() => return Ok(self.interrupted()),
                (Err(_), Some(fault)) => self.handle_fault(&fault)?,
                (outcome, _) => return outcome,
            }
            self.check_folder()?;
            self.position.set(Position::START);
        }
    }

    /// Makes the run's folder, unless it was there to be locked at the start.
    pub fn lock_folder(&self) -> Result<()> {
        if let (Some(folder), None) = (&self.folder, self.lock.get()) {
            let lock = Lock::of_new_folder(folder, &self.reporter)?;
            self.lock.get_or_init(|| lock);
        }
        self.check_folder()
    }

    /// Where the run's folder is now. `None` if the run has none, or it has been removed.
    pub fn locate_folder(&self) -> Option<PathBuf> {
        let folder = self.folder.as_ref()?;
        self.lock.get().map_or(Some(folder.clone()), |lock| lock.locate(folder))
    }

    /// Fails if the run's folder has been moved or removed. Other paths in the settings may lead
    /// into it, so a run cannot simply go on in the new place.
    pub fn check_folder(&self) -> Result<()> {
        let (cause, remedy) = match self.locate_folder() {
            found if found == self.folder => return Ok(()),
            Some(moved) => {
                let moved = moved.display();
                let remedy =
                    format!("move it back, or go on with trainer.default_local_dir={moved}");
                (format!("it was moved to {moved} during the run"), remedy)
            }
            None => (
                "it was removed, or moved to another disk, during the run".into(),
                "if there is a copy, go on with trainer.default_local_dir set to that".into(),
            ),
        };
        let folder = self.folder.clone().unwrap_or_default();
        Err(Error::new(format!("the run's folder {}", folder.display()), cause, remedy))
    }

    /// Whether the samplers have devices of their own.
    pub fn is_separate(&self) -> bool {
        match self.placement {
            Placement::ThisProcess => false,
            Placement::Private(topology) => topology.samplers.is_some(),
            Placement::Joined(_) => self.settings.sides.separate.is_some(),
        }
    }

    /// How the workers on Ray are laid out, once they have been started.
    pub fn topology(&self) -> Option<Topology> {
        Some(self.workers.borrow().as_ref()?.topology)
    }

    pub fn is_restart(&self) -> bool {
        !self.faults.borrow().is_empty()
    }

    /// Whether an earlier attempt has made the folder this run's, whatever `trainer.resume_mode` is.
    pub fn has_begun(&self) -> bool {
        self.loggers.borrow().is_some()
    }

    /// Fails if a worker has been lost, after which nothing can be saved.
    pub fn check_workers(&self) -> Result<()> {
        self.workers.borrow().as_ref().map_or(Ok(()), RayWorkers::check)
    }

    pub fn begin_step(&self, step: u64) {
        self.position.set(Position { step: Some(step), ..self.position.get() });
    }

    pub fn show(&self, progress: Progress) {
        self.position.set(Position { phase: progress.phase, ..self.position.get() });
        self.reporter.progress(progress);
    }

    /// Fits `models` to the workers.
    pub fn place(
        &self,
        models: &mut Models,
        workload: &Workload,
        is_dry_run: bool,
        problems: &mut Problems,
        summary: &mut Summary,
    ) -> Option<WorkerSpecs> {
        let Self { host, settings, placement, .. } = self;
        let join = &|address: &str| self.join(address);
        let mut placer = Placer { host: *host, settings, placement, join, models, workload };
        placer.place(is_dry_run, problems, summary)
    }

    /// Starts the workers on a running cluster.
    fn join(&self, address: &str) -> Result<Joined> {
        let cluster = self.connect(ClusterKind::Joined(address))?;
        let topology = match self.topology.get() {
            Some(topology) => cluster.await_nodes(topology).map(|()| topology)?,
            None => self.settings.sides.on_cluster(&cluster.nodes()?),
        };
        self.topology.set(Some(topology));
        self.workers.replace(Some(cluster.spawn(topology)?));
        let least = |(kind, _)| self.with_workers(|workers| workers.least_machine(kind, self));
        Ok((topology, topology.sides().into_iter().map(least).collect::<Result<_>>()?))
    }

    /// Checks what each node sees, and only then reads the weights.
    pub fn load(&self, models: Models, specs: &WorkerSpecs) -> Result<Box<dyn Worker>> {
        match self.placement {
            Placement::ThisProcess => return models.load(&specs.learners, self.host),
            Placement::Private(topology) => {
                models.fetch(self.host)?;
                self.workers
                    .replace(Some(self.connect(ClusterKind::Private(topology))?.spawn(topology)?));
            }
            Placement::Joined(_) => {
                // A download can take an hour, so what can be checked without it is checked first.
                self.with_workers(|workers| {
                    workers.check_files(models.files(), self.folder.as_deref(), self)
                })?;
                models.fetch(self.host)?;
                self.with_workers(|workers| workers.check_files(models.files(), None, self))?;
            }
        }
        let transport = self.with_workers(|workers| {
            let specs = specs.of_each_rank();
            self.list_workers(workers, &specs)?;
            workers.init_process_groups(&specs, self)
        })?;
        self.position.set(Position { step: None, phase: "loading" });
        let (WorkerSpecs { learners, samplers }, bucket) =
            (specs, self.settings.hints.bucket_bytes);
        match samplers {
            None => models.load_into(Box::new(WorkerGroup::new(learners, transport))),
            Some(samplers) => models.load_with(|media| {
                Box::new(SeparateWorkers::new(learners, samplers, transport, media, bucket))
            }),
        }
    }

    /// Spreads new reward and tool processes over the nodes, round-robin. `files` hold their code.
    pub fn spread(
        &self,
        launcher: &Launcher,
        reward: &RewardSettings,
        files: &[&Path],
    ) -> Result<()> {
        if !matches!(self.placement, Placement::Joined(_)) {
            return Ok(());
        }
        let unable = self.with_workers(|workers| workers.spread(launcher, reward, files, self))?;
        if !unable.is_empty() {
            let files = Vec::from_iter(files.iter().map(|file| file.display().to_string()));
            self.reporter.warn(&format!(
                "no reward or tool process will run on {}, which cannot see {}",
                unable.join(", "),
                files.join(" or "),
            ));
        }
        Ok(())
    }

    fn connect(&self, kind: ClusterKind) -> Result<Cluster<'_>> {
        let WorkerSettings { ray, deadlines, .. } = &self.settings;
        Cluster::connect(kind, self.host.python(), &ray.runtime_env, deadlines, self)
    }

    fn with_workers<T>(&self, work: impl FnOnce(&RayWorkers) -> Result<T>) -> Result<T> {
        work(self.workers.borrow().as_ref().expect("the workers have been started"))
    }

    fn list_workers(&self, workers: &RayWorkers, specs: &[WorkerSpec]) -> Result<()> {
        let record = |(worker, spec): (&WorkerInfo, &WorkerSpec)| {
            let mut record = worker.record();
            record["mesh"] = json!(spec.rank.mesh);
            if spec.sampling_mesh() != spec.rank.mesh {
                record["sampling_mesh"] = json!(spec.sampling_mesh());
            }
            record
        };
        self.folder.as_ref().map_or(Ok(()), |folder| {
            let records = Vec::from_iter(workers.ranks.iter().zip(specs).map(record));
            write_atomically(&folder.join(WORKERS), |file| writeln!(file, "{:#}", json!(records)))
        })
    }

    /// Reports a fault. It is an error unless the run is to go on.
    fn handle_fault(&self, fault: &Fault) -> Result<()> {
        let (position, mut faults) = (self.position.get(), self.faults.borrow_mut());
        let (restarts, limit) = (faults.len(), self.settings.max_restarts);
        let has_recurred = faults.contains(&(position, fault.cause.clone()));
        let refusal = if fault.cause.may_repeat() && (has_recurred || position == Position::START) {
            Some("a restart would only end the same way".into())
        } else if restarts >= limit {
            let after = (limit > 0).then(|| format!(" after {}", count(restarts, "restart")));
            let after = after.unwrap_or_default();
            Some(format!("the run ends{after}, since trainer.max_restarts={limit}"))
        } else {
            self.host.is_interrupted().then(|| "the run was being stopped".into())
        };
        faults.push((position, fault.cause.clone()));

        let step = position.step.map_or(String::new(), |step| format!(" in step {step}"));
        let problem = fault.problem(&format!("while {}{step}", position.phase));
        if let Err(error) = self.record_fault(fault, position, refusal.is_none()) {
            self.reporter.warn(&error.to_string());
        }
        if let Some(refusal) = refusal {
            let remedy = format!("{}\nNo worker was replaced: {refusal}.", problem.remedy);
            return Err(Error::from(Problem { remedy, ..problem }));
        }
        self.reporter.warn(&problem.to_string());
        self.reporter.note(&format!("Replacing the workers: restart {} of {limit}.", restarts + 1));
        Ok(())
    }

    fn record_fault(&self, fault: &Fault, position: Position, is_restarted: bool) -> Result<()> {
        let Some(folder) = &self.locate_folder() else { return Ok(()) };
        let mut record = fault.record();
        record["time"] = json!(Local::now().to_rfc3339_opts(SecondsFormat::Millis, false));
        (record["step"], record["phase"]) = (json!(position.step), json!(position.phase));
        record["restarted"] = json!(is_restarted);
        let written =
            fs::create_dir_all(folder).and_then(|()| append_line(&folder.join(FAULTS), &record));
        written.at(folder, "record the fault")
    }

    fn interrupted(&self) -> Outcome {
        self.reporter.note("Interrupted while the workers were starting.");
        let own_folder = self.folder.as_deref().filter(|_| self.has_begun());
        let (step, checkpoint) = own_folder.and_then(latest_checkpoint).unzip();
        let (step, folder) = (step.unwrap_or(0), self.folder.clone());
        Outcome { step, folder, checkpoint, ..Outcome::empty(Ending::Interrupted) }
    }
}

impl Waiting for Supervisor<'_> {
    fn is_interrupted(&self) -> bool {
        self.has_given_up.set(self.host.is_interrupted());
        self.has_given_up.get()
    }

    fn note(&self, text: &str) {
        self.reporter.note(text);
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        if let Some(loggers) = self.loggers.take() {
            loggers.finish(self.reporter);
        }
    }
}
