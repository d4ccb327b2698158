//! Values that several tensor-parallel workers hold: whole parameters, and the key heads of a split
//! that has more workers than such heads.

use std::ops::Range;

use ferl_protocol::Axis;
use tch::Tensor;

use crate::partition::Partition;
use crate::process_groups::ProcessGroups;
use crate::ranges::{narrow, overlap};

/// Values that `copies` consecutive workers of the tensor-parallel group have.
pub(crate) struct Run {
    pub values: Tensor,
    pub copies: usize,
}

impl Run {
    /// The vector `piece`, which is the values `span` of this worker's `partition`, cut where the number
    /// of copies may change.
    pub fn all_in((partition, span, piece): (&Partition, Range<usize>, Tensor)) -> Vec<Self> {
        let Partition { spec, rank, .. } = partition;
        let (mesh, parts) = (rank.mesh, &spec.parts);
        if parts.iter().all(|part| part.copies(mesh) == 1) {
            let copies = if partition.is_whole() { mesh.tensor } else { 1 };
            return vec![Self { values: piece, copies }];
        }
        let mut held = 0..0;
        let runs = parts.iter().zip(spec.local_rows(*rank)).filter_map(|(part, rows)| {
            held = held.end..held.end + rows.len() * spec.width();
            let both = Some(overlap(&span, &held)).filter(|both| !both.is_empty())?;
            let values = narrow(&piece, 0, &(both.start - span.start..both.end - span.start));
            Some(Self { values, copies: part.copies(mesh) })
        });
        runs.collect()
    }
}

/// Sums each of the gradients' `runs` over its copies, each of which has the part that came through
/// its own worker's queries.
pub(crate) fn sum_copies(runs: impl Iterator<Item = Run>, groups: &ProcessGroups) {
    let mut runs = Vec::from_iter(runs.filter(|run| run.copies > 1));
    let Some(first) = runs.first() else { return };
    // The copies have no process group of their own, so the whole group sums a slot for each head.
    let (workers, index) = (groups.size(Axis::Tensor), groups.rank.index(Axis::Tensor));
    let lens = runs.iter().map(|run| (workers / run.copies * run.values.numel()) as i64);
    let lens = Vec::from_iter(lens);
    let options = (first.values.kind(), first.values.device());
    let all = ferl_tensor::zeros([lens.iter().sum()], options);
    let slots = all.split_with_sizes(lens, 0).into_iter().zip(&runs).map(|(slots, run)| {
        let mut own = slots.view([-1, run.values.size()[0]]).get((index / run.copies) as i64);
        own.copy_(&run.values);
        own
    });
    let slots = Vec::from_iter(slots);
    groups.all_reduce(Axis::Tensor, &all);
    runs.iter_mut().zip(slots).for_each(|(run, sum)| run.values.copy_(&sum));
}
