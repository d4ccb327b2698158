//! Moves a model's trainable weights from the learners to samplers on devices of their own.

use ferl_protocol::{BucketLimit, Side};
use tch::Kind;

use crate::exchange::{Exchange, Route};
use crate::param::{Param, TensorOptions};
use crate::store::Params;

/// One worker's part in a transfer. Running it allocates only what sharded learners gather.
pub struct Transfer {
    exchange: Exchange,
    is_sender: bool,
}

impl Transfer {
    /// `kind` is the dtype of `limit.precision`.
    pub fn new(params: &Params, side: Side, limit: BucketLimit, kind: Kind) -> Self {
        let (groups, rank) = (&params.process_groups, params.process_groups.rank);
        let (from, to, world_rank) = match side {
            Side::Learners { samplers } => (rank.mesh, samplers, rank.global),
            Side::Samplers { learners } => (learners, rank.mesh, learners.workers() + rank.global),
            Side::Both | Side::Alternating { .. } => unreachable!("there is no other side"),
        };
        let buckets = (0..params.modules.len())
            .map(|index| params.params_of(index).filter(|it| params.is_trainable(it)).collect());
        let route = Route { from, to, is_separate: true };
        let options = TensorOptions { kind, device: params.options().1 };
        Self {
            exchange: Exchange::new(route, (groups, world_rank), buckets, limit.bytes, options),
            is_sender: world_rank < from.workers(),
        }
    }

    /// Every worker of both sides must call this. A sampler's weights keep their addresses.
    pub fn run(self, params: &Params) {
        for index in 0..params.modules.len() {
            let locals = params.whole_where(index, |param| params.is_trainable(param));
            match self.is_sender {
                true => self.exchange.run(&locals, &[]),
                false => self.exchange.run(&[], &locals),
            }
        }
    }
}

impl Params {
    /// Whether the learners train it, even if this copy of the model is frozen.
    fn is_trainable(&self, param: &Param) -> bool {
        param.spec().is_trainable(self.frozen())
    }

    /// Whether a transfer changes the vision tower, be it only an adapter.
    pub fn has_trainable_tower(&self) -> bool {
        let mut params = self.spec().tower_buckets().flat_map(|index| self.params_of(index));
        params.any(|param| self.is_trainable(param))
    }
}
