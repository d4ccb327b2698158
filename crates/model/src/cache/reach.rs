use std::ops::Range;

use ferl_kernels::BLOCK_TOKENS;
use ferl_protocol::{MixerSpec, ModelSpec};

/// What a layer keeps of a sequence's past. The layers of one reach are a *cache group*: they share
/// a pool of blocks, and a sequence has one block table for them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// The keys and values of every token.
    Full,
    /// Those of a sliding window of this many tokens.
    Window(usize),
    /// A recurrent state. It is the one block of its table, and every token overwrites it.
    State,
}

impl Reach {
    pub fn of(mixer: &MixerSpec, spec: &ModelSpec) -> Self {
        match mixer.attention().map(|attention| attention.window) {
            Some(Some(window)) if window < spec.max_positions => Self::Window(window),
            Some(_) => Self::Full,
            None => Self::State,
        }
    }

    /// A model's cache groups. The first is always [`Self::Full`], since the prefix cache knows a
    /// prefix by those blocks. If it has no layer, they take no memory.
    pub fn groups(spec: &ModelSpec) -> Vec<Self> {
        let mut groups = vec![Self::Full];
        for reach in spec.mixers.iter().map(|mixer| Self::of(mixer, spec)) {
            if !groups.contains(&reach) {
                groups.push(reach);
            }
        }
        groups
    }

    /// The table entry that the token at `position` writes into.
    pub fn entry(self, position: usize) -> usize {
        if self == Self::State { 0 } else { position / BLOCK_TOKENS }
    }

    /// The table entries that a sequence needs to go on after `length` tokens.
    pub fn entries(self, length: usize) -> Range<usize> {
        let end = length.checked_sub(1).map_or(0, |last| self.entry(last) + 1);
        match self {
            Self::Window(window) => self.entry((length + 1).saturating_sub(window))..end,
            Self::Full | Self::State => 0..end,
        }
    }

    /// The most blocks that a sequence holds in a pass over `tokens` of it, if there is a bound.
    pub fn most_blocks(self, tokens: usize) -> Option<usize> {
        match self {
            Self::Full => None,
            Self::Window(window) => {
                Some((window - 1).saturating_add(tokens).div_ceil(BLOCK_TOKENS) + 1)
            }
            Self::State => Some(1),
        }
    }
}
