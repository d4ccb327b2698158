use ferl_base::{Purpose, Stream};

/// The order in which a dataset's rows are read: a fresh permutation for each epoch.
///
/// Any position is computed on its own, so there is no table to hold and no state to save.
#[derive(Debug, Clone, Copy)]
pub struct RowOrder {
    len: usize,
    stream: Option<Stream>,
}

impl RowOrder {
    pub fn new(len: usize, shuffle: bool, seed: u64) -> Self {
        let stream = shuffle.then(|| Stream::new(seed, Purpose::DataOrder));
        Self { len, stream }
    }

    /// The row at `position` of `epoch`. Positions run from 0 to the dataset's length.
    pub fn index(&self, epoch: usize, position: usize) -> usize {
        assert!(position < self.len, "position {position} of {}", self.len);
        match self.stream {
            Some(stream) => permute(stream.child(epoch as u64), self.len, position),
            None => position,
        }
    }
}

/// `count` distinct indices below `len`, chosen at random, in ascending order.
pub(crate) fn subset(len: usize, count: usize, seed: u64) -> Vec<usize> {
    let stream = Stream::new(seed, Purpose::DataSubset);
    let mut indices: Vec<usize> = (0..count).map(|i| permute(stream, len, i)).collect();
    indices.sort_unstable();
    indices
}

/// The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), a permutation of `0..len`.
///
/// Each round pairs every index with its mirror image about a random pivot, and one coin that
/// the pair shares says whether they change places.
fn permute(stream: Stream, len: usize, mut index: usize) -> usize {
    const ROUNDS: u64 = 96;
    for round in 0..ROUNDS {
        let partner = (stream.below(round, len) + len - index) % len;
        if stream.child(round).bits(index.max(partner) as u64) & 1 == 1 {
            index = partner;
        }
    }
    index
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn epoch(order: RowOrder, epoch: usize) -> Vec<usize> {
        (0..order.len).map(|at| order.index(epoch, at)).collect()
    }

    #[test]
    fn every_epoch_has_every_row_once() {
        for len in (1..70).chain([1000, 1024]) {
            let mut rows = epoch(RowOrder::new(len, true, len as u64), len % 3);
            rows.sort_unstable();
            assert_eq!(rows, Vec::from_iter(0..len));
        }
    }

    #[test]
    fn the_order_depends_on_seed_and_epoch_only_when_shuffled() {
        let first = epoch(RowOrder::new(50, true, 1), 0);
        assert_ne!(first, epoch(RowOrder::new(50, true, 1), 1));
        assert_ne!(first, epoch(RowOrder::new(50, true, 2), 0));
        assert_eq!(epoch(RowOrder::new(4, false, 1), 7), [0, 1, 2, 3]);
    }

    #[test]
    fn every_order_of_four_is_about_as_likely() {
        let mut counts = HashMap::new();
        for number in 0..12_000 {
            *counts.entry(epoch(RowOrder::new(4, true, 0), number)).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|n| (410..590).contains(n)), "{counts:?}");
    }

    #[test]
    fn a_subset_is_spread_over_the_whole_dataset() {
        let chosen = subset(1_000_000, 1000, 3);
        assert!(chosen.is_sorted_by(|a, b| a < b));
        assert!((450_000..550_000).contains(&chosen[500]));
        assert_ne!(chosen, subset(1_000_000, 1000, 4));
    }
}
