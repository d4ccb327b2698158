//! Cuts a prefix tree into chunks, so that every branch starts from the state at a chunk's end.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::cpu::pieces;
use crate::types::Segment;

/// Consecutive tokens of one sequence.
#[derive(Debug, PartialEq)]
pub struct Chunk {
    pub rows: Range<usize>,
    /// The earlier chunk that ends just before this one. `None` at the start of a sequence.
    pub parent: Option<usize>,
}

/// Chunks of at most `most` rows, in the order of their rows.
pub fn cut(segments: &[Segment], most: usize) -> Vec<Chunk> {
    let branch_point = |segment: &Segment| segment.prefix.last().map(|rows| rows.end);
    let branch_points = BTreeSet::from_iter(segments.iter().filter_map(branch_point));
    let (mut chunks, mut ending_at) = (Vec::new(), HashMap::new());
    for segment in segments {
        let Range { mut start, end } = segment.rows;
        let mut parent = branch_point(segment).map(|row| ending_at[&row]);
        for &stop in branch_points.range(start..end).chain([&end]) {
            for rows in pieces(start..stop, most) {
                ending_at.insert(rows.end, chunks.len());
                chunks.push(Chunk { rows, parent });
                parent = Some(chunks.len() - 1);
            }
            start = stop;
        }
    }
    chunks
}
