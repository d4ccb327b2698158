//! A model's parameters by shape, and the vectors in which a worker keeps them.

use ferl_params::{ALIGNMENT, Holders};
use ferl_protocol::{Frozen, Load, Mesh, ParamKind, ParamSpec, Rank, RoutingSpec};

/// The distinct buckets of a model. It takes long to list them and little time to size them, so a
/// search over meshes lists them once.
pub struct Inventory<'a> {
    pub(super) load: &'a Load,
    /// Each with the number of buckets that are like it.
    pub(super) buckets: Vec<(Shapes, u64)>,
}

/// A bucket's parameters, without their names.
#[derive(PartialEq)]
pub(super) struct Shapes {
    pub place: Place,
    pub params: Vec<ParamSpec>,
    pub routing: Option<RoutingSpec>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// The embedding's bucket, or the head's.
    End,
    /// A backward pass begins with the last layer, which is then still gathered.
    Layer {
        is_last: bool,
    },
    Tower,
}

/// The first worker's tensors of one distinct bucket. No other worker's are larger.
pub(super) struct LocalBucket {
    pub place: Place,
    pub count: u64,
    pub vectors: Vec<Vector>,
}

/// Those of a bucket's parameters that the store treats alike.
pub(super) struct Vector {
    pub class: Class,
    /// The values of its local tensors, once any shards are gathered.
    pub values: u64,
    /// The same with the gaps that align each tensor.
    aligned: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Class {
    pub holders: Holders,
    pub is_trained: bool,
    /// Whether the memory is this model's, and not that of one whose base it shares.
    pub is_own: bool,
}

impl<'a> Inventory<'a> {
    pub fn new(load: &'a Load) -> Self {
        let (spec, lora) = (&load.folder.spec, load.lora.as_ref());
        let modules = spec.modules_with_head(load.output);
        let shapes = modules.iter().enumerate().map(|(index, modules)| {
            let place = match index {
                _ if index >= spec.buckets.len() => Place::Tower,
                _ if index == 0 || index > spec.layers() => Place::End,
                _ => Place::Layer { is_last: index == spec.layers() },
            };
            let mut params = Vec::from_iter(modules.iter().flat_map(|module| module.params(lora)));
            params.iter_mut().flat_map(|it| &mut it.parts).for_each(|part| part.forms.clear());
            Shapes { place, params, routing: spec.buckets.get(index).and_then(|it| it.routing) }
        });
        Self { load, buckets: distinct(shapes) }
    }

    /// Whether an update changes `param`, wherever the model is trained.
    pub(super) fn is_trainable(&self, param: &ParamSpec) -> bool {
        let Load { lora, freeze_routers, freeze_tower, .. } = self.load;
        let base = lora.is_some();
        param.is_trainable(Frozen { base, routers: *freeze_routers, tower: *freeze_tower })
    }

    pub(super) fn local(&self, mesh: Mesh, trained: bool) -> Vec<LocalBucket> {
        let Load { shares_with, lora, .. } = self.load;
        let of_bucket = |&(Shapes { place, ref params, .. }, count): &(Shapes, u64)| {
            let mut vectors = Vec::<Vector>::new();
            for param in params {
                let mut holders = Holders::of(param, mesh, place == Place::Tower);
                holders.shards.take_if(|_| param.kind == ParamKind::Buffer);
                let is_trainable = self.is_trainable(param);
                let is_own = shares_with.is_none() || (lora.is_some() && is_trainable);
                let class = Class { holders, is_trained: trained && is_trainable, is_own };
                let index = vectors.iter().position(|it| it.class == class).unwrap_or_else(|| {
                    vectors.push(Vector { class, values: 0, aligned: 0 });
                    vectors.len() - 1
                });
                let len = param.local_len(Rank { mesh, global: 0 });
                vectors[index].values += len as u64;
                vectors[index].aligned += len.next_multiple_of(ALIGNMENT);
            }
            LocalBucket { place, count, vectors }
        };
        self.buckets.iter().map(of_bucket).collect()
    }
}

impl LocalBucket {
    /// The values in those of its vectors that `counts` accepts.
    pub fn values(&self, counts: impl Fn(Class) -> bool) -> u64 {
        self.vectors.iter().filter(|it| counts(it.class)).map(|it| it.values).sum()
    }
}

impl Vector {
    /// Its length in a collective, for which it is padded to divide evenly.
    pub fn padded_len(&self, mesh: Mesh) -> u64 {
        let Class { holders: Holders { peers, shards }, is_trained, .. } = self.class;
        let among = shards.filter(|_| !is_trained).unwrap_or(peers);
        self.aligned.next_multiple_of(ALIGNMENT * mesh.size(among)) as u64
    }
}

impl Class {
    /// The workers that divide its master weights, gradients and moments.
    pub fn peers(self, mesh: Mesh) -> u64 {
        mesh.size(self.holders.peers) as u64
    }

    /// The workers that divide its weights.
    pub fn shards(self, mesh: Mesh) -> u64 {
        self.holders.shards.map_or(1, |axis| mesh.size(axis) as u64)
    }

    pub fn is_sharded(self) -> bool {
        self.holders.shards.is_some()
    }
}

/// Each different item, with the number of times that it occurs.
pub(super) fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<(T, u64)> {
    let mut found = Vec::<(T, u64)>::new();
    for item in items {
        match found.iter_mut().find(|(other, _)| *other == item) {
            Some((_, count)) => *count += 1,
            None => found.push((item, 1)),
        }
    }
    found
}
