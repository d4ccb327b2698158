//! One replica runs out of memory in the middle of an update.

use std::cell::Cell;

use ferl_base::Result;
use ferl_protocol::Group;
use ferl_worker::{Collectives, Parts, Peers, Pending};

use super::threads::Network;
use super::*;

/// Fails as an allocation would, just before one of its reductions.
struct OutOfMemory {
    network: Network,
    reductions_left: Cell<Option<usize>>,
}

impl Collectives for OutOfMemory {
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        self.network.all_reduce(group, values)
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        self.network.all_gather(group, all, own)
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        let left = self.reductions_left.get();
        self.reductions_left.set(left.and_then(|left| left.checked_sub(1)));
        if left == Some(0) {
            std::panic::resume_unwind(Box::new("CUDA out of memory"));
        }
        self.network.reduce_scatter(group, own, all)
    }

    fn all_to_all(&self, _: Group, _: Parts, _: Parts) -> Result<Pending> {
        unreachable!("neither tokens nor experts are divided")
    }

    fn transfer(&self, _: &Peers, _: &Tensor) -> Result<Pending> {
        unreachable!("there is no other side")
    }
}

#[test]
fn all_replicas_start_again_and_reach_the_same_update() {
    let model = write_model("qwen2");
    let mut load = actor(&model);
    load.limits.asked_sequences = Some(1);
    let learn = |mut worker: Box<dyn Worker>| {
        let updated = worker.update(update(&load, sequences(1))).unwrap();
        (updated.gradient_norm, state(worker.as_mut(), load.role).1)
    };
    let expected = learn(start(Mesh::SINGLE, &load));
    // A micro-batch has a reduction for each of the two blocks.
    for (failing_rank, reductions) in [(0, 0), (1, 1), (0, 2), (1, 3)] {
        let workers =
            threads::spawn_with(&spec(mesh(2, 1), Precision::Float32), move |rank, network| {
                let reductions_left = Cell::new((rank == failing_rank).then_some(reductions));
                Box::new(OutOfMemory { network, reductions_left })
            });
        let mut workers: Box<dyn Worker> = Box::new(workers);
        workers.load(Box::new(load.clone())).unwrap();
        let (norm, moments) = learn(workers);
        assert!((norm / expected.0 - 1.0).abs() < 1e-5);
        assert_close(&moments, &expected.1, 1e-5, &format!("after {reductions} reductions"));
    }
}
