//! Products with a weight that is packed once, in which a row's bits depend on that row alone.

use std::ops::Range;

use tch::Tensor;

use super::operand::{Groups, Term};
use super::tile::{self, OnLines, Shape, Stream, Sums};
use super::{A_LANES, B_LANES, DEPTH};
use crate::cpu::ahead::{Ahead, prefetch};
use crate::cpu::isa::Isa;
use crate::cpu::matrix::{LINE, Mat, MatMut, values, values_mut};
use crate::cpu::parallel::{for_each, in_runs, threads, with_operand_scratch, with_scratch};
use crate::cpu::ranges::{parts, steps};
use crate::cpu::tile::Store;

type Rows = Groups<A_LANES, 1, 1>;
type Columns = Groups<B_LANES, 1, 1>;
const WHOLE: [Term; 1] = [Term::Just((0, 0))];

/// Rows of `x` that pass by each factor of the weight while it is near the core.
const STRIP: usize = 64;
/// The most outputs in a piece. It is small enough to stay in the L3 cache for all strips, and to
/// be allocated where the last update's activations were.
const PIECE: usize = 768;

/// A weight [outputs, inputs].
pub(crate) struct Repacked {
    isa: Isa,
    /// The parts of the inputs. Each is scaled and summed by itself.
    depths: Vec<Range<usize>>,
    /// The floats of one group of outputs.
    group_len: usize,
    /// With their numbers of outputs. A piece is in the order in which it is read: by group of
    /// outputs, then by part.
    pieces: Vec<(usize, Tensor)>,
}

impl Repacked {
    /// A weight with fewer inputs or outputs gains nothing from it.
    pub const LEAST_SIDE: usize = 128;

    pub fn new(isa: Isa, w: Mat) -> Self {
        let depths: Vec<_> = parts(w.cols, DEPTH, LINE).collect();
        let group_len: usize =
            depths.iter().map(|d| Columns::of_depth(isa, d.len()).group_len()).sum();
        let count = w.rows.div_ceil(PIECE).next_multiple_of(threads());
        let outputs = steps(w.rows, w.rows.div_ceil(count).next_multiple_of(B_LANES));
        let empty = |len: usize| ferl_tensor::empty([len as i64], tch::kind::FLOAT_CPU);
        let mut pieces: Vec<_> = (outputs.clone())
            .map(|rows| (rows.len(), empty(rows.len().div_ceil(B_LANES) * group_len)))
            .collect();
        for_each(pieces.iter_mut().zip(outputs), |((_, piece), rows)| {
            let w = w.rows(rows);
            for (rows, to) in steps(w.rows, B_LANES).zip(values_mut(piece).chunks_mut(group_len)) {
                pack_parts::<B_LANES>(isa, to, w.rows(rows), &depths);
            }
        });
        Self { isa, depths, group_len, pieces }
    }

    /// `y = x w'` or `y += x w'`.
    pub fn multiply(&self, mut y: MatMut, x: Mat, store: Store) {
        let (isa, depths) = (self.isa, &self.depths);
        let outputs: usize = self.pieces.iter().map(|(outputs, _)| outputs).sum();
        assert!(y.view().rows == x.rows && y.view().cols == outputs);
        assert_eq!(Some(x.cols), depths.last().map(|depth| depth.end));
        let x_group_len: usize =
            depths.iter().map(|d| Rows::of_depth(isa, d.len()).group_len()).sum();
        let (packed_len, strip_len) =
            (x.rows.div_ceil(A_LANES) * x_group_len, STRIP / A_LANES * x_group_len);
        let pack = |to: &mut [f32], x: Mat| {
            for (rows, to) in steps(x.rows, A_LANES).zip(to.chunks_mut(x_group_len)) {
                pack_parts::<A_LANES>(isa, to, x.rows(rows), depths);
            }
        };
        let mut tasks = Vec::with_capacity(x.rows.div_ceil(STRIP) * outputs.div_ceil(B_LANES));
        for (outputs, w) in &self.pieces {
            let (mut y, w) = (y.take_cols(*outputs), values(w));
            for (strip, rows) in steps(x.rows, STRIP).enumerate() {
                let mut y = y.take_rows(rows.len());
                let groups = steps(*outputs, B_LANES).zip(w.chunks(self.group_len));
                tasks.extend(groups.map(|(cols, w)| (y.take_cols(cols.len()), strip, w)));
            }
        }
        let multiply = |packed: &[f32], tasks: &mut dyn Iterator<Item = &mut Task>| {
            isa.run(
                #[inline(always)]
                || {
                    let OnLines(room) = &mut OnLines::default();
                    for (y, strip, w) in tasks {
                        let x = &packed[*strip * strip_len..];
                        let x = Mat::new(x, y.view().rows.div_ceil(A_LANES), x_group_len);
                        multiply_group(isa, depths, y, x, w, store, room);
                    }
                },
            )
        };
        if x.rows <= STRIP {
            // Each thread packs a lone strip for itself sooner than it could wait for it and read
            // it from another core.
            return in_runs(&mut tasks, |tasks| {
                with_operand_scratch(packed_len, |packed| {
                    pack(packed, x);
                    multiply(packed, tasks);
                })
            });
        }
        with_operand_scratch(packed_len, |packed| {
            let strips = steps(x.rows, STRIP).zip(packed.chunks_mut(strip_len));
            for_each(strips, |(rows, to)| pack(to, x.rows(rows)));
            in_runs(&mut tasks, |tasks| multiply(packed, tasks));
        });
    }
}

