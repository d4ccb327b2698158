//! The sizes of the sampler's cache: keys and values, windows of them, and recurrent states.

use ferl_kernels::BLOCK_TOKENS;
use ferl_model::{Reach, delta_heads};
use ferl_protocol::{MixerSpec, ModelSpec, SamplerLimits};

/// One worker's share of a model's cache groups.
#[derive(Debug, Clone)]
pub struct CacheSizes(Vec<Group>);

/// Sums over the layers of one cache group.
#[derive(Debug, Clone)]
struct Group {
    reach: Reach,
    block_bytes: u64,
    /// A token's FLOPs: for each key that it attends to, or for its step of the state.
    flops: u64,
}

impl CacheSizes {
    /// For one of `workers` that split the model, with keys and values of `value_bytes` each.
    pub(super) fn new(spec: &ModelSpec, workers: usize, value_bytes: u64) -> Self {
        let of_layer = |mixer: &MixerSpec| match *mixer {
            MixerSpec::Attention(it) => {
                let width = it.head_width + it.value_width;
                let values = it.kv_heads.div_ceil(workers) * width * BLOCK_TOKENS;
                (values as u64 * value_bytes, 2 * it.query_heads / workers * width)
            }
            MixerSpec::Recurrence(it) => {
                let heads = delta_heads(&it, workers);
                // A step reads each head's matrix twice, and adds to it once.
                let flops = 6 * heads.key_width * heads.output_width();
                ((heads.state_len() * size_of::<f32>()) as u64, flops)
            }
        };
        let groups = Reach::groups(spec).into_iter().map(|reach| {
            let layers = spec.mixers.iter().filter(|mixer| Reach::of(mixer, spec) == reach);
            let sum = |(a, b), (bytes, flops)| (a + bytes, b + flops as u64);
            let (block_bytes, flops) = layers.map(of_layer).fold((0, 0), sum);
            Group { reach, block_bytes, flops }
        });
        Self(groups.collect())
    }

    /// The bytes of all groups' pools.
    pub fn bytes(&self, limits: SamplerLimits) -> u64 {
        let of_group =
            |it: &Group| it.block_bytes.saturating_mul(pool_blocks(it.reach, limits) as u64);
        self.0.iter().map(of_group).fold(0, u64::saturating_add)
    }

    /// Whether any layer has a window or a state.
    pub fn is_bounded(&self) -> bool {
        self.0.len() > 1
    }

    /// The `wanted` limits, lowered to a cache of `bytes` or else to one of `least_blocks`.
    ///
    /// The pools shrink in proportion, but windows and states keep a quarter of the memory. They are
    /// what limits the batch while its sequences are short.
    pub fn fit(&self, wanted: SamplerLimits, least_blocks: usize, bytes: u64) -> SamplerLimits {
        let least = wanted.with_kv_blocks(least_blocks);
        let of_group = |it: &Group| it.block_bytes * resident_blocks(it.reach).unwrap_or(0) as u64;
        let quarter = bytes.saturating_sub(self.bytes(least)) / 4;
        let spare = quarter.checked_div(self.0.iter().map(of_group).sum()).unwrap_or(0);
        let floor = (least.resident_sequences + spare as usize).min(wanted.resident_sequences);
        let limits = |blocks| {
            let limits = wanted.with_kv_blocks(blocks);
            SamplerLimits { resident_sequences: limits.resident_sequences.max(floor), ..limits }
        };
        // A binary search, from the highest bit down.
        let fitting = (0..usize::BITS).rev().fold(0, |blocks, bit| match blocks | 1 << bit {
            more if more <= wanted.kv_blocks && self.bytes(limits(more)) <= bytes => more,
            _ => blocks,
        });
        limits(fitting.max(least_blocks))
    }

    /// The bytes of memory traffic for one token that follows `context` others.
    pub fn traffic(&self, context: f64) -> f64 {
        let blocks = |reach| match reach {
            // It is read, and written back.
            Reach::State => 2.0,
            _ => seen(reach, context) / BLOCK_TOKENS as f64,
        };
        self.0.iter().map(|group| group.block_bytes as f64 * blocks(group.reach)).sum()
    }

    /// The FLOPs of the mixers for one token that follows `context` others.
    pub fn flops(&self, context: f64) -> f64 {
        self.0.iter().map(|group| group.flops as f64 * seen(group.reach, context)).sum()
    }
}

/// The keys that a token attends to after `context` others, or its one state.
fn seen(reach: Reach, context: f64) -> f64 {
    match reach {
        Reach::Full => context,
        Reach::Window(window) => context.min(window as f64),
        Reach::State => 1.0,
    }
}

/// The blocks of a bounded group for each resident sequence. A window also has one in hand.
fn resident_blocks(reach: Reach) -> Option<usize> {
    Some(reach.most_blocks(1)? + usize::from(reach != Reach::State))
}

/// The blocks in one cache group's pool.
pub(crate) fn pool_blocks(reach: Reach, limits: SamplerLimits) -> usize {
    let Some(of_each) = resident_blocks(reach) else { return limits.kv_blocks };
    let resident = limits.resident_sequences.saturating_mul(of_each);
    if reach == Reach::State {
        return resident;
    }
    // A pass holds the blocks of all its prompt tokens, however short the window.
    resident.saturating_add(limits.max_prefill_tokens.div_ceil(BLOCK_TOKENS)).min(limits.kv_blocks)
}
