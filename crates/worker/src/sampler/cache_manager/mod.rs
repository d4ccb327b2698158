//! Decides which blocks of the cache hold which tokens. It sees no tensors.
//!
//! Each [cache group](Reach) has a pool. Blocks are shared by reference, and copied by whoever
//! writes into a shared one. A recurrent state is a block like any other, so that one rule serves
//! forks, retained turns and snapshots.
//!
//! The first group keeps every token, so a sequence can go on from any prefix of its blocks. The
//! others are *bounded*: windows and states, which forget. With those it can go on only from where
//! they still are, or from a *snapshot*: references to the bounded groups' blocks as they were at the
//! end of one full block of the first group. A snapshot lives no longer than that block's content.

mod pool;
mod snapshots;
mod tables;

use ferl_kernels::BLOCK_TOKENS;
use ferl_model::Reach;

use self::pool::BlockPool;
use self::snapshots::Snapshots;
use self::tables::Table;
pub use self::tables::Tables;

/// A shared block, and the free one to copy it to before a pass writes there.
pub struct BlockCopy {
    pub group: usize,
    pub from: u32,
    pub to: u32,
}

/// A group that has too few free blocks.
#[derive(Debug)]
pub struct Shortage(pub Reach);

/// A sequence that is about to have `length` tokens, and then to fork into `samples`.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    pub tables: &'a Tables,
    /// Whether it has a state of its own or gives one back, unless that one is shared.
    pub has_state: bool,
    /// The snapshots that it has yet to add.
    pub snapshots: usize,
    pub length: usize,
    pub samples: usize,
}

#[derive(Default)]
pub struct CacheManager {
    reaches: Vec<Reach>,
    pools: Vec<BlockPool>,
    snapshots: Snapshots,
}

impl CacheManager {
    /// `groups` has the reach and the number of blocks of each.
    pub fn new(groups: &[(Reach, usize)]) -> Self {
        let (reaches, pools) =
            groups.iter().map(|&(reach, len)| (reach, BlockPool::new(len))).unzip();
        Self { reaches, pools, snapshots: Snapshots::default() }
    }

    pub fn has_bounded_groups(&self) -> bool {
        self.reaches.len() > 1
    }

    pub fn share(&mut self, tables: &Tables) {
        self.pools
            .iter_mut()
            .zip(&tables.groups)
            .for_each(|(pool, table)| pool.share(table.held()));
    }

    pub fn release(&mut self, tables: Tables) {
        if !self.snapshots.is_empty() {
            for &block in tables.blocks(0) {
                if !self.pools[0].is_shared(block) {
                    self.drop_snapshot(block);
                }
            }
        }
        self.pools
            .iter_mut()
            .zip(tables.groups)
            .for_each(|(pool, table)| pool.release(table.held()));
    }

    /// The first group's cached blocks that hold the start of `tokens`.
    pub fn cached_prefix(&self, tokens: &[u32]) -> Vec<u32> {
        self.pools[0].cached_prefix(tokens)
    }

    /// Offers the full blocks of `tokens` to later sequences that start alike.
    pub fn cache_prefix(&mut self, tokens: &[u32], tables: &Tables) {
        self.pools[0].cache_full_blocks(tokens, tables.blocks(0));
    }

    /// The longest prefix of the first group's full `blocks` from which a sequence can go on.
    pub fn resumable(&self, blocks: &[u32]) -> Tables {
        let snapshot = |count: usize| match self.has_bounded_groups() {
            true => Some((count, self.snapshots.get(blocks[count - 1])?.to_vec())),
            false => Some((count, Vec::new())),
        };
        let (count, bounded) = (1..=blocks.len()).rev().find_map(snapshot).unwrap_or_else(|| {
            let empty = |&reach| Table { reach, blocks: Vec::new(), first: 0 };
            (0, self.reaches[1..].iter().map(empty).collect())
        });
        let full = Table { reach: Reach::Full, blocks: blocks[..count].to_vec(), first: 0 };
        Tables { length: count * BLOCK_TOKENS, groups: [full].into_iter().chain(bounded).collect() }
    }

