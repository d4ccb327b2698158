//! Where a run's workers go: into this process, a private cluster, or a cluster that it joins.

use ferl_base::{Bytes, Error, Problem, Problems, Result, count};
use ferl_cluster::{Gpu, Machine, Shape, Topology, WorkerKind};
use ferl_protocol::{Device, Side, WorkerSpec};
use ferl_worker::machine;

use super::hardware::{choose_device, this_machine};
use super::layout::{Allowed, Named};
use super::memory::{Choice, fewest_gpus, fit, share_host};
use super::{Hardware, Models, WorkerSettings, Workload};
use crate::{Host, Summary};

/// The nodes in the dry run of a GPU job on a machine that has no GPU.
const ASSUMED_GPU_BYTES: u64 = 80_000_000_000;
const ASSUMED_HOST_BYTES: u64 = 1_000_000_000_000;
const ASSUMED_GPUS_PER_NODE: usize = 8;

/// Where the workers run. It follows from the settings and this machine alone.
#[derive(Clone)]
pub(crate) enum Placement {
    ThisProcess,
    /// A Ray cluster that ferl starts on this machine, for this run alone.
    Private(Topology),
    /// The running Ray cluster at this address.
    Joined(String),
}

impl WorkerSettings {
    pub fn placement(&self, host: &dyn Host) -> Result<Placement> {
        let gpus = machine::cuda_devices();
        let asked = self.asked();
        // A head often has no GPU, and a job that wants one must not quietly train on its CPU.
        if (asked.workers() > 1 || (asked.learners.on_gpus && gpus == 0))
            && let Some(address) = self.address(host)?
        {
            return Ok(Placement::Joined(address));
        }
        let here = self.sides.here(gpus, host.ray()?.is_installed);
        Ok(if here.workers() > 1 { Placement::Private(here) } else { Placement::ThisProcess })
    }

    /// With nothing adapted, on nodes like this machine or on assumed ones.
    fn asked(&self) -> Topology {
        let gpus = machine::cuda_devices();
        self.sides.asked(gpus, if gpus > 0 { gpus } else { ASSUMED_GPUS_PER_NODE })
    }

    fn address(&self, host: &dyn Host) -> Result<Option<String>> {
        Ok(self.ray.address.clone().or(host.ray()?.address).filter(|address| address != "local"))
    }
}

/// The spec of each side's first worker.
pub(crate) struct WorkerSpecs {
    pub learners: WorkerSpec,
    /// `None` if the learners sample too.
    pub samplers: Option<WorkerSpec>,
}

impl WorkerSpecs {
    fn separate(mut learners: WorkerSpec, mut samplers: WorkerSpec) -> Self {
        learners.side = Side::Learners { samplers: samplers.rank.mesh };
        samplers.side = Side::Samplers { learners: learners.rank.mesh };
        Self { learners, samplers: Some(samplers) }
    }

    /// The most responses that are sampled at once.
    pub fn capacity(&self) -> usize {
        let spec = self.samplers.as_ref().unwrap_or(&self.learners);
        spec.sampler.max_sequences * spec.sampling_mesh().data
    }

    /// The spec of every worker, in the order of their ranks.
    pub fn of_each_rank(&self) -> Vec<WorkerSpec> {
        let sides = [&self.learners].into_iter().chain(&self.samplers);
        sides.flat_map(WorkerSpec::of_each_rank).collect()
    }
}

/// A job's workers on a cluster, and the least that the workers of each side have.
pub(crate) type Joined = (Topology, Vec<Machine>);

/// Fits a run to its workers.
pub(crate) struct Placer<'a> {
    pub host: &'a dyn Host,
    pub settings: &'a WorkerSettings,
    pub placement: &'a Placement,
    /// Starts the workers on the cluster at an address.
    pub join: &'a dyn Fn(&str) -> Result<Joined>,
    pub models: &'a mut Models,
    pub workload: &'a Workload,
}

