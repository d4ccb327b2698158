//! The device, precision and threads of each worker.

use ferl_base::{Bytes, Error, Result, count};
use ferl_cluster::{Gpu, Machine, Shape, Topology, WorkerKind};
use ferl_config::Dtype;
use ferl_protocol::{Device, Mesh, Precision, Side};
use ferl_worker::machine;

use super::layout::Layout;
use crate::{Host, Summary};

/// The share of a device's memory that a plan may use. The rest is for the allocator's gaps.
const USABLE: f64 = 0.9;
/// The driver and Ray's own processes, which may be on any node.
const CLUSTER_BYTES: u64 = 1_500_000_000;
/// The host memory of a GPU worker's process: Python, torch and CUDA's libraries.
const GPU_PROCESS_BYTES: u64 = 2_000_000_000;

#[derive(Clone, Copy, Default)]
pub(crate) struct HardwareHints {
    pub dtype: Option<Dtype>,
    pub threads: Option<usize>,
    pub sizes_as_given: bool,
    /// The most bytes of weights that go from the learner's mesh to the sampler's at once.
    pub bucket_bytes: u64,
}

/// Of the workers of one side.
#[derive(Clone, Copy)]
pub(crate) struct Hardware {
    pub kind: WorkerKind,
    pub device: Device,
    /// Also true for a GPU that is emulated on [`Device::Cpu`].
    pub is_gpu: bool,
    pub precision: Precision,
    pub threads: usize,
    /// A worker's GPU, or its share of the host. It is all that there is, not what is free, so that
    /// a rerun makes the same choices.
    pub memory: u64,
    /// All the memory of a node, which its workers share.
    pub host_memory: u64,
    /// The GPUs of a node, those of other jobs included.
    pub node_gpus: usize,
    /// The workers of a node, those of the other side included.
    pub node_workers: usize,
    /// The bytes of a node's memory that the driver and Ray take.
    pub cluster_bytes: u64,
    /// The bytes of a node's memory that the other side takes at least.
    pub neighbours_bytes: u64,
    pub bucket_bytes: u64,
    pub shape: Shape,
    pub layout: Layout,
    /// Whether the plan keeps the user's layout, and parks nothing for speed alone.
    pub sizes_as_given: bool,
}

pub(crate) fn precision(dtype: Dtype) -> Precision {
    match dtype {
        Dtype::Float32 => Precision::Float32,
        Dtype::Bfloat16 => Precision::Bfloat16,
    }
}

impl HardwareHints {
    fn dtype_on(&self, device: Device) -> Dtype {
        self.dtype.unwrap_or(if device == Device::Cpu { Dtype::Float32 } else { Dtype::Bfloat16 })
    }
}

impl Hardware {
    /// For one worker in this process, on the best device present.
    pub fn choose(hints: &HardwareHints, host: &dyn Host, summary: &mut Summary) -> Result<Self> {
        let device = choose_device(ferl_config::Device::Auto)?;
        let shape = Shape { nodes: 1, workers_per_node: 1, on_gpus: device != Device::Cpu };
        let machine = this_machine(device, shape.into(), host)?;
        let hardware = Self::new(hints, &machine, device, shape.into(), WorkerKind::Both);
        hardware.describe(hints, &machine, summary);
        Ok(hardware)
    }

    /// `machine` is the least that any of the workers' nodes has. The layout is yet to be chosen.
    pub fn new(
        hints: &HardwareHints,
        machine: &Machine,
        device: Device,
        topology: Topology,
        kind: WorkerKind,
    ) -> Self {
        let shape = topology.shape(kind);
        let node_workers =
            if topology.shares_nodes { topology.most_per_node() } else { shape.workers_per_node };
        let cluster_bytes = if topology.workers() > 1 { CLUSTER_BYTES } else { 0 };
        let (dtype, is_gpu) = (hints.dtype_on(device), machine.gpu.is_some());
        // OpenMP's threads spin, so no worker gets more than its share of the cores.
        let share = |threads: usize| (threads / node_workers).max(1);
        let host_share = machine.memory.saturating_sub(cluster_bytes) / node_workers as u64;
        Self {
            kind,
            device,
            is_gpu,
            precision: precision(dtype),
            threads: (hints.threads)
                .map_or(share(machine.threads), |threads| threads.clamp(1, share(machine.cores))),
            memory: machine.gpu.as_ref().map_or(host_share, |gpu| gpu.memory),
            host_memory: machine.memory,
            node_gpus: machine.gpu_count.max(node_workers),
            node_workers,
            cluster_bytes,
            neighbours_bytes: GPU_PROCESS_BYTES * (node_workers - shape.workers_per_node) as u64,
            bucket_bytes: hints.bucket_bytes,
            shape,
            layout: Mesh::SINGLE.into(),
            sizes_as_given: hints.sizes_as_given || !is_gpu,
        }
    }

