//! How the context workers of a replica divide a pack's rows, and a token mixer's heads.

use std::ops::Range;

use crate::mesh::Mesh;
use crate::mixers::MixerSpec;

/// `len` things in one run for each of `workers`. The runs differ by one at most, and the first is
/// the longest.
#[derive(Debug, Clone, Copy)]
pub struct EvenSplit {
    pub len: usize,
    pub workers: usize,
}

impl EvenSplit {
    pub fn of(self, worker: usize) -> Range<usize> {
        let start = |worker: usize| (worker * self.len).div_ceil(self.workers);
        start(worker)..start(worker + 1)
    }

    /// The worker whose run has `index`.
    pub fn owner(self, index: usize) -> usize {
        index * self.workers / self.len
    }

    pub fn lens(self) -> impl Iterator<Item = usize> {
        (0..self.workers).map(move |worker| self.of(worker).len())
    }
}

/// The heads of a token mixer that one context worker computes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HeadShare {
    /// Attention's query heads, or a recurrence's value heads.
    pub heads: Range<usize>,
    /// The KV heads, or the key heads, that those read.
    pub key_heads: Range<usize>,
}

impl HeadShare {
    /// Each worker's share. With fewer key heads than workers, several repeat one key head and
    /// divide its group. Every worker has a head if there are at least `workers` of them.
    pub fn all(heads: usize, key_heads: usize, workers: usize) -> impl Iterator<Item = Self> {
        let group = heads / key_heads;
        (0..workers).map(move |worker| {
            if workers <= key_heads {
                let key_heads = EvenSplit { len: key_heads, workers }.of(worker);
                return Self { heads: key_heads.start * group..key_heads.end * group, key_heads };
            }
            let teams = EvenSplit { len: workers, workers: key_heads };
            let key = teams.owner(worker);
            let team = teams.of(key);
            let own = EvenSplit { len: group, workers: team.len() }.of(worker - team.start);
            Self { heads: key * group + own.start..key * group + own.end, key_heads: key..key + 1 }
        })
    }
}

/// The values for each row of a pack that one context worker's heads of a mixer read and write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MixerWidths {
    pub input: usize,
    pub output: usize,
}

impl MixerSpec {
    /// The heads and the key heads that one of `tensor` workers has.
    pub(crate) fn heads_within(&self, tensor: usize) -> (usize, usize) {
        let (heads, key_heads) = self.heads();
        (heads / tensor, key_heads.div_ceil(tensor))
    }

    /// The widths of each context worker in turn. In a forward pass, a worker sends each of them
    /// that one's `input` of its own rows, and its own `output` of that one's rows.
    pub fn context_widths(&self, mesh: Mesh) -> impl Iterator<Item = MixerWidths> {
        let (of_head, of_key_head, output) = match self {
            Self::Attention(it) => (it.head_width, it.head_width + it.value_width, it.value_width),
            // A value head has v, z, b and a, and a key head has q and k.
            Self::Recurrence(it) => (2 * it.value_width + 2, 2 * it.key_width, it.value_width),
        };
        let (heads, key_heads) = self.heads_within(mesh.tensor);
        HeadShare::all(heads, key_heads, mesh.context).map(move |share| MixerWidths {
            input: share.heads.len() * of_head + share.key_heads.len() * of_key_head,
            output: share.heads.len() * output,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_has_one_owner() {
        for (len, workers) in (1..12).flat_map(|len| (1..9).map(move |workers| (len, workers))) {
            let split = EvenSplit { len, workers };
            let owners = (0..workers).flat_map(|worker| split.of(worker).map(move |_| worker));
            assert!(owners.eq((0..len).map(|row| split.owner(row))));
            assert!(split.lens().all(|own| own == len / workers || own == split.of(0).len()));
        }
    }

    #[test]
    fn every_head_is_computed_once_beside_its_key_head() {
        for (heads, key_heads) in [(32, 8), (28, 4), (14, 2), (9, 3), (6, 6), (5, 1)] {
            for workers in 1..=heads {
                let shares = Vec::from_iter(HeadShare::all(heads, key_heads, workers));
                assert!(shares.iter().flat_map(|share| share.heads.clone()).eq(0..heads));
                for HeadShare { heads: own, key_heads: keys } in shares {
                    assert!(!own.is_empty() && own.len().is_multiple_of(keys.len()));
                    let group = own.len() / keys.len();
                    let local = (0..own.len()).map(|head| head / group);
                    assert!(local.eq(own.map(|head| head / (heads / key_heads) - keys.start)));
                }
            }
        }
    }
}
