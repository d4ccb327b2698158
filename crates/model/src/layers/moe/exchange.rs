//! Takes tokens to the workers that hold their experts, and the results back. None is dropped, so
//! the number of rows that a worker receives depends on the routes.

use ferl_kernels::Dispatch;
use ferl_params::ProcessGroups;
use ferl_protocol::Axis;
use tch::{Kind, Tensor};

/// How the k slots of each of this worker's T tokens become rows for their experts, and how this
/// worker's experts get their R rows. With all experts here, R is T k and nothing is sent.
///
/// Every worker of the expert-parallel group calls the same methods in the same order.
pub struct Exchange {
    /// This worker's tokens by expert, and so also by the worker that they go to.
    departures: Dispatch,
    remote: Option<Remote>,
}

struct Remote {
    /// The number of rows for each member of the group, and from each.
    sent: Vec<usize>,
    received: Vec<usize>,
    /// Sorts the received rows by local expert. Each is a token with one slot.
    arrivals: Dispatch,
}

impl Exchange {
    /// `ids` [T, k] are each token's experts. If those are divided, this waits for the device once,
    /// and the grouped products then need not.
    pub fn new(groups: &ProcessGroups, ids: &Tensor, experts: usize) -> Self {
        let departures = Dispatch::new(ids, experts);
        let is_divided = groups.size(Axis::Expert) > 1;
        Self { remote: is_divided.then(|| Remote::new(groups, &departures, experts)), departures }
    }

    pub(super) fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// That of the R rows, for this worker's experts.
    pub fn dispatch(&self) -> &Dispatch {
        self.remote.as_ref().map_or(&self.departures, |remote| &remote.arrivals)
    }

    /// The rows [R, width] for this worker's experts, from every worker's `x` [T, width].
    pub fn permute(&self, groups: &ProcessGroups, x: &Tensor) -> Tensor {
        let rows = self.departures.permute(x);
        let Some(remote) = &self.remote else { return rows };
        remote.arrivals.permute(&remote.send(groups, rows))
    }

    /// Each token's sum [T, width] of its `rows` on all workers, times any f32 `weights` [T, k].
    /// Without weights it is the gradient of [`Self::permute`].
    pub fn combine(
        &self,
        groups: &ProcessGroups,
        rows: Tensor,
        weights: Option<&Tensor>,
    ) -> Tensor {
        let Some(remote) = &self.remote else { return self.departures.combine(&rows, weights) };
        let as_received = remote.arrivals.combine(&rows, None);
        drop(rows);
        self.departures.combine(&remote.send_back(groups, as_received), weights)
    }

    /// The gradients of the `rows` and of the `weights` of [`Self::combine`].
    pub fn combine_backward(
        &self,
        groups: &ProcessGroups,
        d_y: &Tensor,
        rows: &Tensor,
        weights: &Tensor,
    ) -> (Tensor, Tensor) {
        let mut d_rows = self.permute(groups, d_y);
        let d_weights = self.send_weights_backward(groups, self.dispatch().dots(&d_rows, rows));
        self.dispatch().weigh(&mut d_rows, &self.send_weights(groups, weights));
        (d_rows, d_weights)
    }

    /// The weight of each slot of [`Self::dispatch`], from every worker's `weights` [T, k].
    pub(super) fn send_weights(&self, groups: &ProcessGroups, weights: &Tensor) -> Tensor {
        let Some(remote) = &self.remote else { return weights.shallow_clone() };
        remote.send(groups, self.departures.by_row(weights)).unsqueeze(1)
    }

    /// The gradient [T, k] of [`Self::send_weights`].
    pub(super) fn send_weights_backward(
        &self,
        groups: &ProcessGroups,
        d_weights: Tensor,
    ) -> Tensor {
        let Some(remote) = &self.remote else { return d_weights };
        self.departures.by_slot(&remote.send_back(groups, d_weights))
    }
}

impl Remote {
    /// Tells each member how many rows each of its experts will get from here.
    fn new(groups: &ProcessGroups, departures: &Dispatch, experts: usize) -> Self {
        let held = groups.rank.members(Axis::Expert).map(|member| member.experts(experts));
        let lens = Vec::from_iter(held.clone().map(|experts| experts.len()));
        let local = groups.rank.experts(experts).len();
        // [E] and [members * local experts]. The collectives take floats.
        let outgoing = departures.counts().to_kind(Kind::Double);
        let incoming = groups.all_to_all(Axis::Expert, &outgoing, &lens, &vec![local; lens.len()]);
        let counts = Vec::<f64>::try_from(Tensor::cat(&[&outgoing, &incoming], 0)).expect("f64");
        let counts = Vec::from_iter(counts.into_iter().map(|count| count as usize));
        let by_sender = &counts[experts..];
        Self {
            sent: held.map(|experts| counts[experts].iter().sum()).collect(),
            received: by_sender.chunks(local).map(|counts| counts.iter().sum()).collect(),
            arrivals: Dispatch::of_runs(&incoming.to_kind(Kind::Int64), by_sender, local),
        }
    }

    /// Takes the `rows`, so that no more than two copies of them exist at a time.
    fn send(&self, groups: &ProcessGroups, rows: Tensor) -> Tensor {
        groups.all_to_all(Axis::Expert, &rows, &self.sent, &self.received)
    }

    fn send_back(&self, groups: &ProcessGroups, rows: Tensor) -> Tensor {
        groups.all_to_all(Axis::Expert, &rows, &self.received, &self.sent)
    }
}
