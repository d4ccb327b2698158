//! The learner's memory budget: fits micro-batches into the memory that was planned and is free,
//! and makes them smaller when one runs out.

use std::panic::resume_unwind;

use ferl_base::count;
use ferl_kernels::cuda::Gpu;
use ferl_model::Model;
use ferl_protocol::{PassLimits, Sequence};

use super::lock_step::any_in_step;
use super::pack::{Pack, groups, packs, rows_of_group};
use crate::free_memory;
use crate::memory::{CALL_TOKENS, Footprint};
use crate::oom::OutOfMemory;

/// The limits of a scoring micro-batch.
pub fn for_scoring(model: &Model, limits: PassLimits) -> PassLimits {
    let per_token = Footprint::of(model).forward_per_token(model.spec());
    within(limits, usable_bytes(model, limits) / per_token)
}

/// The limits of a training micro-batch, and whether to recompute activations.
pub fn for_training(
    model: &Model,
    limits: PassLimits,
    sequences: &[&Sequence],
) -> (PassLimits, bool) {
    let (bytes, footprint) = (usable_bytes(model, limits), Footprint::of(model));
    let tokens = |recompute| bytes / footprint.training_per_token(model.spec(), recompute);
    // Recomputation repeats a layer's collectives, so replicas in lock-step do it all or none.
    let recompute = any_in_step(model, should_recompute(limits, sequences, tokens));
    (within(limits, tokens(recompute)), recompute)
}

/// The numbers of visual tokens that a trained tower has memory for.
pub struct TowerBudget {
    /// Those whose tapes may exist beside the backbone's activations.
    pub taped_tokens: usize,
    /// Those of a call that runs backward without recomputation.
    pub unrecomputed_tokens: usize,
    /// Those whose features and gradients may be carried from one pack to the next.
    pub carried_tokens: usize,
}

/// The share of the activations' memory that is for carried gradients, unless a pack has more.
const CARRIED_SHARE: u64 = 16;

/// What the micro-batches of [`for_training`] leave to the tower.
pub fn for_tower(
    model: &Model,
    (limits, recompute): (PassLimits, bool),
    sequences: &[&Sequence],
) -> TowerBudget {
    let (bytes, footprint) = (usable_bytes(model, limits), Footprint::of(model));
    let tower = footprint.tower(model.spec());
    let largest = packs(sequences, limits).map(|pack| pack.input.tokens.len()).max().unwrap_or(0);
    let backbone = largest as u64 * footprint.training_per_token(model.spec(), recompute);
    let must_recompute = limits.recompute_tower || limits.recompute == Some(true);
    let fitting = |bytes| if must_recompute { 0 } else { (bytes / tower.training) as usize };
    let taped_tokens = if recompute { 0 } else { fitting(bytes.saturating_sub(backbone)) };
    TowerBudget {
        taped_tokens: taped_tokens.min(CALL_TOKENS),
        unrecomputed_tokens: fitting(bytes),
        carried_tokens: largest.max((bytes / CARRIED_SHARE / tower.carried) as usize),
    }
}

/// Recomputes if the longest sequence would not fit otherwise, or if the prompts of groups that had
/// to be split would cost more than a second forward pass. `tokens` says how many fit either way.
fn should_recompute(
    limits: PassLimits,
    sequences: &[&Sequence],
    tokens: impl Fn(bool) -> u64,
) -> bool {
    let fitting = |recompute| within(limits, tokens(recompute));
    let overflows = |group: &[&Sequence]| rows_of_group(group) as u64 > tokens(false);
    // A backward pass is two forward passes' work.
    let work = |recompute| {
        let rows = packs(sequences, fitting(recompute)).map(|pack| pack.input.tokens.len());
        rows.sum::<usize>() * (3 + usize::from(recompute))
    };
    sequences.chunks(1).any(overflows)
        || (limits.recompute)
            .unwrap_or_else(|| groups(sequences).any(overflows) && work(true) < work(false))
}

fn usable_bytes(model: &Model, limits: PassLimits) -> u64 {
    free_memory::beside_logits(model).map_or(limits.bytes, |free| free.min(limits.bytes))
}

fn within(limits: PassLimits, tokens: u64) -> PassLimits {
    PassLimits { max_tokens: limits.max_tokens.min(tokens as usize), ..limits }
}

/// What a pass keeps for its backward pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Taping {
    /// A tower's activations without recomputation, beside whatever the backbone keeps.
    Tower,
    All,
    LayerInputs,
}

impl OutOfMemory {
    /// Lowers `limits` so that `pack` is not tried again as it was, or else fails with the figures.
    pub fn lower_limits(
        self,
        model: &Model,
        pack: &Pack,
        limits: &mut PassLimits,
        tape: Option<Taping>,
    ) {
        let (tokens, sequences) = (pack.input.tokens.len(), pack.responses.len());
        let pass =
            format!("a pass of {} in {}", count(tokens, "token"), count(sequences, "sequence"));
        // Other workers may wait inside this pass, in a collective that cannot be cancelled.
        let is_alone = !model.process_groups().rank.mesh.has_joint_passes();
        let change = if is_alone && tape == Some(Taping::Tower) {
            limits.recompute_tower = true;
            "recomputation in the vision tower".into()
        } else if is_alone && sequences > 1 {
            limits.max_tokens = tokens / 2;
            format!("at most {}", count(limits.max_tokens, "token"))
        } else if is_alone && tape == Some(Taping::All) {
            limits.recompute = Some(true);
            "recomputation".into()
        } else {
            resume_unwind(Box::new(format!("{pass} does not fit: {}", self.0)));
        };
        if let Some(gpu) = Gpu::current(model.options().1) {
            gpu.warn(&format!("{pass} ran out of memory, so passes go on with {change}"));
            gpu.empty_cache();
        }
    }
}

#[cfg(test)]
mod tests {
    use ferl_model::Families;
    use ferl_protocol::{Mesh, Precision};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_group_is_recomputed_rather_than_split_if_that_is_less_work() {
        let config = json!({
            "model_type": "llama", "vocab_size": 10, "hidden_size": 8, "intermediate_size": 32,
            "num_hidden_layers": 30, "num_attention_heads": 2,
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let spec = Families::NATIVE.open(folder.path(), &Default::default()).unwrap().spec;
        let footprint =
            Footprint { precision: Precision::Float32, mesh: Mesh::SINGLE, is_gpu: false };
        let bytes = 10_000 * footprint.training_per_token(&spec, false);
        let passes = |prompt: usize, response: usize, recompute| {
            let sample = |n| Sequence::new(vec![0; prompt].into(), vec![n; response].into());
            let owned = Vec::from_iter((1..=8).map(sample));
            let sequences = Vec::from_iter(&owned);
            let tokens = |recompute| bytes / footprint.training_per_token(&spec, recompute);
            let limits = PassLimits { recompute, ..PassLimits::NONE };
            let recompute = should_recompute(limits, &sequences, tokens);
            (packs(&sequences, within(limits, tokens(recompute))).count(), recompute)
        };
        assert_eq!(passes(8300, 100, None), (1, false));
        assert_eq!(passes(8300, 1000, None), (1, true));
        assert_eq!(passes(8300, 1000, Some(false)), (8, false));
        assert_eq!(passes(100, 2000, None), (2, false));
        assert_eq!(passes(10_000, 100, Some(false)), (1, true));
    }
}