impl Placer<'_> {
    /// A cluster is joined only for a real run that has no problem so far.
    pub fn place(
        &mut self,
        is_dry_run: bool,
        problems: &mut Problems,
        summary: &mut Summary,
    ) -> Option<WorkerSpecs> {
        let spec = match self.placement {
            Placement::Joined(address) if is_dry_run => {
                let site = format!("of the Ray cluster at {address}, which was not contacted");
                self.as_asked(&site, summary)
            }
            Placement::Joined(_) if !problems.is_empty() => return None,
            Placement::Joined(address) => self.on_cluster(address, summary),
            _ if is_dry_run => self.rehearse(summary),
            _ => self.here(summary),
        };
        problems.check(spec)
    }

    /// A dry run also plans the job that was asked for, if this machine would run a smaller one.
    fn rehearse(&mut self, summary: &mut Summary) -> Result<WorkerSpecs> {
        if self.settings.asked() == self.settings.sides.here(machine::cuda_devices(), true) {
            return self.here(summary);
        }
        let mut theirs = Summary::default();
        let there = self.as_asked("of a cluster", &mut theirs);
        let here = self.here(summary);
        if let Err(error) = &here {
            summary.add("adapted", format!("it would not run here: {}", error.problems()[0].cause));
        }
        if let Err(error) = &there {
            theirs.add("memory", format!("it would not run: {}", error.problems()[0].cause));
        }
        summary.lines.extend(theirs.lines.into_iter().map(|(_, line)| ("as asked", line)));
        here.or(there)
    }

    fn here(&mut self, summary: &mut Summary) -> Result<WorkerSpecs> {
        let Self { host, settings, placement, .. } = *self;
        let device = choose_device(settings.sides.shared.device)?;
        let topology = match placement {
            Placement::Private(topology) => *topology,
            _ => Shape { nodes: 1, workers_per_node: 1, on_gpus: device != Device::Cpu }.into(),
        };
        settings.sides.describe_here(topology, machine::cuda_devices(), summary);
        if topology.workers() > 1 {
            require_ray(host)?;
            require_tokens(host)?;
        } else if let Some(address) = settings.address(host)? {
            let line = format!(
                "1 in this process; trainer.nnodes or trainer.n_gpus_per_node puts more on the Ray cluster at {address}"
            );
            summary.add("workers", line);
        }
        let site = "in a private Ray cluster, which ends with the run";
        self.fit(topology, &[this_machine(device, topology, host)?], device, site, summary)
    }

    fn on_cluster(&mut self, address: &str, summary: &mut Summary) -> Result<WorkerSpecs> {
        require_ray(self.host)?;
        let (topology, machines) = (self.join)(address)?;
        // Ray shows each worker only its own GPU.
        let device = if topology.learners.on_gpus { Device::Cuda(0) } else { Device::Cpu };
        let site = format!("of the Ray cluster at {address}");
        self.fit(topology, &machines, device, &site, summary)
    }

    /// On nodes like this machine, or on assumed ones if it lacks the GPUs that the job wants.
    fn as_asked(&mut self, site: &str, summary: &mut Summary) -> Result<WorkerSpecs> {
        let (topology, gpus) = (self.settings.asked(), machine::cuda_devices());
        let (device, machine) = match (topology.learners.on_gpus, gpus) {
            (false, _) => (Device::Cpu, Machine::here(None)?),
            (true, 0) => (Device::Cuda(0), assumed_node(summary)?),
            (true, _) => (Device::Cuda(0), Machine::here(Some(self.host.gpu(0)?))?),
        };
        self.fit(topology, &[machine], device, site, summary)
    }

    /// `machines` has the least that each side's workers have, or one entry for both.
    fn fit(
        &mut self,
        topology: Topology,
        machines: &[Machine],
        device: Device,
        site: &str,
        summary: &mut Summary,
    ) -> Result<WorkerSpecs> {
        self.workload.check_responses()?;
        let (first, last) = (&machines[0], &machines[machines.len() - 1]);
        let hardware = |machine, kind| {
            let hardware = Hardware::new(&self.settings.hints, machine, device, topology, kind);
            let (layout, _) = self.settings.layout.as_given(&self.allowed(&hardware));
            Hardware { layout, ..hardware }
        };
        let Some(Shape { nodes, .. }) = topology.samplers else {
            let learners =
                self.fit_side(hardware(first, WorkerKind::Both), first, site, summary)?;
            return Ok(WorkerSpecs { learners, samplers: None });
        };
        let mut sides = [hardware(first, WorkerKind::Learner), hardware(last, WorkerKind::Sampler)];
        if topology.shares_nodes && !topology.learners.on_gpus {
            share_host(&mut sides, self.models, self.workload);
        }

        // The learners go last, since their limits are those that the actor is loaded with.
        let (mut of_learners, mut of_samplers) = (Summary::default(), Summary::default());
        let beside = match (topology.shares_nodes, topology.learners.nodes) {
            (false, _) => "of their own".into(),
            (true, shared) if shared < nodes => format!("({shared} shared with the learners)"),
            (true, _) => "shared with the learners".into(),
        };
        let samplers = self.fit_side(sides[1], last, &beside, &mut of_samplers);
        let learners = self.fit_side(sides[0], first, site, &mut of_learners);
        summary.add_sides(of_learners, of_samplers);

        let mut problems = Problems::default();
        let specs = problems.check(learners).zip(problems.check(samplers));
        problems.finish()?;
        let (learners, samplers) = specs.expect("neither side has a problem");
        Ok(WorkerSpecs::separate(learners, samplers))
    }

    fn allowed(&self, &Hardware { kind, shape, .. }: &Hardware) -> Allowed<'_> {
        Allowed::new(shape, kind, self.models, self.workload)
    }

    /// Plans one side, and returns its first rank's spec. On GPUs it may choose another layout.
    fn fit_side(
        &mut self,
        mut hardware: Hardware,
        machine: &Machine,
        site: &str,
        summary: &mut Summary,
    ) -> Result<WorkerSpec> {
        let (Hardware { kind, shape, .. }, hints) = (hardware, &self.settings.layout);
        let allowed = self.allowed(&hardware);
        let choice = (!hardware.sizes_as_given && shape.workers() > 1)
            .then(|| Choice::new(&hardware, &allowed, self.models, self.workload));
        let adapted;
        (hardware.layout, adapted) = match choice.as_ref().map(Choice::layout) {
            Some(chosen) => (chosen, hints.overruled(&allowed, chosen)),
            None => hints.as_given(&allowed),
        };

        self.describe_workers(&hardware, site, summary);
        if let Some(choice) = choice {
            choice.describe(summary);
        }
        hardware.describe(&self.settings.hints, machine, summary);
        adapted.into_iter().for_each(|line| summary.add("adapted", line));
        self.settings.sides.of(kind).describe_adapted(shape, kind, summary);
        self.models.check_length(self.workload.longest)?;
        fit(&hardware, self.models, self.workload, summary).map_err(|error| match hardware.is_gpu {
            true => self.with_fewest_gpus(&hardware, &error),
            false => error,
        })
    }

    /// Adds to the `refusal` of a job that does not fit on its GPUs how many it would fit on.
    fn with_fewest_gpus(&self, hardware: &Hardware, refusal: &Error) -> Error {
        let fewest = match fewest_gpus(hardware, self.models, self.workload) {
            Ok(shape) if shape == hardware.shape => {
                "without trainer.sizes_as_given, the plan finds a layout for these GPUs".into()
            }
            Ok(shape) => {
                let (gpus, nodes) = (shape.workers(), count(shape.nodes, "node"));
                format!("the fewest such GPUs on which a layout fits are {gpus}, on {nodes}")
            }
            Err(most) => format!("no layout fits even on {most} such GPUs"),
        };
        let Problem { subject, cause, remedy } = &refusal.problems()[0];
        Error::new(subject, format!("{cause}; {fewest}"), remedy)
    }

    fn describe_workers(&self, hardware: &Hardware, site: &str, summary: &mut Summary) {
        let Hardware { shape, layout, .. } = *hardware;
        if !hardware.is_alone() || matches!(self.placement, Placement::Joined(_)) {
            let (workers, nodes) = (count(shape.workers(), "worker"), count(shape.nodes, "node"));
            let mesh = Named(layout.mesh);
            summary.add("workers", format!("{workers} ({mesh}) on {nodes} {site}"));
        }
        if layout.has_phases() {
            summary.add("layout", format!("sampling: {}", Named(layout.sampling)));
        }
    }
}

