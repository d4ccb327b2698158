//! The memory for images: their pixels, the tower's activations, and the cache of its outputs.
//!
//! Tools and environments may return images of any size, so these are bounds and not counts.

use ferl_base::Bytes;
use ferl_cluster::WorkerKind;
use ferl_worker::memory::CALL_TOKENS;

use super::sizing::{Share, Sizing};
use crate::Summary;
use crate::plan::{Hardware, Workload};

/// The cache of features takes at most one part in this many of a worker's memory.
const CACHE_SHARE: u64 = 32;

/// Sampling, scoring and the update may each give an item to another replica.
const PLACEMENTS: usize = 3;

impl Sizing<'_> {
    /// Enough for every model's features of a replica's share of a step, if all its tokens were visual.
    pub(super) fn feature_cache(&self) -> u64 {
        let per_token = self.models.iter().map(|model| model.sizes.tower.features).sum();
        self.for_each_token(per_token).min(self.hardware.memory / CACHE_SHARE)
    }

    /// The bytes for the tapes that a CPU worker keeps until their backward pass: half of what it has
    /// to `spare` beside the pixels. A GPU's spare memory does more good as KV cache.
    pub(super) fn tape_cache(&self, spare: u64) -> u64 {
        let taping = (self.models.iter()).filter(|model| {
            model.sizes.trains_tower && model.planned.hints.recompute != Some(true)
        });
        let wanted = self.for_each_token(taping.map(|model| model.sizes.tower.tape).sum());
        let pixels = self.pixels() / self.hardware.shape.workers_per_node as u64;
        wanted.min(spare.saturating_sub(pixels) / 2)
    }

    /// Learners see only the groups of one step.
    fn groups_in_use(&self) -> usize {
        match self.hardware.kind {
            WorkerKind::Learner => self.workload.groups,
            _ => self.workload.held_groups,
        }
    }

    /// So many `bytes` for each token of a replica's share of a step.
    fn for_each_token(&self, bytes: u64) -> u64 {
        let groups = self.groups_in_use().div_ceil(self.mesh().data.min(self.samplers()));
        bytes.saturating_mul(groups.saturating_mul(self.workload.group_tokens) as u64)
    }

    /// The bytes of pixels on the driver's node, if all prompts and observations were visual. The
    /// learners' figure has the driver's own.
    fn pixels(&self) -> u64 {
        let Workload { held_groups, longest, ref sampling, .. } = *self.workload;
        let shown = (sampling.as_ref())
            .map_or(longest, |load| load.longest_prompt.saturating_add(load.observation_tokens));
        let of = |groups: usize| {
            self.actor().sizes.tower.pixels.saturating_mul(groups.saturating_mul(shown) as u64)
        };
        let (Hardware { kind, shape, .. }, mesh) = (self.hardware, self.mesh());
        // A lone worker shares the driver's process, and so its items.
        let copies = if self.hardware.is_alone() {
            0
        } else {
            mesh.replica_size().max(self.hardware.layout.sampling.tensor)
                * mesh.data.min(PLACEMENTS)
        };
        let copied = of(self.groups_in_use()).saturating_mul(copies as u64) / shape.nodes as u64;
        copied.saturating_add(if kind == WorkerKind::Sampler { 0 } else { of(held_groups) })
    }

    /// Says what only a run with images takes of the host's memory, beyond the estimate.
    pub(super) fn describe_images(&self, tapes: u64, summary: &mut Summary) {
        let parts = [
            (self.pixels(), "a batch's pixels"),
            (tapes, "the tower's activations, kept for its backward pass"),
        ];
        let parts = parts.into_iter().filter(|&(bytes, _)| bytes > 0);
        let parts =
            Vec::from_iter(parts.map(|(bytes, what)| format!("{} for {what}", Bytes(bytes))));
        if !parts.is_empty() {
            summary.add(
                "memory",
                format!("with images, the host holds up to {}", parts.join(", and ")),
            );
        }
    }

    /// The most tokens in one call of the tower. Items share a call only on a GPU.
    pub(super) fn call_tokens(&self) -> usize {
        self.longest_item.max(if self.hardware.is_gpu { CALL_TOKENS } else { 0 })
    }

    /// The same run, if no item were longer than a call that several share. `None` if none is.
    pub(super) fn without_long_items(&self) -> Option<Self> {
        (self.longest_item > CALL_TOKENS).then(|| self.clone().with_longest_item(CALL_TOKENS))
    }

    /// The bytes of activations that one call of a model's tower needs, and those that it takes in an
    /// update if there is room to spare it recomputation.
    pub(super) fn tower_call(&self, Share { sizes, .. }: &Share) -> (u64, u64) {
        let (tokens, tower) = (self.call_tokens() as u64, sizes.tower);
        match sizes.trains_tower {
            true => (tokens * tower.recomputing, tokens.min(CALL_TOKENS as u64) * tower.training),
            false => (tokens * tower.forward, 0),
        }
    }
}
