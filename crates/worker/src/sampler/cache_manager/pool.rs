//! Allocates one cache group's blocks, with reference counts and a prefix cache.

use std::collections::HashMap;

use ferl_kernels::BLOCK_TOKENS;

/// The prefix cache's key for a full block: the block before it, and its own tokens.
type Content = (Option<u32>, [u32; BLOCK_TOKENS]);

pub struct BlockPool {
    ref_counts: Vec<u32>,
    /// The free blocks. They are reused last in, first out, so that a CPU touches no more of the
    /// pool than it needs.
    free: Vec<u32>,
    by_content: HashMap<Content, u32>,
    content: HashMap<u32, Content>,
}

impl BlockPool {
    pub fn new(blocks: usize) -> Self {
        Self {
            ref_counts: vec![0; blocks],
            free: (0..blocks as u32).rev().collect(),
            by_content: HashMap::new(),
            content: HashMap::new(),
        }
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    pub fn is_shared(&self, block: u32) -> bool {
        self.ref_counts[block as usize] > 1
    }

    pub fn is_cached(&self, block: u32) -> bool {
        self.content.contains_key(&block)
    }

    /// Takes a free block. The caller has checked `free_count`.
    pub fn allocate(&mut self) -> u32 {
        let block = self.free.pop().expect("a free block");
        self.ref_counts[block as usize] = 1;
        block
    }

    pub fn share(&mut self, blocks: &[u32]) {
        blocks.iter().for_each(|&block| self.ref_counts[block as usize] += 1);
    }

    pub fn release(&mut self, blocks: &[u32]) {
        for &block in blocks.iter().rev() {
            self.ref_counts[block as usize] -= 1;
            if self.ref_counts[block as usize] == 0 {
                self.free.push(block);
                self.uncache(block);
            }
        }
    }

    /// Removes a block from the prefix cache, because its content is about to change.
    pub fn uncache(&mut self, block: u32) {
        if let Some(content) = self.content.remove(&block) {
            self.by_content.remove(&content);
        }
    }

    /// Adds the full blocks of `tokens` to the prefix cache, for later sequences that start alike.
    ///
    /// Whoever uses a block uses those before it too, so an entry never outlives its parent.
    pub fn cache_full_blocks(&mut self, tokens: &[u32], blocks: &[u32]) {
        // The blocks that are already cached come first, so an episode's history is not hashed at
        // each turn.
        let cached = blocks.partition_point(|&block| self.is_cached(block));
        let mut parent = blocks[..cached].last().copied();
        for (tokens, &block) in tokens.as_chunks().0.iter().zip(blocks).skip(cached) {
            if *self.by_content.entry((parent, *tokens)).or_insert(block) != block {
                return;
            }
            self.content.insert(block, (parent, *tokens));
            parent = Some(block);
        }
    }

    /// The cached blocks that hold the start of `tokens`.
    pub fn cached_prefix(&self, tokens: &[u32]) -> Vec<u32> {
        let mut parent = None;
        let found = tokens.as_chunks().0.iter().map_while(|tokens| {
            parent = self.by_content.get(&(parent, *tokens)).copied();
            parent
        });
        found.collect()
    }
}
