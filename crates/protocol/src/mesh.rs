//! The mesh of workers, and the process groups along its axes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// `data` replicas, each of which divides a micro-batch's tokens among `context` workers and the
/// model's matrices among `tensor` workers.
///
/// Ranks count the tensor axis fastest and the data axis slowest, so the busiest exchanges stay on
/// a node. The `data * context` workers that have the same slice of each matrix are *peers*. They
/// shard the optimiser's state, and may also divide the experts and shard the weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mesh {
    pub data: usize,
    pub context: usize,
    pub tensor: usize,
    /// This many consecutive peers divide each layer's experts. It divides the number of peers.
    pub expert: usize,
    /// This many consecutive peers hold one copy of the weights between them. It divides the number
    /// of peers, and is 1 or a multiple of `expert`.
    pub shards: usize,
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
    /// They sample and learn on the same devices, in the same mesh.
    Both,
    /// They learn in their own mesh and sample in the plain mesh `samplers` of the same workers.
    /// Between the two phases the actor's weights are rearranged, at most `bucket_bytes` at a time.
    Alternating {
        samplers: Mesh,
        bucket_bytes: u64,
    },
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
    /// One worker of each replica. They are given different sequences.
    Data,
    /// The workers that divide a micro-batch's tokens.
    Context,
    /// The workers that divide the matrices.
    Tensor,
    /// The data and context axes together, over which gradients are summed.
    Peer,
    /// The peers that divide the experts.
    Expert,
    /// The peers that have the same experts, over which those experts' gradients are summed.
    ExpertPeer,
    /// The peers that hold one copy of the weights between them.
    Shard,
    /// Those of them that have the same experts.
    ExpertShard,
}

/// The shape of the process groups along an axis: `size` ranks that are `stride` apart. Axes of the
/// same shape have the same groups, even in different meshes of the same workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub stride: usize,
    pub size: usize,
}

impl Axis {
    pub const ALL: [Self; 8] = [
        Self::Data,
        Self::Context,
        Self::Tensor,
        Self::Peer,
        Self::Expert,
        Self::ExpertPeer,
        Self::Shard,
        Self::ExpertShard,
    ];
}

impl Mesh {
    pub const SINGLE: Self = Self::new(1, 1);

    /// Replicas that each have all tokens, all experts and whole weights, as a sampler's do.
    pub const fn new(data: usize, tensor: usize) -> Self {
        Self { data, context: 1, tensor, expert: 1, shards: 1 }
    }

    pub fn workers(self) -> usize {
        self.peers() * self.tensor
    }

    pub fn peers(self) -> usize {
        self.data * self.context
    }

    /// The workers of one replica. Their ranks are consecutive, and they get the same requests.
    pub fn replica_size(self) -> usize {
        self.context * self.tensor
    }

    /// Whether a worker may wait for another inside a forward or backward pass. One that leaves a
    /// pass early is then out of sync.
    pub fn has_joint_passes(self) -> bool {
        self.replica_size() > 1 || self.expert > 1 || self.shards > 1
    }

    pub fn group(self, axis: Axis) -> Group {
        let Self { data, context, tensor, expert, shards } = self;
        let (stride, size) = match axis {
            Axis::Tensor => (1, tensor),
            Axis::Context => (tensor, context),
            Axis::Data => (tensor * context, data),
            Axis::Peer => (tensor, self.peers()),
            Axis::Expert => (tensor, expert),
            Axis::ExpertPeer => (tensor * expert, self.peers() / expert),
            Axis::Shard => (tensor, shards),
            Axis::ExpertShard => (tensor * expert, shards.div_ceil(expert)),
        };
        Group { stride, size }
    }

    /// The number of workers in each process group along this axis.
    pub fn size(self, axis: Axis) -> usize {
        self.group(axis).size
    }

    /// The shapes of the groups that have more than one worker. One may occur several times.
    pub fn groups(self) -> impl Iterator<Item = Group> {
        Axis::ALL.into_iter().map(move |axis| self.group(axis)).filter(|group| group.size > 1)
    }
}

impl Group {
    /// The place of `rank` within its group.
    pub fn index(self, rank: usize) -> usize {
        rank / self.stride % self.size
    }

    /// The ranks of every such group among `workers`, ascending.
    pub fn all_among(self, workers: usize) -> impl Iterator<Item = Vec<usize>> {
        let firsts = (0..workers).filter(move |&rank| self.index(rank) == 0);
        firsts.map(move |first| (first..).step_by(self.stride).take(self.size).collect())
    }
}

impl Rank {
    pub const ALONE: Self = Self { mesh: Mesh::SINGLE, global: 0 };

    /// This worker's rank within its process group along this axis.
    pub fn index(self, axis: Axis) -> usize {
        self.mesh.group(axis).index(self.global)
    }

    /// This worker's range of a dimension of `len` that tensor parallelism splits. The last
    /// worker's may be shorter.
    pub fn share(self, len: usize) -> Range<usize> {
        let (most, index) = (len.div_ceil(self.mesh.tensor), self.index(Axis::Tensor));
        len.min(index * most)..len.min((index + 1) * most)
    }

    /// This worker's range of a layer's `count` experts. The ranges' lengths differ by one at most,
    /// and none is longer than the first worker's.
    pub fn experts(self, count: usize) -> Range<usize> {
        let start = |index: usize| (index * count).div_ceil(self.mesh.expert);
        start(self.index(Axis::Expert))..start(self.index(Axis::Expert) + 1)
    }

    /// The members of this worker's process group along this axis, in order.
    pub fn members(self, axis: Axis) -> impl Iterator<Item = Self> + Clone {
        let Group { stride, size } = self.mesh.group(axis);
        let first = self.global - self.index(axis) * stride;
        (0..size).map(move |index| Self { global: first + index * stride, ..self })
    }
}
