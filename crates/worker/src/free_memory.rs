//! The memory that a GPU has free now, which other processes may have made less than was planned.

use ferl_kernels::cuda::Gpu;
use ferl_model::Model;
use ferl_protocol::Axis;

use crate::memory::Footprint;

/// The share of free memory to use. The rest is for fragmentation, gradients in transit, and CUDA
/// graphs.
const USABLE: f64 = 0.9;

/// The usable bytes that are free beside the logits' buffer. It is the least over the replica's
/// workers, so that they all decide alike. `None` on a CPU.
pub fn beside_logits(model: &Model) -> Option<u64> {
    let own = Gpu::current(model.options().1)?.free_memory() as f64;
    let least = [Axis::Tensor, Axis::Context].into_iter().fold(own, |own, axis| {
        model.process_groups().all_gather_scalars(axis, &[own]).into_iter().fold(own, f64::min)
    });
    let logits = Footprint::of(model).logits(model.spec(), usize::MAX);
    Some(((least * USABLE) as u64).saturating_sub(logits))
}
