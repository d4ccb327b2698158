use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::Heads;

/// B: the tokens in one block of the KV cache.
pub const BLOCK_TOKENS: usize = 32;

/// The paged KV cache: every layer's keys and values, in blocks that sequences own or share.
pub struct KvBlocks {
    /// [blocks, layers, G, d, B]. Tokens come last, so that a block's scores are one small GEMM.
    pub(crate) keys: Tensor,
    /// [blocks, layers, G, B, e].
    pub(crate) values: Tensor,
    pub(crate) heads: Heads,
}

impl KvBlocks {
    pub fn new(blocks: usize, layers: usize, heads: Heads, options: (Kind, Device)) -> Self {
        let [blocks, layers, groups, width, value_width, tokens] =
            [blocks, layers, heads.key_value, heads.width, heads.value_width, BLOCK_TOKENS]
                .map(|n| n as i64);
        Self {
            keys: ferl_tensor::empty([blocks, layers, groups, width, tokens], options),
            values: ferl_tensor::empty([blocks, layers, groups, tokens, value_width], options),
            heads,
        }
    }

    /// Fills the pool with noise, for timing passes whose prompts were never computed.
    pub fn randomise(&mut self) {
        let _ = (self.keys.normal_(0.0, 1.0), self.values.normal_(0.0, 1.0));
    }

    pub fn copy_block(&mut self, from: u32, to: u32) {
        for cache in [&self.keys, &self.values] {
            cache.get(to.into()).copy_(&cache.get(from.into()));
        }
    }
}

/// One sequence's new tokens, which are consecutive rows of `qkv`.
#[derive(Debug, Clone)]
pub struct Span<'a> {
    pub positions: Range<usize>,
    /// The sequence's block table: the block of each `BLOCK_TOKENS` positions, from position 0.
    /// An entry that lies wholly before the first new token's window is never read.
    pub blocks: &'a [u32],
}

impl Span<'_> {
    /// The same tokens, in a sequence that begins with the first block that any of them sees.
    /// Attention depends only on distances, so it gives the same result.
    pub(crate) fn windowed(&self, heads: Heads) -> Self {
        let Range { start, end } = self.positions;
        let unseen = heads.first_seen(start) / BLOCK_TOKENS;
        let skipped = unseen * BLOCK_TOKENS;
        Self { positions: start - skipped..end - skipped, blocks: &self.blocks[unseen..] }
    }

    /// The slot of each new token: its block, and its offset in that block.
    pub(crate) fn slots(&self) -> impl Iterator<Item = (usize, usize)> {
        self.positions.clone().map(|p| (self.blocks[p / BLOCK_TOKENS] as usize, p % BLOCK_TOKENS))
    }
}
