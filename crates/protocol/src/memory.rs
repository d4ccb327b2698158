//! What is on a GPU in each phase of a step, and how much memory that takes.

use serde::{Deserialize, Serialize};

/// When tensors leave the GPU for pinned host memory, which is allocated once and kept.
///
/// They return with the first request that reads them. Later variants free more and copy more.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Parking {
    #[default]
    Never,
    /// When sampling starts.
    WhileSampling,
    /// Also when another model scores or is updated. A model's optimiser state stays if that model
    /// scores between its own updates.
    WhenIdle,
    /// Optimiser state visits the GPU in every optimiser step, with two buckets there at most.
    /// For weights this means [`Self::WhenIdle`].
    Streamed,
}

/// What a worker on a GPU parks of one model. Gradients exist only within the model's own update.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offload {
    /// The weights in the compute dtype. The actor's are never parked, nor are those of a model
    /// that shares another's.
    pub weights: Parking,
    /// The f32 master weights. A model that computes in f32 has none besides its weights.
    pub masters: Parking,
    /// AdamW's two moments.
    pub moments: Parking,
}

impl Offload {
    pub const NONE: Self =
        Self { weights: Parking::Never, masters: Parking::Never, moments: Parking::Never };
}

/// A number of bytes on one GPU for each phase of a step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PhaseBytes {
    pub sampling: u64,
    pub scoring: u64,
    pub updating: u64,
}

impl PhaseBytes {
    /// Each phase's name in metrics, with its bytes.
    pub fn named(self) -> [(&'static str, u64); 3] {
        [("sampling", self.sampling), ("scoring", self.scoring), ("updating", self.updating)]
    }

    /// The larger figure for each phase.
    pub fn max(self, other: Self) -> Self {
        Self {
            sampling: self.sampling.max(other.sampling),
            scoring: self.scoring.max(other.scoring),
            updating: self.updating.max(other.updating),
        }
    }
}

/// The peaks of a GPU's memory, without CUDA's context. A phase that did not occur measures 0.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct PeakMemory {
    /// The planner's prediction of `allocated`.
    pub planned: PhaseBytes,
    /// The bytes that tensors took.
    pub allocated: PhaseBytes,
    /// The bytes that torch's allocator held, with its gaps and cached blocks.
    pub reserved: PhaseBytes,
}

impl PeakMemory {
    /// The larger figures of two GPUs.
    pub fn max(self, other: Self) -> Self {
        Self {
            planned: self.planned.max(other.planned),
            allocated: self.allocated.max(other.allocated),
            reserved: self.reserved.max(other.reserved),
        }
    }
}
