//! The memory for images: their pixels, the tower's activations, and the cache of its outputs.
//!
//! Tools and environments may return images of any size, so these are bounds and not counts.

use ferl_base::Bytes;
use ferl_worker::memory::CALL_TOKENS;

use super::sizing::{Share, Sizing};
use crate::Summary;
use crate::plan::Workload;

/// The cache of features takes at most one part in this many of a worker's memory.
const CACHE_SHARE: u64 = 32;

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
        wanted.min(spare.saturating_sub(self.pixels()) / 2)
    }

    /// So many `bytes` for each token of a replica's share of a step.
    fn for_each_token(&self, bytes: u64) -> u64 {
        let groups = self.workload.groups.div_ceil(self.hardware.mesh.data);
        bytes.saturating_mul(groups.saturating_mul(self.workload.group_tokens) as u64)
    }

    /// The bytes of a batch's pixels, if all the tokens of its prompts were visual. The driver holds
    /// them, and the workers together hold them again unless they share its process.
    fn pixels(&self) -> u64 {
        let Workload { groups, longest, ref sampling, .. } = *self.workload;
        let prompt = sampling.as_ref().map_or(longest, |sampling| sampling.longest_prompt);
        self.actor().sizes.tower.pixels.saturating_mul(groups.saturating_mul(prompt) as u64)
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

    /// The bytes of activations that one call of a model's tower needs, and those that it takes in an
    /// update if there is room to spare it recomputation.
    pub(super) fn tower_call(&self, Share { sizes, .. }: &Share) -> (u64, u64) {
        // A CPU calls the tower for one item at a time.
        let most = if self.hardware.is_gpu { CALL_TOKENS } else { self.workload.longest };
        let (tokens, tower) = (most.min(CALL_TOKENS) as u64, sizes.tower);
        match sizes.trains_tower {
            true => (tokens * tower.recomputing, tokens * tower.training),
            false => (tokens * tower.forward, 0),
        }
    }
}
