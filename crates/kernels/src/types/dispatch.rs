use std::cell::OnceCell;
use std::ops::Range;

use tch::Tensor;

/// A pass's tokens, sorted by expert. Each of T tokens has k *slots*, one for each expert that it
/// chose, and each slot gets one of N = T k *rows*. An expert's rows are adjacent, in the order of
/// their tokens. All tensors are i64.
pub struct Dispatch {
    /// Each expert's first row, and then N. [E + 1]
    pub(crate) offsets: Tensor,
    /// Each row's slot [N].
    pub(crate) slots: Tensor,
    /// Each row's token [N].
    pub(crate) tokens: Tensor,
    /// Each slot's row [T, k].
    pub(crate) rows: Tensor,
    groups: OnceCell<Vec<Range<usize>>>,
}

impl Dispatch {
    /// `lists` holds the offsets, slots, tokens and rows for the experts `ids` [T, k], end to end.
    pub(crate) fn from_lists(lists: &Tensor, ids: &Tensor) -> Self {
        let count = ids.numel() as i64;
        let lens = [lists.size()[0] - 3 * count, count, count, count];
        let [offsets, slots, tokens, rows] =
            lists.split_with_sizes(lens, 0).try_into().expect("four lists");
        Self { offsets, slots, tokens, rows: rows.view_as(ids), groups: OnceCell::new() }
    }

    /// Spares [`Self::groups`] its wait, if the host knows the number of rows of each expert.
    pub(crate) fn with_sizes(self, sizes: impl Iterator<Item = usize>) -> Self {
        let groups = sizes.scan(0, |end, size| {
            *end += size;
            Some(*end - size..*end)
        });
        Self { groups: Vec::from_iter(groups).into(), ..self }
    }

    pub(crate) fn experts(&self) -> usize {
        self.offsets.numel() - 1
    }

    /// Each expert's rows. On a GPU, the first call waits for the device.
    pub(crate) fn groups(&self) -> &[Range<usize>] {
        self.groups.get_or_init(|| {
            indices(&self.offsets).windows(2).map(|ends| ends[0]..ends[1]).collect()
        })
    }
}

/// The values of an i64 tensor, on the host.
pub(crate) fn indices(tensor: &Tensor) -> Vec<usize> {
    let values = Vec::<i64>::try_from(tensor.reshape(-1)).expect("i64 values");
    values.into_iter().map(|value| value as usize).collect()
}
