//! The mesh of workers: data parallelism across replicas, and tensor parallelism within each.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// `data` replicas of the model, each split over `tensor` workers.
///
/// A replica's ranks are consecutive, so it stays on one node if `tensor` divides a node's workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mesh {
    pub data: usize,
    pub tensor: usize,
}

/// One worker's rank in a mesh.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub mesh: Mesh,
    /// Among all workers of the mesh.
    pub global: usize,
}

/// What the workers of a mesh do, and the mesh of those that do the rest.
///
/// Both sides are one torch.distributed world, in which the learners come first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    /// They sample and learn on the same devices.
    Both,
    Learners {
        samplers: Mesh,
    },
    Samplers {
        learners: Mesh,
    },
}

/// An axis of the mesh. A worker is in one process group along each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Axis {
    /// The workers that hold the same part of the model, one from each replica.
    Data,
    /// The workers of one replica.
    Tensor,
}

impl Mesh {
    pub const SINGLE: Self = Self { data: 1, tensor: 1 };

    pub fn workers(self) -> usize {
        self.data * self.tensor
    }

    /// The number of workers in each process group along this axis.
    pub fn size(self, axis: Axis) -> usize {
        match axis {
            Axis::Data => self.data,
            Axis::Tensor => self.tensor,
        }
    }

    /// The ranks of every process group along this axis, ascending.
    pub fn groups(self, axis: Axis) -> Vec<Vec<usize>> {
        let Self { data, tensor } = self;
        match axis {
            Axis::Data => {
                (0..tensor).map(|t| (0..data).map(|d| d * tensor + t).collect()).collect()
            }
            Axis::Tensor => (0..data).map(|d| (d * tensor..(d + 1) * tensor).collect()).collect(),
        }
    }
}

impl Rank {
    pub const ALONE: Self = Self { mesh: Mesh::SINGLE, global: 0 };

    /// This worker's rank within its process group along this axis.
    pub fn index(self, axis: Axis) -> usize {
        match axis {
            Axis::Data => self.global / self.mesh.tensor,
            Axis::Tensor => self.global % self.mesh.tensor,
        }
    }

    /// This worker's range of a dimension of `len` that tensor parallelism splits. The last
    /// worker's may be shorter.
    pub fn share(self, len: usize) -> Range<usize> {
        let (most, index) = (len.div_ceil(self.mesh.tensor), self.index(Axis::Tensor));
        len.min(index * most)..len.min((index + 1) * most)
    }
}
