//! Large products: seven products of halves in place of eight, each with Winograd's tile.
//!
//! The halves are neighbouring lanes, so the sums are made while packing and the results joined in
//! the cache. A row's rounding depends on the row that it is paired with, but not on the threads.

use std::ops::Range;

use super::operand::Term::{Difference, Just, Sum};
use super::operand::{Groups, Term};
use super::tile::{self, OnLines, Shape, Stream, Sums};
use super::{A_LANES, B_LANES, DEPTH};
use crate::cpu::ahead::Ahead;
use crate::cpu::isa::Isa;
use crate::cpu::matrix::{LINE, Mat, MatMut, Matrix};
use crate::cpu::parallel::{for_each, threads, with_operand_scratch, with_scratch};
use crate::cpu::ranges::{parts, steps};
use crate::cpu::tile::{Store, best_rate};

const TERMS: usize = 7;
type Rows = Groups<A_LANES, 2, TERMS>;
type Columns = Groups<B_LANES, 2, TERMS>;

const OF_A: [Term; TERMS] = [
    Sum((0, 0), (1, 1)),
    Sum((1, 0), (1, 1)),
    Just((0, 0)),
    Just((1, 1)),
    Sum((0, 0), (0, 1)),
    Difference((1, 0), (0, 0)),
    Difference((0, 1), (1, 1)),
];
const OF_B: [Term; TERMS] = [
    Sum((0, 0), (1, 1)),
    Just((0, 0)),
    Difference((1, 0), (1, 1)),
    Difference((0, 1), (0, 0)),
    Just((1, 1)),
    Sum((0, 0), (1, 0)),
    Sum((0, 1), (1, 1)),
];

/// The four blocks of the result, by row and column, from the terms' products.
#[inline(always)]
fn join([m1, m2, m3, m4, m5, m6, m7]: [f32; TERMS]) -> [[f32; 2]; 2] {
    [[(m1 + m4) + (m7 - m5), m3 + m5], [m2 + m4, (m1 - m2) + (m3 + m6)]]
}

/// Rows of `a` that a task packs: less than half of an L2 cache of 512 KB.
const STRIP: usize = 48;
/// Columns of `b` that are packed at once, for all threads, in the L3 cache.
const WIDTH: usize = 1024;
/// Columns that one task packs.
const PACKED_WIDTH: usize = 64;

/// Whether the product is large enough to repay the packing.
pub(crate) fn is_large(a: Mat, b: Mat) -> bool {
    a.rows.min(a.cols).min(b.cols) >= 192
}

enum Task<'a> {
    Multiply(Strip<'a>),
    Pack { to: &'a mut [f32], b: Mat<'a> },
}

/// Some rows of `a`, with a packed block of `b`.
struct Strip<'a> {
    c: MatMut<'a>,
    a: Mat<'a>,
    b: &'a [f32],
    store: Store,
}

/// What is packed of `b` at once.
#[derive(Clone)]
struct Block {
    depth: Range<usize>,
    cols: Range<usize>,
}

/// `c = a b` or `c += a b`, where each operand has contiguous rows or contiguous columns.
pub(crate) fn strassen(isa: Isa, mut c: MatMut, a: Mat, b: Mat, store: Store) {
    assert!(a.cols == b.rows && c.view().rows == a.rows && c.view().cols == b.cols && a.cols > 0);
    let depths = parts(a.cols, 2 * DEPTH, LINE);
    let blocks: Vec<_> = parts(b.cols, WIDTH, Columns::LANES)
        .flat_map(|cols| depths.clone().map(move |depth| Block { depth, cols: cols.clone() }))
        .collect();
    let Some(largest) = blocks.first() else { return };
    let block_len = Columns::of_depth(isa, largest.depth.len()).packed_len(largest.cols.len());
    with_operand_scratch(2 * block_len, |scratch| {
        let (mut ready, mut filling) = scratch.split_at_mut(block_len);
        // Each round multiplies by one block and then packs the next, in short tasks that let the
        // threads end together.
        for round in 0..=blocks.len() {
            let mut tasks = Vec::new();
            if let Some(Block { depth, cols }) = blocks[..round].last().cloned() {
                let store = store.for_part(depth.start);
                let whole = Strip { c: c.cols(cols), a: a.cols(depth), b: ready, store };
                whole.split(isa, |strip| tasks.push(Task::Multiply(strip)));
            }
            if let Some(Block { depth, cols }) = blocks.get(round).cloned() {
                let b = b.rows(depth).cols(cols);
                let pieces =
                    filling.chunks_mut(Columns::of_depth(isa, b.rows).packed_len(PACKED_WIDTH));
                let pieces = pieces.zip(steps(b.cols, PACKED_WIDTH));
                tasks.extend(pieces.map(|(to, cols)| Task::Pack { to, b: b.cols(cols) }));
            }
            for_each(tasks, |task| task.run(isa));
            std::mem::swap(&mut ready, &mut filling);
        }
    });
}

