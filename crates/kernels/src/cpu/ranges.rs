//! Ways to cut a range.

use std::ops::Range;

/// `range` in consecutive pieces of at most `most`.
pub(crate) fn pieces(
    range: Range<usize>,
    most: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let start = move |index: usize| range.end.min(range.start + index * most);
    let count = range.end.saturating_sub(range.start).div_ceil(most.max(1));
    (0..count).map(move |index| start(index)..start(index + 1))
}

/// `0..len` in consecutive pieces of at most `step`.
pub(super) fn steps(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    pieces(0..len, step)
}

/// `0..len` in the fewest parts of at most `most`, as equal as multiples of `unit` allow.
pub(super) fn parts(
    len: usize,
    most: usize,
    unit: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let count = len.div_ceil((most / unit).max(1) * unit).max(1);
    steps(len, len.div_ceil(count).next_multiple_of(unit))
}
