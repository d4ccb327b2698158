//! What is on a GPU in each phase of a step, given what is parked on the host.

use std::fmt;

use ferl_base::Bytes;
use ferl_cluster::WorkerKind;
use ferl_protocol::{Device, Offload, Parking, PhaseBytes, Role, SamplerLimits};
use ferl_worker::memory::ModelSizes;

use super::limits::{Limits, Passes};
use super::sizing::Sizing;
use super::step_time::updating;

/// The CUDA context and its libraries.
const CONTEXT_BYTES: u64 = 700_000_000;

/// The numbers are indices of models.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Sampling,
    Scoring(usize),
    Updating(usize),
}

/// The bytes of a GPU's tensors at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Parts {
    weights: u64,
    optimiser: u64,
    gradients: u64,
    /// Weights and gradients on their way between workers, or to and from the host.
    in_transit: u64,
    /// With the logits, and the cache of image features.
    activations: u64,
    kv_cache: u64,
}

impl Parts {
    fn named(self) -> [(&'static str, u64); 6] {
        [
            ("weights", self.weights),
            ("optimiser", self.optimiser),
            ("gradients", self.gradients),
            ("in transit", self.in_transit),
            ("activations", self.activations),
            ("KV cache", self.kv_cache),
        ]
    }

    pub fn total(self) -> u64 {
        self.named().into_iter().fold(0, |sum, (_, bytes)| sum.saturating_add(bytes))
    }

    fn max(self, other: Self) -> Self {
        if other.total() > self.total() { other } else { self }
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.named().into_iter().filter(|&(_, bytes)| bytes > 0);
        let parts = Vec::from_iter(parts.map(|(name, bytes)| format!("{name} {}", Bytes(bytes))));
        f.write_str(&parts.join(", "))
    }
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
        let passes = Vec::from_iter((0..sizing.models.len()).map(|index| self.passes(index)));
        let sampler = sizing.sampler(self.free(Phase::Sampling));
        let predicted = Some(self.totals(&passes, sampler));
        Limits { passes, offloads: offloads.clone(), sampler, tapes: 0, predicted }
    }

    /// Unless the user has decided, an update recomputes if its larger micro-batches save more time
    /// in collectives than the second forward pass takes.
    fn passes(&self, index: usize) -> Passes {
        let (sizing, model) = (self.sizing, &self.sizing.models[index]);
        let budget = self.for_passes(index);
        let plain = sizing.passes(model, budget);
        if !model.trained || plain.limits.recompute.is_some() {
            return plain;
        }
        let recomputed = sizing.passes_with(model, budget, Some(true));
        let seconds = |passes| updating(sizing, model, passes);
        if seconds(recomputed) < seconds(plain) { recomputed } else { plain }
    }

    /// The GPU memory that takes the longest sequence and item through every phase, alone and
    /// recomputed.
    pub fn least(&self) -> u64 {
        let models = self.sizing.models.iter();
        let passes = Vec::from_iter(models.map(|model| self.sizing.passes(model, 0)));
        self.in_use(self.totals(&passes, self.sizing.least_sampler))
    }

    /// The GPU memory below which a run is refused. It may never show the longest item that its limits
    /// allow, so that one does not count.
    pub fn needed(&self) -> u64 {
        match &self.sizing.without_long_items() {
            Some(sizing) => Phases { sizing, offloads: self.offloads.clone() }.least(),
            None => self.least(),
        }
    }

