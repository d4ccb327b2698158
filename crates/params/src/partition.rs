//! How a parameter's stored tensors map to the one tensor that a worker holds.

use std::ops::Range;

use ferl_base::Result;
use ferl_protocol::{ParamSpec, Rank, Split};
use tch::Tensor;

use crate::process_groups::ProcessGroups;

/// The most values that are read or written at once.
pub(crate) const PIECE: usize = 1 << 22;

/// The part of a parameter that the tensor-parallel `rank` holds.
#[derive(Clone)]
pub(crate) struct Partition {
    pub spec: ParamSpec,
    pub rank: Rank,
}

/// Some rows of a stored tensor.
pub(crate) struct Rows<'a> {
    pub name: &'a str,
    /// The shape of the whole stored tensor.
    pub shape: &'a [i64],
    pub range: Range<usize>,
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

pub(crate) fn narrow(tensor: &Tensor, dim: i64, range: &Range<usize>) -> Tensor {
    tensor.narrow(dim, range.start as i64, range.len() as i64)
}

impl Partition {
    /// Whether every tensor-parallel worker has the whole parameter.
    pub fn is_whole(&self) -> bool {
        matches!(self.spec.split, Split::Replicated | Split::Summed)
    }

    /// The name and the shape of each stored tensor.
    pub fn stored(&self) -> impl Iterator<Item = (&str, Vec<i64>)> {
        self.spec.parts.iter().map(|(name, rows)| {
            let shape = [*rows].into_iter().chain(self.spec.columns);
            (name.as_str(), shape.map(|n| n as i64).collect())
        })
    }

    /// The shape of this worker's tensor.
    pub fn shape(&self) -> Vec<i64> {
        let rows = self.spec.local_rows(self.rank).map(|rows| rows.len()).sum();
        let columns = self.spec.columns.map(|_| self.spec.local_columns(self.rank).len());
        [rows].into_iter().chain(columns).map(|n: usize| n as i64).collect()
    }

    pub fn numel(&self) -> usize {
        self.spec.local_len(self.rank)
    }

    /// Fills the vector `into` with the values `span` of this worker's tensor, counted row by row.
    /// Only the rows that hold them are asked of `read`, a few at a time.
    pub fn fill(
        &self,
        span: Range<usize>,
        into: &Tensor,
        read: impl Fn(Rows) -> Result<Tensor>,
    ) -> Result<()> {
        let columns = self.spec.local_columns(self.rank);
        let (width, mut part_start) = (columns.len(), 0);
        for ((name, shape), rows) in self.stored().zip(self.spec.local_rows(self.rank)) {
            let wanted = overlap(&span, &(part_start..part_start + rows.len() * width));
            for start in wanted.clone().step_by(PIECE) {
                let (first, len) = (start - part_start, PIECE.min(wanted.end - start));
                let range = rows.start + first / width..rows.start + (first + len).div_ceil(width);
                let count = range.len() as i64;
                let stored = read(Rows { name, shape: &shape, range })?.view([count, -1]);
                let values = narrow(&stored, 1, &columns).reshape(-1);
                into.narrow(0, (start - span.start) as i64, len as i64).copy_(&values.narrow(
                    0,
                    (first % width) as i64,
                    len as i64,
                ));
            }
            part_start += rows.len() * width;
        }
        Ok(())
    }

    /// The stored tensors, one at a time, from each worker's tensor `own`.
    pub fn join<'a>(
        &'a self,
        own: &Tensor,
        process_groups: &'a ProcessGroups,
    ) -> impl Iterator<Item = Tensor> + use<'a> {
        let rows = self.spec.local_rows(self.rank).map(|rows| rows.len() as i64);
        let parts = own.split_with_sizes(Vec::from_iter(rows), 0).into_iter().zip(&self.spec.parts);
        parts.map(|(part, &(_, rows))| match self.spec.split {
            Split::Rows => process_groups.join(&part, 0, rows),
            Split::Columns => process_groups.join(&part, 1, self.spec.columns.expect("a matrix")),
            Split::Replicated | Split::Summed => part,
        })
    }
}
