//! Responses that have ended, and whose blocks wait for the next turn of their episode.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use crate::sampler::cache_manager::{CacheManager, Tables};

/// A request's id, and the index of one of its samples.
pub type SampleId = (u64, usize);

pub struct Response {
    /// Its key in `Retained::by_age`.
    arrival: u64,
    /// The tokens that the blocks hold.
    pub tokens: Vec<u32>,
    pub tables: Tables,
}

#[derive(Default)]
pub struct Retained {
    responses: BTreeMap<SampleId, Response>,
    /// The responses in order of arrival, oldest first.
    by_age: BTreeMap<u64, SampleId>,
}

impl Retained {
    /// Retains a response. It replaces any of that name, since a request's id may be used again.
    pub fn add(
        &mut self,
        cache: &mut CacheManager,
        name: SampleId,
        tokens: &[u32],
        tables: Tables,
    ) {
        self.forget(cache, name..=name);
        let arrival = self.by_age.keys().next_back().map_or(0, |newest| newest + 1);
        self.by_age.insert(arrival, name);
        self.responses.insert(name, Response { arrival, tokens: tokens.to_vec(), tables });
    }

    pub fn get(&self, name: SampleId) -> Option<&Response> {
        self.responses.get(&name)
    }

    pub fn forget(&mut self, cache: &mut CacheManager, names: impl RangeBounds<SampleId>) {
        for name in Vec::from_iter(self.responses.range(names).map(|(&name, _)| name)) {
            let response = self.responses.remove(&name).expect("just found");
            self.by_age.remove(&response.arrival);
            cache.release(response.tables);
        }
    }

    /// Evicts the newest response but `spared`, whose next turn is likely to be the last to come.
    /// False if none is left.
    pub fn evict(&mut self, cache: &mut CacheManager, spared: Option<SampleId>) -> bool {
        let newest = self.by_age.values().copied().rfind(|&name| Some(name) != spared);
        newest.map(|name| self.forget(cache, name..=name)).is_some()
    }
}
