//! A worker's caches of features: one for each tensor-parallel group that it is in.

use std::sync::Arc;

use ferl_media::Item;
use ferl_protocol::{TowerCaches, TowerPasses, WorkerSpec};

use super::encoder::Encoder;

/// Tensor-parallel workers must cache the same features, since their KV pools and the towers' calls
/// depend on those. So a sampler with another tensor split has half the cache to itself.
pub struct Encoders {
    /// For all loaded models.
    pub learners: Encoder,
    samplers: Option<Encoder>,
    /// Whether this worker counts its group's passes, in the learner's and the sampler's mesh.
    is_first: [bool; 2],
}

impl Encoders {
    pub fn new(spec: &WorkerSpec) -> Self {
        let sizes = [spec.rank.mesh, spec.sampling_mesh()].map(|mesh| mesh.tensor);
        let is_shared = sizes[0] == sizes[1];
        let features = spec.tower_caches.features / if is_shared { 1 } else { 2 };
        Self {
            learners: Encoder::new(TowerCaches { features, ..spec.tower_caches }),
            samplers: (!is_shared).then(|| Encoder::new(TowerCaches { features, tapes: 0 })),
            is_first: sizes.map(|size| spec.rank.global.is_multiple_of(size)),
        }
    }

    fn all(&self) -> impl Iterator<Item = &Encoder> {
        [&self.learners].into_iter().chain(&self.samplers)
    }

    /// The sampler's encoder, for an actor that was just loaded.
    pub fn for_sampler(&self, actor: &Encoder) -> Encoder {
        self.forget_sampled();
        self.samplers.as_ref().map_or_else(|| actor.clone(), |own| actor.with_caches_of(own))
    }

    /// Empties the sampler's own cache, since the tower's weights may change.
    pub fn forget_sampled(&self) {
        self.samplers.iter().for_each(Encoder::invalidate);
    }

    pub fn add_item(&self, item: Arc<Item>) {
        self.all().for_each(|encoder| encoder.add_item(item.clone()));
    }

    pub fn drop_items(&self, first_ids: &[u32]) {
        self.all().for_each(|encoder| encoder.drop_items(first_ids));
    }

    /// The sum over all workers has each tensor-parallel group's passes once.
    pub fn take_passes(&self) -> TowerPasses {
        let mut own = TowerPasses::default();
        let passes = self.all().map(Encoder::take_passes).zip(self.is_first);
        passes.filter(|(_, is_first)| *is_first).for_each(|(passes, _)| own += passes);
        own
    }
}
