//! A worker's exchanges with the others. Within a group of one, each of them is free.

use std::ops::Range;
use std::rc::Rc;

use ferl_base::{Error, Result};
use tch::{Device, Tensor};

use crate::layout::{Collectives, Group, Pending, Place};

#[derive(Clone)]
pub struct Peers {
    pub place: Place,
    link: Option<(Rc<dyn Collectives>, Device)>,
}

/// What a failed collective unwinds with. Like libtorch's errors, it ends the whole request.
pub struct CollectiveFailed(pub Error);

fn or_unwind<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(CollectiveFailed(error))))
}

/// Waits for a collective.
pub(crate) fn wait(pending: Pending) {
    or_unwind(pending());
}

impl Peers {
    pub fn new(place: Place, device: Device, collectives: Box<dyn Collectives>) -> Self {
        Self { place, link: Some((collectives.into(), device)) }
    }

    /// For a worker that is alone, or for working out sizes.
    pub fn unconnected(place: Place) -> Self {
        Self { place, link: None }
    }

    pub fn size(&self, group: Group) -> usize {
        self.place.layout.size(group)
    }

    pub fn is_first(&self, group: Group) -> bool {
        self.place.index(group) == 0
    }

    /// This worker's part of `len` things that its replica shares out.
    pub fn share(&self, len: usize) -> Range<usize> {
        self.place.share(len)
    }

    fn link(&self) -> &(Rc<dyn Collectives>, Device) {
        self.link.as_ref().expect("a worker with peers is connected to them")
    }

    /// Replaces the contiguous `values` by their sum over the group.
    pub(crate) fn sum(&self, group: Group, values: &Tensor) {
        if self.size(group) > 1 && values.numel() > 0 {
            wait(or_unwind(self.link().0.all_reduce(group, &values.view(-1))));
        }
    }

    pub(crate) fn start_reduce_scatter(&self, own: &Tensor, all: &Tensor) -> Pending {
        or_unwind(self.link().0.reduce_scatter(Group::Data, own, all))
    }

    pub(crate) fn gather_into(&self, group: Group, all: &Tensor, own: &Tensor) {
        wait(or_unwind(self.link().0.all_gather(group, &all.view(-1), &own.view(-1))));
    }

    /// Every member's `own`, along a new first dimension. It may be parked on the host.
    pub(crate) fn gather(&self, group: Group, own: &Tensor) -> Tensor {
        if self.size(group) == 1 {
            return own.unsqueeze(0);
        }
        let own = own.to_device(self.link().1);
        let shape = [vec![self.size(group) as i64], own.size()].concat();
        let all = ferl_tensor::empty(shape, (own.kind(), own.device()));
        self.gather_into(group, &all, &own.contiguous());
        all
    }

    /// Puts together a tensor whose dimension `dim`, of `len`, the replica has [shared](Self::share).
    pub fn join(&self, own: &Tensor, dim: usize, len: usize) -> Tensor {
        let mut missing = own.size();
        missing[dim] = len.div_ceil(self.size(Group::Tensor)) as i64 - missing[dim];
        let padded = match missing[dim] {
            0 => own.shallow_clone(),
            _ => Tensor::cat(
                &[own, &ferl_tensor::zeros(missing, (own.kind(), own.device()))],
                dim as i64,
            ),
        };
        let dim = dim as i64;
        let all = self.gather(Group::Tensor, &padded).movedim([0], [dim]);
        all.flatten(dim, dim + 1).narrow(dim, 0, len as i64)
    }

    /// Every member's numbers end to end. All have as many.
    pub fn exchange(&self, group: Group, own: &[f64]) -> Vec<f64> {
        if self.size(group) == 1 {
            return own.to_vec();
        }
        let all = self.gather(group, &ferl_tensor::vector(own, self.link().1));
        Vec::try_from(all.view(-1)).expect("f64 values")
    }

    /// The same bits on every member, since each adds in the order of the ranks.
    pub fn total(&self, group: Group, own: f64) -> f64 {
        self.exchange(group, &[own]).iter().sum()
    }
}
