//! All that the planner and the parameter store know of a vision tower.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::modules::ModuleSpec;

/// A vision tower with its projector. Every tensor-parallel worker holds and computes all of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TowerSpec {
    /// The modules outside the blocks, and then those of each block. In the parameter store they
    /// follow the backbone's buckets.
    pub buckets: Vec<Vec<ModuleSpec>>,
    pub per_token: TowerCost,
    /// The settings that decide the form of its inputs, as text by name. Two towers that agree on
    /// these read the same items.
    pub inputs: BTreeMap<String, String>,
    /// The config's fields that enter the arithmetic, as text.
    pub constants: String,
}

/// What one visual token costs, with all the patches that are merged into it. Activations are
/// counted in values of the compute dtype.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TowerCost {
    /// The colour values of its patches, which an item holds as one byte each.
    pub pixels: usize,
    /// The activations of one block, which is all that a pass without a tape holds at a time.
    pub block: usize,
    /// The activations that a tape keeps.
    pub saved: usize,
    /// Those that it keeps with recomputation.
    pub saved_with_recompute: usize,
    /// FLOPs of a forward pass's GEMMs with weights.
    pub flops: u64,
}

/// The most bytes that a worker keeps from its towers' passes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TowerCaches {
    /// Their outputs.
    pub features: u64,
    /// A trained tower's activations, which spare the update a forward pass.
    pub tapes: u64,
}
