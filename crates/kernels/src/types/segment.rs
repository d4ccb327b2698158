use std::ops::Range;

use crate::cpu::pieces;

/// A run of packed tokens. Each sees all of `prefix`, and its own run up to itself.
///
/// A pack's segments are in order and cover every row. Several may name the same prefix, which is
/// how a prompt is computed once for all its responses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    pub rows: Range<usize>,
    pub prefix: Vec<Range<usize>>,
}

impl Segment {
    /// Splits this into segments of at most `most` rows, in which each token sees the same keys.
    pub(crate) fn split(&self, most: usize) -> impl Iterator<Item = Segment> {
        pieces(self.rows.clone(), most).map(|rows| {
            let earlier = Some(self.rows.start..rows.start).filter(|range| !range.is_empty());
            Segment { rows, prefix: self.prefix.iter().cloned().chain(earlier).collect() }
        })
    }

    /// The rows that the last token sees, in order.
    pub(crate) fn context(&self) -> impl Iterator<Item = Range<usize>> {
        self.prefix.iter().chain([&self.rows]).cloned()
    }
}
