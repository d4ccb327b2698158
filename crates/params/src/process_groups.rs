//! A worker's collectives. Within a group of one, each of them is free.

use std::rc::Rc;

use ferl_base::{Error, Result};
use ferl_protocol::{Axis, Group, Mesh, Rank};
use tch::{Device, Tensor};

/// Waits for a collective that was started. Its tensors must be left alone until then.
pub type Pending = Box<dyn FnOnce() -> Result<()>>;

/// Collectives among the workers of this worker's group, which all start the same ones in the same
/// order. Several may be under way at once.
///
/// Tensors are contiguous vectors of f32, f64 or bf16 on the worker's device, and do not overlap.
/// `all` is as long as the members' `own` end to end. No group of one worker is ever named.
pub trait Collectives {
    /// Replaces `values` by their sum over the group. Every member gets the same bits.
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending>;
    /// Fills `all` with every member's `own`, in the order of their ranks.
    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending>;
    /// Fills `own` with this member's part of the sum of every member's `all`, and may spoil `all`.
    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending>;
    /// Sends each member its part of `sent`, and fills each part of `received` from its member.
    fn all_to_all(&self, group: Group, received: Parts, sent: Parts) -> Result<Pending>;
    /// Sends `values` to another worker, or fills it from one. Only those two take part.
    fn transfer(&self, peers: &Peers, values: &Tensor) -> Result<Pending>;
}

/// A vector that has one part for each member of a group, end to end. A part may be empty.
#[derive(Clone, Copy)]
pub struct Parts<'a> {
    pub values: &'a Tensor,
    pub lens: &'a [usize],
}

/// The other end of a point-to-point transfer, by its world rank.
#[derive(Debug, Clone, Copy)]
pub enum Peers {
    Receiver(usize),
    Sender(usize),
}

/// A worker's place in the mesh, and its link to the other workers.
#[derive(Clone)]
pub struct ProcessGroups {
    pub rank: Rank,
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

impl ProcessGroups {
    pub fn new(rank: Rank, device: Device, collectives: Box<dyn Collectives>) -> Self {
        Self { rank, link: Some((collectives.into(), device)) }
    }

    /// For a worker that is alone, or for checking files.
    pub fn unconnected(rank: Rank) -> Self {
        Self { rank, link: None }
    }

    /// The same worker's groups in another mesh of the same workers.
    pub fn in_mesh(&self, mesh: Mesh) -> Self {
        Self { rank: Rank { mesh, ..self.rank }, link: self.link.clone() }
    }

    pub fn size(&self, axis: Axis) -> usize {
        self.rank.mesh.size(axis)
    }

    pub fn is_first(&self, axis: Axis) -> bool {
        self.rank.index(axis) == 0
    }

    fn group(&self, axis: Axis) -> Group {
        self.rank.mesh.group(axis)
    }

    fn link(&self) -> &(Rc<dyn Collectives>, Device) {
        self.link.as_ref().expect("a worker with peers is connected to them")
    }

    /// Replaces the contiguous `values` by their sum over the group.
    pub fn all_reduce(&self, axis: Axis, values: &Tensor) {
        if self.size(axis) > 1 && values.numel() > 0 {
            wait(or_unwind(self.link().0.all_reduce(self.group(axis), &values.view(-1))));
        }
    }

    pub(crate) fn transfer(&self, peers: &Peers, values: &Tensor) {
        wait(or_unwind(self.link().0.transfer(peers, values)));
    }

    pub(crate) fn start_reduce_scatter(&self, axis: Axis, own: &Tensor, all: &Tensor) -> Pending {
        or_unwind(self.link().0.reduce_scatter(self.group(axis), own, all))
    }

    /// Sends each member `sent` of the `rows` [N, ...], in order. Returns the rows that come back,
    /// `received` from each member.
    pub fn all_to_all(
        &self,
        axis: Axis,
        rows: &Tensor,
        sent: &[usize],
        received: &[usize],
    ) -> Tensor {
        if self.size(axis) == 1 {
            return rows.shallow_clone();
        }
        let mut shape = rows.size();
        let width = shape[1..].iter().product::<i64>() as usize;
        shape[0] = received.iter().sum::<usize>() as i64;
        let result = ferl_tensor::empty(shape, (rows.kind(), rows.device()));
        let lens = |counts: &[usize]| Vec::from_iter(counts.iter().map(|count| count * width));
        let sent = Parts { values: &rows.contiguous().flatten(0, -1), lens: &lens(sent) };
        let received = Parts { values: &result.flatten(0, -1), lens: &lens(received) };
        wait(or_unwind(self.link().0.all_to_all(self.group(axis), received, sent)));
        result
    }

    pub(crate) fn start_all_gather(&self, axis: Axis, all: &Tensor, own: &Tensor) -> Pending {
        or_unwind(self.link().0.all_gather(self.group(axis), &all.view(-1), &own.view(-1)))
    }

    pub(crate) fn all_gather_into(&self, axis: Axis, all: &Tensor, own: &Tensor) {
        wait(self.start_all_gather(axis, all, own));
    }

    /// Every member's `own`, along a new first dimension. It may be parked on the host.
    pub(crate) fn all_gather(&self, axis: Axis, own: &Tensor) -> Tensor {
        if self.size(axis) == 1 {
            return own.unsqueeze(0);
        }
        let own = own.to_device(self.link().1);
        let shape = [vec![self.size(axis) as i64], own.size()].concat();
        let all = ferl_tensor::empty(shape, (own.kind(), own.device()));
        self.all_gather_into(axis, &all, &own.contiguous());
        all
    }

    /// Gathers a tensor whose dimension `dim`, of `len`, tensor parallelism [splits](Rank::share).
    pub fn join(&self, own: &Tensor, dim: usize, len: usize) -> Tensor {
        let mut missing = own.size();
        missing[dim] = len.div_ceil(self.size(Axis::Tensor)) as i64 - missing[dim];
        let padded = match missing[dim] {
            0 => own.shallow_clone(),
            _ => Tensor::cat(
                &[own, &ferl_tensor::zeros(missing, (own.kind(), own.device()))],
                dim as i64,
            ),
        };
        let dim = dim as i64;
        let all = self.all_gather(Axis::Tensor, &padded).movedim([0], [dim]);
        all.flatten(dim, dim + 1).narrow(dim, 0, len as i64)
    }

    /// An all-gather of numbers on the host. Every member gives the same count.
    pub fn all_gather_scalars(&self, axis: Axis, own: &[f64]) -> Vec<f64> {
        if self.size(axis) == 1 {
            return own.to_vec();
        }
        let all = self.all_gather(axis, &ferl_tensor::vector(own, self.link().1));
        Vec::try_from(all.view(-1)).expect("f64 values")
    }

    /// The group's sum, with the same bits on every member, since each adds in the order of the ranks.
    pub fn all_reduce_scalar(&self, axis: Axis, own: f64) -> f64 {
        self.all_gather_scalars(axis, &[own]).iter().sum()
    }
}
