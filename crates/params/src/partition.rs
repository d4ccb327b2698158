//! How a parameter's stored tensors map to the one tensor that a worker holds.

use std::ops::Range;

use ferl_base::Result;
use ferl_protocol::{Axis, ParamSpec, Rank, Split, Stored};
use tch::Tensor;

use crate::placement::Placement;
use crate::process_groups::ProcessGroups;
use crate::ranges::{PIECE, narrow, overlap, pieces};
use crate::tensor_file::Values;

/// The part of a parameter that `rank` holds: some experts, and some rows or columns of each.
#[derive(Clone)]
pub(crate) struct Partition {
    pub spec: ParamSpec,
    pub rank: Rank,
    /// Each part's form in the model's files, in which it is also saved.
    pub forms: Vec<Stored>,
}

impl Partition {
    pub fn new(spec: ParamSpec, rank: Rank) -> Self {
        Self { forms: spec.parts.iter().map(|part| part.forms[0].clone()).collect(), spec, rank }
    }

    /// Whether every tensor-parallel worker has the whole parameter.
    pub fn is_whole(&self) -> bool {
        matches!(self.spec.split, Split::Replicated | Split::Summed)
    }

    fn placements(&self) -> impl Iterator<Item = Placement<'_>> {
        self.forms.iter().map(|stored| Placement::new(&self.spec, stored))
    }

    /// For each part in turn, the name of each tensor that stores it, and its place there.
    pub fn stored(&self) -> impl Iterator<Item = (String, Placement<'_>)> {
        self.forms.iter().flat_map(|stored| {
            let tensors = if stored.is_per_expert() { self.spec.experts.unwrap_or(1) } else { 1 };
            (0..tensors).map(|expert| (stored.name_for(expert), Placement::new(&self.spec, stored)))
        })
    }

    /// The shape of this worker's tensor.
    pub fn shape(&self) -> Vec<i64> {
        self.spec.local_shape(self.rank).into_iter().map(|len| len as i64).collect()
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
        read: impl Fn(Values) -> Result<Tensor>,
    ) -> Result<()> {
        let columns = self.spec.local_columns(self.rank);
        let (width, mut part) = (columns.len(), 0..0);
        // The name and the range of what was read last, and its values.
        let (mut last, mut values) = ((String::new(), 0..0), Tensor::new());
        for expert in self.spec.local_experts(self.rank) {
            for (place, local) in self.placements().zip(self.spec.local_rows(self.rank)) {
                part = part.end..part.end + local.len() * width;
                for piece in pieces(overlap(&span, &part), PIECE) {
                    let (first, end) = (piece.start - part.start, piece.end - part.start);
                    let rows = local.start + first / width..local.start + end.div_ceil(width);
                    let wanted = (place.stored.name_for(expert), place.window(expert, &rows));
                    if wanted != last {
                        let (name, range) = (&wanted.0, wanted.1.clone());
                        values = read(Values { name, shape: &place.shape, range })?;
                        last = wanted;
                    }
                    let rows = narrow(&place.select(&values, expert, &rows), 1, &columns);
                    let len = piece.len() as i64;
                    into.narrow(0, (piece.start - span.start) as i64, len)
                        .copy_(&rows.reshape(-1).narrow(0, (first % width) as i64, len));
                }
            }
        }
        Ok(())
    }

    /// A view [E, rows, C] of each part of this worker's tensor `own`.
    fn parts(&self, own: &Tensor) -> Vec<Tensor> {
        let rows = Vec::from_iter(self.spec.local_rows(self.rank).map(|rows| rows.len() as i64));
        let width = self.spec.local_columns(self.rank).len() as i64;
        let experts = self.spec.local_experts(self.rank).len() as i64;
        own.view([experts, rows.iter().sum(), width]).split_with_sizes(rows, 1)
    }

    /// For each part, a view in `own` of the values that `other` holds too, if there are any.
    pub fn common(&self, own: &Tensor, other: Rank) -> Vec<Option<Tensor>> {
        let within = |ours: Range<usize>, theirs: Range<usize>| {
            let both = overlap(&ours, &theirs);
            (!both.is_empty()).then(|| both.start - ours.start..both.end - ours.start)
        };
        let experts = within(self.spec.local_experts(self.rank), self.spec.local_experts(other));
        let columns = within(self.spec.local_columns(self.rank), self.spec.local_columns(other));
        let rows = self.spec.local_rows(self.rank).zip(self.spec.local_rows(other));
        let views = self.parts(own).into_iter().zip(rows).map(|(part, (ours, theirs))| {
            let part = narrow(&part, 0, experts.as_ref()?);
            Some(narrow(&narrow(&part, 1, &within(ours, theirs)?), 2, columns.as_ref()?))
        });
        views.collect()
    }

    /// The values [E, rows, C] for each of [`Self::stored`], from each worker's tensor `own`. The
    /// tensor-parallel group takes part, and for experts the expert-parallel group too.
    pub fn join<'a>(
        &'a self,
        own: &Tensor,
        process_groups: &'a ProcessGroups,
    ) -> impl Iterator<Item = Tensor> + use<'a> {
        let parts = self.parts(own).into_iter().zip(&self.spec.parts);
        parts.zip(&self.forms).flat_map(|((own, part), stored)| {
            let copies = part.copies(self.rank.mesh);
            let mut whole = match self.spec.split {
                Split::Rows if copies > 1 => {
                    let all = process_groups.all_gather(Axis::Tensor, &own);
                    all.slice(0, None, None, copies as i64).transpose(0, 1).flatten(1, 2)
                }
                Split::Rows => process_groups.join(&own, 1, part.rows),
                Split::Columns => process_groups.join(&own, 2, self.spec.width()),
                Split::Replicated | Split::Summed => own,
            };
            if let Some(count) = self.spec.experts.filter(|_| self.rank.mesh.expert > 1) {
                whole = join_experts(&whole, count, process_groups);
            }
            if stored.is_per_expert() { whole.split(1, 0) } else { vec![whole] }
        })
    }
}

/// All `count` experts [E, rows, C], from each worker's `own`.
fn join_experts(own: &Tensor, count: usize, process_groups: &ProcessGroups) -> Tensor {
    let missing = count.div_ceil(process_groups.size(Axis::Expert)) as i64 - own.size()[0];
    let padded = own.constant_pad_nd([0, 0, 0, 0, 0, missing]);
    let all = process_groups.all_gather(Axis::Expert, &padded).unbind(0);
    let lens = process_groups.rank.members(Axis::Expert).map(|rank| rank.experts(count).len());
    Tensor::cat(&Vec::from_iter(all.iter().zip(lens).map(|(it, len)| narrow(it, 0, &(0..len)))), 0)
}
