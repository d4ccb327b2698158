//! The towers' outputs that a worker keeps, within a number of bytes.
//!
//! What it evicts depends only on the calls so far, so the workers of a replica keep the same.

use std::collections::{BTreeMap, HashMap};

use ferl_media::Digest;
use ferl_protocol::Role;
use tch::Tensor;

/// An item, and the model whose tower computed it.
type Key = (Digest, Role);

/// The order of eviction. A step reads its items in turn, several times over, so evicting the least
/// recently used would lose each just before its next use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    /// The driver is done with the item. The oldest goes first.
    Released(i64),
    /// The number is negated, so the newest goes first.
    Leased(i64),
}

#[derive(Default)]
pub struct FeatureCache {
    capacity: u64,
    bytes: u64,
    entries: BTreeMap<Key, (Tensor, Priority)>,
    by_priority: BTreeMap<Priority, Key>,
    clock: i64,
}

fn bytes(features: &Tensor) -> u64 {
    (features.numel() * features.kind().elt_size_in_bytes()) as u64
}

impl FeatureCache {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// The bytes by which it may still grow.
    pub fn room(&self) -> u64 {
        self.capacity.saturating_sub(self.bytes)
    }

    pub fn get(&self, key: Key) -> Option<&Tensor> {
        self.entries.get(&key).map(|(features, _)| features)
    }

    /// Keeps the `features` of one pass whatever their size, since the next pass may go on in the
    /// middle of an item. Others make room for them.
    pub fn keep(&mut self, tower: Role, features: &HashMap<Digest, Tensor>) {
        let sorted = BTreeMap::from_iter(features);
        sorted.keys().for_each(|&&digest| drop(self.remove((digest, tower))));
        let needed: u64 = features.values().map(bytes).sum();
        while self.bytes + needed > self.capacity
            && let Some((_, &key)) = self.by_priority.first_key_value()
        {
            self.remove(key);
        }
        for (&digest, features) in sorted {
            self.insert((digest, tower), features.shallow_clone(), |now| Priority::Leased(-now));
        }
    }

    /// Lets an item be the first to go. It is kept meanwhile, since the same picture may return.
    pub fn release(&mut self, digest: Digest) {
        let own = self.entries.range((digest, Role::Actor)..).map(|(&key, _)| key);
        for key in Vec::from_iter(own.take_while(|key| key.0 == digest)) {
            let features = self.remove(key).expect("just found");
            self.insert(key, features, Priority::Released);
        }
    }

    /// Forgets all that one tower has computed.
    pub fn forget(&mut self, tower: Role) {
        for key in Vec::from_iter(self.entries.keys().copied().filter(|key| key.1 == tower)) {
            self.remove(key);
        }
    }

    /// Frees its memory. If it was over half full, it takes half as much from now on: otherwise that
    /// bound would have spared nothing.
    pub fn shrink(&mut self) {
        let half = self.capacity / 2;
        *self = Self::new(if self.bytes > half { half } else { self.capacity });
    }

    fn insert(&mut self, key: Key, features: Tensor, priority: impl Fn(i64) -> Priority) {
        self.clock += 1;
        self.bytes += bytes(&features);
        self.by_priority.insert(priority(self.clock), key);
        self.entries.insert(key, (features, priority(self.clock)));
    }

    fn remove(&mut self, key: Key) -> Option<Tensor> {
        let (features, priority) = self.entries.remove(&key)?;
        self.by_priority.remove(&priority);
        self.bytes -= bytes(&features);
        Some(features)
    }
}

#[cfg(test)]
mod tests {
    use ferl_media::Source;
    use tch::{Device, Kind};

    use super::*;

    fn digest(number: u8) -> Digest {
        Source::image(vec![number]).digest()
    }

    /// Says whether the cache had the item.
    fn read(cache: &mut FeatureCache, number: u8, bytes: i64) -> bool {
        let had = cache.get((digest(number), Role::Actor)).is_some();
        let features = ferl_tensor::zeros([bytes], (Kind::Uint8, Device::Cpu));
        cache.keep(Role::Actor, &[(digest(number), features)].into());
        had
    }

    #[test]
    fn a_step_that_outgrows_the_cache_still_finds_most_of_it() {
        let mut cache = FeatureCache::new(50);
        for step in [0..8, 8..16] {
            let mut hits = || step.clone().filter(|&number| read(&mut cache, number, 10)).count();
            assert_eq!([hits(), hits(), hits()], [0, 5, 5]);
            assert_eq!(cache.bytes, 50);
            step.for_each(|number| cache.release(digest(number)));
        }
    }

    #[test]
    fn a_lack_of_memory_lowers_the_bound_only_if_that_would_have_helped() {
        let mut cache = FeatureCache::new(80);
        let rooms = [50, 10, 10].map(|bytes| {
            assert!(!read(&mut cache, 1, bytes));
            cache.shrink();
            cache.room()
        });
        assert_eq!(rooms, [40; 3]);
    }

    #[test]
    fn an_item_beyond_the_bound_stays_until_the_next_pass_that_lacks_it() {
        let mut cache = FeatureCache::new(50);
        assert_eq!([1, 1].map(|number| read(&mut cache, number, 80)), [false, true]);
        read(&mut cache, 2, 10);
        cache.forget(Role::Critic);
        assert_eq!(cache.room(), 40);
        cache.forget(Role::Actor);
        assert_eq!(cache.room(), 50);
    }
}
