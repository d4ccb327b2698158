//! The trained parameters of one bucket of the spec, end to end in one vector that the replicas shard.

use std::ops::Range;

use ferl_protocol::{Axis, Rank};
use tch::{Kind, Tensor};

use crate::param::TensorOptions;
use crate::partition::Partition;
use crate::process_groups::{Pending, ProcessGroups, wait};
use crate::ranges::{narrow, overlap};
use crate::storage::Storage;

/// Parameters and shards start at multiples of this, as vector instructions and cuBLAS prefer.
const ALIGNMENT: usize = 64;

pub struct Bucket {
    process_groups: ProcessGroups,
    /// Each parameter with its start, which is the same on every worker.
    members: Vec<(Partition, usize)>,
    /// The whole vector, in the compute dtype. The parameters' values are views of it.
    values: Tensor,
    /// The part of the vector that this replica updates.
    shard: Range<usize>,
    /// The shard's f32 weights. When the model computes in f32, they are a view of `values`.
    pub master: Tensor,
    /// The shard's f32 gradient, from all replicas. Undefined until an update begins.
    pub gradient: Tensor,
    reduction: Reduction,
}

/// With several replicas, a gradient of the whole vector exists only until it is reduced.
#[derive(Default)]
enum Reduction {
    #[default]
    None,
    Open(Tensor),
    Started {
        pending: Pending,
        received: Tensor,
        _sent: Tensor,
    },
}

impl Bucket {
    pub(crate) fn new(
        partitions: Vec<Partition>,
        process_groups: &ProcessGroups,
        options: TensorOptions,
    ) -> Self {
        let (mut members, mut len) = (Vec::new(), 0);
        for partition in partitions {
            let start = len;
            // The first worker's partition is the largest.
            len += partition
                .spec
                .local_len(Rank { global: 0, ..process_groups.rank })
                .next_multiple_of(ALIGNMENT);
            members.push((partition, start));
        }
        let (replicas, replica) =
            (process_groups.size(Axis::Peer), process_groups.rank.index(Axis::Peer));
        let shard_len = len.div_ceil(replicas).next_multiple_of(ALIGNMENT);
        let shard = replica * shard_len..(replica + 1) * shard_len;
        let zeros = |len: usize, kind| ferl_tensor::untouched_zeros(len, (kind, options.device));
        let values = zeros(shard_len * replicas, options.kind);
        Self {
            process_groups: process_groups.clone(),
            members,
            master: match options.kind {
                Kind::Float => narrow(&values, 0, &shard),
                _ => zeros(shard_len, Kind::Float),
            },
            gradient: Tensor::new(),
            values,
            shard,
            reduction: Reduction::None,
        }
    }

    pub(crate) fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.members.iter().map(|(partition, _)| partition)
    }

    /// Each parameter's view of a tensor like the whole vector.
    fn views(&self, whole: &Tensor) -> Vec<Tensor> {
        let view = |(partition, start): &(Partition, usize)| {
            narrow(whole, 0, &(*start..start + partition.numel())).view(&partition.shape()[..])
        };
        self.members.iter().map(view).collect()
    }

    pub(crate) fn values(&self) -> Vec<Tensor> {
        self.views(&self.values)
    }

    /// The whole vector, of which `values` are the parameters' views.
    pub(crate) fn storage(&self, values: &[Tensor]) -> Storage {
        let mut storage = Storage::of(&self.values);
        for ((_, start), value) in self.members.iter().zip(values) {
            storage.add_view(*start, value);
        }
        if self.values.kind() == Kind::Float {
            storage.add_view(self.shard.start, &self.master);
        }
        storage
    }

    /// For each parameter, which of its values are in a tensor like the shard, and a view of them.
    pub(crate) fn pieces<'a>(
        &'a self,
        shard: &'a Tensor,
    ) -> impl Iterator<Item = (&'a Partition, Range<usize>, Tensor)> {
        self.members.iter().map(move |(partition, start)| {
            let both = overlap(&self.shard, &(*start..start + partition.numel()));
            let offset = both.start.min(self.shard.end) - self.shard.start;
            let piece = narrow(shard, 0, &(offset..offset + both.len()));
            (partition, both.start - start..both.end - start, piece)
        })
    }

    /// Each parameter's tensor, from every replica's tensor like the shard, which may be offloaded.
    pub(crate) fn gather(&self, shard: &Tensor) -> Vec<Tensor> {
        self.views(&self.process_groups.all_gather(Axis::Peer, shard).view(-1))
    }

    /// Brings the values up to date after the masters have changed.
    pub fn refresh(&mut self) {
        let kind = self.values.kind();
        if self.process_groups.size(Axis::Peer) > 1 {
            let own = self.master.to_dtype(kind, false, true);
            self.process_groups.all_gather_into(Axis::Peer, &self.values, &own);
        } else if kind != Kind::Float {
            self.values.copy_(&self.master);
        }
    }

    pub(crate) fn allocate_gradient(&mut self) {
        if !self.gradient.defined() {
            let options = (Kind::Float, self.values.device());
            self.gradient = ferl_tensor::untouched_zeros(self.shard.len(), options);
        }
    }

    /// Where a backward pass adds each parameter's gradient, until [`Self::start_reduction`].
    pub(crate) fn open(&mut self) -> Vec<Tensor> {
        if self.process_groups.size(Axis::Peer) == 1 {
            return self.views(&self.gradient);
        }
        self.finish_reduction();
        let whole = ferl_tensor::zeros(self.values.size(), (Kind::Float, self.values.device()));
        let views = self.views(&whole);
        self.reduction = Reduction::Open(whole);
        views
    }

    pub(crate) fn start_reduction(&mut self) {
        if let Reduction::Open(whole) = std::mem::take(&mut self.reduction) {
            let received = self.gradient.empty_like();
            let pending = self.process_groups.start_reduce_scatter(Axis::Peer, &received, &whole);
            self.reduction = Reduction::Started { pending, received, _sent: whole };
        }
    }

    /// In place of [`Self::start_reduction`], if no replica has added to the gradient.
    pub(crate) fn cancel_reduction(&mut self) {
        self.reduction = Reduction::None;
    }

    pub(crate) fn discard_gradient(&mut self) {
        self.finish_reduction();
        if let Reduction::Open(whole) = &mut self.reduction {
            let _ = whole.zero_();
        }
        let _ = self.gradient.zero_();
    }

    pub(crate) fn finish_reduction(&mut self) {
        match std::mem::take(&mut self.reduction) {
            Reduction::Started { pending, received, _sent } => {
                wait(pending);
                self.gradient += received;
            }
            other => self.reduction = other,
        }
    }
}
