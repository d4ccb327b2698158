//! The sizes of a vision tower's passes. Every worker of a replica computes the whole tower.

use ferl_protocol::{ModelSpec, TowerCost};

/// On a GPU, items share a call of the tower up to this many visual tokens. A longer item has a
/// call of its own, and is never split.
pub const CALL_TOKENS: usize = 2048;

/// Bytes for each visual token, and all 0 for a model without a tower.
#[derive(Debug, Clone, Copy, Default)]
pub struct TowerSizes {
    /// The tower's input, in host memory.
    pub pixels: u64,
    /// Activations of a forward pass.
    pub forward: u64,
    /// Activations of a forward and backward pass.
    pub training: u64,
    /// Activations of a forward and backward pass with recomputation.
    pub recomputing: u64,
    /// The activations that a tape keeps, without recomputation.
    pub tape: u64,
    /// The tower's output.
    pub features: u64,
    /// That output with its f32 gradient.
    pub carried: u64,
    /// FLOPs of a forward pass's GEMMs with weights.
    pub flops: u64,
}

impl TowerSizes {
    pub(super) fn new(spec: &ModelSpec, value_bytes: u64) -> Self {
        let (Some(tower), Some(visual)) = (&spec.tower, &spec.visual) else {
            return Self::default();
        };
        let TowerCost { pixels, block, saved, saved_with_recompute, flops } = tower.per_token;
        // The block at work also has its gradients, and the allocator some gaps.
        let training = |saved: usize| (saved + 3 * block) as u64 * value_bytes;
        let width = (visual.levels * spec.hidden) as u64;
        Self {
            pixels: pixels as u64,
            forward: block as u64 * value_bytes,
            training: training(saved),
            recomputing: training(saved_with_recompute),
            tape: saved as u64 * value_bytes,
            features: width * value_bytes,
            carried: width * (value_bytes + 4),
            flops,
        }
    }
}
