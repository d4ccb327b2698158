//! The block tables of decoding sequences, which stay on the device from pass to pass.

use std::collections::HashMap;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use crate::types::{BLOCK_TOKENS, Span};

/// The entries that a block table starts with, which cover 2,048 tokens.
pub const MIN_WIDTH: usize = 64;

/// One row of a pass, as `Query` in `paged.cu`.
pub(super) type Query = [i64; 4];

/// The query of a span's `position`. `table` is the device's address of the span's blocks, or 0 for
/// a row that is only stored.
pub(super) fn query(row: usize, span: &Span, position: usize, table: i64) -> Query {
    let block = span.blocks[position / BLOCK_TOKENS] as usize;
    [
        row as i64,
        (block * BLOCK_TOKENS + position % BLOCK_TOKENS) as i64,
        position as i64 + 1,
        table,
    ]
}

/// The address of one of the i64 `entries`.
pub(super) fn address(entries: &Tensor) -> impl Fn(usize) -> i64 + use<> {
    let start = entries.data_ptr().addr();
    move |entry| (start + entry * size_of::<i64>()) as i64
}

/// A block table for each sequence of the last pass.
///
/// While a sequence decodes, the only entry that can change is that of the block which it writes
/// into, and the kernel that stores the token sets that entry. So only a sequence's first pass
/// uploads its table. A query holds its table's address, so the tables can move to a larger tensor
/// under a recorded graph.
pub struct BlockTables {
    /// i64 [tables, width].
    entries: Tensor,
    /// For each sequence's id, the index of its table and the position that it decodes next.
    resident: HashMap<u64, (usize, usize)>,
}

impl BlockTables {
    pub fn new(device: Device) -> Self {
        Self {
            entries: ferl_tensor::empty([0, 0], (Kind::Int64, device)),
            resident: HashMap::new(),
        }
    }

    /// What [`DecodePass`](crate::DecodePass) reads of a pass of `rows`, of which the first are the
    /// `spans`, of one token each. The pass must be run before any that is described later.
    ///
    /// `sequences` has an id for each span. A sequence that keeps its id keeps all its blocks
    /// before the one that it writes into.
    pub fn describe(&mut self, spans: &[Span], sequences: &[u64], rows: usize) -> Vec<i64> {
        assert!(spans.len() == sequences.len() && spans.len() <= rows);
        assert!(spans.iter().all(|span| span.positions.len() == 1));
        let width = self.reserve(rows, spans.iter().map(|span| span.blocks.len()).max());
        let tables = self.assign(spans, sequences, width);
        let address = address(&self.entries);
        let queries = spans.iter().zip(tables).enumerate().map(|(row, (span, table))| {
            query(row, span, span.positions.start, address(table * width))
        });
        queries.flatten().chain(Self::padding(spans.len()..rows)).collect()
    }

    /// The description of `rows` that store nothing and attend to nothing.
    pub fn padding(rows: Range<usize>) -> impl Iterator<Item = i64> {
        rows.flat_map(|row| [row as i64, -1, 0, 0])
    }

    /// Makes room for `count` tables of `longest` entries, and returns the entries of each.
    fn reserve(&mut self, count: usize, longest: Option<usize>) -> usize {
        let (old_count, old_width) = self.entries.size2().expect("a matrix");
        let width = longest.unwrap_or(0).next_power_of_two().max(MIN_WIDTH) as i64;
        let size = [old_count.max(count as i64), old_width.max(width)];
        if size != [old_count, old_width] {
            let larger = ferl_tensor::empty(size, (Kind::Int64, self.entries.device()));
            larger.narrow(0, 0, old_count).narrow(1, 0, old_width).copy_(&self.entries);
            self.entries = larger;
        }
        size[1] as usize
    }

    /// The table of each span. Those that are new are uploaded together.
    fn assign(&mut self, spans: &[Span], sequences: &[u64], width: usize) -> Vec<usize> {
        let kept = Vec::from_iter(spans.iter().zip(sequences).map(|(span, id)| {
            let (table, next) = *self.resident.get(id)?;
            (next == span.positions.start).then_some(table)
        }));
        // Among as many tables as there are spans, enough are free.
        let mut is_free = vec![true; spans.len()];
        kept.iter().flatten().filter(|&&table| table < spans.len()).for_each(|&table| {
            is_free[table] = false;
        });
        let mut free = (0..spans.len()).filter(|&table| is_free[table]);
        let (mut places, mut blocks) = (Vec::new(), Vec::new());
        let tables = Vec::from_iter(kept.into_iter().zip(spans).map(|(kept, span)| {
            kept.unwrap_or_else(|| {
                let table = free.next().expect("a free table");
                places.extend(((table * width) as i64..).take(span.blocks.len()));
                blocks.extend(span.blocks.iter().map(|&block| i64::from(block)));
                table
            })
        }));
        if !places.is_empty() {
            let both = ferl_tensor::vector(&[places, blocks].concat(), self.entries.device());
            let both = both.view([2, -1]);
            let _ = self.entries.view(-1).index_copy_(0, &both.get(0), &both.get(1));
        }
        self.resident.clear();
        let nexts = spans.iter().map(|span| span.positions.end);
        self.resident.extend(sequences.iter().copied().zip(tables.iter().copied().zip(nexts)));
        tables
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table that each (id, position, blocks) finds at the address in its query.
    fn found(tables: &mut BlockTables, sequences: &[(u64, usize, &[u32])]) -> Vec<Vec<i64>> {
        let (ids, spans): (Vec<_>, Vec<_>) = (sequences.iter())
            .map(|&(id, position, blocks)| (id, Span { positions: position..position + 1, blocks }))
            .unzip();
        let words = tables.describe(&spans, &ids, 4);
        let entries = spans.iter().zip(words.chunks(4)).map(|(span, query)| {
            let first = (query[3] - address(&tables.entries)(0)) / 8;
            Vec::try_from(tables.entries.view(-1).narrow(0, first, span.blocks.len() as i64))
        });
        entries.map(Result::unwrap).collect()
    }

    #[test]
    fn only_a_sequence_that_does_not_go_on_from_the_last_pass_is_uploaded() {
        let tables = &mut BlockTables::new(Device::Cpu);
        let first = found(tables, &[(1, 40, &[1, 2]), (2, 40, &[3, 4]), (3, 40, &[5, 6])]);
        assert_eq!(first, [[1, 2], [3, 4], [5, 6]]);
        // The 9s would show if a table that is on the device were uploaded again.
        let second = found(tables, &[(4, 41, &[7, 8]), (3, 41, &[9, 9]), (1, 50, &[2, 1])]);
        assert_eq!(second, [[7, 8], [5, 6], [2, 1]]);
        // The tables grow, and sequence 2 was forgotten.
        let long = [3; MIN_WIDTH + 1];
        let third = [(5, MIN_WIDTH * BLOCK_TOKENS, &long[..]), (3, 42, &[9, 9]), (2, 41, &[4, 3])];
        assert_eq!(found(tables, &third), [vec![3; MIN_WIDTH + 1], vec![5, 6], vec![4, 3]]);
    }
}
