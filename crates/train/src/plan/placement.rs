//! Where a run's workers go: into this process, a private cluster, or a cluster that it joins.

use ferl_base::{Bytes, Error, Problems, Result, count};
use ferl_cluster::{Gpu, Machine, Shape};
use ferl_config::{Deadlines, RayInitSettings, Settings, SftSettings};
use ferl_protocol::{Device, Mesh, WorkerSpec};
use ferl_worker::machine;

use super::hardware::{choose_device, this_machine};
use super::memory::predict_meshes;
use super::sizes::{Sizes, meshes};
use super::split::Splits;
use super::{Hardware, HardwareHints, Models, Workload, fit};
use crate::{Host, Summary};

/// The nodes in the dry run of a GPU job on a machine that has no GPU.
const ASSUMED_GPU_BYTES: u64 = 80_000_000_000;
const ASSUMED_HOST_BYTES: u64 = 1_000_000_000_000;
const ASSUMED_GPUS_PER_NODE: usize = 8;

/// What the settings of RL and of SFT both say about workers.
#[derive(Clone)]
pub(crate) struct WorkerSettings {
    pub sizes: Sizes,
    pub hints: HardwareHints,
    pub max_restarts: usize,
    pub deadlines: Deadlines,
    pub ray: RayInitSettings,
}

/// The two commands have these keys in sections of different types. `$engine` has the precision.
macro_rules! worker_settings {
    ($type:ty, $engine:ident) => {
        impl From<&$type> for WorkerSettings {
            fn from(settings: &$type) -> Self {
                let (trainer, engine) = (&settings.trainer, &settings.$engine);
                Self {
                    sizes: Sizes {
                        device: trainer.device,
                        nodes: trainer.nnodes,
                        gpus_per_node: trainer.n_gpus_per_node,
                        workers_per_node: trainer.n_workers_per_node,
                        tensor: engine.tensor_model_parallel_size,
                        tensor_key: concat!(stringify!($engine), ".tensor_model_parallel_size"),
                    },
                    hints: HardwareHints {
                        dtype: engine.dtype,
                        threads: trainer.num_threads,
                        sizes_as_given: trainer.sizes_as_given,
                    },
                    max_restarts: trainer.max_restarts,
                    deadlines: trainer.deadlines.clone(),
                    ray: settings.ray_kwargs.ray_init.clone(),
                }
            }
        }
    };
}

worker_settings!(Settings, rollout);
worker_settings!(SftSettings, engine);

/// Where the workers run. It follows from the settings and this machine alone.
#[derive(Clone)]
pub(crate) enum Placement {
    ThisProcess,
    /// A Ray cluster that ferl starts on this machine, for this run alone.
    Private(Shape),
    /// The running Ray cluster at this address.
    Joined(String),
}

impl WorkerSettings {
    pub fn placement(&self, host: &dyn Host) -> Result<Placement> {
        let gpus = machine::cuda_devices();
        let asked = self.sizes.asked(gpus);
        // A head often has no GPU, and a job that wants one must not quietly train on its CPU.
        if (asked.workers() > 1 || (asked.on_gpus && gpus == 0))
            && let Some(address) = self.address(host)?
        {
            return Ok(Placement::Joined(address));
        }
        let shape = self.sizes.here(gpus, host.ray()?.is_installed);
        Ok(if shape.workers() > 1 { Placement::Private(shape) } else { Placement::ThisProcess })
    }

    fn address(&self, host: &dyn Host) -> Result<Option<String>> {
        Ok(self.ray.address.clone().or(host.ray()?.address).filter(|address| address != "local"))
    }
}

/// Fits a run to its workers.
pub(crate) struct Placer<'a> {
    pub host: &'a dyn Host,
    pub settings: &'a WorkerSettings,
    pub placement: &'a Placement,
    /// Starts the workers on the cluster at an address. Returns the least that any of them has.
    pub join: &'a dyn Fn(&str) -> Result<(Shape, Machine)>,
    pub models: &'a mut Models,
    pub workload: &'a Workload,
}

