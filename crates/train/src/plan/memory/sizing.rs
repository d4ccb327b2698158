//! All that a memory plan is a function of: the hardware, the workload and the models' sizes.

use ferl_base::Result;
use ferl_cluster::WorkerKind;
use ferl_protocol::{Load, Rank, Role, SamplerLimits};
use ferl_worker::memory::{Footprint, ModelSizes};

use crate::plan::models::Planned;
use crate::plan::{Hardware, Models, SamplingLoad, Workload};

#[derive(Clone)]
pub(super) struct Sizing<'a> {
    pub hardware: &'a Hardware,
    pub workload: &'a Workload,
    /// Those that this side holds. The actor is first.
    pub models: Vec<Share<'a>>,
    /// The tokens of the largest image or video that is planned for.
    pub longest_item: usize,
}

/// One worker's share of a model.
#[derive(Clone)]
pub(super) struct Share<'a> {
    pub planned: &'a Planned,
    /// On this side.
    pub trained: bool,
    /// Whether it scores while responses are being sampled, as a reward model does in a run that
    /// samples ahead. Samplers of their own never give up their KV pool for it either.
    pub scores_beside_pool: bool,
    pub sizes: ModelSizes,
}

impl<'a> Sizing<'a> {
    pub fn new(hardware: &'a Hardware, models: &'a Models, workload: &'a Workload) -> Result<Self> {
        workload.check_responses()?;
        let share = |planned: &'a Planned| {
            let trained = planned.load.trained && hardware.kind != WorkerKind::Sampler;
            let sizes = hardware.footprint().sizes(&Load { trained, ..planned.load.clone() });
            let scores_beside_pool = planned.load.role == Role::RewardModel
                && (hardware.kind == WorkerKind::Sampler || workload.held_groups > workload.groups);
            Share { planned, trained, scores_beside_pool, sizes }
        };
        let models = models.held_by(hardware.kind).map(share).collect();
        Ok(Self { hardware, workload, models, longest_item: workload.longest_item() })
    }

    pub fn actor(&self) -> &Share<'a> {
        &self.models[0]
    }

    /// What this side samples.
    pub fn sampling(&self) -> Option<&'a SamplingLoad> {
        self.workload.sampling.as_ref().filter(|_| self.hardware.kind != WorkerKind::Learner)
    }

    /// Whether this side runs `model` on whole sequences. Samplers only draw with the actor.
    pub fn scores(&self, model: &Share) -> bool {
        self.hardware.kind != WorkerKind::Sampler || model.planned.load.role != Role::Actor
    }

    /// The bytes of the buffer through which the actor's trained weights reach the samplers.
    pub fn transfer_bucket(&self) -> u64 {
        let Hardware { kind, mesh, precision, bucket_bytes, .. } = *self.hardware;
        if kind == WorkerKind::Both {
            return 0;
        }
        let (_, trainable) = self.actor().planned.load.parameter_counts(Rank { mesh, global: 0 });
        bucket_bytes.min(trainable * precision.bytes())
    }

    /// The bytes of all weights, gradients and optimiser state, wherever they are kept.
    pub fn weights_and_optimiser(&self) -> u64 {
        self.models.iter().map(|model| model.sizes.resident()).sum()
    }

    /// The most bytes of gradients on their way to other replicas.
    pub fn in_transit(&self) -> u64 {
        self.models.iter().map(|model| model.sizes.in_transit).max().unwrap_or(0)
    }

    /// The bytes of logits, while `sampled` sequences are sampled at once.
    pub fn logits(&self, sampled: usize) -> u64 {
        self.hardware.footprint().logits(&self.actor().planned.load.folder.spec, sampled)
    }

    /// The bytes of activations in the sampler's largest pass.
    pub fn sampler_pass(&self, limits: SamplerLimits) -> u64 {
        let spec = &self.actor().planned.load.folder.spec;
        self.hardware.footprint().sampler_pass(spec, limits, self.call_tokens())
    }
}

impl Hardware {
    pub(super) fn footprint(&self) -> Footprint {
        Footprint { precision: self.precision, mesh: self.mesh, is_gpu: self.is_gpu }
    }
}
