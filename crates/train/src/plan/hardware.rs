//! The device, precision and threads of each worker.

use ferl_base::{Bytes, Error, Result, count};
use ferl_cluster::{Machine, Shape};
use ferl_config::Dtype;
use ferl_protocol::{Device, Layout, Precision};
use ferl_worker::machine;

use crate::{Host, Summary};

#[derive(Clone, Copy, Default)]
pub(crate) struct HardwareHints {
    pub dtype: Option<Dtype>,
    pub threads: Option<usize>,
}

pub(crate) struct Hardware {
    pub device: Device,
    pub precision: Precision,
    pub threads: usize,
    /// All that the device has, not what is free, so that a rerun makes the same choices.
    pub memory: u64,
    pub layout: Layout,
    /// The workers that share `memory`.
    pub sharers: usize,
    /// Whether every worker multiplies faster from a packed copy of the weights.
    pub has_fast_products: bool,
}

pub(crate) fn precision(dtype: Dtype) -> Precision {
    match dtype {
        Dtype::Float32 => Precision::Float32,
        Dtype::Bfloat16 => Precision::Bfloat16,
    }
}

impl Hardware {
    /// For one worker in this process, on the best device present.
    pub fn choose(hints: &HardwareHints, host: &dyn Host, summary: &mut Summary) -> Result<Self> {
        let device = choose_device(ferl_config::Device::Auto)?;
        let shape = Shape { nodes: 1, workers_per_node: 1, on_gpus: device != Device::Cpu };
        Ok(Self::new(hints, &this_machine(device, host)?, device, shape, Layout::SINGLE, summary))
    }

    /// `machine` is the least that any of the workers' nodes has.
    pub fn new(
        hints: &HardwareHints,
        machine: &Machine,
        device: Device,
        shape: Shape,
        layout: Layout,
        summary: &mut Summary,
    ) -> Self {
        let usual = if device == Device::Cpu { Dtype::Float32 } else { Dtype::Bfloat16 };
        let dtype = hints.dtype.unwrap_or(usual);
        // OpenMP's threads spin, so no worker gets more than its share of the cores.
        let share = |threads: usize| (threads / shape.workers_per_node).max(1);
        let threads = (hints.threads)
            .map_or(share(machine.threads), |threads| threads.clamp(1, share(machine.cores)));
        let (memory, sharers) = match &machine.gpu {
            None => {
                let tuning = &machine.instruction_set;
                let each = if shape.workers() > 1 { " for each worker" } else { "" };
                let threads = count(threads, "thread");
                summary.add("device", format!("cpu, {threads}{each}, {dtype} ({tuning})"));
                if let Some(advice) = dtype_advice(hints.dtype, machine.has_bf16) {
                    summary.add("device", advice);
                }
                (machine.memory, shape.workers_per_node)
            }
            Some(gpu) => {
                let name = if shape.workers() > 1 { "cuda".into() } else { device.to_string() };
                summary.add(
                    "device",
                    format!("{name} ({}, {}), {dtype}", gpu.name, Bytes(gpu.memory)),
                );
                summary.add(
                    "device",
                    "ferl has not yet been run on a GPU; its kernels check themselves, and `ferl gpu-check` tests the rest",
                );
                (gpu.memory, 1)
            }
        };
        if let Some(asked) = hints.threads.filter(|&asked| asked != threads) {
            let cores = count(threads, "core");
            summary
                .add("adapted", format!("trainer.num_threads={asked}: a worker may use {cores}"));
        }
        let has_fast_products =
            machine.has_fast_products && (device, dtype) == (Device::Cpu, Dtype::Float32);
        let precision = precision(dtype);
        Self { device, precision, threads, memory, layout, sharers, has_fast_products }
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

pub(super) fn this_machine(device: Device, host: &dyn Host) -> Result<Machine> {
    Machine::here(match device {
        Device::Cpu => None,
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
