//! The size of a job, and how its workers are laid over a cluster's nodes.

use std::cmp::Reverse;
use std::iter::repeat_n;

use ferl_base::{Bytes, Error, Result, count};
use serde_json::{Value, json};

use super::process::Node;

/// The memory of a worker and its actor before they hold any model.
const EMPTY_WORKER_BYTES: u64 = 250_000_000;
/// The CPUs that a CPU worker reserves from Ray: so few that only memory limits their number.
const CPU_SHARE: f64 = 0.01;

/// How many workers of one side there are, and on what.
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
}

/// The part of a step that a worker does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkerKind {
    /// It samples and learns in turn.
    Both,
    Learner,
    Sampler,
}

impl WorkerKind {
    /// What messages call a worker of this side.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Both => "worker",
            Self::Learner => "learner",
            Self::Sampler => "sampler",
        }
    }
}

/// All the workers of a job. Their ranks fill node after node, first the learners' and then the
/// samplers'.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Topology {
    pub learners: Shape,
    /// `None` if the learners sample too.
    pub samplers: Option<Shape>,
    /// Whether the samplers are on the learners' nodes, as far as those go.
    pub shares_nodes: bool,
}

impl From<Shape> for Topology {
    fn from(learners: Shape) -> Self {
        Self { learners, samplers: None, shares_nodes: false }
    }
}

impl Topology {
    /// Lays both sides over nodes, where `fits` says which topologies those can hold. GPU workers
    /// share nodes if they can, which leaves others free and keeps weights off the network. CPU
    /// workers keep apart if they can, since they would have to divide the cores.
    pub fn separate(learners: Shape, samplers: Shape, fits: impl Fn(Self) -> bool) -> Self {
        let sharing = |shares_nodes| Self { learners, samplers: Some(samplers), shares_nodes };
        let choices = [learners.on_gpus, !learners.on_gpus].map(sharing);
        choices.into_iter().find(|&choice| fits(choice)).unwrap_or(choices[1])
    }

    /// In the order of their ranks.
    pub fn sides(self) -> Vec<(WorkerKind, Shape)> {
        match self.samplers {
            None => vec![(WorkerKind::Both, self.learners)],
            Some(samplers) => {
                vec![(WorkerKind::Learner, self.learners), (WorkerKind::Sampler, samplers)]
            }
        }
    }

    pub fn shape(self, kind: WorkerKind) -> Shape {
        self.samplers.filter(|_| kind == WorkerKind::Sampler).unwrap_or(self.learners)
    }

    pub fn workers(self) -> usize {
        self.learners.workers().saturating_add(self.samplers.map_or(0, Shape::workers))
    }

    pub fn nodes(self) -> usize {
        self.node_sizes().iter().fold(0, |sum, &(nodes, _)| sum.saturating_add(nodes))
    }

    /// The most workers on one node.
    pub fn most_per_node(self) -> usize {
        self.node_sizes().first().map_or(0, |&(_, workers)| workers)
    }

    /// How many nodes have how many workers each, the fullest first.
    fn node_sizes(self) -> Vec<(usize, usize)> {
        let (learners, samplers) =
            (self.learners, self.samplers.unwrap_or(Shape { nodes: 0, ..self.learners }));
        let shared = if self.shares_nodes { learners.nodes.min(samplers.nodes) } else { 0 };
        let mut sizes = vec![
            (shared, learners.workers_per_node.saturating_add(samplers.workers_per_node)),
            (learners.nodes - shared, learners.workers_per_node),
            (samplers.nodes - shared, samplers.workers_per_node),
        ];
        sizes.retain(|&(nodes, _)| nodes > 0);
        sizes.sort_by_key(|&(_, workers)| Reverse(workers));
        sizes
    }

    /// The index of each rank's node.
    pub(super) fn node_of_each_rank(self) -> Vec<usize> {
        let of_side = |(side, shape): (WorkerKind, Shape)| {
            let is_apart = side == WorkerKind::Sampler && !self.shares_nodes;
            let first = if is_apart { self.learners.nodes } else { 0 };
            (first..first + shape.nodes).flat_map(move |it| repeat_n(it, shape.workers_per_node))
        };
        self.sides().into_iter().flat_map(of_side).collect()
    }

    /// The resources of each node's bundle in Ray's placement group.
    pub(super) fn bundles(self) -> Vec<Value> {
        let mut workers = vec![0; self.nodes()];
        self.node_of_each_rank().into_iter().for_each(|node| workers[node] += 1);
        let bundle = |workers: u32| match self.learners.on_gpus {
            true => json!({"GPU": workers}),
            false => json!({"CPU": (CPU_SHARE * f64::from(workers)).min(1.0)}),
        };
        workers.into_iter().map(bundle).collect()
    }

    /// Whether these nodes could ever hold the job, however busy they are now.
    pub fn check(self, nodes: &[Node]) -> Result<()> {
        let (on_gpus, mut needed) = (self.learners.on_gpus, 0usize);
        let fits = self.node_sizes().into_iter().all(|(these, workers)| {
            // The fuller nodes have taken some of those that would suit.
            needed = needed.saturating_add(these);
            let suits = |node: &&Node| if on_gpus { node.gpus >= workers } else { node.cpus > 0 };
            nodes.iter().filter(suits).count() >= needed
        });
        if fits { self.check_memory(nodes) } else { Err(self.shortage(nodes)) }
    }

