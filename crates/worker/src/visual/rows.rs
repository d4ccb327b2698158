//! The visual tokens of one pass, and what the backbone is given for them.

use std::collections::HashSet;
use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use ferl_media::Item;
use ferl_model::{DeviceInput, Visual};
use tch::Tensor;

use super::placement::{Placement, Slice};

pub struct VisualRows {
    /// Their `tokens` are rows of the pass.
    slices: Vec<Slice>,
    /// Under M-RoPE, the time, row and column of every row of the pass. Else empty.
    positions: Vec<[i64; 3]>,
}

impl VisualRows {
    /// For a pass over these indices of each sequence in turn. `None` if all of them are text.
    pub fn new<'a>(
        spans: impl Iterator<Item = (&'a Placement, Range<usize>)> + Clone,
    ) -> Option<Self> {
        let (mut slices, mut rows) = (Vec::new(), 0);
        for (placement, indices) in spans.clone() {
            let row = |index| rows + index - indices.start;
            slices.extend(placement.slices(indices.clone()).map(|slice| Slice {
                tokens: row(slice.tokens.start)..row(slice.tokens.end),
                ..slice
            }));
            rows += indices.len();
        }
        let positions = (spans.filter(|(placement, _)| placement.has_mrope()))
            .flat_map(|(placement, indices)| indices.map(|index| placement.position(index)));
        (!slices.is_empty()).then(|| Self { slices, positions: positions.collect() })
    }

    /// For a pass over only these of the `rows`. They may all be text, which under M-RoPE still has
    /// its positions from the images before it.
    pub fn within(self, rows: Range<usize>) -> Self {
        let slices = self.slices.into_iter().filter_map(|Slice { item, tokens, first_row }| {
            let (start, end) = (tokens.start.max(rows.start), tokens.end.min(rows.end));
            (start < end).then(|| Slice {
                item,
                tokens: start - rows.start..end - rows.start,
                first_row: first_row + start - tokens.start,
            })
        });
        let slices = slices.collect();
        Self { slices, positions: self.positions.get(rows).unwrap_or_default().into() }
    }

    /// The items of the pass, each once, in the order in which they first appear.
    pub fn items(&self) -> Vec<Arc<Item>> {
        let (mut seen, items) = (HashSet::new(), self.slices.iter().map(|slice| &slice.item));
        items.filter(|item| seen.insert(item.digest)).cloned().collect()
    }

    /// For each run of the pass's visual tokens, a view of its rows of the matrix `of` its item.
    fn views<'a>(&self, of: impl Fn(&Item) -> &'a Tensor) -> impl Iterator<Item = Tensor> {
        (self.slices.iter())
            .map(move |it| of(&it.item).narrow(0, it.first_row as i64, it.tokens.len() as i64))
    }

    /// Gives `input`, which has visual ids, their placeholders, positions and `features`.
    pub fn apply<'a>(&self, input: &mut DeviceInput, features: impl Fn(&Item) -> &'a Tensor) {
        let device = input.tokens.device();
        let upload = |values: Vec<i64>| ferl_tensor::vector(&values, device);
        if !self.positions.is_empty() {
            input.positions = upload(self.positions.concat()).view([-1, 3]).tr().contiguous();
        }
        if self.slices.is_empty() {
            return;
        }
        let slices = self.slices.iter();
        let rows = slices.clone().flat_map(|slice| slice.tokens.clone()).map(|row| row as i64);
        let placeholders =
            slices.flat_map(|it| repeat_n(i64::from(it.item.layout.placeholder), it.tokens.len()));
        let (rows, placeholders) = (upload(rows.collect()), upload(placeholders.collect()));
        input.tokens = input.tokens.index_copy(0, &rows, &placeholders);
        let features = Tensor::cat(&Vec::from_iter(self.views(features)), 0);
        input.visual = Some(Visual { rows, features, gradient: None });
    }

    /// Adds the `gradient` of the features that [`Self::apply`] gathered to the `sum` of each item.
    pub fn add_gradient<'a>(&self, gradient: &Tensor, sum: impl Fn(&Item) -> &'a Tensor) {
        let lens = Vec::from_iter(self.slices.iter().map(|slice| slice.tokens.len() as i64));
        for (mut sum, part) in self.views(sum).zip(gradient.split_with_sizes(lens, 0)) {
            sum += part;
        }
    }
}