    /// What these workers are, unless there are separate samplers.
    pub(super) fn side(&self) -> Side {
        let Self { layout, bucket_bytes, .. } = *self;
        match layout.has_phases() {
            true => Side::Alternating { samplers: layout.sampling, bucket_bytes },
            false => Side::Both,
        }
    }

    /// The same side with other numbers of nodes and workers.
    pub(super) fn resized(&self, shape: Shape) -> Self {
        let node_workers = self.node_workers - self.shape.workers_per_node + shape.workers_per_node;
        let cluster_bytes = if shape.workers() > 1 { CLUSTER_BYTES } else { self.cluster_bytes };
        Self { shape, node_workers, cluster_bytes, ..*self }
    }

    /// The GPUs of a node that the other side leaves to this one.
    pub(super) fn most_workers_per_node(&self) -> usize {
        self.node_gpus - self.node_workers + self.shape.workers_per_node
    }

    /// The bytes of a node's memory that are not these workers'.
    pub(super) fn others_bytes(&self) -> u64 {
        self.cluster_bytes + self.neighbours_bytes
    }

    /// Whether there is no other worker, on either side.
    pub(super) fn is_alone(&self) -> bool {
        self.kind == WorkerKind::Both && self.shape.workers() == 1
    }

    pub(super) fn usable_memory(&self) -> u64 {
        (self.memory as f64 * USABLE) as u64
    }

    /// The bytes of host memory that each GPU worker may pin.
    pub(super) fn room_to_park(&self) -> u64 {
        self.pinnable_for_each_of(self.shape.workers_per_node, self.others_bytes())
    }

    /// The part of [`Self::room_to_park`] that leaves the node's other GPUs their share of the host.
    pub(super) fn share_to_park(&self) -> u64 {
        self.pinnable_for_each_of(self.node_gpus, self.cluster_bytes)
    }

    fn pinnable_for_each_of(&self, workers: usize, taken: u64) -> u64 {
        let usable = (self.host_memory as f64 * USABLE) as u64;
        (usable.saturating_sub(taken) / workers as u64).saturating_sub(GPU_PROCESS_BYTES)
    }

    pub fn describe(&self, hints: &HardwareHints, machine: &Machine, summary: &mut Summary) {
        let (dtype, is_alone) = (hints.dtype_on(self.device), self.is_alone());
        if let Some(gpu) = &machine.gpu {
            let name = if is_alone { self.device.to_string() } else { "cuda".into() };
            summary.add("device", format!("{name} ({}, {}), {dtype}", gpu.name, Bytes(gpu.memory)));
            summary.add(
                "device",
                "ferl has not yet been run on a GPU; its kernels check themselves, and `ferl gpu-check` tests the rest",
            );
        } else {
            let (threads, tuning) = (count(self.threads, "thread"), &machine.instruction_set);
            let each = if is_alone { "" } else { " for each worker" };
            summary.add("device", format!("cpu, {threads}{each}, {dtype} ({tuning})"));
            if let Some(advice) = dtype_advice(hints.dtype, machine.has_bf16) {
                summary.add("device", advice);
            }
        }
        if let Some(asked) = hints.threads.filter(|&asked| asked != self.threads) {
            let cores = count(self.threads, "core");
            summary
                .add("adapted", format!("trainer.num_threads={asked}: a worker may use {cores}"));
        }
    }
}

/// For a CPU, whose dtype is f32 unless the user has `asked` for one.
fn dtype_advice(asked: Option<Dtype>, has_bf16: bool) -> Option<&'static str> {
    match (asked, has_bf16) {
        (None, true) => Some(
            "this CPU has bf16 instructions, which rollout.dtype=bfloat16 uses (engine.dtype in sft)",
        ),
        (Some(Dtype::Bfloat16), false) => {
            Some("this CPU has no bf16 instructions, so float32 would be faster")
        }
        _ => None,
    }
}

pub(super) fn this_machine(device: Device, topology: Topology, host: &dyn Host) -> Result<Machine> {
    Machine::here(match device {
        // Only a worker in this process shares its emulator.
        Device::Cpu if topology.workers() > 1 => None,
        Device::Cpu => machine::emulated_gpu()?.map(|(name, memory)| Gpu { name, memory }),
        Device::Cuda(index) => Some(host.gpu(index)?),
    })
}

pub(super) fn choose_device(wanted: ferl_config::Device) -> Result<Device> {
    use ferl_config::Device::{AnyCuda, Auto, Cpu, Cuda};
    match wanted {
        Auto | AnyCuda if machine::cuda_devices() > 0 => Ok(Device::Cuda(0)),
        Auto | Cpu => Ok(Device::Cpu),
        Cuda(index) if index < machine::cuda_devices() => Ok(Device::Cuda(index)),
        AnyCuda | Cuda(_) => Err(Error::new(
            "trainer.device",
            format!(
                "{wanted} was asked for, and torch finds {}",
                count(machine::cuda_devices(), "GPU")
            ),
            "check the driver and CUDA_VISIBLE_DEVICES, or set trainer.device=auto",
        )),
    }
}
