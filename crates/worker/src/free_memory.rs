//! The memory that a GPU has free now, which other processes may have made less than was planned.

use ferl_kernels::cuda::Gpu;
use ferl_model::{Group, Model};

use crate::memory::Footprint;

/// The rest is for gaps between torch's blocks, gradients in transit, and graphs.
const USABLE: f64 = 0.9;

/// The fewest bytes that any worker of the replica has, so that they all decide alike. `None` on a CPU.
pub fn beside_logits(model: &Model) -> Option<u64> {
    let own = Gpu::current(model.options().1)?.free_memory() as f64;
    let least = model.peers().exchange(Group::Tensor, &[own]).into_iter().fold(own, f64::min);
    let logits = Footprint::of(model).logits(model.architecture(), usize::MAX);
    Some(((least * USABLE) as u64).saturating_sub(logits))
}
