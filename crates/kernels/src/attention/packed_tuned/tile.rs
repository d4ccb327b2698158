//! The GEMMs of one query tile: a few tokens' queries against their context.

use std::ops::Range;

use tch::Tensor;

use super::super::softmax::Softmax;
use crate::cpu::{
    Isa, Mat, MatMut, Matrix, Prefetcher, Store, for_each, lanes, multiply, pieces, transpose,
};
use crate::types::{Heads, Segment};

/// Which keys each query sees.
#[derive(Clone, Copy)]
pub enum Mask<'a> {
    Causal(&'a [Segment]),
    /// All those of its own run. The runs are in order and cover every row.
    TwoWay(&'a [Range<usize>]),
}

impl Mask<'_> {
    /// One for each key/value head.
    pub fn softmax(self, isa: Isa, heads: Heads, sinks: Option<&Tensor>) -> Vec<Softmax<'_>> {
        let causal = Softmax::all(isa, heads, sinks);
        match self {
            Self::Causal(_) => causal,
            Self::TwoWay(_) => causal.into_iter().map(Softmax::unmasked).collect(),
        }
    }
}

/// One key/value head's keys or values, and their transpose.
pub struct Operand {
    /// [T, width].
    by_token: Matrix,
    /// [width, T].
    by_feature: Matrix,
}

/// The keys of each head, then the values of each.
pub fn operands(isa: Isa, qkv: Mat, heads: Heads) -> Vec<Operand> {
    let mut operands: Vec<Option<Operand>> = (0..2 * heads.key_value).map(|_| None).collect();
    for_each(operands.iter_mut().enumerate(), |(index, operand)| {
        let (part, head) = (index / heads.key_value, index % heads.key_value);
        let source = qkv.cols(heads.key_value_columns(head)[part].clone());
        let mut by_token = Matrix::zeros(source.height(), source.width());
        let mut by_feature = Matrix::zeros(source.width(), source.height());
        by_token.view_mut().copy_from(source);
        transpose(isa, by_feature.view_mut(), by_token.view());
        *operand = Some(Operand { by_token, by_feature });
    });
    operands.into_iter().flatten().collect()
}

/// A query tile: a few tokens, and where each range of their context lies in a row of their scores.
///
/// Its matrices are *stacked*: they have a row for each token and each query head of one group. A
/// few tokens then fill the GEMM's tiles, and few scores are computed only to be masked.
pub struct QueryTile {
    isa: Isa,
    heads: Heads,
    pub tokens: Range<usize>,
    /// (tokens of the pack, columns of the scores).
    pub context: Vec<(Range<usize>, Range<usize>)>,
    pub keys: usize,
}

impl QueryTile {
    pub fn all(isa: Isa, heads: Heads, mask: Mask) -> Vec<Self> {
        let most = heads.tokens_at_once();
        match mask {
            Mask::Causal(segments) => (segments.iter())
                .flat_map(|segment| segment.split(most, heads))
                .map(|tile| Self::new(isa, heads, tile.rows.clone(), tile.context()))
                .collect(),
            Mask::TwoWay(runs) => (runs.iter())
                .flat_map(|run| pieces(run.clone(), most).map(move |tokens| (tokens, run)))
                .map(|(tokens, run)| Self::new(isa, heads, tokens, [run.clone()]))
                .collect(),
        }
    }

    fn new(
        isa: Isa,
        heads: Heads,
        tokens: Range<usize>,
        seen: impl IntoIterator<Item = Range<usize>>,
    ) -> Self {
        let mut context: Vec<(Range<usize>, Range<usize>)> = Vec::new();
        let mut keys = 0;
        for rows in seen {
            let columns = keys..keys + rows.len();
            keys = columns.end;
            match context.last_mut() {
                Some(last) if last.0.end == rows.start => {
                    (last.0.end, last.1.end) = (rows.end, keys)
                }
                _ => context.push((rows, columns)),
            }
        }
        Self { isa, heads, tokens, context, keys }
    }

    fn rows(&self) -> usize {
        self.tokens.len() * self.heads.group()
    }

