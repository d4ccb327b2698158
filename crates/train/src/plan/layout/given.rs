//! The layout that verl's keys ask for, and what becomes of each size that cannot be used.

use ferl_base::count;
use ferl_protocol::{Mesh, Role};

use super::{Allowed, Layout};

/// No cluster has more workers. It bounds the sizes that are tried below one that was given.
const MOST_WORKERS: usize = 1 << 16;

/// The size that one key gives.
#[derive(Debug, Clone)]
pub(crate) struct SizeHint {
    pub key: String,
    /// The model whose key it is.
    pub role: Role,
    pub size: usize,
}

/// The keys that were given for each size, the actor's first.
#[derive(Debug, Clone, Default)]
pub(crate) struct LayoutHints {
    pub tensor: Vec<SizeHint>,
    pub context: Vec<SizeHint>,
    pub expert: Vec<SizeHint>,
    pub shards: Vec<SizeHint>,
    pub pipeline: Vec<SizeHint>,
    /// The sampler's tensor split.
    pub sampling: Vec<SizeHint>,
}

impl LayoutHints {
    /// The nearest layout to that asked for, and a line for each size that was adapted.
    pub(in crate::plan) fn as_given(&self, allowed: &Allowed) -> (Layout, Vec<String>) {
        let mut fitter = Fitter { allowed, adapted: Vec::new() };
        let layout = if allowed.learns {
            let mesh = fitter.learning(self);
            let sampling = if allowed.samples { fitter.sampling(self, mesh) } else { mesh };
            Layout { mesh, sampling }
        } else {
            fitter.fit(&self.sampling, 1, |size| allowed.plain(size, &allowed.models)).into()
        };
        (layout, fitter.adapted)
    }

    /// A line for each size that differs from that in the `chosen` layout.
    pub(in crate::plan) fn overruled(&self, allowed: &Allowed, chosen: Layout) -> Vec<String> {
        let Layout { mesh, sampling } = chosen;
        let sizes = [
            (&self.tensor, mesh.tensor, allowed.learns),
            (&self.context, mesh.context, allowed.learns),
            (&self.expert, mesh.expert, allowed.learns),
            (&self.shards, mesh.shards, allowed.learns),
            (&self.sampling, sampling.tensor, allowed.samples),
        ];
        let mut lines = Vec::new();
        for (hints, chosen, _) in sizes.into_iter().filter(|&(.., is_read)| is_read) {
            let differing = allowed.held(hints).filter(|hint| hint.size != chosen);
            lines.extend(differing.map(|SizeHint { key, size, .. }| {
                format!(
                    "{key}={size}: the plan chose {chosen}; trainer.sizes_as_given=true keeps yours"
                )
            }));
        }
        lines.extend(self.pipelines(allowed, mesh));
        lines
    }

    fn pipelines(&self, allowed: &Allowed, mesh: Mesh) -> Vec<String> {
        let instead = match mesh.shards {
            1 => String::new(),
            shards => format!(", and shards the weights over {shards} workers"),
        };
        let hints = allowed.held(&self.pipeline).filter(|_| allowed.learns);
        hints.map(|it| format!("{}={}: ferl has no pipeline{instead}", it.key, it.size)).collect()
    }
}

impl Allowed<'_> {
    /// The hints of the models that this side holds.
    fn held<'h>(&self, hints: &'h [SizeHint]) -> impl Iterator<Item = &'h SizeHint> {
        hints.iter().filter(|hint| self.models.iter().any(|&(role, _)| role == hint.role))
    }

    /// The hint that counts for all models: the first that is not 1.
    fn leading<'h>(&self, hints: &'h [SizeHint]) -> Option<&'h SizeHint> {
        self.held(hints).min_by_key(|hint| hint.size == 1)
    }
}

/// Settles one size after another.
struct Fitter<'a> {
    allowed: &'a Allowed<'a>,
    adapted: Vec<String>,
}