    fn shortage(self, nodes: &[Node]) -> Error {
        let mut nodes = nodes.to_vec();
        nodes.sort_by_key(|node| Reverse((node.gpus, node.cpus)));
        let kinds = nodes.chunk_by(|a, b| (a.gpus, a.cpus) == (b.gpus, b.cpus)).map(|alike| {
            let (gpus, cpus) = (count(alike[0].gpus, "GPU"), count(alike[0].cpus, "CPU"));
            format!("{} with {gpus} and {cpus}", count(alike.len(), "node"))
        });
        let needs = self.sides().into_iter().map(|(side, shape)| {
            let each =
                if shape.on_gpus { count(shape.workers_per_node, "GPU") } else { "a CPU".into() };
            let nodes = format!("{} with {each} each", count(shape.nodes, "node"));
            if side == WorkerKind::Both {
                nodes
            } else {
                format!("{nodes} for its {}s", side.noun())
            }
        });
        let remedy = match self.learners.on_gpus {
            true => "or trainer.n_gpus_per_node; on CPUs, set trainer.device=cpu",
            false => "and raise trainer.n_workers_per_node",
        };
        let samplers =
            self.samplers.map_or("", |_| "; the same keys of `rollout` size the samplers");
        Error::new(
            "cluster",
            format!(
                "this run needs {}, and the cluster has {}",
                Vec::from_iter(needs).join(" and "),
                Vec::from_iter(kinds).join(", "),
            ),
            format!(
                "add nodes with `ray start --address`, or lower trainer.nnodes {remedy}{samplers}"
            ),
        )
    }

    /// Refuses more workers than a node has memory for. The memory plan would come too late, since
    /// it needs the workers running.
    fn check_memory(self, nodes: &[Node]) -> Result<()> {
        let most = nodes.iter().map(|node| node.memory).max().unwrap_or(0);
        let least = (self.most_per_node() as u64).saturating_mul(EMPTY_WORKER_BYTES);
        if self.learners.on_gpus || least <= most {
            return Ok(());
        }
        let (workers, least, most) =
            (count(self.most_per_node(), "worker"), Bytes(least), Bytes(most));
        let cause =
            format!("{workers} would take {least} with no model, and the largest node has {most}");
        let key = match self.samplers {
            Some(it) if it.workers_per_node > self.learners.workers_per_node => "rollout",
            _ => "trainer",
        };
        Err(Error::new(format!("{key}.n_workers_per_node"), cause, "lower it"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(cpus: usize, gpus: usize) -> Node {
        Node { cpus, gpus, memory: 200_000_000_000, ..Node::default() }
    }

    fn shape(nodes: usize, workers_per_node: usize, on_gpus: bool) -> Shape {
        Shape { nodes, workers_per_node, on_gpus }
    }

    #[test]
    fn an_impossible_shape_says_what_is_needed_and_what_there_is() {
        let nodes = [node(0, 0), node(64, 8), node(32, 4), node(64, 8)];
        let check = |shape| Topology::from(shape).check(&nodes);
        for possible in [shape(2, 8, true), shape(3, 4, true), shape(3, 500, false)] {
            check(possible).unwrap();
        }
        check(shape(4, 1, false)).unwrap_err();
        check(shape(1, 5000, false)).unwrap_err();
        assert_eq!(
            check(shape(3, 8, true)).unwrap_err().problems()[0].cause,
            "this run needs 3 nodes with 8 GPUs each, and the cluster has 2 nodes with 8 GPUs and \
             64 CPUs, 1 node with 4 GPUs and 32 CPUs, 1 node with 0 GPUs and 0 CPUs"
        );
    }

    #[test]
    fn gpu_sides_share_nodes_if_they_can_and_cpu_sides_if_they_must() {
        let nodes = [node(64, 8), node(32, 4), node(64, 8)];
        let lay = |learners, samplers| {
            let topology = Topology::separate(learners, samplers, |it| it.check(&nodes).is_ok());
            topology.check(&nodes).map(|()| (topology.node_of_each_rank(), topology.bundles()))
        };
        let gpus = |counts: &[u32]| Vec::from_iter(counts.iter().map(|it| json!({"GPU": it})));
        let (ranks, bundles) = lay(shape(2, 2, true), shape(3, 1, true)).unwrap();
        assert_eq!((ranks, bundles), (vec![0, 0, 1, 1, 0, 1, 2], gpus(&[3, 3, 1])));
        assert_eq!(lay(shape(1, 6, true), shape(1, 2, true)).unwrap().1, gpus(&[8]));
        assert_eq!(lay(shape(2, 8, true), shape(1, 4, true)).unwrap().1, gpus(&[8, 8, 4]));
        assert_eq!(lay(shape(2, 1, false), shape(1, 2, false)).unwrap().0, [0, 1, 2, 2]);
        assert_eq!(lay(shape(3, 1, false), shape(1, 2, false)).unwrap().0, [0, 1, 2, 0, 0]);
        let refusal = lay(shape(2, 8, true), shape(1, 5, true)).unwrap_err();
        assert!(refusal.problems()[0].cause.starts_with(
            "this run needs 2 nodes with 8 GPUs each for its learners and 1 node with 5 GPUs each \
             for its samplers, and the cluster has"
        ));
    }
}
