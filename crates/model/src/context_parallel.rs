//! Context parallelism, as in DeepSpeed-Ulysses. Each of C workers has 1/C of a pack's rows, but
//! for the token mixers, where an all-to-all gives it all rows of 1/C of the heads. A mixer
//! therefore sees the whole prefix tree, as it does on one worker.

use std::ops::Range;

use ferl_kernels::{DeltaHeads, Heads};
use ferl_params::ProcessGroups;
use ferl_protocol::{Axis, EvenSplit, HeadShare};
use tch::Tensor;

/// One context worker's rows of a pack.
///
/// Kernels and transformers' modules need a row. So a worker that owns none computes a *filler*: a
/// copy of the first row, which no other row sees and whose gradient is zero.
#[derive(Debug, Clone, Copy)]
pub struct RowShare {
    pub split: EvenSplit,
    pub worker: usize,
}

impl RowShare {
    pub fn new(groups: &ProcessGroups, rows: usize) -> Self {
        let split = EvenSplit { len: rows, workers: groups.size(Axis::Context) };
        Self { split, worker: groups.rank.index(Axis::Context) }
    }

    pub fn is_whole(self) -> bool {
        self.split.workers == 1
    }

    pub fn owned(self) -> Range<usize> {
        self.split.of(self.worker)
    }

    /// The rows that it owns, or else the filler.
    pub fn computed(self) -> Range<usize> {
        Some(self.owned()).filter(|rows| !rows.is_empty()).unwrap_or(0..1)
    }
}

/// The columns of a matrix that each context worker has inside a mixer. Several may have the same.
pub(crate) struct Columns {
    width: usize,
    of_workers: Vec<Vec<Range<usize>>>,
}

/// Which of a [`HeadShare`]'s heads a block of columns goes by, and the width of one.
#[derive(Clone, Copy)]
enum Block {
    Heads(usize),
    KeyHeads(usize),
}

impl Columns {
    /// For a matrix that has these `blocks` side by side.
    fn new(shares: &[HeadShare], blocks: &[Block]) -> Self {
        let last = shares.last().expect("a worker");
        let (mut width, mut of_workers) = (0, vec![Vec::new(); shares.len()]);
        for &block in blocks {
            let columns = |share: &HeadShare| match block {
                Block::Heads(each) => share.heads.start * each..share.heads.end * each,
                Block::KeyHeads(each) => share.key_heads.start * each..share.key_heads.end * each,
            };
            for (all, own) in of_workers.iter_mut().zip(shares.iter().map(columns)) {
                all.push(width + own.start..width + own.end);
            }
            width += columns(last).end;
        }
        Self { width, of_workers }
    }

    fn widths(&self) -> impl Iterator<Item = usize> {
        self.of_workers.iter().map(|blocks| blocks.iter().map(Range::len).sum())
    }

    /// Pairs each block of `rows` [N, W] with its place in `message`, which has one matrix
    /// [N, a worker's columns] after another. Both are views.
    fn blocks(&self, rows: &Tensor, message: &Tensor) -> Vec<(Tensor, Tensor)> {
        let count = rows.size()[0];
        let lens = Vec::from_iter(self.widths().map(|width| count * width as i64));
        let parts = message.split_with_sizes(lens, 0).into_iter().zip(self.widths());
        let blocks = parts.zip(&self.of_workers).flat_map(|((part, width), blocks)| {
            let places = part.view([count, width as i64]).split_with_sizes(lens_of(blocks), 1);
            blocks.iter().map(|block| narrow(rows, 1, block)).zip(places)
        });
        blocks.collect()
    }
}

fn lens_of(blocks: &[Range<usize>]) -> Vec<i64> {
    blocks.iter().map(|block| block.len() as i64).collect()
}

fn narrow(x: &Tensor, dim: i64, range: &Range<usize>) -> Tensor {
    x.narrow(dim, range.start as i64, range.len() as i64)
}

/// How the context workers divide one mixer, whose heads on this worker have the shape `H`.
pub(crate) struct Division<H> {
    pub own: H,
    pub input: Columns,
    pub output: Columns,
    /// One column for each head: attention's sinks, or a recurrence's `dt_bias` and `A_log`.
    pub by_head: Columns,
    /// The channels of a recurrence's convolution.
    pub channels: Columns,
}

impl Division<Heads> {
    pub fn of_attention(all: Heads, rows: RowShare) -> Self {
        let shares = Vec::from_iter(HeadShare::all(all.query, all.key_value, rows.split.workers));
        let HeadShare { heads, key_heads } = &shares[rows.worker];
        let own = Heads { query: heads.len(), key_value: key_heads.len(), ..all };
        let (width, value_width) = (all.width, all.value_width);
        let qkv = [Block::Heads(width), Block::KeyHeads(width), Block::KeyHeads(value_width)];
        Self::new(own, &shares, &qkv, &[], value_width)
    }
}

