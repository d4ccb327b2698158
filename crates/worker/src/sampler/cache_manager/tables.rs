use ferl_kernels::BLOCK_TOKENS;
use ferl_model::Reach;

/// The blocks that hold a sequence's first tokens. A clone takes no reference to them.
#[derive(Clone, Default)]
pub struct Tables {
    /// The number of those tokens.
    pub length: usize,
    /// A block table for each cache group.
    pub(super) groups: Vec<Table>,
}

#[derive(Clone)]
pub(super) struct Table {
    pub reach: Reach,
    pub blocks: Vec<u32>,
    /// The entries before this one have left the window. They are stale, and no pass reads them.
    pub first: usize,
}

impl Tables {
    pub fn blocks(&self, group: usize) -> &[u32] {
        &self.groups[group].blocks
    }

    /// The blocks of the first group that the first `length` tokens fill.
    pub fn full_blocks(&self, length: usize) -> &[u32] {
        &self.blocks(0)[..length / BLOCK_TOKENS]
    }

    /// The tables of the first `length` tokens alone, unless a window or a state has moved past them.
    pub fn rewound(&self, length: usize) -> Option<Self> {
        let groups = self.groups.iter().map(|&Table { reach, ref blocks, first }| {
            let needed = reach.entries(length);
            let is_held = needed.start >= first && (reach != Reach::State || length == self.length);
            is_held.then(|| Table {
                reach,
                blocks: blocks[..needed.end].to_vec(),
                first: needed.start,
            })
        });
        Some(Self { length, groups: groups.collect::<Option<_>>()? })
    }
}

impl Table {
    /// The blocks to which it has a reference.
    pub fn held(&self) -> &[u32] {
        &self.blocks[self.first..]
    }

    /// The block that the token at `position` writes into, if the table has it yet.
    pub fn begun(&self, position: usize) -> Option<u32> {
        self.blocks.get(self.reach.entry(position)).copied()
    }

    /// The entries that it lacks for `length` tokens.
    pub fn missing(&self, length: usize) -> usize {
        self.reach.entries(length).end.saturating_sub(self.blocks.len())
    }
}
