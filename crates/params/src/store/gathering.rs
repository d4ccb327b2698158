//! Gathers sharded weights for the passes that use them, so that a backbone need not know of shards.
//!
//! A pass *reaches* a layer when it looks up one of its modules. The layer's weights are then whole,
//! those of the layer after it in the pass's direction are on their way, and all others are freed.
//! The first and the last bucket stay whole from a request's first pass to its last: a tied
//! embedding serves both ends, and the head runs once for each chunk of logits.
//!
//! All workers that hold shards must make the same passes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use super::Params;
use crate::flat::{Flat, Gather};

#[derive(Default)]
pub(super) struct Gathering {
    /// `None` between passes, and always if the weights are not sharded.
    direction: Cell<Option<Direction>>,
    /// The bucket of the layer that the pass reached last.
    reached: Cell<Option<usize>>,
    /// The buckets that are whole or on their way, with their gathers that are still under way.
    buckets: RefCell<BTreeMap<usize, Vec<Gather>>>,
}

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Backward,
}

impl Params {
    pub fn is_sharded(&self) -> bool {
        self.process_groups.rank.mesh.shards > 1
    }

    /// Whether a view of this bucket's weights would keep memory that a pass means to free.
    pub fn frees_in_pass(&self, bucket: usize) -> bool {
        self.is_sharded() && self.is_layer(bucket)
    }

    pub fn begin_forward(&self) {
        if !self.is_sharded() {
            return;
        }
        let ends = [0, self.head_bucket()];
        ends.into_iter().chain([1]).for_each(|bucket| self.start_gather(bucket));
        ends.into_iter().for_each(|bucket| self.finish_gather(bucket));
        self.turn(Some(Direction::Forward));
    }

    /// The last layer is still whole, from the forward pass.
    pub fn begin_backward(&self) {
        if self.is_sharded() {
            self.turn(Some(Direction::Backward));
            self.gather_layer(self.spec().layers());
        }
    }

    /// Ends a backward pass, or a forward pass that has none.
    pub fn free_layers(&self) {
        self.turn(None);
        self.free_where(|bucket| self.is_layer(bucket));
    }

    /// Ends the passes of a request, and leaves the worker with its shards alone.
    pub fn free_gathered(&self) {
        self.turn(None);
        self.free_where(|_| true);
    }

    fn turn(&self, direction: Option<Direction>) {
        self.gathering.direction.set(direction);
        self.gathering.reached.set(None);
    }

    /// Does nothing outside a pass, or for a bucket that is no layer's.
    pub(crate) fn gather_layer(&self, bucket: usize) {
        let Gathering { direction, reached, .. } = &self.gathering;
        let Some(direction) = direction.get() else { return };
        if !self.is_layer(bucket) || reached.replace(Some(bucket)) == Some(bucket) {
            return;
        }
        let next = match direction {
            Direction::Forward => bucket + 1,
            Direction::Backward => bucket - 1,
        };
        self.free_where(|other| self.is_layer(other) && other != bucket && other != next);
        self.start_gather(bucket);
        self.start_gather(next);
        self.finish_gather(bucket);
    }

    fn sharded_flats(&self, bucket: usize) -> impl Iterator<Item = &Flat> {
        self.flats(bucket).filter(|flat| flat.is_sharded())
    }

    fn start_gather(&self, bucket: usize) {
        let start = || self.flats(bucket).filter_map(Flat::start_gather).collect();
        self.gathering.buckets.borrow_mut().entry(bucket).or_insert_with(start);
    }

    fn finish_gather(&self, bucket: usize) {
        let gathers = self.gathering.buckets.borrow_mut().insert(bucket, Vec::new());
        for (flat, gather) in self.sharded_flats(bucket).zip(gathers.into_iter().flatten()) {
            flat.bind(&gather.finish());
        }
    }

    fn free_where(&self, is_freed: impl Fn(usize) -> bool) {
        self.gathering.buckets.borrow_mut().retain(|&bucket, gathers| {
            if is_freed(bucket) {
                gathers.drain(..).for_each(|gather| drop(gather.finish()));
                self.sharded_flats(bucket).for_each(Flat::unbind);
            }
            !is_freed(bucket)
        });
    }
}
