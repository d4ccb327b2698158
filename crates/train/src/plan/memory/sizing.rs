//! All that a memory plan is a function of: the hardware, the workload and the models' sizes.

use std::rc::Rc;

use ferl_cluster::WorkerKind;
use ferl_protocol::{Mesh, ModelSpec, Precision, Role, SamplerLimits};
use ferl_worker::memory::{Footprint, Inventory, ModelSizes};

use crate::plan::models::Planned;
use crate::plan::{Hardware, Models, SamplingLoad, Workload};

#[derive(Clone)]
pub(super) struct Sizing<'a> {
    pub hardware: Hardware,
    pub workload: &'a Workload,
    /// Those that this side holds. The actor is first.
    pub models: Rc<[Share<'a>]>,
    /// The actor in the sampler's mesh.
    pub sampled: Rc<ModelSizes>,
    /// The tokens of the largest image or video that is planned for.
    pub longest_item: usize,
    /// The limits of a sampler whose cache holds only the longest sequence.
    pub least_sampler: SamplerLimits,
    /// The bytes of activations in the sampler's largest pass.
    pub sampler_pass: u64,
}

/// One worker's share of a model.
pub(super) struct Share<'a> {
    pub planned: &'a Planned,
    pub inventory: Rc<Inventory<'a>>,
    /// On this side.
    pub trained: bool,
    /// Whether it scores while responses are being sampled, as a reward model does in a run that
    /// samples ahead. Samplers of their own never give up their KV pool for it either.
    pub scores_beside_pool: bool,
    /// A model that computes in f32 keeps any masters on the GPU.
    pub can_park_masters: bool,
    pub sizes: ModelSizes,
    /// The most bytes of one bucket's weights that go from learners to separate samplers.
    sent_bytes: u64,
}

/// Sizes a side's models for any mesh. A search pairs each result with many others.
#[derive(Clone)]
pub(super) struct Sizer<'a> {
    pub hardware: Hardware,
    pub workload: &'a Workload,
    models: Vec<(&'a Planned, Rc<Inventory<'a>>)>,
}

impl<'a> Sizer<'a> {
    pub fn new(hardware: &Hardware, models: &'a Models, workload: &'a Workload) -> Self {
        let listed = |planned: &'a Planned| (planned, Rc::new(Inventory::new(&planned.load)));
        let models = models.held_by(hardware.kind).map(listed).collect();
        Self { hardware: *hardware, workload, models }
    }

    pub fn shares(&self, mesh: Mesh) -> Rc<[Share<'a>]> {
        let (Hardware { kind, precision, .. }, workload) = (self.hardware, self.workload);
        let footprint = self.hardware.footprint(mesh);
        let share = |&(planned, ref inventory): &(&'a Planned, Rc<Inventory<'a>>)| {
            let (role, trained) =
                (planned.load.role, planned.load.trained && kind != WorkerKind::Sampler);
            let scores_beside_pool = role == Role::RewardModel
                && (kind == WorkerKind::Sampler || workload.held_groups > workload.groups);
            let sent_bytes = (kind != WorkerKind::Both && role == Role::Actor).then(|| {
                let sizes = footprint.sizes_of(inventory, true);
                (sizes.whole_gradient / 4 * precision.bytes()).min(sizes.whole_bucket)
            });
            Share {
                planned,
                inventory: inventory.clone(),
                trained,
                scores_beside_pool,
                can_park_masters: precision != Precision::Float32,
                sizes: footprint.sizes_of(inventory, trained),
                sent_bytes: sent_bytes.unwrap_or(0),
            }
        };
        self.models.iter().map(share).collect()
    }

    pub fn sampled(&self, mesh: Mesh) -> Rc<ModelSizes> {
        Rc::new(self.hardware.footprint(mesh).sizes_of(&self.models[0].1, false))
    }

    /// In the hardware's own layout.
    pub fn sizing(&self) -> Sizing<'a> {
        let layout = self.hardware.layout;
        let (models, sampled) = (self.shares(layout.mesh), self.sampled(layout.sampling));
        Sizing::new(self.hardware, self.workload, models, sampled)
    }
}

