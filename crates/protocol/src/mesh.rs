//! The mesh of workers: data parallelism across replicas, and tensor parallelism within each.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// `data` replicas of the model, each split over `tensor` workers.
///
/// A replica's ranks are consecutive, so it stays on one node if `tensor` divides a node's workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub data: usize,
    pub tensor: usize,
}

/// One worker's rank in a mesh.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub layout: Layout,
    pub rank: usize,
}

/// An axis of the mesh. A worker is in one process group along each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Group {
    /// The workers that hold the same part of the model, one from each replica.
    Data,
    /// The workers of one replica.
    Tensor,
}

impl Layout {
    pub const SINGLE: Self = Self { data: 1, tensor: 1 };

    pub fn workers(self) -> usize {
        self.data * self.tensor
    }

    /// The number of workers in each process group along this axis.
    pub fn size(self, group: Group) -> usize {
        match group {
            Group::Data => self.data,
            Group::Tensor => self.tensor,
        }
    }

    /// The ranks of every process group along this axis, ascending.
    pub fn groups(self, group: Group) -> Vec<Vec<usize>> {
        let Self { data, tensor } = self;
        match group {
            Group::Data => {
                (0..tensor).map(|t| (0..data).map(|d| d * tensor + t).collect()).collect()
            }
            Group::Tensor => (0..data).map(|d| (d * tensor..(d + 1) * tensor).collect()).collect(),
        }
    }
}

impl Place {
    pub const ALONE: Self = Self { layout: Layout::SINGLE, rank: 0 };

    /// This worker's rank within its process group along this axis.
    pub fn index(self, group: Group) -> usize {
        match group {
            Group::Data => self.rank / self.layout.tensor,
            Group::Tensor => self.rank % self.layout.tensor,
        }
    }

    /// This worker's range of a dimension of `len` that tensor parallelism splits. The last
    /// worker's may be shorter.
    pub fn share(self, len: usize) -> Range<usize> {
        let (most, index) = (len.div_ceil(self.layout.tensor), self.index(Group::Tensor));
        len.min(index * most)..len.min((index + 1) * most)
    }
}