impl Division<DeltaHeads> {
    pub fn of_recurrence(all: DeltaHeads, rows: RowShare) -> Self {
        let shares = Vec::from_iter(HeadShare::all(all.value, all.key, rows.split.workers));
        let HeadShare { heads, key_heads } = &shares[rows.worker];
        let own = DeltaHeads { value: heads.len(), key: key_heads.len(), ..all };
        let (key, value) = (Block::KeyHeads(all.key_width), Block::Heads(all.value_width));
        let qkvzba = [key, key, value, value, Block::Heads(1), Block::Heads(1)];
        Self::new(own, &shares, &qkvzba, &qkvzba[..3], all.value_width)
    }
}

impl<H> Division<H> {
    fn new(own: H, shares: &[HeadShare], input: &[Block], conv: &[Block], output: usize) -> Self {
        Self {
            own,
            input: Columns::new(shares, input),
            output: Columns::new(shares, &[Block::Heads(output)]),
            by_head: Columns::new(shares, &[Block::Heads(1)]),
            channels: Columns::new(shares, conv),
        }
    }
}

/// Moves one pack's matrices into a mixer and out of it. Each way is the other's backward pass, and
/// both are free for a worker that has all rows.
pub(crate) struct Exchange {
    groups: ProcessGroups,
    pub rows: RowShare,
}

impl Exchange {
    pub fn new(groups: &ProcessGroups, rows: usize) -> Self {
        Self { groups: groups.clone(), rows: RowShare::new(groups, rows) }
    }

    /// The values that go to or come from each worker, on the side of the rows and on that of the
    /// heads, and this worker's number of columns.
    fn lens(&self, columns: &Columns) -> (Vec<usize>, Vec<usize>, i64) {
        let width = columns.widths().nth(self.rows.worker).expect("this worker's columns");
        let of_rows = columns.widths().map(|width| width * self.rows.owned().len()).collect();
        (of_rows, self.rows.split.lens().map(|rows| rows * width).collect(), width as i64)
    }

    fn without_filler(&self, x: &Tensor) -> Tensor {
        x.narrow(0, 0, self.rows.owned().len() as i64)
    }

    /// From `x` [computed rows, W] to [T, own columns].
    pub fn to_heads(&self, columns: &Columns, x: Tensor) -> Tensor {
        if self.rows.is_whole() {
            return x;
        }
        let (sent, received, width) = self.lens(columns);
        let len = sent.iter().sum::<usize>() as i64;
        let message = ferl_tensor::empty([len], (x.kind(), x.device()));
        for (block, mut place) in columns.blocks(&self.without_filler(&x), &message) {
            place.copy_(&block);
        }
        drop(x);
        self.groups.all_to_all(Axis::Context, &message, &sent, &received).view([-1, width])
    }

    /// From `x` [T, own columns] to [computed rows, W]. A column that several workers have is their
    /// sum, and a filler is zero.
    pub fn to_rows(&self, columns: &Columns, x: Tensor) -> Tensor {
        if self.rows.is_whole() {
            return x;
        }
        let (received, sent, _) = self.lens(columns);
        let message = self.groups.all_to_all(Axis::Context, &x.reshape(-1), &sent, &received);
        drop(x);
        let size = [self.rows.computed().len(), columns.width].map(|len| len as i64);
        let rows = ferl_tensor::zeros(size, (message.kind(), message.device()));
        for (mut block, place) in columns.blocks(&self.without_filler(&rows), &message) {
            block += place;
        }
        rows
    }

    /// This worker's part of a parameter [W, ...] that every context worker has whole.
    pub fn select(&self, columns: &Columns, weight: &Tensor) -> Tensor {
        if self.rows.is_whole() {
            return weight.shallow_clone();
        }
        let blocks = columns.of_workers[self.rows.worker].iter();
        Tensor::cat(&Vec::from_iter(blocks.map(|block| narrow(weight, 0, block))), 0)
    }

    /// The backward pass of [`Self::select`]. The peers' sum of gradients adds the other parts.
    pub fn select_backward(&self, columns: &Columns, d_own: Tensor) -> Tensor {
        if self.rows.is_whole() {
            return d_own;
        }
        let size = [&[columns.width as i64], &d_own.size()[1..]].concat();
        let d_weight = ferl_tensor::zeros(size, (d_own.kind(), d_own.device()));
        let blocks = &columns.of_workers[self.rows.worker];
        for (block, part) in blocks.iter().zip(d_own.split_with_sizes(lens_of(blocks), 0)) {
            narrow(&d_weight, 0, block).copy_(&part);
        }
        d_weight
    }
}