impl<'a> Sizing<'a> {
    /// `models` and `sampled` are sized for the hardware's layout.
    pub fn new(
        hardware: Hardware,
        workload: &'a Workload,
        models: Rc<[Share<'a>]>,
        sampled: Rc<ModelSizes>,
    ) -> Self {
        let has_tower = models.iter().any(|model| model.planned.load.folder.spec.tower.is_some());
        let mut sizing = Self {
            hardware,
            workload,
            models,
            sampled,
            longest_item: 0,
            least_sampler: SamplerLimits {
                max_sequences: 0,
                max_prefill_tokens: 0,
                kv_blocks: 0,
                resident_sequences: 0,
            },
            sampler_pass: 0,
        };
        sizing.least_sampler = sizing.sampler(0);
        sizing.with_longest_item(if has_tower { workload.longest_item() } else { 0 })
    }

    pub fn with_longest_item(mut self, tokens: usize) -> Self {
        self.longest_item = tokens;
        let footprint = self.hardware.footprint(self.hardware.layout.sampling);
        self.sampler_pass =
            footprint.sampler_pass(self.actor_spec(), self.least_sampler, self.call_tokens());
        self
    }

    pub fn actor(&self) -> &Share<'a> {
        &self.models[0]
    }

    pub fn actor_spec(&self) -> &'a ModelSpec {
        &self.actor().planned.load.folder.spec
    }

    /// The mesh in which the models score and learn.
    pub fn mesh(&self) -> Mesh {
        self.hardware.layout.mesh
    }

    /// The sampler's replicas.
    pub fn samplers(&self) -> usize {
        self.hardware.layout.sampling.data
    }

    /// What this side samples.
    pub fn sampling(&self) -> Option<&'a SamplingLoad> {
        self.workload.sampling.as_ref().filter(|_| self.hardware.kind != WorkerKind::Learner)
    }

    /// Whether this side runs `model` on whole sequences. Samplers only draw with the actor.
    pub fn scores(&self, model: &Share) -> bool {
        self.hardware.kind != WorkerKind::Sampler || model.planned.load.role != Role::Actor
    }

    /// The bytes of the buffer through which the actor's trained weights reach separate samplers.
    pub fn transfer_bucket(&self) -> u64 {
        self.hardware.bucket_bytes.min(self.actor().sent_bytes)
    }

    /// The bytes of the actor's weights while the sampler has them in a layout of its own.
    pub fn lent_weights(&self) -> u64 {
        let sizes = &self.actor().sizes;
        // In f32 the masters may be a view of the learner's weights, and they stay.
        let is_view = self.hardware.precision == Precision::Float32 && sizes.masters == 0;
        self.sampled.weights + sizes.frozen_shards + u64::from(is_view) * sizes.gradients
    }

    /// The bytes of one bucket in both layouts and of a message, while the weights change layout.
    pub fn rearranged_bucket(&self) -> u64 {
        let (learned, sampled) = (self.actor().sizes.whole_bucket, self.sampled.whole_bucket);
        learned + sampled + self.hardware.bucket_bytes.min(sampled)
    }

    /// The bytes of all weights, gradients and optimiser state, wherever they are kept.
    pub fn weights_and_optimiser(&self) -> u64 {
        self.models.iter().map(|model| model.sizes.resident()).sum()
    }

    /// The most bytes of gradients on their way to other replicas.
    pub fn in_transit(&self) -> u64 {
        self.models.iter().map(|model| model.sizes.in_transit).max().unwrap_or(0)
    }

    /// The most bytes of whole weights that a pass gathers from their shards.
    pub fn gathered(&self) -> u64 {
        self.models.iter().map(|model| model.sizes.gathered).max().unwrap_or(0)
    }

    /// The bytes of logits in scoring and in an update.
    pub fn logits(&self) -> u64 {
        self.hardware.footprint(self.mesh()).logits(self.actor_spec(), 0)
    }

    /// The bytes of the sampler's logits.
    pub fn sampled_logits(&self) -> u64 {
        let footprint = self.hardware.footprint(self.hardware.layout.sampling);
        footprint.logits(self.actor_spec(), self.sampled_at_once())
    }
}

impl Hardware {
    pub(super) fn footprint(&self, mesh: Mesh) -> Footprint {
        Footprint { precision: self.precision, mesh, is_gpu: self.is_gpu }
    }
}
