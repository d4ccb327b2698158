//! What a worker knows of its own speed.

use std::path::Path;

use ferl_base::Result;
use ferl_base::trace::{self, Trace};
use ferl_kernels::{operations, peak};
use ferl_model::Placement;
use tch::Device;

/// A CPU's peak is the best of this many readings, since its neighbours may slow any one of them.
const CPU_READINGS: usize = 8;
/// About a hundred times what a reading's look at the peak takes on two cores.
const OPERATIONS_FOR_A_LOOK: u64 = 50_000_000_000;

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

    /// The seconds that the multiplications since the last call would take at the device's peak.
    /// The peak is first measured when there are some, so that it never delays the first token.
    pub fn take_work(&mut self, Placement { kind, device }: Placement) -> f64 {
        let before = std::mem::replace(&mut self.operations, operations());
        let done = self.operations.wrapping_sub(before);
        if done == 0 {
            return 0.0;
        }
        if self.readings < if device == Device::Cpu { CPU_READINGS } else { 1 } {
            // A neighbour's burst outlasts one look, and a long step can afford more of them.
            let looks =
                if device == Device::Cpu { (done / OPERATIONS_FOR_A_LOOK).clamp(1, 30) } else { 1 };
            self.peak = (0..looks).map(|_| peak((kind, device))).fold(self.peak, f64::max);
            self.readings += 1;
        }
        done as f64 / self.peak
    }

    /// A worker in the driver's process is already part of the driver's trace.
    pub fn profile(&mut self, folder: &Path, rank: usize) -> Result<()> {
        if !trace::is_on() {
            let path = folder.join(format!("worker_{rank}.json"));
            self.trace = Some(Trace::start(&path, &format!("worker {rank}"))?);
        }
        Ok(())
    }
}
