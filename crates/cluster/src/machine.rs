//! What a worker has to compute with.

use std::collections::BTreeSet;
use std::fs;

use ferl_base::{Error, Result};
use ferl_worker::machine;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Machine {
    /// Of its host or cgroup, in bytes.
    pub memory: u64,
    /// What affinity and cgroup limits leave.
    pub cores: usize,
    /// How many of those are worth using.
    pub threads: usize,
    /// For several machines, a list of those that they have.
    pub instruction_set: String,
    /// Whether the CPU has instructions for bf16.
    pub has_bf16: bool,
    pub gpu: Option<Gpu>,
    /// The GPUs that share its memory, those hidden from this process included. 0 if unknown.
    pub gpu_count: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    /// In bytes.
    pub memory: u64,
}

impl Machine {
    pub fn here(gpu: Option<Gpu>) -> Result<Self> {
        let memory = machine::total_memory().ok_or_else(|| {
            let cause = "cannot tell how much memory this machine has";
            Error::new("/proc/meminfo", cause, "run ferl on Linux, with /proc mounted")
        })?;
        Ok(Self {
            memory,
            cores: machine::cores(),
            threads: machine::default_threads(),
            instruction_set: machine::instruction_set().into(),
            has_bf16: machine::has_bf16_instructions(),
            gpu,
            gpu_count: fs::read_dir("/proc/driver/nvidia/gpus").map_or(0, Iterator::count),
        })
    }

    /// Ray tells a process to use one thread, and knows how many CPUs its node was given.
    pub(crate) fn on_node_of(self, cpus: usize) -> Self {
        let cores = self.cores.min(cpus.max(1));
        Self { cores, threads: cores, ..self }
    }

    /// What both have.
    pub(crate) fn least(self, other: Self) -> Self {
        let lists = [&self.instruction_set, &other.instruction_set];
        let sets = BTreeSet::from_iter(lists.into_iter().flat_map(|list| list.split(", ")));
        Self {
            memory: self.memory.min(other.memory),
            cores: self.cores.min(other.cores),
            threads: self.threads.min(other.threads),
            gpu: self.gpu.into_iter().chain(other.gpu).min_by_key(|gpu| gpu.memory),
            gpu_count: self.gpu_count.max(other.gpu_count),
            instruction_set: Vec::from_iter(sets).join(", "),
            has_bf16: self.has_bf16 && other.has_bf16,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlike_machines_offer_what_all_have_and_name_each_instruction_set_once() {
        let machine = |set: &str, memory, has_bf16| Machine {
            memory,
            instruction_set: set.into(),
            has_bf16,
            ..Machine::here(None).unwrap()
        };
        let nodes =
            [machine("AVX2", 9, true), machine("AVX-512", 7, false), machine("AVX2", 8, true)];
        let least = nodes.into_iter().reduce(Machine::least).unwrap();
        assert_eq!(least.instruction_set, "AVX-512, AVX2");
        assert_eq!((least.memory, least.has_bf16), (7, false));
    }
}
