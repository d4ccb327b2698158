//! `y = x w'` on one thread, for too few rows of `x` to fill a vector.
//!
//! The [usual tile](super::tile) would spend an instruction on each weight, however few the rows.
//! This one transposes the weights in registers, so that a vector holds neighbouring outputs.

use super::element::Element;
use super::isa::Isa;
use super::matrix::{Mat, MatMut};
use super::prefetch::Prefetcher;
use super::tile::{Store, opaque};
use super::vector::{Kernel, MulAdd, Vector};

/// The most rows of `x`.
pub(super) const ROWS: usize = 8;
/// The rows of `w` in one call: whole vectors on every CPU.
pub(super) const OUTPUTS: usize = 16;
/// The columns of `w` that are transposed together.
const COLUMNS: usize = 4;

/// Whether this tile can take `w`, and is faster than the usual one: while `x` fills at most half a
/// vector.
pub(super) fn suits(isa: Isa, x_rows: usize, w: Mat) -> bool {
    x_rows <= isa.lanes() / 2 && w.rows.is_multiple_of(OUTPUTS) && w.cols.is_multiple_of(COLUMNS)
}

/// `y = x w'` or `y += x w'` in [words](Element) of `T`, where `x` is given by its columns. The
/// bits are those of the usual tile. `ahead` should be paced for `w.cols / 2` steps.
pub(super) fn multiply<T: Element>(
    isa: Isa,
    y: MatMut,
    x: &[[f32; ROWS]],
    w: Mat,
    store: Store,
    ahead: &mut Prefetcher,
) {
    let y = y.view();
    assert!(y.cols == OUTPUTS && w.rows == OUTPUTS && w.cols == x.len() && w.col_stride == 1);
    assert!(x.len().is_multiple_of(COLUMNS));
    // SAFETY: the shapes agree, and `y` came from a `MatMut`.
    unsafe { Job { y, x: x.as_chunks().0, w, store, ahead }.run_on::<T>(isa) }
}

/// One call of [`multiply`]. Its methods require the instructions of `V` and `P`, shapes that
/// agree, and sole access to `y`.
struct Job<'a> {
    y: Mat<'a>,
    x: &'a [[[f32; ROWS]; COLUMNS]],
    w: Mat<'a>,
    store: Store,
    ahead: &'a mut Prefetcher,
}

impl Kernel for Job<'_> {
    unsafe fn run<V: Vector, P: MulAdd<V>>(&mut self) {
        macro_rules! tile_of {
            ($output:ident, $($rows:literal)*) => {
                match self.y.rows {
                    $($rows => P::enable(#[inline(always)] || self.tile::<V, P, $rows>($output)),)*
                    rows => panic!("{rows} rows are not 1 to {ROWS}"),
                }
            };
        }
        let mut output = 0;
        while output < OUTPUTS {
            // SAFETY: the caller's contract; `OUTPUTS` is a whole number of vectors.
            output += unsafe { tile_of!(output, 1 2 3 4 5 6 7 8) };
        }
    }
}

impl Job<'_> {
    /// One vector of outputs from `output` on, for all `M` rows. Returns their number.
    #[inline(always)]
    unsafe fn tile<V: Vector, P: MulAdd<V>, const M: usize>(&mut self, output: usize) -> usize {
        let Self { y, x, w, store, .. } = *self;
        // SAFETY: the outputs are columns of `y` and rows of `w`, which is as deep as `x`.
        unsafe {
            let (mut sums, mut ahead) = ([V::splat(0.0); M], *self.ahead);
            // One pointer for each four rows, so that their offsets fit in registers.
            let mut w_rows =
                [0, 4, 8, 12].map(|row| w.data.wrapping_add((output + row) * w.row_stride));
            for x in x {
                (0..V::LANES / 8).for_each(|_| ahead.advance(1));
                for w_row in &mut w_rows[..V::LANES / 4] {
                    *w_row = opaque(*w_row);
                }
                let columns = V::load_columns(|row| w_rows[row / 4].add(row % 4 * w.row_stride));
                for (column, x) in columns.into_iter().zip(x) {
                    for term in 0..P::TERMS {
                        let weights = P::factor(column, term);
                        for (sum, &word) in sums.iter_mut().zip(x) {
                            *sum = P::mul_add(weights, P::factor(V::splat(word), term), *sum);
                        }
                    }
                }
                w_rows = w_rows.map(|w_row| w_row.wrapping_add(COLUMNS));
            }
            *self.ahead = ahead;
            for (row, mut sum) in sums.into_iter().enumerate() {
                let to = y.data.add(row * y.row_stride + output).cast_mut();
                if store == Store::Add {
                    sum = V::load(to).mul_add(V::splat(1.0), sum);
                }
                sum.store(to);
            }
        }
        V::LANES
    }
}
