//! How the devices are divided between learners and samplers. Nothing here looks at a machine.

use ferl_cluster::{Node, Shape, Topology, WorkerKind};
use ferl_config::Device;

use super::sizes::Sizes;
use crate::Summary;

/// What the settings ask for on each side.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sides {
    /// For workers that both sample and learn. Their keys size the learners too.
    pub shared: Sizes,
    /// `None` unless samplers are to have devices of their own.
    pub separate: Option<Separate>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Separate {
    pub learners: Sizes,
    pub samplers: Sizes,
}

impl Sides {
    pub fn of(&self, kind: WorkerKind) -> &Sizes {
        match (kind, &self.separate) {
            (WorkerKind::Learner, Some(separate)) => &separate.learners,
            (WorkerKind::Sampler, Some(separate)) => &separate.samplers,
            _ => &self.shared,
        }
    }

    /// With nothing adapted. This machine has `gpus`, and a node of the job `node_gpus`.
    pub fn asked(&self, gpus: usize, node_gpus: usize) -> Topology {
        let Some(separate) = self.separate else { return self.shared.asked(gpus).into() };
        let (learners, samplers) = separate.asked(gpus);
        let learners = separate.leave_room(learners, samplers);
        // On CPUs the plan that holds anywhere is that for shared nodes.
        let fits = |it: Topology| match learners.on_gpus {
            true => it.most_per_node() <= node_gpus,
            false => it.shares_nodes,
        };
        Topology::separate(learners, samplers, fits)
    }

    /// On a cluster nothing is adapted. Its nodes with the most GPUs set the defaults.
    pub fn on_cluster(&self, nodes: &[Node]) -> Topology {
        let gpus = self.shared.gpus_on_each(nodes);
        let Some(separate) = self.separate else { return self.shared.asked(gpus).into() };
        let (learners, samplers) = separate.asked(gpus);
        let fits = |topology: Topology| topology.check(nodes).is_ok();
        let whole = Topology::separate(learners, samplers, fits);
        match fits(whole) {
            true => whole,
            false => Topology::separate(separate.leave_room(learners, samplers), samplers, fits),
        }
    }

    /// On this machine alone. Without Ray, only an `n_workers_per_node` insists on several workers.
    pub fn here(&self, gpus: usize, has_ray: bool) -> Topology {
        let shared = self.shared.here(gpus, has_ray);
        let separate = self.separate.filter(|separate| has_ray || separate.insists());
        separate.and_then(|separate| separate.here(gpus)).unwrap_or(shared.into())
    }

    /// Says what a `topology` on this machine, which has `gpus`, lacks of what Ray or more GPUs give.
    pub fn describe_here(&self, topology: Topology, gpus: usize, summary: &mut Summary) {
        const INSTALL: &str = "pip install 'ferl[ray]'";
        let with_ray = self.here(gpus, true);
        let most = with_ray.workers();
        if with_ray.learners.on_gpus && most > topology.workers() {
            summary.add("adapted", format!("with Ray, {most} GPUs would be used: {INSTALL}"));
        }
        if self.separate.is_some() && topology.samplers.is_none() {
            let reason = match with_ray.samplers {
                Some(_) => format!("Ray is not installed ({INSTALL})"),
                None => "this run has one GPU".into(),
            };
            let effect = "sampling pauses for each update, and goes on with its weights";
            summary.add(
                "adapted",
                format!("sampler and learner share a device, since {reason}: {effect}"),
            );
        }
    }
}

impl Summary {
    /// Adds both sides' lines, topic by topic. Each says whose it is, unless both have it.
    pub(super) fn add_sides(&mut self, learners: Self, samplers: Self) {
        let mut lines = Vec::new();
        for both @ (topic, line) in &learners.lines {
            let whose = if samplers.lines.contains(both) { "" } else { "learners: " };
            lines.push((*topic, format!("{whose}{line}")));
        }
        for (topic, line) in samplers.lines.iter().filter(|it| !learners.lines.contains(it)) {
            let place =
                lines.iter().rposition(|(it, _)| it == topic).map_or(lines.len(), |it| it + 1);
            lines.insert(place, (*topic, format!("samplers: {line}")));
        }
        self.lines.extend(lines);
    }
}

impl Separate {
    /// The learners and the samplers, on nodes that have `gpus` each. A key of either side that
    /// asks for GPUs puts both on them.
    fn asked(&self, gpus: usize) -> (Shape, Shape) {
        let on_gpus = [self.learners, self.samplers].iter().any(|it| it.asked(gpus).on_gpus);
        let samplers =
            Sizes { gpus_per_node: self.samplers.gpus_per_node.or(Some(1)), ..self.samplers };
        (self.learners.shape(gpus, on_gpus), samplers.shape(gpus, on_gpus))
    }

