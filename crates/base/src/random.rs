use serde::{Deserialize, Serialize};

/// What a stream is for. Streams of different purposes are independent under one seed.
///
/// The numbers are part of what a seed means, so a resumed run depends on them.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    DataOrder = 1,
    DataSubset = 2,
    Sampling = 3,
    Validation = 4,
    MiniBatchOrder = 5,
    Loss = 6,
    Resampling = 7,
    Initialisation = 8,
    Bootstrap = 9,
    EnvironmentSeeds = 10,
}

/// A random stream that is addressed by keys and holds no position (SplitMix64).
///
/// A value depends only on the keys that lead to it, never on what else was drawn. That keeps
/// results independent of scheduling, and leaves nothing to save in a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stream(u64);

impl Stream {
    pub fn new(seed: u64, purpose: Purpose) -> Self {
        Self(mix(seed)).child(purpose as u64)
    }

    /// An independent stream for each key.
    #[must_use]
    pub fn child(self, key: u64) -> Self {
        Self(mix(self.bits(key) ^ 0xD1B5_4A32_D192_ED03))
    }

    pub fn bits(self, index: u64) -> u64 {
        const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
        mix(self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO)))
    }

    /// Uniform in `[0, 1)`.
    pub fn uniform(self, index: u64) -> f64 {
        (self.bits(index) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Uniform in `0..bound`.
    pub fn below(self, index: u64, bound: usize) -> usize {
        ((u128::from(self.bits(index)) * bound as u128) >> 64) as usize
    }

    pub fn shuffle<T>(self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64, last + 1));
        }
    }
}

fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn bits_are_the_published_splitmix64_sequence() {
        assert_eq!(Stream(1234567).bits(0), 6457827717110365317);
        assert_eq!(Stream(1234567).bits(1), 3203168211198807973);
    }

    #[test]
    fn neighbouring_keys_share_no_values() {
        let root = Stream::new(0, Purpose::Sampling);
        let values: HashSet<u64> =
            (0..8000).map(|i| root.child(i / 400).child(i / 20 % 20).bits(i % 20)).collect();
        assert_eq!(values.len(), 8000);
    }

    #[test]
    fn every_order_of_three_is_about_as_likely() {
        let root = Stream::new(7, Purpose::DataOrder);
        let mut counts = std::collections::HashMap::new();
        for key in 0..6000 {
            let mut items = [0, 1, 2];
            root.child(key).shuffle(&mut items);
            *counts.entry(items).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 6);
        assert!(counts.values().all(|n| (900..1100).contains(n)), "{counts:?}");
    }
}