impl Placer<'_> {
    /// Returns rank 0's spec. A cluster is joined only for a real run that has no problem so far.
    pub fn place(
        &mut self,
        is_dry_run: bool,
        problems: &mut Problems,
        summary: &mut Summary,
    ) -> Option<WorkerSpec> {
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
    fn rehearse(&mut self, summary: &mut Summary) -> Result<WorkerSpec> {
        let (sizes, gpus) = (&self.settings.sizes, machine::cuda_devices());
        let asked = sizes.asked(gpus);
        if asked == sizes.here(gpus, true) {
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

    fn here(&mut self, summary: &mut Summary) -> Result<WorkerSpec> {
        let Self { host, settings, placement, .. } = *self;
        let device = choose_device(settings.sizes.device)?;
        let shape = match placement {
            Placement::Private(shape) => *shape,
            _ => Shape { nodes: 1, workers_per_node: 1, on_gpus: device != Device::Cpu },
        };
        let most = settings.sizes.here(machine::cuda_devices(), true).workers();
        if most > shape.workers() {
            let line = format!("with Ray, {most} GPUs would be used: pip install 'ferl[ray]'");
            summary.add("adapted", line);
        }
        if shape.workers() > 1 {
            require_ray(host)?;
            require_tokens(host)?;
        } else if let Some(address) = settings.address(host)? {
            let line = format!(
                "1 in this process; trainer.nnodes or trainer.n_gpus_per_node puts more on the Ray cluster at {address}"
            );
            summary.add("workers", line);
        }
        let site = "in a private Ray cluster, which ends with the run";
        self.fit(shape, &this_machine(device, shape, host)?, device, site, summary)
    }

    fn on_cluster(&mut self, address: &str, summary: &mut Summary) -> Result<WorkerSpec> {
        require_ray(self.host)?;
        let (shape, machine) = (self.join)(address)?;
        // Ray shows each worker only its own GPU.
        let device = if shape.on_gpus { Device::Cuda(0) } else { Device::Cpu };
        self.fit(shape, &machine, device, &format!("of the Ray cluster at {address}"), summary)
    }

    /// On nodes like this machine, or on assumed ones if it lacks the GPUs that the job wants.
    fn as_asked(&mut self, site: &str, summary: &mut Summary) -> Result<WorkerSpec> {
        let gpus = machine::cuda_devices();
        let shape = self.settings.sizes.asked(gpus);
        let (device, machine) = match (shape.on_gpus, gpus) {
            (false, _) => (Device::Cpu, Machine::here(None)?),
            (true, 0) => (Device::Cuda(0), assumed_node(summary)?),
            (true, _) => (Device::Cuda(0), Machine::here(Some(self.host.gpu(0)?))?),
        };
        self.fit(shape, &machine, device, site, summary)
    }

    fn fit(
        &mut self,
        shape: Shape,
        machine: &Machine,
        device: Device,
        site: &str,
        summary: &mut Summary,
    ) -> Result<WorkerSpec> {
        let WorkerSettings { sizes, hints, .. } = self.settings;
        let planned = &self.models.planned;
        let splits_over = |n| planned.iter().all(|it| it.load.folder.spec.splits_over(n));
        let meshes = meshes(shape, splits_over);
        let mut hardware = Hardware::new(hints, machine, device, shape, sizes.nearest(&meshes));
        let splits = (!hardware.sizes_as_given && meshes.len() > 1)
            .then(|| predict_meshes(&hardware, meshes, self.models, self.workload).map(Splits))
            .transpose()?;
        hardware.mesh = splits.as_ref().map_or(hardware.mesh, Splits::best);

        self.describe_workers(&hardware, site, summary);
        hardware.describe(hints, machine, summary);
        match splits {
            Some(splits) => splits.describe(sizes, summary),
            None => sizes.describe_lowered_split(shape, hardware.mesh, summary),
        }
        sizes.describe_adapted(shape, summary);
        fit(&hardware, self.models, self.workload, summary)
    }

    fn describe_workers(&self, hardware: &Hardware, site: &str, summary: &mut Summary) {
        let Hardware { shape, mesh: Mesh { data, tensor }, .. } = *hardware;
        if shape.workers() > 1 || matches!(self.placement, Placement::Joined(_)) {
            let (workers, nodes) = (count(shape.workers(), "worker"), count(shape.nodes, "node"));
            let split = format!("{data} data-parallel x {tensor} tensor-parallel");
            summary.add("workers", format!("{workers} ({split}) on {nodes} {site}"));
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
