//! What is on a GPU in each phase of a step, given what is parked on the host.

use ferl_cluster::WorkerKind;
use ferl_protocol::{Device, Offload, Parking, PhaseBytes, SamplerLimits};
use ferl_worker::memory::ModelSizes;

use super::limits::{Limits, Passes};
use super::sizing::Sizing;

/// The CUDA context and its libraries.
const CONTEXT_BYTES: u64 = 700_000_000;

/// The numbers are indices of models.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Sampling,
    Scoring(usize),
    Updating(usize),
}

/// A run's memory under one choice of what to park.
pub(super) struct Phases<'a> {
    pub sizing: &'a Sizing<'a>,
    /// For each model.
    pub offloads: Vec<Offload>,
}

impl Phases<'_> {
    /// Each phase gets all that is free in it.
    pub fn limits(&self) -> Limits {
        let Self { sizing, offloads } = self;
        let models = sizing.models.iter().enumerate();
        let passes = Vec::from_iter(
            models.map(|(index, model)| sizing.passes(model, self.for_passes(index))),
        );
        let sampler = sizing.sampler(self.free(Phase::Sampling));
        let predicted = Some(self.peaks(&passes, sampler));
        Limits { passes, offloads: offloads.clone(), sampler, tapes: 0, predicted }
    }

    /// The GPU memory that takes the longest sequence and item through every phase, alone and
    /// recomputed.
    pub fn least(&self) -> u64 {
        let models = self.sizing.models.iter();
        let passes = Vec::from_iter(models.map(|model| self.sizing.passes(model, 0)));
        self.in_use(self.peaks(&passes, self.sizing.sampler(0)))
    }

    /// The GPU memory below which a run is refused. It may never show the longest item that its limits
    /// allow, so that one does not count.
    pub fn needed(&self) -> u64 {
        Phases { sizing: &self.sizing.without_long_items(), offloads: self.offloads.clone() }
            .least()
    }

    /// The bytes of pinned host memory that each worker keeps.
    pub fn parked(&self) -> u64 {
        let models = self.sizing.models.iter().zip(&self.offloads);
        let parts = models.flat_map(|(model, &offload)| parts(&model.sizes, offload));
        parts.filter(|&(_, parking)| parking != Parking::Never).map(|(bytes, _)| bytes).sum()
    }

    /// The most that a GPU has in use in any phase.
    pub fn in_use(&self, peaks: PhaseBytes) -> u64 {
        self.with_context(peaks.sampling.max(peaks.scoring).max(peaks.updating))
    }

    /// What a GPU has in use when its tensors take `bytes`. An emulated one has no context.
    pub fn with_context(&self, bytes: u64) -> u64 {
        let is_emulated = self.sizing.hardware.device == Device::Cpu;
        bytes.saturating_add(if is_emulated { 0 } else { CONTEXT_BYTES })
    }

    fn peaks(&self, passes: &[Passes], sampler: SamplerLimits) -> PhaseBytes {
        let mut peaks = PhaseBytes::default();
        if self.sizing.sampling().is_some() {
            let pool = self.sizing.pool_bytes(sampler);
            peaks.sampling = self.fixed(Phase::Sampling).saturating_add(pool);
        }
        if self.sizing.hardware.kind == WorkerKind::Sampler {
            return peaks;
        }
        for (index, (model, passes)) in self.sizing.models.iter().zip(passes).enumerate() {
            // A sequence is never split, whatever size of pass the user asked for.
            let activations = |per_token| {
                passes.tokens(per_token).max(self.sizing.workload.longest_row()) as u64 * per_token
            };
            let tower = self.sizing.call_tokens() as u64 * model.sizes.tower.forward;
            let scoring = activations(model.sizes.forward_per_token).max(tower);
            peaks.scoring = peaks.scoring.max(self.fixed(Phase::Scoring(index)) + scoring);
            if model.trained {
                // Weights leave for the samplers after the update, when its activations are gone.
                let between = self.streamed(index).max(self.sizing.transfer_bucket());
                let work = passes.with_tower(activations(passes.per_token)).max(between);
                peaks.updating = peaks.updating.max(self.fixed(Phase::Updating(index)) + work);
            }
        }
        peaks
    }

    /// The bytes for a model's activations, in the phase in which they have the least room.
    fn for_passes(&self, index: usize) -> u64 {
        match &self.sizing.models[index] {
            model if model.scores_beside_pool => self.beside_pool(),
            model if model.trained => self.free(Phase::Updating(index)),
            _ => self.free(Phase::Scoring(index)),
        }
    }

    /// The bytes for the activations of a model that scores beside the KV pool: those of the longest
    /// sequence, or of a prefill.
    fn beside_pool(&self) -> u64 {
        let sizing = self.sizing;
        let tokens = sizing.workload.longest_row().max(sizing.sampler(0).max_prefill_tokens);
        let models = sizing.models.iter().filter(|model| model.scores_beside_pool);
        models.map(|model| tokens as u64 * model.sizes.forward_per_token).sum()
    }

    /// The bytes left for the KV pool, or for the learner's activations.
    fn free(&self, phase: Phase) -> u64 {
        self.sizing.hardware.usable_memory().saturating_sub(self.with_context(self.fixed(phase)))
    }

    /// The bytes of all other tensors.
    fn fixed(&self, phase: Phase) -> u64 {
        let sizing = self.sizing;
        let resident: u64 = (0..sizing.models.len()).map(|index| self.resident(index, phase)).sum();
        let own = match phase {
            Phase::Sampling => {
                let beside = self.beside_pool() + sizing.transfer_bucket();
                (sizing.sampler_pass(sizing.sampler(0)))
                    .saturating_add(sizing.logits(sizing.sampled_at_once()) + beside)
            }
            Phase::Scoring(_) => sizing.logits(0),
            Phase::Updating(index) => {
                let sizes = &sizing.models[index].sizes;
                sizing.logits(0) + sizes.gradients + sizes.in_transit
            }
        };
        own.saturating_add(resident + sizing.feature_cache())
    }

    /// The bytes of one model's weights and optimiser state that are on the GPU.
    fn resident(&self, index: usize, phase: Phase) -> u64 {
        let (sizes, offload) = (&self.sizing.models[index].sizes, self.offloads[index]);
        let has_weights = match offload.weights {
            Parking::Never => true,
            Parking::WhileSampling => phase != Phase::Sampling,
            _ => [Phase::Scoring(index), Phase::Updating(index)].contains(&phase),
        };
        // Optimiser state returns with an update, and scoring comes before all updates.
        let has_state = |parking| match parking {
            Parking::Never => true,
            Parking::WhileSampling => matches!(phase, Phase::Updating(_)),
            Parking::WhenIdle => phase == Phase::Updating(index),
            Parking::Streamed => false,
        };
        sizes.weights * u64::from(has_weights)
            + sizes.masters * u64::from(has_state(offload.masters))
            + sizes.moments * u64::from(has_state(offload.moments))
    }

    /// The bytes of the two buckets of streamed state in an optimiser step, which has no activations.
    fn streamed(&self, index: usize) -> u64 {
        let Offload { masters, moments, .. } = self.offloads[index];
        let vectors =
            u64::from(masters == Parking::Streamed) + 2 * u64::from(moments == Parking::Streamed);
        2 * vectors * self.sizing.models[index].sizes.largest_bucket
    }
}

/// The bytes of a model's weights, masters and moments, each with when it is parked.
pub(super) fn parts(sizes: &ModelSizes, offload: Offload) -> [(u64, Parking); 3] {
    [
        (sizes.weights, offload.weights),
        (sizes.masters, offload.masters),
        (sizes.moments, offload.moments),
    ]
}
