//! The layouts that a side's workers and models allow.

mod given;

use std::fmt;

use ferl_base::count;
use ferl_cluster::{Shape, WorkerKind};
use ferl_protocol::{Mesh, ModelSpec, Role};

pub(super) use self::given::{LayoutHints, SizeHint};
use super::{Models, Workload};

/// No model has more heads or experts to share out.
const MOST_SPLIT: usize = 1024;

/// The numbers of nodes over which a copy of the weights may be sharded, besides all of them. Once a
/// gather leaves a node, its bytes hardly depend on the number of shards.
const SHARDED_NODES: [usize; 3] = [1, 8, 64];

/// How one side's workers divide their work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layout {
    /// That in which the models are loaded, score and learn.
    pub mesh: Mesh,
    /// A plain mesh, unless these workers do not sample. It is then the same as `mesh`.
    pub sampling: Mesh,
}

impl From<Mesh> for Layout {
    fn from(mesh: Mesh) -> Self {
        Self { mesh, sampling: mesh }
    }
}

impl Layout {
    /// Whether any of the actor's weights are rearranged between the phases.
    pub fn moves_weights(self) -> bool {
        let Mesh { tensor, expert, shards, .. } = self.mesh;
        self.has_phases() && (tensor != self.sampling.tensor || expert > 1 || shards > 1)
    }

    /// Whether the sampler has a mesh of its own.
    pub fn has_phases(self) -> bool {
        self.mesh != self.sampling
    }

    /// Whether it has only replicas and a tensor split, which are the same in every phase.
    pub fn is_plain(self) -> bool {
        !self.has_phases() && self.mesh == Mesh::new(self.mesh.data, self.mesh.tensor)
    }
}

/// Shows a mesh as the summary does.
pub(super) struct Named(pub Mesh);

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Mesh { data, context, tensor, expert, shards } = self.0;
        write!(f, "{data} data-parallel")?;
        if context > 1 {
            write!(f, " x {context} context-parallel")?;
        }
        write!(f, " x {tensor} tensor-parallel")?;
        if expert > 1 {
            write!(f, ", experts over {expert}")?;
        }
        if shards > 1 {
            write!(f, ", weights sharded over {shards}")?;
        }
        Ok(())
    }
}

/// What limits the layouts of one side.
#[derive(Clone)]
pub(super) struct Allowed<'a> {
    pub shape: Shape,
    /// The models that the side holds. The actor is first.
    models: Vec<(Role, &'a ModelSpec)>,
    learns: bool,
    samples: bool,
}

impl<'a> Allowed<'a> {
    pub fn new(shape: Shape, kind: WorkerKind, models: &'a Models, workload: &Workload) -> Self {
        let loads = || models.held_by(kind).map(|planned| &planned.load);
        let samples = kind != WorkerKind::Learner && workload.sampling.is_some();
        Self {
            shape,
            models: loads().map(|load| (load.role, &load.folder.spec)).collect(),
            learns: !samples || (kind == WorkerKind::Both && loads().any(|load| load.trained)),
            samples,
        }
    }

    /// The meshes that a search tries for the models, the plain ones first. A learner's tensor split
    /// stays on a node, since each of its layers waits for two all-reduces.
    pub fn meshes(&self) -> Vec<Mesh> {
        let Shape { workers_per_node, .. } = self.shape;
        let mut meshes = self.plain_meshes(&self.models);
        if !self.learns {
            return meshes;
        }
        meshes.retain(|mesh| workers_per_node.is_multiple_of(mesh.tensor));
        for plain in meshes.clone() {
            let peers = plain.peers();
            for context in divisors(peers) {
                // Unequal shares of the experts would leave all waiting for the largest.
                for expert in divisors(peers).filter(|&size| self.divides_experts(size)) {
                    for shards in self.shard_counts(plain, expert) {
                        let mesh = Mesh { data: peers / context, context, expert, shards, ..plain };
                        meshes.extend((mesh != plain && self.check(mesh).is_ok()).then_some(mesh));
                    }
                }
            }
        }
        meshes
    }

    /// The sampler's meshes, if they may differ from the models'.
    pub fn sampling_meshes(&self) -> Option<Vec<Mesh>> {
        (self.learns && self.samples).then(|| self.plain_meshes(&self.models[..1]))
    }

    fn plain_meshes(&self, models: &[(Role, &ModelSpec)]) -> Vec<Mesh> {
        divisors(self.shape.workers()).flat_map(|tensor| self.plain(tensor, models)).collect()
    }

    fn plain(&self, tensor: usize, models: &[(Role, &ModelSpec)]) -> Result<Mesh, String> {
        let workers = self.shape.workers();
        if !workers.is_multiple_of(tensor) {
            return Err(format!("it must divide the {}", count(workers, "worker")));
        }
        let mesh = Mesh::new(workers / tensor, tensor);
        models.iter().try_for_each(|(_, spec)| spec.check_mesh(mesh)).map(|()| mesh)
    }

    fn check(&self, mesh: Mesh) -> Result<Mesh, String> {
        self.models.iter().try_for_each(|(_, spec)| spec.check_mesh(mesh)).map(|()| mesh)
    }

    fn has_experts(&self) -> bool {
        self.models.iter().any(|(_, spec)| spec.routers().next().is_some())
    }

    fn divides_experts(&self, size: usize) -> bool {
        let mut routers = self.models.iter().flat_map(|(_, spec)| spec.routers());
        size == 1 || (self.has_experts() && routers.all(|(_, it)| it.experts.is_multiple_of(size)))
    }

    /// No sharding, that over the workers that divide the experts, and that over whole nodes.
    fn shard_counts(&self, plain: Mesh, expert: usize) -> Vec<usize> {
        let (peers, on_node) = (plain.peers(), self.shape.workers_per_node / plain.tensor);
        let of_nodes = SHARDED_NODES.map(|nodes| nodes * on_node);
        let mut counts = [&[1, expert, peers], &of_nodes[..]].concat();
        counts.retain(|&it| it == 1 || (it.is_multiple_of(expert) && peers.is_multiple_of(it)));
        counts.sort_unstable();
        counts.dedup();
        counts
    }
}

/// In ascending order, up to [`MOST_SPLIT`].
fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number.min(MOST_SPLIT)).filter(move |&size| number.is_multiple_of(size))
}

#[cfg(test)]
mod tests;
