//! Measures a worker's share of `perf/mfu`, and holds its profile.

use std::path::Path;

use ferl_base::Result;
use ferl_base::trace::{self, Trace};
use ferl_kernels::{operations, peak};
use ferl_params::TensorOptions;
use tch::Device;

/// A CPU's peak is the best of this many readings, since other tenants may slow any one of them.
const CPU_READINGS: usize = 8;
/// The operations of a step that pay for one more trial of the peak: about a hundred times a
/// trial's own, on two cores.
const OPERATIONS_FOR_A_TRIAL: u64 = 50_000_000_000;

pub struct Meter {
    operations: u64,
    peak: f64,
    readings: usize,
    trace: Option<Trace>,
}

impl Meter {
    pub fn new() -> Self {
        Self { operations: operations(), peak: 0.0, readings: 0, trace: None }
    }

    /// The seconds that the GEMMs since the last call would take at the device's peak. The peak is
    /// first measured when there have been some, so that it never delays the first token.
    pub fn take_work(&mut self, TensorOptions { kind, device }: TensorOptions) -> f64 {
        let before = std::mem::replace(&mut self.operations, operations());
        let done = self.operations.wrapping_sub(before);
        if done == 0 {
            return 0.0;
        }
        if self.readings < if device == Device::Cpu { CPU_READINGS } else { 1 } {
            // Another tenant's burst outlasts one trial, and a long step can afford more trials.
            let trials = if device == Device::Cpu {
                (done / OPERATIONS_FOR_A_TRIAL).clamp(1, 30)
            } else {
                1
            };
            self.peak = (0..trials).map(|_| peak((kind, device))).fold(self.peak, f64::max);
            self.readings += 1;
        }
        done as f64 / self.peak
    }

    /// Starts this worker's profile, unless it runs in the driver's process and so is part of the
    /// driver's.
    pub fn profile(&mut self, folder: &Path, rank: usize) -> Result<()> {
        if !trace::is_on() {
            let path = folder.join(format!("worker_{rank}.json"));
            self.trace = Some(Trace::start(&path, &format!("worker {rank}"))?);
        }
        Ok(())
    }
}
