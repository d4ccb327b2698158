//! A vector of trained parameters, whose master weights and gradients its peers shard.

use std::ops::Range;

use ferl_protocol::Axis;
use tch::{Kind, Tensor};

use crate::flat::{Flat, Piece, part};
use crate::partition::Partition;
use crate::process_groups::{Pending, wait};
use crate::ranges::narrow;
use crate::storage::Storage;

/// The trained parameters of one bucket of the spec. Experts that peers divide have one of their own.
pub struct Bucket {
    pub(crate) flat: Flat,
    /// The part of the vector that this peer updates.
    shard: Range<usize>,
    /// The shard's f32 weights. Where they can be, they are a view of those that the model computes with.
    pub master: Tensor,
    /// The shard's f32 gradient, from all peers. Undefined until an update begins.
    pub gradient: Tensor,
    reduction: Reduction,
}

/// With several peers, a gradient of the whole vector exists only until it is reduced.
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
    pub(crate) fn new(flat: Flat) -> Self {
        let shard = part(flat.len, flat.process_groups.rank, flat.holders.peers);
        let (master, gradient) = (Tensor::new(), Tensor::new());
        let mut bucket = Self { flat, shard, master, gradient, reduction: Reduction::None };
        bucket.master = bucket.master_in_weights().unwrap_or_else(|| bucket.zero_shard());
        bucket
    }

    /// The axis along which the master weights, the gradient and the moments are sharded.
    pub(crate) fn peers(&self) -> Axis {
        self.flat.holders.peers
    }

    fn is_alone(&self) -> bool {
        self.flat.process_groups.size(self.peers()) == 1
    }

    /// Whether every peer keeps just the weights that it updates.
    fn keeps_own_shard(&self) -> bool {
        self.flat.held.len() == self.shard.len()
    }

    /// Where the masters start in the weights that this worker keeps, if they are a view of them.
    /// Shards that repeat across nodes are cut otherwise than the masters.
    fn master_start(&self) -> Option<usize> {
        let is_inside = !self.flat.is_sharded() || self.keeps_own_shard();
        (is_inside && self.flat.options.kind == Kind::Float)
            .then(|| self.shard.start - self.flat.held.start)
    }

    fn master_in_weights(&self) -> Option<Tensor> {
        let start = self.master_start()?;
        Some(narrow(&self.flat.values, 0, &(start..start + self.shard.len())))
    }

    fn zero_shard(&self) -> Tensor {
        ferl_tensor::untouched_zeros(self.shard.len(), (Kind::Float, self.flat.options.device))
    }

    pub(crate) fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.flat.partitions()
    }

    pub(crate) fn storage(&self) -> Storage {
        let mut storage = self.flat.storage();
        if let Some(start) = self.master_start() {
            storage.add_view(start, &self.master);
        }
        storage
    }

    /// Each parameter's piece of a tensor like the shard.
    pub(crate) fn pieces<'a>(&'a self, shard: &'a Tensor) -> impl Iterator<Item = Piece<'a>> {
        self.flat.pieces(&self.shard, shard)
    }

    /// Each parameter's tensor, from every peer's tensor like the shard, which may be offloaded.
    pub(crate) fn gather(&self, shard: &Tensor) -> Vec<Tensor> {
        self.flat.views(&self.flat.process_groups.all_gather(self.peers(), shard).view(-1))
    }

    /// Brings the weights up to date after the masters have changed.
    pub fn refresh(&mut self) {
        let Flat { process_groups, options, values, held, .. } = &self.flat;
        // Parked masters are uploaded as they are, since the host would be slow to round them.
        let master = self.master.to_device(options.device);
        let own = || master.to_device_(options.device, options.kind, false, true);
        if self.keeps_own_shard() {
            if self.master_start().is_none() {
                values.shallow_clone().copy_(&master);
            }
        } else if self.flat.is_sharded() {
            let whole = process_groups.all_gather(self.peers(), &own()).view(-1);
            values.shallow_clone().copy_(&narrow(&whole, 0, held));
        } else {
            process_groups.all_gather_into(self.peers(), values, &own());
        }
    }

    pub(crate) fn free_weights(&mut self) {
        if self.master_start().is_some() {
            self.master.set_data(&self.master.copy());
        }
        self.flat.free();
    }

    pub(crate) fn rebuild_weights(&mut self) {
        self.flat.allocate();
        if let Some(mut view) = self.master_in_weights() {
            view.copy_(&self.master);
            self.master.set_data(&view);
        }
        self.refresh();
    }

    pub(crate) fn allocate_gradient(&mut self) {
        if !self.gradient.defined() {
            self.gradient = self.zero_shard();
        }
    }

    /// Where a backward pass adds each parameter's gradient, until [`Self::start_reduction`].
    pub(crate) fn open(&mut self) -> Vec<Tensor> {
        if self.is_alone() {
            return self.flat.views(&self.gradient);
        }
        self.finish_reduction();
        let options = (Kind::Float, self.flat.options.device);
        let whole = ferl_tensor::zeros([self.flat.len as i64], options);
        let views = self.flat.views(&whole);
        self.reduction = Reduction::Open(whole);
        views
    }

    pub(crate) fn start_reduction(&mut self) {
        if let Reduction::Open(whole) = std::mem::take(&mut self.reduction) {
            let (groups, received) = (&self.flat.process_groups, self.gradient.empty_like());
            let pending = groups.start_reduce_scatter(self.peers(), &received, &whole);
            self.reduction = Reduction::Started { pending, received, _sent: whole };
        }
    }

    /// In place of [`Self::start_reduction`], if no peer has added to the gradient.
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