    /// Whether there are blocks for these sequences, and for the first token of each sample. A
    /// prompt is computed `chunk` tokens at a time.
    pub fn has_room<'a>(
        &self,
        demands: impl Iterator<Item = Demand<'a>> + Clone,
        chunk: usize,
    ) -> bool {
        self.pools.iter().enumerate().all(|(group, pool)| {
            let wanted =
                demands.clone().map(|Demand { tables, has_state, snapshots, length, samples }| {
                    let (table, reach) = (&tables.groups[group], self.reaches[group]);
                    let for_snapshots = reach
                        .most_blocks(1)
                        .map_or(0, |it| snapshots * it.min(reach.entries(length).end));
                    if reach == Reach::State {
                        let own =
                            table.held().iter().filter(|&&it| has_state && !pool.is_shared(it));
                        return for_snapshots + samples - own.count();
                    }
                    let for_prompt =
                        table.missing(length).min(reach.most_blocks(chunk).unwrap_or(usize::MAX));
                    for_snapshots + samples + for_prompt
                });
            wanted.sum::<usize>() <= pool.free_count()
        })
    }

    /// Gives a sequence blocks of its own for its tokens up to `end`, or changes nothing.
    pub fn extend(
        &mut self,
        tables: &mut Tables,
        end: usize,
        copies: &mut Vec<BlockCopy>,
    ) -> Result<(), Shortage> {
        let start = tables.length;
        let shared =
            |pool: &BlockPool, table: &Table| table.begun(start).filter(|&it| pool.is_shared(it));
        for (pool, table) in self.pools.iter().zip(&tables.groups) {
            if table.missing(end) + usize::from(shared(pool, table).is_some()) > pool.free_count() {
                return Err(Shortage(table.reach));
            }
        }
        // A turn that diverges from a retained response in mid-block overwrites a block that was full.
        if let Some(own) = tables.groups[0].begun(start).filter(|&it| !self.pools[0].is_shared(it))
        {
            self.pools[0].uncache(own);
            self.drop_snapshot(own);
        }
        for (group, (pool, table)) in self.pools.iter_mut().zip(&mut tables.groups).enumerate() {
            if let Some(from) = shared(pool, table) {
                let to = pool.allocate();
                pool.release(&[from]);
                table.blocks[table.reach.entry(start)] = to;
                copies.push(BlockCopy { group, from, to });
            }
            table.blocks.extend((0..table.missing(end)).map(|_| pool.allocate()));
        }
        tables.length = end;
        Ok(())
    }

    /// Releases the blocks that have left their window, once the pass that reads them is launched.
    pub fn slide_windows(&mut self, tables: &mut Tables) {
        for (pool, table) in self.pools.iter_mut().zip(&mut tables.groups).skip(1) {
            let first = table.reach.entries(tables.length).start;
            pool.release(&table.blocks[table.first..first]);
            table.first = first;
        }
    }

    /// Takes a snapshot of a sequence, whose computed `tokens` end a block.
    pub fn snapshot(&mut self, tokens: &[u32], tables: &Tables) {
        self.cache_prefix(tokens, tables);
        let (&last, earlier) = tables.blocks(0).split_last().expect("a full block");
        // A sequence that computed cached tokens again has blocks of its own for them. Its next turn
        // looks at those, and other prompts at the cached ones.
        let cached = match self.pools[0].is_cached(last) {
            true => None,
            false => self.cached_prefix(tokens).get(earlier.len()).copied(),
        };
        // An episode keeps this snapshot and the one before, however many turns it has.
        let own = earlier.iter().rev().take_while(|&&block| !self.pools[0].is_shared(block));
        let mut older =
            Vec::from_iter(own.filter(|&&block| self.snapshots.get(block).is_some())).into_iter();
        self.snapshots.superseded.extend(older.next());
        older.for_each(|&block| self.drop_snapshot(block));

        for block in [last].into_iter().chain(cached) {
            if self.snapshots.get(block).is_none() {
                let bounded = &tables.groups[1..];
                self.pools[1..]
                    .iter_mut()
                    .zip(bounded)
                    .for_each(|(pool, it)| pool.share(it.held()));
                self.snapshots.insert(block, bounded.to_vec());
            }
        }
    }

    /// Whether a sequence that goes on from `tables` alone holds the block of the snapshot there.
    pub fn is_private(&self, tables: &Tables) -> bool {
        tables.blocks(0).last().is_some_and(|&block| !self.pools[0].is_shared(block))
    }

    /// Evicts a superseded snapshot, but not that of the `spared` block. False if there is none.
    pub fn evict_superseded(&mut self, spared: Option<u32>) -> bool {
        let block = self.snapshots.superseded.iter().copied().find(|&it| Some(it) != spared);
        block.map(|block| self.drop_snapshot(block)).is_some()
    }

    /// Evicts a superseded snapshot, or else the newest, since the older have proved their use.
    /// False if there is none.
    pub fn evict_snapshot(&mut self) -> bool {
        self.evict_superseded(None)
            || self.snapshots.newest().map(|block| self.drop_snapshot(block)).is_some()
    }

    fn drop_snapshot(&mut self, block: u32) {
        let tables = self.snapshots.remove(block).unwrap_or_default();
        self.pools[1..].iter_mut().zip(tables).for_each(|(pool, table)| pool.release(table.held()));
    }

    #[cfg(test)]
    pub fn free_counts(&self) -> Vec<usize> {
        self.pools.iter().map(BlockPool::free_count).collect()
    }
}
