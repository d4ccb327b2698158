use std::ops::Range;

use super::Heads;
use crate::cpu::pieces;

/// A run of packed tokens. Each follows all of `prefix`, and its own run up to itself.
///
/// A pack's segments are in order and cover every row. Several may name the same prefix, which is
/// how a prompt is computed once for all its responses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    pub rows: Range<usize>,
    pub prefix: Vec<Range<usize>>,
}

impl Segment {
    /// The positions of the rows in their sequence.
    pub(crate) fn positions(&self) -> Range<usize> {
        let earlier: usize = self.prefix.iter().map(Range::len).sum();
        earlier..earlier + self.rows.len()
    }

    /// Splits this into [windowed](Self::windowed) segments of at most `most` rows, in which each
    /// token sees the same keys.
    pub(crate) fn split(&self, most: usize, heads: Heads) -> impl Iterator<Item = Segment> {
        pieces(self.rows.clone(), most).map(move |rows| {
            let prefix =
                self.prefix.iter().cloned().chain(std::iter::once(self.rows.start..rows.start));
            Segment { rows, prefix: prefix.collect() }.windowed(heads)
        })
    }

    /// The same rows, with only as much of the prefix as the first of them sees.
    pub(crate) fn windowed(&self, heads: Heads) -> Self {
        let mut unseen = heads.first_seen(self.positions().start);
        let seen = self.prefix.iter().map(|rows| {
            let skipped = unseen.min(rows.len());
            unseen -= skipped;
            rows.start + skipped..rows.end
        });
        Self { rows: self.rows.clone(), prefix: seen.filter(|rows| !rows.is_empty()).collect() }
    }

    /// The rows of the prefix and then its own, in order of position.
    pub(crate) fn context(&self) -> impl Iterator<Item = Range<usize>> {
        self.prefix.iter().chain([&self.rows]).cloned()
    }
}
