//! Paged attention on the CPU. A block that neighbouring sequences share is read once for them all.

mod store;

use std::ops::Range;

use tch::Tensor;

use self::store::store;
use super::softmax::Softmax;
use crate::cpu::{
    Element, Isa, Mat, MatMut, Store, convert, for_each, multiply_fetching, pieces, threads,
    values, with_scratch,
};
use crate::types::{BLOCK_TOKENS, Heads, KvBlocks, Span};

/// How a pass is cut into tasks for the threads, which is the same in every layer.
pub struct Schedule {
    batches: Vec<Batch>,
    heads_in_a_task: usize,
}

impl Schedule {
    pub fn new(spans: &[Span], heads: Heads) -> Self {
        let batches = Batch::all(spans, heads);
        Self { heads_in_a_task: heads_in_a_task(&batches, heads), batches }
    }
}

/// Consecutive tokens of the pass that are scored together, from one sequence or several.
/// Its positions are those of [windowed](Span::windowed) spans.
#[derive(Default)]
struct Batch {
    tokens: Range<usize>,
    /// For each sequence, its tokens within the batch and how many keys there are up to the last.
    members: Vec<(Range<usize>, usize)>,
    /// The blocks to read. For any one token, they are in order of position.
    reads: Vec<Read>,
}

/// One block, and the tokens of a batch that attend to it.
struct Read {
    tokens: Range<usize>,
    block: usize,
    positions: Range<usize>,
}

impl Batch {
    fn all(spans: &[Span], heads: Heads) -> Vec<Self> {
        let most = heads.tokens_at_once();
        // Sharing must leave enough tasks for every thread.
        let tokens: usize = spans.iter().map(|span| span.positions.len()).sum();
        let most_shared = most.min(tokens * heads.key_value / (2 * threads()));
        let mut batches: Vec<Vec<Span>> = Vec::new();
        for span in spans {
            for positions in pieces(span.positions.clone(), most) {
                let span = Span { positions, ..*span }.windowed(heads);
                let fits = |batch: &[Span]| {
                    let held: usize = batch.iter().map(|span| span.positions.len()).sum();
                    batch[0].blocks[0] == span.blocks[0]
                        && held + span.positions.len() <= most_shared
                };
                match batches.last_mut() {
                    Some(batch) if fits(batch) => batch.push(span),
                    _ => batches.push(vec![span]),
                }
            }
        }
        let mut start = 0;
        batches.iter().map(|spans| Self::new(spans, &mut start)).collect()
    }

    fn new(spans: &[Span], start: &mut usize) -> Self {
        let (mut batch, mut len) = (Self::default(), 0);
        for span in spans {
            batch.members.push((len..len + span.positions.len(), span.positions.end));
            len += span.positions.len();
        }
        batch.tokens = *start..*start + len;
        *start += len;
        for first in (0..batch.longest()).step_by(BLOCK_TOKENS) {
            let seeing = spans.iter().zip(&batch.members).filter(|(_, (_, keys))| *keys > first);
            for (span, (tokens, keys)) in seeing {
                let block = span.blocks[first / BLOCK_TOKENS] as usize;
                let positions = first..(first + BLOCK_TOKENS).min(*keys);
                match batch.reads.last_mut() {
                    Some(last)
                        if (last.block, &last.positions, last.tokens.end)
                            == (block, &positions, tokens.start) =>
                    {
                        last.tokens.end = tokens.end
                    }
                    _ => batch.reads.push(Read { tokens: tokens.clone(), block, positions }),
                }
            }
        }
        batch
    }

    fn longest(&self) -> usize {
        self.members.iter().map(|(_, keys)| *keys).max().unwrap_or(0)
    }

    /// `y` [tokens, heads * group * e] from `q` [tokens, heads * group * d], for the key/value heads
    /// of `cache`.
    fn attend<T: Element>(
        &self,
        isa: Isa,
        mut y: MatMut<T>,
        q: Mat<T>,
        cache: &[Head<T>],
        heads: Heads,
    ) {
        let (group, Heads { width, value_width, .. }) = (heads.group(), heads);
        // One row for each key/value head, token and query head.
        let rows_of = |head: usize, tokens: &Range<usize>| {
            let first = head * self.tokens.len();
            (first + tokens.start) * group..(first + tokens.end) * group
        };
        let (rows, widest) = (cache.len() * self.tokens.len() * group, width.max(value_width));
        let stride = self.longest().next_multiple_of(BLOCK_TOKENS) + 16;
        with_scratch(rows * (stride + widest) + BLOCK_TOKENS * widest, |scratch| {
            let (scores, scratch) = scratch.split_at_mut(rows * stride);
            // First the queries, then the output.
            let (mixed, widened) = scratch.split_at_mut(rows * widest);
            let mut scores = MatMut::new(scores, rows, stride);
            for (head, mixed) in (0..cache.len()).zip(mixed.chunks_mut(q.height() * group * width))
            {
                let mixed = MatMut::new(mixed, q.height(), group * width);
                convert(isa, mixed, q.cols(heads.group_columns(head, width)), Store::Overwrite);
            }

            // A block's heads lie end to end in memory.
            let reads = || {
                self.reads.iter().flat_map(|read| (0..cache.len()).map(move |head| (read, head)))
            };
            // One GEMM is shorter than the memory's latency, so each prefetches the operand of the
            // next but one.
            let mut upcoming = (reads().map(|(read, head)| cache[head].keys(read)))
                .chain(reads().map(|(read, head)| cache[head].values(read)))
                .skip(2);
            let mut next = || upcoming.next().unwrap_or(Mat::new(&[], 0, 0));
            for (read, head) in reads() {
                let (rows, k) =
                    (rows_of(head, &read.tokens), as_floats(isa, cache[head].keys(read), widened));
                let q = Mat::new(mixed, rows.end, width).rows(rows.clone());
                let scores = scores.block(rows, read.positions.clone());
                multiply_fetching(isa, scores, q, k, Store::Overwrite, next());
            }
            for (head, Head { softmax, .. }) in cache.iter().enumerate() {
                for (tokens, keys) in &self.members {
                    let padded = keys.next_multiple_of(BLOCK_TOKENS);
                    softmax.forward(&mut scores.block(rows_of(head, tokens), 0..padded), *keys);
                }
            }
            for (read, head) in reads() {
                let (rows, v) = (
                    rows_of(head, &read.tokens),
                    as_floats(isa, cache[head].values(read), widened),
                );
                let weights = scores.view().rows(rows.clone()).cols(read.positions.clone());
                let sum =
                    MatMut::new(&mut mixed[rows.start * value_width..], rows.len(), value_width);
                let store = Store::Overwrite.for_part(read.positions.start);
                multiply_fetching(isa, sum, weights, v, store, next());
            }
            for (head, mixed) in
                (0..cache.len()).zip(mixed.chunks(q.height() * group * value_width))
            {
                let mixed = Mat::new(mixed, q.height(), group * value_width);
                convert(
                    isa,
                    y.cols(heads.group_columns(head, value_width)),
                    mixed,
                    Store::Overwrite,
                );
            }
        });
    }
}