    /// The floats from one row of scores to the next: an odd number of cache lines, so that rows
    /// fall into different cache sets.
    fn stride(&self) -> usize {
        (self.keys.div_ceil(16) | 1) * 16
    }

    pub fn scores_len(&self) -> usize {
        self.rows() * self.stride()
    }

    /// The most floats of a stacked matrix.
    pub fn stacked_len(&self) -> usize {
        self.rows() * self.heads.width.max(self.heads.value_width)
    }

    /// Splits a matrix for the scores off the start of `scratch`.
    pub fn scores<'a>(&self, scratch: &mut &'a mut [f32]) -> MatMut<'a> {
        let room = scratch.split_off_mut(..self.scores_len()).expect("room for the scores");
        let padded = self.keys.next_multiple_of(lanes::PADDED);
        MatMut::new(room, self.rows(), self.stride()).take_cols(padded)
    }

    /// Splits a stacked matrix off the start of `scratch`, and fills it with this tile's rows of
    /// the `head`th group in `x`, which begins with H heads of `width`.
    pub fn stack<'a>(
        &self,
        scratch: &mut &'a mut [f32],
        x: Mat,
        head: usize,
        width: usize,
    ) -> Mat<'a> {
        let x = x.cols(self.heads.group_columns(head, width));
        let room = scratch.split_off_mut(..self.stacked_len()).expect("room for the queries");
        MatMut::new(room, self.tokens.len(), x.width()).copy_from(x.rows(self.tokens.clone()));
        Mat::new(room, self.rows(), width)
    }

    /// `scores = x operand'` over the context.
    pub fn score(&self, scores: &mut MatMut, x: Mat, operand: &Operand) {
        for (tokens, columns) in self.context.iter().cloned() {
            let operand = operand.by_feature.view().cols(tokens);
            self.multiply(scores.cols(columns), x, operand, Store::Overwrite);
        }
    }

    /// `y = weights operand` over the context, where `y` is [tokens, group * width].
    pub fn mix(&self, y: &mut MatMut, weights: Mat, operand: &Operand, scratch: &mut [f32]) {
        for (part, (tokens, columns)) in self.context.iter().cloned().enumerate() {
            let operand = operand.by_token.view().rows(tokens);
            let sum = MatMut::new(scratch, self.rows(), operand.width());
            self.multiply(sum, weights.cols(columns), operand, Store::Overwrite.for_part(part));
        }
        y.copy_from(Mat::new(scratch, self.tokens.len(), y.view().width()));
    }

    /// `sums += weights' x` over the context.
    pub fn spread(&self, sums: &mut Sums, weights: Mat, x: Mat) {
        for (tokens, columns) in self.context.iter().cloned() {
            self.multiply(sums.of(tokens), weights.cols(columns).t(), x, Store::Add);
        }
    }

    fn multiply(&self, c: MatMut, a: Mat, b: Mat, store: Store) {
        multiply::<f32>(self.isa, c, a, b, store, &mut Prefetcher::nothing());
    }
}

/// The gradient of one head's keys or values, for only the tokens that some tiles see.
pub struct Sums {
    /// Ranges of tokens with their gradients [tokens, width], in order and with gaps between them.
    pub ranges: Vec<(Range<usize>, Matrix)>,
}

impl Sums {
    pub fn new(tiles: &[QueryTile], width: usize) -> Self {
        let contexts = tiles.iter().flat_map(|tile| &tile.context);
        let mut seen: Vec<_> = contexts.map(|(tokens, _)| tokens.clone()).collect();
        seen.sort_by_key(|tokens| tokens.start);
        seen.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            if touches {
                earlier.end = earlier.end.max(later.end);
            }
            touches
        });
        let zeros = |tokens: Range<usize>| (tokens.clone(), Matrix::zeros(tokens.len(), width));
        Self { ranges: seen.into_iter().map(zeros).collect() }
    }

    fn of(&mut self, tokens: Range<usize>) -> MatMut<'_> {
        let index = self.ranges.partition_point(|(held, _)| held.start <= tokens.start) - 1;
        let (held, sums) = &mut self.ranges[index];
        let mut sums = sums.view_mut();
        sums.take_rows(tokens.start - held.start);
        sums.take_rows(tokens.len())
    }
}
