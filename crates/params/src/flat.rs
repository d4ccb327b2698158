//! Some parameters of one bucket of the spec, end to end in one vector in the compute dtype.

use std::ops::Range;

use ferl_protocol::{Axis, Mesh, ParamSpec, Rank};
use tch::Tensor;

use crate::param::{Param, TensorOptions};
use crate::partition::Partition;
use crate::process_groups::{Pending, ProcessGroups, wait};
use crate::ranges::{narrow, overlap};
use crate::storage::Storage;

/// Parameters and shards start at multiples of this, as vector instructions and cuBLAS prefer.
pub const ALIGNMENT: usize = 64;

/// A parameter, a range of its local tensor's values counted row by row, and a vector of those.
pub(crate) type Piece<'a> = (&'a Partition, Range<usize>, Tensor);

/// The workers that have the same local tensor of a parameter.
#[derive(Clone, Copy, PartialEq)]
pub struct Holders {
    /// All of them. They sum its gradient, and shard its optimiser state.
    pub peers: Axis,
    /// Those that keep one copy of its weights between them. `None` if each keeps them whole.
    pub shards: Option<Axis>,
}

impl Holders {
    /// A vision tower is never sharded, since each worker runs it as often as its own rows need.
    pub fn of(spec: &ParamSpec, mesh: Mesh, is_in_tower: bool) -> Self {
        let (peers, shards) = match spec.experts {
            Some(_) if mesh.expert > 1 => (Axis::ExpertPeer, Axis::ExpertShard),
            _ => (Axis::Peer, Axis::Shard),
        };
        Self { peers, shards: (mesh.size(shards) > 1 && !is_in_tower).then_some(shards) }
    }
}

pub(crate) struct Flat {
    pub process_groups: ProcessGroups,
    pub holders: Holders,
    pub options: TensorOptions,
    members: Vec<Member>,
    /// The length of the whole vector.
    pub len: usize,
    /// The part of the vector that this worker keeps.
    pub held: Range<usize>,
    /// That part's values.
    pub values: Tensor,
}

struct Member {
    partition: Partition,
    /// Its place in the vector, which is the same on every worker.
    start: usize,
    /// Another handle of [`Param::value`].
    value: Tensor,
}

/// An all-gather of the whole vector that is under way.
pub(crate) struct Gather {
    pending: Pending,
    whole: Tensor,
    _sent: Tensor,
}

impl Gather {
    pub fn finish(self) -> Tensor {
        wait(self.pending);
        self.whole
    }
}

impl Flat {
    /// Zeros that become the values of `params`, and that divide evenly along the axis `among`.
    pub fn new(
        params: Vec<&mut Param>,
        process_groups: &ProcessGroups,
        holders: Holders,
        among: Axis,
        options: TensorOptions,
    ) -> Self {
        let (mut members, mut len, rank) = (Vec::new(), 0, process_groups.rank);
        for param in params {
            param.value = nothing(options);
            let (partition, value) = (param.partition.clone(), param.value.shallow_clone());
            members.push(Member { partition, start: len, value });
            // The first worker's partition is the largest.
            len += param.spec().local_len(Rank { global: 0, ..rank }).next_multiple_of(ALIGNMENT);
        }
        let len = len.next_multiple_of(ALIGNMENT * process_groups.size(among));
        let held = holders.shards.map_or(0..len, |axis| part(len, rank, axis));
        let (process_groups, values) = (process_groups.clone(), nothing(options));
        let mut flat = Self { process_groups, holders, options, members, len, held, values };
        flat.allocate();
        flat
    }

    /// The same memory and the same handles, for a model that shares these parameters.
    pub fn shallow_clone(&self) -> Self {
        let member = |Member { partition, start, value }: &Member| Member {
            partition: partition.clone(),
            start: *start,
            value: value.shallow_clone(),
        };
        Self {
            process_groups: self.process_groups.clone(),
            members: self.members.iter().map(member).collect(),
            held: self.held.clone(),
            values: self.values.shallow_clone(),
            ..*self
        }
    }

    pub fn is_sharded(&self) -> bool {
        self.holders.shards.is_some()
    }

    pub fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.members.iter().map(|member| &member.partition)
    }

    /// Gives [`Self::values`] new memory, which is zero.
    pub fn allocate(&mut self) {
        let TensorOptions { kind, device } = self.options;
        self.values.set_data(&ferl_tensor::untouched_zeros(self.held.len(), (kind, device)));
        if !self.is_sharded() {
            self.bind(&self.values);
        }
    }

    pub fn free(&mut self) {
        self.unbind();
        self.values.set_data(&nothing(self.options));
    }

    /// Makes the parameters' values views of the `whole` vector.
    pub fn bind(&self, whole: &Tensor) {
        for (member, view) in self.members.iter().zip(self.views(whole)) {
            member.value.shallow_clone().set_data(&view);
        }
    }

    /// Leaves the parameters' values empty.
    pub fn unbind(&self) {
        let nothing = nothing(self.options);
        self.members.iter().for_each(|member| member.value.shallow_clone().set_data(&nothing));
    }

    /// Each parameter's view of a tensor like the whole vector.
    pub fn views(&self, whole: &Tensor) -> Vec<Tensor> {
        let view = |Member { partition, start, .. }: &Member| {
            narrow(whole, 0, &(*start..start + partition.numel())).view(&partition.shape()[..])
        };
        self.members.iter().map(view).collect()
    }

    /// Each parameter's piece of `values`, which are like the `range` of the vector.
    pub fn pieces<'a>(
        &'a self,
        range: &'a Range<usize>,
        values: &'a Tensor,
    ) -> impl Iterator<Item = Piece<'a>> {
        self.members.iter().map(move |Member { partition, start, .. }| {
            let both = overlap(range, &(*start..start + partition.numel()));
            let offset = both.start.min(range.end) - range.start;
            let piece = narrow(values, 0, &(offset..offset + both.len()));
            (partition, both.start - start..both.end - start, piece)
        })
    }

    /// `None` if this worker keeps the whole vector. Its shard may be parked on the host.
    pub fn start_gather(&self) -> Option<Gather> {
        let (axis, TensorOptions { kind, device }) = (self.holders.shards?, self.options);
        let whole = ferl_tensor::empty([self.len as i64], (kind, device));
        let own = self.values.to_device(device);
        let pending = self.process_groups.start_all_gather(axis, &whole, &own);
        Some(Gather { pending, whole, _sent: own })
    }

    /// Each parameter with its local tensor, which is gathered if it is sharded.
    pub fn whole(&self) -> impl Iterator<Item = (&Partition, Tensor)> {
        let whole = self.start_gather().map_or_else(|| self.values.shallow_clone(), Gather::finish);
        self.partitions().zip(self.views(&whole))
    }

    /// What this worker keeps, with the parameters' lasting views of it.
    pub fn storage(&self) -> Storage {
        let mut storage = Storage::of(&self.values);
        if !self.is_sharded() {
            self.members.iter().for_each(|member| storage.add_view(member.start, &member.value));
        }
        storage
    }
}

/// The part that `rank` has of a vector of `len`, which divides evenly along `axis`.
pub(crate) fn part(len: usize, rank: Rank, axis: Axis) -> Range<usize> {
    let (each, index) = (len / rank.mesh.size(axis), rank.index(axis));
    index * each..(index + 1) * each
}

/// Stands for values that are not here. It tells their dtype and device, and fails in any product.
pub(crate) fn nothing(TensorOptions { kind, device }: TensorOptions) -> Tensor {
    ferl_tensor::empty([0], (kind, device))
}