fn assumed_node(summary: &mut Summary) -> Result<Machine> {
    let (gpu, host) = (Bytes(ASSUMED_GPU_BYTES), Bytes(ASSUMED_HOST_BYTES));
    let line = format!(
        "no GPU is here, so this assumes nodes with GPUs of {gpu} and {host} of host memory"
    );
    summary.add("device", line);
    let gpu = Gpu { name: "assumed".into(), memory: ASSUMED_GPU_BYTES };
    let (memory, gpu_count) = (ASSUMED_HOST_BYTES, ASSUMED_GPUS_PER_NODE);
    Ok(Machine { memory, gpu_count, ..Machine::here(Some(gpu))? })
}

fn require_tokens(host: &dyn Host) -> Result<()> {
    let Some(version) = host.ray()?.version_without_tokens else { return Ok(()) };
    Err(Error::new(
        "Ray",
        format!(
            "{version} has no token authentication, so any user of this machine could run code \
             through a private cluster"
        ),
        format!(
            "run {} -m pip install 'ray>=2.52', or join a running cluster with RAY_ADDRESS",
            host.python().display()
        ),
    ))
}

fn require_ray(host: &dyn Host) -> Result<()> {
    if host.ray()?.is_installed {
        return Ok(());
    }
    Err(Error::new(
        "Ray",
        "a run with several workers needs it, and it is not installed",
        format!("run {} -m pip install 'ferl[ray]'", host.python().display()),
    ))
}