impl Fitter<'_> {
    fn learning(&mut self, hints: &LayoutHints) -> Mesh {
        let allowed = self.allowed;
        let size_of = |hints| allowed.leading(hints).map_or(1, |hint| hint.size);
        let plain = |size| allowed.plain(size, &allowed.models);
        let mesh = if allowed.samples && allowed.leading(&hints.tensor).is_none() {
            // The sampler's split may span nodes, which would cost a learner too much.
            let on_node = |size| match allowed.shape.workers_per_node.is_multiple_of(size) {
                true => plain(size),
                false => Err(String::new()),
            };
            largest(size_of(&hints.sampling), on_node).1
        } else {
            self.fit(&hints.tensor, 1, plain)
        };

        let peers = mesh.peers();
        let among_peers = |size: usize, mesh: Mesh| match (peers.is_multiple_of(size), mesh.tensor)
        {
            (true, _) => allowed.check(mesh),
            (false, 1) => Err(format!("it must divide the {}", count(peers, "worker"))),
            (false, tensor) => Err(format!(
                "it must divide the {peers} that a tensor split of {tensor} leaves of the {} workers",
                peers * tensor
            )),
        };
        let mesh = self.fit(&hints.context, 1, |context| {
            among_peers(context, Mesh { data: peers / context, context, ..mesh })
        });
        let mesh =
            self.fit(&hints.expert, 1, |expert| match expert == 1 || allowed.has_experts() {
                true => among_peers(expert, Mesh { expert, ..mesh }),
                false => Err("the model has no experts".into()),
            });
        let sharded = |shards: usize| match shards == 1 || shards.is_multiple_of(mesh.expert) {
            true => among_peers(shards, Mesh { shards, ..mesh }),
            false => Err(format!(
                "it must be a multiple of the {} workers that divide the experts",
                mesh.expert
            )),
        };
        // The stages of a pipeline would each hold a part of the layers, and of their experts.
        let stages = size_of(&hints.pipeline);
        let mesh = match allowed.leading(&hints.shards) {
            None if stages > 1 => largest(stages * mesh.expert, sharded).1,
            _ => self.fit(&hints.shards, mesh.expert, sharded),
        };
        self.adapted.extend(hints.pipelines(allowed, mesh));
        mesh
    }

    fn sampling(&mut self, hints: &LayoutHints, learning: Mesh) -> Mesh {
        let allowed = self.allowed;
        match allowed.leading(&hints.sampling) {
            None => Mesh::new(learning.peers(), learning.tensor),
            Some(_) => {
                self.fit(&hints.sampling, 1, |size| allowed.plain(size, &allowed.models[..1]))
            }
        }
    }

    /// The mesh that `with` makes of the largest size up to that which `hints` ask for. One between
    /// 1 and `least` is raised first.
    fn fit(
        &mut self,
        hints: &[SizeHint],
        least: usize,
        with: impl Fn(usize) -> Result<Mesh, String>,
    ) -> Mesh {
        let leading = self.allowed.leading(hints);
        let asked = leading.map_or(1, |hint| hint.size);
        let (size, mesh) = largest(if asked > 1 { asked.max(least) } else { 1 }, &with);
        for hint in self.allowed.held(hints).filter(|hint| hint.size != size && hint.size > 1) {
            let reason = match with(asked) {
                Err(reason) if hint.size == asked => reason,
                _ => "all models share one layout".into(),
            };
            self.adapted.push(format!("{}={}: it is {size}, since {reason}", hint.key, hint.size));
        }
        mesh
    }
}

/// The largest size up to `asked` of which `with` makes a mesh, and that mesh.
fn largest(asked: usize, with: impl Fn(usize) -> Result<Mesh, String>) -> (usize, Mesh) {
    let mut sizes = (1..=asked.min(MOST_WORKERS)).rev();
    sizes.find_map(|size| Some((size, with(size).ok()?))).expect("a size of 1 is always allowed")
}