    /// Learners whose number is unset take all of a node's GPUs but those that the samplers need.
    fn leave_room(&self, learners: Shape, samplers: Shape) -> Shape {
        let is_unset = self.learners.gpus_per_node.or(self.learners.workers_per_node).is_none();
        match learners.workers_per_node.checked_sub(samplers.workers_per_node) {
            Some(rest @ 1..) if is_unset => Shape { workers_per_node: rest, ..learners },
            _ => learners,
        }
    }

    fn insists(&self) -> bool {
        self.samplers.workers_per_node.is_some() || self.learners.workers_per_node > Some(1)
    }

    /// `None` if there is only one GPU to use.
    fn here(&self, gpus: usize) -> Option<Topology> {
        let on_gpus = gpus > 0 && self.learners.device != Device::Cpu;
        let (learners, samplers) = match on_gpus {
            true if gpus == 1 || matches!(self.learners.device, Device::Cuda(_)) => return None,
            true => {
                let (learners, samplers) = self.asked(gpus);
                divide(gpus, self.leave_room(learners, samplers).workers(), samplers.workers())
            }
            false => {
                [self.learners, self.samplers].map(|it| it.workers_per_node.unwrap_or(1)).into()
            }
        };
        let shape = |workers_per_node| Shape { nodes: 1, workers_per_node, on_gpus };
        Some(Topology {
            learners: shape(learners),
            samplers: Some(shape(samplers)),
            shares_nodes: true,
        })
    }
}

/// Up to `gpus` workers, in about the proportion of `learners` to `samplers`, and one of each at least.
fn divide(gpus: usize, learners: usize, samplers: usize) -> (usize, usize) {
    let asked = learners.saturating_add(samplers);
    let all = asked.min(gpus);
    let share = (all as f64 * samplers as f64 / asked as f64).round() as usize;
    let samplers = share.clamp(1, all - 1);
    (all - samplers, samplers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus(nodes: usize, gpus_per_node: usize) -> Sizes {
        Sizes { nodes: Some(nodes), gpus_per_node: Some(gpus_per_node), ..Sizes::default() }
    }

    fn sides(learners: Sizes, samplers: Sizes) -> Sides {
        Sides { shared: learners, separate: Some(Separate { learners, samplers }) }
    }

    /// The learners, the samplers and the nodes.
    fn counts(topology: Topology) -> (usize, usize, usize) {
        (topology.learners.workers(), topology.samplers.map_or(0, Shape::workers), topology.nodes())
    }

    #[test]
    fn one_machine_divides_its_gpus_in_about_the_proportion_asked_for() {
        let here = |sides: Sides, gpus| counts(sides.here(gpus, true));
        let six_and_two = sides(gpus(1, 6), gpus(1, 2));
        assert_eq!(here(six_and_two, 16), (6, 2, 1));
        assert_eq!(here(six_and_two, 4), (3, 1, 1));
        assert_eq!(here(six_and_two, 2), (1, 1, 1));
        assert_eq!(here(six_and_two, 1), (1, 0, 1));
        assert_eq!(here(six_and_two, 0), (1, 1, 1));
        assert_eq!(here(sides(gpus(1, 8), gpus(3, 8)), 8), (2, 6, 1));
        assert_eq!(here(sides(gpus(1, 1), gpus(8, 8)), 4), (1, 3, 1));
        assert_eq!(here(sides(Sizes::default(), Sizes::default()), 8), (7, 1, 1));
        assert_eq!(here(sides(Sizes::default(), gpus(1, 3)), 8), (5, 3, 1));
        assert_eq!(here(sides(Sizes::default(), gpus(1, 8)), 8), (4, 4, 1));
        let one = Sizes { device: Device::Cuda(1), ..Sizes::default() };
        assert_eq!(here(sides(one, one), 8), (1, 0, 1));
    }

    #[test]
    fn without_ray_the_sides_share_unless_workers_are_asked_for() {
        let workers = |count| Sizes { workers_per_node: Some(count), ..Sizes::default() };
        let here = |learners, samplers, gpus| counts(sides(learners, samplers).here(gpus, false));
        assert_eq!(here(gpus(1, 6), gpus(1, 2), 8), (1, 0, 1));
        assert_eq!(here(workers(1), Sizes::default(), 0), (1, 0, 1));
        assert_eq!(here(workers(2), Sizes::default(), 0), (2, 1, 1));
        assert_eq!(here(Sizes::default(), workers(1), 0), (1, 1, 1));
    }

    #[test]
    fn on_a_cluster_unsized_learners_take_what_the_samplers_leave() {
        let on = |sides: Sides, nodes| {
            counts(sides.on_cluster(&vec![Node { cpus: 64, gpus: 8, ..Node::default() }; nodes]))
        };
        assert_eq!(on(sides(Sizes::default(), gpus(1, 2)), 1), (6, 2, 1));
        assert_eq!(on(sides(Sizes::default(), gpus(1, 2)), 2), (8, 2, 2));
        assert_eq!(on(sides(gpus(2, 4), gpus(2, 4)), 4), (8, 8, 2));
    }
}
