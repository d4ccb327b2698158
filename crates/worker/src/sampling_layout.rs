//! The actor in the sampler's mesh, on shared devices whose learner has another.

use ferl_base::Result;
use ferl_kernels::cuda::Gpu;
use ferl_model::{Families, Model};
use ferl_params::ProcessGroups;

use crate::machine;

/// A frozen twin of the actor. The weights are either in it or in the learner's model.
pub struct SamplingLayout {
    pub model: Model,
    pub has_weights: bool,
    bucket_bytes: u64,
}

impl SamplingLayout {
    pub fn new(
        actor: &Model,
        families: Families,
        process_groups: ProcessGroups,
        bucket_bytes: u64,
    ) -> Result<Self> {
        let params = actor.params.in_mesh(process_groups);
        let backbone = families.backbone(&params.folder)?;
        let model = Model { params, backbone, tower: actor.tower.clone() };
        let (kind, device) = actor.options();
        if let Some(gpu) = Gpu::current(device) {
            model.heads().into_iter().try_for_each(|heads| gpu.verify(kind, heads))?;
        }
        Ok(Self { model, has_weights: false, bucket_bytes })
    }

    /// Moves the weights from the layout that has them to the other. All workers must call this.
    pub fn switch(&mut self, actor: &mut Model) {
        // One layout's tensors seldom fit the holes that the other's leave in the host's heap.
        let is_on_host = Gpu::current(actor.options().1).is_none();
        let trim = || is_on_host.then(machine::return_freed_memory).unwrap_or_default();
        match self.has_weights {
            false => actor.params.lend_to(&mut self.model.params, self.bucket_bytes, trim),
            true => actor.params.take_back(&mut self.model.params, self.bucket_bytes, trim),
        }
        self.has_weights = !self.has_weights;
    }
}
