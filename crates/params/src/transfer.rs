//! Moves a model's trainable weights from the learners to samplers that have another mesh.
//!
//! Nothing is gathered. A learner and a sampler both work out which values their shards have in
//! common, and cut those into the same buckets. So a sampler receives each of its values once.

use ferl_protocol::{Axis, BucketLimit, Mesh, Rank, Side};
use tch::{Kind, Tensor};

use crate::process_groups::{Peers, ProcessGroups};
use crate::store::Params;

/// One worker's part in a transfer. Running it allocates nothing.
pub struct Transfer {
    process_groups: ProcessGroups,
    /// Each bucket's peers, and the views of the weights that it has end to end.
    buckets: Vec<(Peers, Vec<Tensor>)>,
    /// As long as the largest bucket.
    buffer: Tensor,
}

impl Transfer {
    /// `kind` is the dtype of `limit.precision`.
    pub fn new(params: &mut Params, side: Side, limit: BucketLimit, kind: Kind) -> Self {
        let capacity = (limit.bytes / limit.precision.bytes()).max(1) as usize;
        let (process_groups, mut buckets) = (params.process_groups.clone(), Vec::new());
        for link in links(process_groups.rank, side) {
            let views = params.common_values(link.other, link.has_replicated);
            buckets.extend(pack(views, capacity).into_iter().map(|it| (link.peers.clone(), it)));
        }
        let largest = buckets.iter().map(|(_, views)| total_len(views)).max().unwrap_or(0);
        let buffer = ferl_tensor::empty([largest as i64], (kind, params.options().1));
        Self { process_groups, buckets, buffer }
    }

    /// Every worker of both sides must call this. A sampler's weights keep their addresses.
    pub fn run(self) {
        for (peers, views) in self.buckets {
            let bucket = self.buffer.narrow(0, 0, total_len(&views) as i64);
            let lens = Vec::from_iter(views.iter().map(|view| view.numel() as i64));
            let slots = bucket.split_with_sizes(lens, 0).into_iter().zip(views);
            let slots = slots.map(|(slot, view)| (slot.view_as(&view), view));
            match peers {
                Peers::Receivers(_) => {
                    slots.for_each(|(mut slot, view)| slot.copy_(&view));
                    self.process_groups.transfer(&peers, &bucket);
                }
                Peers::Sender(_) => {
                    self.process_groups.transfer(&peers, &bucket);
                    slots.for_each(|(slot, mut view)| view.copy_(&slot));
                }
            }
        }
    }
}

/// A worker's exchange with the workers of the other side that hold one shard.
struct Link {
    peers: Peers,
    /// A rank that holds that shard.
    other: Rank,
    /// Whether the parameters that no mesh splits go this way.
    has_replicated: bool,
}

/// The samplers' replicas are dealt out among the learners'. Both sides take their links in the
/// order of the other's shards, so no two workers ever wait for each other.
fn links(rank: Rank, side: Side) -> Vec<Link> {
    let (replica, shard) = (rank.index(Axis::Data), rank.index(Axis::Tensor));
    // The learner's shard that overlaps the start of a sampler's.
    let source = |learners: Mesh, samplers: Mesh, shard| shard * learners.tensor / samplers.tensor;
    match side {
        Side::Learners { samplers } if replica < samplers.data => {
            let link = |other| {
                let served = (replica..samplers.data).step_by(rank.mesh.data);
                let ranks = served.map(|it| rank.mesh.workers() + it * samplers.tensor + other);
                Link {
                    peers: Peers::Receivers(ranks.collect()),
                    other: Rank { mesh: samplers, global: other },
                    has_replicated: source(rank.mesh, samplers, other) == shard,
                }
            };
            (0..samplers.tensor).map(link).collect()
        }
        Side::Samplers { learners } => {
            let link = |other| Link {
                peers: Peers::Sender(replica % learners.data * learners.tensor + other),
                other: Rank { mesh: learners, global: other },
                has_replicated: source(learners, rank.mesh, shard) == other,
            };
            (0..learners.tensor).map(link).collect()
        }
        Side::Learners { .. } | Side::Both | Side::Alternating { .. } => Vec::new(),
    }
}

impl Params {
    /// Views of the trainable values that `other`, in any mesh, holds too. Its own views of them
    /// have the same shapes and order.
    fn common_values(&mut self, other: Rank, with_replicated: bool) -> Vec<Tensor> {
        let frozen = self.frozen();
        self.all()
            .filter(|param| param.spec().is_trainable(frozen))
            .filter(|param| with_replicated || !param.partition.is_whole())
            .flat_map(|param| param.partition.common(&param.value, other))
            .collect()
    }

    /// Whether a transfer changes the vision tower, be it only an adapter.
    pub fn has_trainable_tower(&mut self) -> bool {
        let frozen = self.frozen();
        let mut buckets = self.spec().tower_buckets();
        buckets.any(|index| self.in_bucket(index).any(|param| param.spec().is_trainable(frozen)))
    }
}

/// The views in their order, in buckets of at most `capacity` values.
fn pack(views: Vec<Tensor>, capacity: usize) -> Vec<Vec<Tensor>> {
    let (mut buckets, mut room) = (Vec::<Vec<Tensor>>::new(), 0);
    for piece in views.into_iter().flat_map(|view| cut(view, capacity)) {
        if piece.numel() > room {
            buckets.push(Vec::new());
            room = capacity;
        }
        room -= piece.numel();
        buckets.last_mut().expect("a bucket with room").push(piece);
    }
    buckets
}

/// A view that is not empty, as views of at most `capacity` values.
fn cut(view: Tensor, capacity: usize) -> Vec<Tensor> {
    match capacity / (view.numel() / view.size()[0] as usize) {
        0 => view.unbind(0).into_iter().flat_map(|slice| cut(slice, capacity)).collect(),
        slices => view.split(slices.min(view.numel()) as i64, 0),
    }
}

fn total_len(views: &[Tensor]) -> usize {
    views.iter().map(Tensor::numel).sum()
}
