//! How many workers a run gets. Nothing here looks at a machine.

use ferl_base::count;
use ferl_cluster::{Node, Shape, WorkerKind};
use ferl_config::Device;

use crate::Summary;

/// What the settings ask for, for one side or for workers that are both.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Sizes {
    pub device: Device,
    pub nodes: Option<usize>,
    pub gpus_per_node: Option<usize>,
    pub workers_per_node: Option<usize>,
}

impl Sizes {
    /// With nothing adapted, on nodes that have `gpus` each.
    pub fn asked(&self, gpus: usize) -> Shape {
        let on_gpus = match self.device {
            Device::Cpu => false,
            Device::AnyCuda | Device::Cuda(_) => true,
            Device::Auto => gpus > 0 || self.gpus_per_node.is_some(),
        };
        self.shape(gpus, on_gpus)
    }

    /// As [`Self::asked`], where the kind of device is settled.
    pub fn shape(&self, gpus: usize, on_gpus: bool) -> Shape {
        let usual = match self.device {
            Device::Cuda(_) => 1,
            _ if on_gpus => self.gpus_per_node.unwrap_or(gpus.max(1)),
            _ => 1,
        };
        let workers_per_node = self.workers_per_node.unwrap_or(usual);
        Shape { nodes: self.nodes.unwrap_or(1), workers_per_node, on_gpus }
    }

    /// The GPUs that each of the job's nodes has, if it gets the `nodes` with the most.
    pub fn gpus_on_each(&self, nodes: &[Node]) -> usize {
        let mut gpus = Vec::from_iter(nodes.iter().map(|node| node.gpus).filter(|&gpus| gpus > 0));
        gpus.sort_unstable_by(|a, b| b.cmp(a));
        gpus.truncate(self.nodes.unwrap_or(1));
        gpus.last().copied().unwrap_or(0)
    }

    /// On this machine alone. Without Ray, only `trainer.n_workers_per_node` insists on several.
    pub fn here(&self, gpus: usize, has_ray: bool) -> Shape {
        let on_gpus = gpus > 0 && self.device != Device::Cpu;
        let workers_per_node = match (on_gpus, self.workers_per_node) {
            (false, asked) => asked.unwrap_or(1),
            (true, _) if matches!(self.device, Device::Cuda(_)) => 1,
            (true, None) if !has_ray => 1,
            (true, _) => self.asked(gpus).workers_per_node.min(gpus),
        };
        Shape { nodes: 1, workers_per_node, on_gpus }
    }

    pub fn describe_adapted(&self, shape: Shape, kind: WorkerKind, summary: &mut Summary) {
        let section = if kind == WorkerKind::Sampler { "rollout" } else { "trainer" };
        let mut adapt = |key: &str, asked: Option<usize>, given: usize, reason: String| {
            if let Some(asked) = asked.filter(|&asked| asked > given) {
                summary.add("adapted", format!("{section}.{key}={asked}: {reason}"));
            }
        };
        let alone = "this run uses one machine; RAY_ADDRESS or `ray job submit` joins a cluster";
        adapt("nnodes", self.nodes, shape.nodes, alone.into());
        let gpus = if shape.on_gpus { shape.workers_per_node } else { 0 };
        let uses = match (gpus, kind) {
            (0, _) => "this run uses no GPU".into(),
            (_, WorkerKind::Both) => format!("this run uses {}", count(gpus, "GPU")),
            _ => format!("they get {} of this machine", count(gpus, "GPU")),
        };
        adapt("n_gpus_per_node", self.gpus_per_node, gpus, uses.clone());
        let each = format!("{uses}, with one worker on each");
        adapt("n_workers_per_node", self.workers_per_node, shape.workers_per_node, each);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(shape: Shape) -> (usize, usize, bool) {
        (shape.nodes, shape.workers_per_node, shape.on_gpus)
    }

    #[test]
    fn a_command_for_a_cluster_adapts_to_one_machine() {
        let verls = Sizes { nodes: Some(2), gpus_per_node: Some(8), ..Sizes::default() };
        assert_eq!(parts(verls.asked(0)), (2, 8, true));
        assert_eq!(parts(verls.here(0, true)), (1, 1, false));
        assert_eq!(parts(verls.here(4, true)), (1, 4, true));
        assert_eq!(parts(Sizes { device: Device::AnyCuda, ..verls }.here(4, true)), (1, 4, true));
        assert_eq!(parts(verls.here(4, false)), (1, 1, true));
        assert_eq!(parts(Sizes { device: Device::Cpu, ..verls }.here(4, true)), (1, 1, false));
        assert_eq!(parts(Sizes { device: Device::Cuda(0), ..verls }.here(4, true)), (1, 1, true));
    }

    #[test]
    fn only_gpus_limit_the_workers_that_are_asked_for() {
        let many = Sizes { workers_per_node: Some(64), ..Sizes::default() };
        assert_eq!(parts(many.here(0, false)), (1, 64, false));
        assert_eq!(parts(many.here(2, true)), (1, 2, true));
    }

    #[test]
    fn the_default_is_what_the_nodes_have() {
        let node = |gpus| Node { gpus, ..Node::default() };
        let sizes = |nodes| Sizes { nodes: Some(nodes), ..Sizes::default() };
        assert_eq!(parts(Sizes::default().here(8, true)), (1, 8, true));
        let on = |nodes: &[Node]| parts(sizes(2).asked(sizes(2).gpus_on_each(nodes)));
        assert_eq!(on(&[0, 4, 8, 2].map(node)), (2, 4, true));
        assert_eq!(on(&[0, 0].map(node)), (2, 1, false));
    }
}