/// Part of the result, with the number of its strip and its group of the weight.
type Task<'a> = (MatMut<'a>, usize, &'a [f32]);

/// A strip of `x`, with a packed group in each row, by one group of the weight, while the next of
/// those is fetched.
#[inline(always)]
fn multiply_group(
    isa: Isa,
    depths: &[Range<usize>],
    y: &mut MatMut,
    x: Mat,
    mut w: &[f32],
    store: Store,
    [sums, totals]: &mut [[Sums; STRIP / A_LANES]; 2],
) {
    let (height, shape, mut x_start) = (y.view().rows, Shape::of(isa), 0);
    let calls = shape.calls(height);
    totals[..x.rows].fill(Sums::default());
    for (part, depth) in depths.iter().enumerate() {
        let (rows, columns) =
            (Rows::of_depth(isa, depth.len()), Columns::of_depth(isa, depth.len()));
        let (b, later) = w.split_at(columns.group_len());
        let mut next = Stream::new(shape, later, height);
        let (factor, column_sizes) = (columns.factor(b, 0), &columns.sizes(b)[0]);
        // The stream stops just short of these, so they come from memory behind the first tile.
        prefetch(&factor[factor.len() - 1]);
        prefetch(column_sizes);
        let is_last = part + 1 == depths.len();
        for groups in calls.clone() {
            let own = groups.start * A_LANES..height.min(groups.end * A_LANES);
            let (x, sums) = (x.rows(groups.clone()), &mut sums[groups.clone()]);
            if is_last {
                Ahead::fetch(y.view().rows(own.clone()));
            }
            tile::multiply(
                isa,
                sums,
                own.len(),
                #[inline(always)]
                |group| rows.factor(&x.row(group)[x_start..], 0),
                factor,
                &mut next,
            );
            for (group, (totals, sums)) in totals[groups].iter_mut().zip(&*sums).enumerate() {
                add_scaled(totals, sums, &rows.sizes(&x.row(group)[x_start..])[0], *column_sizes);
            }
        }
        (w, x_start) = (later, x_start + rows.group_len());
    }
    for (row, totals) in totals.as_flattened()[..height].iter().enumerate() {
        store.apply::<B_LANES>(y.row(row), totals);
    }
}

#[inline(always)]
fn add_scaled(
    totals: &mut Sums,
    sums: &Sums,
    row_sizes: &[f32; A_LANES],
    column_sizes: [f32; B_LANES],
) {
    for ((totals, sums), size) in totals.iter_mut().zip(sums).zip(row_sizes) {
        // Or the compiler makes vectors of the columns, with gathers and scatters.
        std::hint::black_box(());
        *totals =
            std::array::from_fn(|col| (sums[col] * size).mul_add(column_sizes[col], totals[col]));
    }
}

/// Packs up to `L` rows, part after part.
fn pack_parts<const L: usize>(isa: Isa, mut to: &mut [f32], rows: Mat, depths: &[Range<usize>]) {
    with_scratch(Groups::<L, 1, 1>::of_depth(isa, DEPTH).staged_len(L), |staged| {
        for depth in depths {
            let layout = Groups::<L, 1, 1>::of_depth(isa, depth.len());
            let to = to.split_off_mut(..layout.group_len()).expect("room for each part");
            layout.pack(isa, to, rows.cols(depth.clone()).t(), &WHOLE, staged);
        }
    });
}