/// The key/value heads that one task takes. Decoding is bound by memory, which delivers a block's
/// heads faster together than apart. So a task takes all heads if its scores stay in the CPU's
/// cache and the threads can still share the work evenly, and otherwise one.
fn heads_in_a_task(batches: &[Batch], heads: Heads) -> usize {
    const MAX_SCORES: usize = 1 << 16;
    let reads: usize = batches.iter().map(|batch| batch.reads.len()).sum();
    let is_small = |batch: &Batch| {
        batch.tokens.len() * heads.query * batch.longest() <= MAX_SCORES
            && 3 * threads() * batch.reads.len() <= 2 * reads
    };
    let are_enough = batches.len() >= 2 * threads();
    if are_enough && batches.iter().all(is_small) { heads.key_value } else { 1 }
}

/// One head of one layer in every block: its keys [blocks, d B] and its values [blocks, B e].
struct Head<'a, T> {
    keys: Mat<'a, T>,
    values: Mat<'a, T>,
    softmax: Softmax<'a>,
}

impl<'a, T: Element> Head<'a, T> {
    fn keys(&self, read: &Read) -> Mat<'a, T> {
        let width = self.keys.width() / BLOCK_TOKENS;
        Mat::new(self.keys.row(read.block), width, BLOCK_TOKENS).cols(0..read.positions.len())
    }

    fn values(&self, read: &Read) -> Mat<'a, T> {
        let width = self.values.width() / BLOCK_TOKENS;
        Mat::new(self.values.row(read.block), read.positions.len(), width)
    }
}

fn as_floats<'a, T: Element>(isa: Isa, block: Mat<'a, T>, buffer: &'a mut [f32]) -> Mat<'a> {
    block.as_f32().unwrap_or_else(|| {
        convert(isa, MatMut::new(buffer, block.height(), block.width()), block, Store::Overwrite);
        Mat::new(buffer, block.height(), block.width())
    })
}

pub fn attend<T: Element>(
    isa: Isa,
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    cache: &mut KvBlocks,
    layer: usize,
    spans: &[Span],
    schedule: &Schedule,
) -> Tensor {
    let heads = cache.heads;
    let mut output = ferl_tensor::empty(
        [qkv.size()[0], heads.output_width() as i64],
        (qkv.kind(), qkv.device()),
    );
    let qkv = Mat::<T>::of(qkv);
    store(qkv, cache, layer, spans);

    let blocks = cache.keys.size()[0] as usize;
    let [keys, values] = [&cache.keys, &cache.values]
        .map(|all| Mat::new(values::<T>(all), blocks, all.numel() / blocks));
    let of_head = |(head, softmax): (usize, _)| {
        let [keys, values] =
            [(keys, heads.width), (values, heads.value_width)].map(|(all, width)| {
                all.cols(head * width * BLOCK_TOKENS..(head + 1) * width * BLOCK_TOKENS)
            });
        Head { keys, values, softmax }
    };
    let cache = (layer * heads.key_value..).zip(Softmax::all(isa, heads, sinks)).map(of_head);
    let cache = Vec::from_iter(cache);
    let task_heads = schedule.heads_in_a_task * heads.group();
    // By head first: neighbouring tasks are then of one prompt, and find it in the CPU's cache.
    let mut rest = MatMut::of(&mut output);
    let mut tasks = Vec::new();
    for (index, cache) in cache.chunks(schedule.heads_in_a_task).enumerate() {
        let (mut y, width) =
            (rest.take_cols(task_heads * heads.value_width), task_heads * heads.width);
        let q = qkv.cols(index * width..(index + 1) * width);
        for batch in &schedule.batches {
            let rows = batch.tokens.clone();
            tasks.push((batch, y.take_rows(rows.len()), q.rows(rows), cache));
        }
    }
    for_each(tasks, |(batch, y, q, cache)| batch.attend(isa, y, q, cache, heads));
    output
}
