//! The size of a job, and whether a cluster's nodes can hold it.

use std::cmp::Reverse;

use ferl_base::{Bytes, Error, Result, count};
use serde_json::{Value, json};

use super::process::Node;

/// The memory of a worker and its actor before they hold any model.
const EMPTY_WORKER_BYTES: u64 = 250_000_000;
/// The CPUs that a CPU worker reserves from Ray: so few that only memory limits their number.
const CPU_SHARE: f64 = 0.01;

/// How many workers there are, and on what.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub nodes: usize,
    pub workers_per_node: usize,
    pub on_gpus: bool,
}

impl Shape {
    pub fn workers(self) -> usize {
        self.nodes.saturating_mul(self.workers_per_node)
    }

    /// Whether these nodes could ever hold the job, however busy they are now.
    pub fn check(self, nodes: &[Node]) -> Result<()> {
        let Self { workers_per_node, on_gpus, .. } = self;
        let suits =
            |node: &&Node| if on_gpus { node.gpus >= workers_per_node } else { node.cpus > 0 };
        if nodes.iter().filter(suits).count() >= self.nodes {
            return self.check_memory(nodes);
        }
        let mut nodes = nodes.to_vec();
        nodes.sort_by_key(|node| Reverse((node.gpus, node.cpus)));
        let kinds = nodes.chunk_by(|a, b| (a.gpus, a.cpus) == (b.gpus, b.cpus)).map(|alike| {
            let (gpus, cpus) = (count(alike[0].gpus, "GPU"), count(alike[0].cpus, "CPU"));
            format!("{} with {gpus} and {cpus}", count(alike.len(), "node"))
        });
        let (each, remedy) = match on_gpus {
            true => (
                count(workers_per_node, "GPU"),
                "or trainer.n_gpus_per_node; on CPUs, set trainer.device=cpu",
            ),
            false => ("a CPU".into(), "and raise trainer.n_workers_per_node"),
        };
        Err(Error::new(
            "cluster",
            format!(
                "this run needs {} with {each} each, and the cluster has {}",
                count(self.nodes, "node"),
                Vec::from_iter(kinds).join(", "),
            ),
            format!("add nodes with `ray start --address`, or lower trainer.nnodes {remedy}"),
        ))
    }

    /// Refuses more workers than a node has memory for. The memory plan would come too late, since
    /// it needs the workers running.
    fn check_memory(self, nodes: &[Node]) -> Result<()> {
        let most = nodes.iter().map(|node| node.memory).max().unwrap_or(0);
        let least = self.workers_per_node as u64 * EMPTY_WORKER_BYTES;
        if self.on_gpus || least <= most {
            return Ok(());
        }
        let (workers, least, most) =
            (count(self.workers_per_node, "worker"), Bytes(least), Bytes(most));
        let cause =
            format!("{workers} would take {least} with no model, and the largest node has {most}");
        Err(Error::new("trainer.n_workers_per_node", cause, "lower it"))
    }

    /// The resources of one node's bundle in Ray's placement group.
    pub(super) fn bundle(self) -> Value {
        match self.on_gpus {
            true => json!({"GPU": self.workers_per_node}),
            false => json!({"CPU": (CPU_SHARE * self.workers_per_node as f64).min(1.0)}),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_shape_says_what_is_needed_and_what_there_is() {
        let node = |cpus, gpus| Node { cpus, gpus, memory: 200_000_000_000, ..Node::default() };
        let nodes = [node(0, 0), node(64, 8), node(32, 4), node(64, 8)];
        let shape = |nodes, workers_per_node, on_gpus| Shape { nodes, workers_per_node, on_gpus };
        for possible in [shape(2, 8, true), shape(3, 4, true), shape(3, 500, false)] {
            possible.check(&nodes).unwrap();
        }
        shape(4, 1, false).check(&nodes).unwrap_err();
        shape(1, 5000, false).check(&nodes).unwrap_err();
        assert_eq!(
            shape(3, 8, true).check(&nodes).unwrap_err().problems()[0].cause,
            "this run needs 3 nodes with 8 GPUs each, and the cluster has 2 nodes with 8 GPUs and \
             64 CPUs, 1 node with 4 GPUs and 32 CPUs, 1 node with 0 GPUs and 0 CPUs"
        );
    }
}