impl Task<'_> {
    fn run(self, isa: Isa) {
        match self {
            Self::Pack { to, b } => {
                let layout = Columns::of_depth(isa, b.rows);
                with_scratch(layout.staged_len(b.cols), |staged| {
                    layout.pack(isa, to, b, &OF_B, staged)
                });
            }
            Self::Multiply(strip) => {
                let (layout, a) = (Rows::of_depth(isa, strip.a.cols), strip.a);
                with_scratch(layout.packed_len(a.rows) + layout.staged_len(a.rows), |scratch| {
                    let (packed, staged) = scratch.split_at_mut(layout.packed_len(a.rows));
                    layout.pack(isa, packed, a.t(), &OF_A, staged);
                    isa.run(
                        #[inline(always)]
                        || strip.multiply(isa, packed),
                    );
                });
            }
        }
    }
}

/// For each term, those of each group of a strip.
type Products = [[Sums; STRIP / Rows::LANES]; TERMS];

impl Strip<'_> {
    /// Cuts it by rows, and by columns too if there would be too few tasks for the threads.
    fn split(self, isa: Isa, mut emit: impl FnMut(Self)) {
        let Self { mut c, a, b, store } = self;
        let (width, col_parts) =
            (c.view().cols, (2 * threads()).div_ceil(a.rows.div_ceil(STRIP).max(1)));
        for cols in parts(width, width.div_ceil(col_parts), Columns::LANES) {
            let mut c = c.take_cols(cols.len());
            let b = &b[Columns::of_depth(isa, a.cols).packed_len(cols.start)..];
            for rows in steps(a.rows, STRIP) {
                emit(Self { c: c.take_rows(rows.len()), a: a.rows(rows), b, store });
            }
        }
    }

    /// `packed` is `a`.
    #[inline(always)]
    fn multiply(mut self, isa: Isa, packed: &[f32]) {
        let (rows, columns) =
            (Rows::of_depth(isa, self.a.cols), Columns::of_depth(isa, self.a.cols));
        let (height, width) = (self.c.view().rows, self.c.view().cols);
        let OnLines(products) = &mut OnLines(Products::default());
        let shape = Shape::of(isa);
        let calls = shape.calls(height.div_ceil(2));
        let call_count = TERMS * calls.clone().count();
        let a = |group: usize| &packed[group * rows.group_len()..];
        for (index, cols) in steps(width, Columns::LANES).enumerate() {
            let (b, mut c) = (&self.b[index * columns.group_len()..], self.c.cols(cols));
            let mut results = Ahead::over(c.view(), call_count);
            let mut next = Stream::new(shape, &b[columns.factor_len()..], height.div_ceil(2));
            for (term, products) in products.iter_mut().enumerate() {
                for groups in calls.clone() {
                    results.step();
                    let (first, b) = (groups.start, columns.factor(b, term));
                    let factors = |group| rows.factor(a(first + group), term);
                    let rows_left = height - first * Rows::LANES;
                    tile::multiply(isa, &mut products[groups], rows_left, factors, b, &mut next);
                }
            }
            for (group, own) in steps(height, Rows::LANES).enumerate() {
                let products = std::array::from_fn(|term| &products[term][group]);
                write(c.rows(own), products, rows.sizes(a(group)), columns.sizes(b), self.store);
            }
        }
    }
}

#[inline(always)]
fn write(
    mut c: MatMut,
    products: [&Sums; TERMS],
    row_sizes: &[[f32; A_LANES]],
    column_sizes: &[[f32; B_LANES]],
    store: Store,
) {
    let column_sizes = [column_sizes[0], column_sizes[1]];
    for lane in 0..A_LANES {
        let mut rows = [[[0.0; B_LANES]; 2]; 2];
        let row_sizes = [row_sizes[0][lane], row_sizes[1][lane]];
        for col in 0..B_LANES {
            let blocks = join(std::array::from_fn(|term| products[term][lane][col]));
            for (i, j) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                rows[i][j][col] = blocks[i][j] * row_sizes[i] * column_sizes[j][col];
            }
        }
        for (row, values) in [lane, lane + A_LANES].into_iter().zip(&rows) {
            if row < c.view().rows {
                store.apply::<{ Columns::LANES }>(c.row(row), values.as_flattened());
            }
        }
    }
}

/// The operations a second that the tiles stand for, on operands that stay in the L1 cache.
pub(crate) fn peak(isa: Isa) -> f64 {
    let (depth, shape) = (480, Shape::of(isa));
    let (a_len, b_len) =
        (Rows::of_depth(isa, depth).factor_len(), Columns::of_depth(isa, depth).factor_len());
    let zeros = Matrix::zeros(1, b_len);
    let b = zeros.view().row(0);
    best_rate(2 * shape.groups * Rows::LANES * Columns::LANES * depth, || {
        let mut products = OnLines(Products::default());
        move || {
            for sums in &mut products.0 {
                let (sums, next) = (&mut sums[..shape.groups], &mut Stream::new(shape, b, STRIP));
                tile::multiply(isa, sums, A_LANES, |_| &b[..a_len], b, next);
            }
        }
    })
}