    /// The bytes of [`Self::needed`] that a GPU lacks.
    pub fn shortfall(&self) -> u64 {
        self.needed().saturating_sub(self.sizing.hardware.memory)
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

    fn totals(&self, passes: &[Passes], sampler: SamplerLimits) -> PhaseBytes {
        let [sampling, scoring, updating] = self.peaks(passes, sampler).map(Parts::total);
        PhaseBytes { sampling, scoring, updating }
    }

    /// The fullest moments of sampling, scoring and updating.
    pub fn peaks(&self, passes: &[Passes], sampler: SamplerLimits) -> [Parts; 3] {
        let (sizing, [mut sampling, mut scoring, mut updating]) =
            (self.sizing, [Parts::default(); 3]);
        if sizing.sampling().is_some() {
            sampling =
                Parts { kv_cache: sizing.pool_bytes(sampler), ..self.fixed(Phase::Sampling) };
        }
        if sizing.hardware.layout.moves_weights() {
            sampling = sampling.max(self.rearranging());
        }
        if sizing.hardware.kind == WorkerKind::Sampler {
            return [sampling, scoring, updating];
        }
        for (index, (model, &passes)) in sizing.models.iter().zip(passes).enumerate() {
            let activations = |per_token| self.pass_tokens(passes, per_token) as u64 * per_token;
            let tower = sizing.call_tokens() as u64 * model.sizes.tower.forward;
            let mut pass = self.fixed(Phase::Scoring(index));
            pass.activations += activations(model.sizes.forward_per_token).max(tower);
            scoring = scoring.max(pass);
            if model.trained {
                let [mut pass, mut after] = [self.fixed(Phase::Updating(index)); 2];
                pass.activations += passes.with_tower(activations(passes.per_token));
                // The optimiser steps, and weights leave for the samplers, when activations are gone.
                after.in_transit += self.streamed(index).max(sizing.transfer_bucket());
                updating = updating.max(pass).max(after);
            }
        }
        [sampling, scoring, updating]
    }

    /// The actor's weights change layout a bucket at a time, with no KV pool and no activations, while
    /// all is parked as for sampling. Parked masters visit the GPU for the way back.
    fn rearranging(&self) -> Parts {
        let (sizing, sampling) = (self.sizing, self.fixed(Phase::Sampling));
        let learned = &sizing.actor().sizes;
        let masters =
            learned.largest_bucket * u64::from(self.offloads[0].masters != Parking::Never);
        let more_as_learner = learned.weights.saturating_sub(self.resident(0, Phase::Sampling).0);
        Parts {
            weights: sampling.weights + more_as_learner,
            in_transit: sizing.rearranged_bucket() + masters,
            activations: sizing.feature_cache(),
            ..sampling
        }
    }

    /// A sequence is never cut in two, whatever size of pass the user asked for.
    pub fn pass_tokens(&self, passes: Passes, per_token: u64) -> usize {
        passes.tokens(per_token).max(self.sizing.workload.longest_row())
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
        let tokens = sizing.workload.longest_row().max(sizing.least_sampler.max_prefill_tokens);
        let models = sizing.models.iter().filter(|model| model.scores_beside_pool);
        models.map(|model| tokens as u64 * model.sizes.forward_per_token).sum()
    }

    /// The bytes left for the KV pool, or for the learner's activations.
    fn free(&self, phase: Phase) -> u64 {
        let taken = self.with_context(self.fixed(phase).total());
        self.sizing.hardware.usable_memory().saturating_sub(taken)
    }

    /// All other tensors.
    fn fixed(&self, phase: Phase) -> Parts {
        let sizing = self.sizing;
        let mut parts = match phase {
            Phase::Sampling => Parts {
                in_transit: (sizing.models.iter().filter(|model| model.scores_beside_pool))
                    .fold(sizing.transfer_bucket(), |bytes, model| bytes + model.sizes.gathered),
                activations: (sizing.sampler_pass)
                    .saturating_add(sizing.sampled_logits() + self.beside_pool()),
                ..Parts::default()
            },
            Phase::Scoring(index) => {
                let in_transit = sizing.models[index].sizes.gathered;
                Parts { in_transit, activations: sizing.logits(), ..Parts::default() }
            }
            Phase::Updating(index) => {
                let sizes = &sizing.models[index].sizes;
                let (gradients, in_transit) = (sizes.gradients, sizes.in_transit + sizes.gathered);
                Parts { gradients, in_transit, activations: sizing.logits(), ..Parts::default() }
            }
        };
        parts.activations = parts.activations.saturating_add(sizing.feature_cache());
        for index in 0..sizing.models.len() {
            let (weights, optimiser) = self.resident(index, phase);
            parts.weights += weights;
            parts.optimiser += optimiser;
        }
        parts
    }

    /// The bytes of one model's weights, and of its optimiser state, that are on the GPU.
    fn resident(&self, index: usize, phase: Phase) -> (u64, u64) {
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
        let optimiser = sizes.masters * u64::from(has_state(offload.masters))
            + sizes.moments * u64::from(has_state(offload.moments));
        // The reward model scores between rounds of sampling, with no change of layout.
        let is_sampling = match phase {
            Phase::Scoring(scorer) => {
                self.sizing.models[scorer].planned.load.role == Role::RewardModel
            }
            _ => phase == Phase::Sampling,
        };
        let weights = if index == 0 && is_sampling && self.sizing.hardware.layout.moves_weights() {
            self.sizing.lent_weights()
        } else {
            sizes.weights * u64::from(has_weights)
        };
        (weights, optimiser)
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
