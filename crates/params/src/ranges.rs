//! Ranges of a tensor's values.

use std::ops::Range;

use tch::Tensor;

/// The number of values that are read or written at once.
pub(crate) const PIECE: usize = 1 << 22;

/// `range` in consecutive pieces of at most `len`.
pub(crate) fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

pub(crate) fn narrow(tensor: &Tensor, dim: i64, range: &Range<usize>) -> Tensor {
    tensor.narrow(dim, range.start as i64, range.len() as i64)
}
