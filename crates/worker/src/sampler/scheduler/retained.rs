//! Responses that have ended, and whose blocks wait for the next turn of their episode.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use ferl_kernels::BLOCK_TOKENS;

use crate::sampler::blocks::BlockPool;

/// A request's id, and the index of one of its samples.
pub type SampleId = (u64, usize);

struct Response {
    /// Its key in `Retained::by_age`.
    arrival: u64,
    /// The tokens whose keys and values the blocks hold.
    tokens: Vec<u32>,
    blocks: Vec<u32>,
}

#[derive(Default)]
pub struct Retained {
    responses: BTreeMap<SampleId, Response>,
    /// The responses in order of arrival, oldest first.
    by_age: BTreeMap<u64, SampleId>,
}

impl Retained {
    /// Retains a response. It replaces any of that name, since a request's id may be used again.
    pub fn add(&mut self, pool: &mut BlockPool, name: SampleId, tokens: &[u32], blocks: Vec<u32>) {
        self.forget(pool, name..=name);
        let arrival = self.by_age.keys().next_back().map_or(0, |newest| newest + 1);
        self.by_age.insert(arrival, name);
        self.responses.insert(name, Response { arrival, tokens: tokens.to_vec(), blocks });
    }

    /// The response's length and blocks, if `tokens` begin with all of it.
    pub fn whole_prefix(&self, name: SampleId, tokens: &[u32]) -> Option<(usize, &[u32])> {
        let Response { tokens: own, blocks, .. } = self.responses.get(&name)?;
        tokens.starts_with(own).then(|| (own.len(), &blocks[..own.len().div_ceil(BLOCK_TOKENS)]))
    }

    /// How much of the start of `tokens` the response holds, and in which blocks.
    pub fn common_prefix(&self, name: SampleId, tokens: &[u32]) -> Option<(usize, &[u32])> {
        let response = self.responses.get(&name)?;
        let length = response.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        Some((length, &response.blocks[..length.div_ceil(BLOCK_TOKENS)]))
    }

    pub fn forget(&mut self, pool: &mut BlockPool, names: impl RangeBounds<SampleId>) {
        for name in Vec::from_iter(self.responses.range(names).map(|(&name, _)| name)) {
            let response = self.responses.remove(&name).expect("just found");
            self.by_age.remove(&response.arrival);
            pool.release(&response.blocks);
        }
    }

    /// Evicts the newest response but `spared`, whose next turn is likely to be the last to come.
    /// False if none is left.
    pub fn evict(&mut self, pool: &mut BlockPool, spared: Option<SampleId>) -> bool {
        let newest = self.by_age.values().copied().rfind(|&name| Some(name) != spared);
        newest.map(|name| self.forget(pool, name..=name)).is_some()
    }
}
