//! Responses that have ended, and whose blocks wait for the next turn of their episode.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use ferl_kernels::BLOCK_TOKENS;

use crate::sampler::blocks::BlockTable;

/// A request and one of its samples.
pub type Name = (u64, usize);

struct Response {
    /// Its key in `Kept::by_age`.
    arrival: u64,
    /// Those that the blocks hold.
    tokens: Vec<u32>,
    blocks: Vec<u32>,
}

#[derive(Default)]
pub struct Kept {
    responses: BTreeMap<Name, Response>,
    /// Oldest first.
    by_age: BTreeMap<u64, Name>,
}

impl Kept {
    /// Replaces any response of that name, since a request's id may be used again.
    pub fn add(&mut self, table: &mut BlockTable, name: Name, tokens: &[u32], blocks: Vec<u32>) {
        self.forget(table, name..=name);
        let arrival = self.by_age.keys().next_back().map_or(0, |newest| newest + 1);
        self.by_age.insert(arrival, name);
        self.responses.insert(name, Response { arrival, tokens: tokens.to_vec(), blocks });
    }

    /// The response's length and blocks, if `tokens` begin with all of it.
    pub fn whole_start(&self, name: Name, tokens: &[u32]) -> Option<(usize, &[u32])> {
        let Response { tokens: own, blocks, .. } = self.responses.get(&name)?;
        tokens.starts_with(own).then(|| (own.len(), &blocks[..own.len().div_ceil(BLOCK_TOKENS)]))
    }

    /// How much of the start of `tokens` the response holds, and in which blocks.
    pub fn common_start(&self, name: Name, tokens: &[u32]) -> Option<(usize, &[u32])> {
        let response = self.responses.get(&name)?;
        let length = response.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        Some((length, &response.blocks[..length.div_ceil(BLOCK_TOKENS)]))
    }

    pub fn forget(&mut self, table: &mut BlockTable, names: impl RangeBounds<Name>) {
        for name in Vec::from_iter(self.responses.range(names).map(|(&name, _)| name)) {
            let response = self.responses.remove(&name).expect("just found");
            self.by_age.remove(&response.arrival);
            table.release(&response.blocks);
        }
    }

    /// Gives up the newest, whose next turn is likely to be the last to come. False if none is left.
    pub fn evict(&mut self, table: &mut BlockTable, spared: Option<Name>) -> bool {
        let newest = self.by_age.values().copied().rfind(|&name| Some(name) != spared);
        newest.map(|name| self.forget(table, name..=name)).is_some()
    }
}
