//! Threaded GEMM: one operand is packed into the cache, and the other streams by.
//!
//! Sums are f32, and are rounded to the result's dtype once.

mod few_rows;
mod grouped;
mod many_rows;

use self::few_rows::stream_weights;
pub(crate) use self::grouped::grouped_gemm;
use self::many_rows::stream_rows;
use super::element::Element;
use super::isa::Isa;
use super::matrix::{Mat, MatMut};
use super::parallel::threads;
use super::tile::Store;

/// Sums are taken in parts of at most this many [words](Element). It decides the rounding, so it is
/// the same for few rows and for many, and on every CPU.
const DEPTH: usize = 640;
/// Rows of the streamed operand that are handled together: a whole number of tiles and of lines.
const STRIP: usize = 48;
/// With up to this many rows, transposing them costs less than transposing the weights.
const FEW_ROWS: usize = 192;
/// Multiply-adds below which waking another thread costs more than it saves.
const SMALL: usize = 1 << 18;

/// The operands of `c = a b` or `c += a b`, each with contiguous rows or contiguous columns.
pub(crate) struct Product<'a, T, C> {
    pub c: MatMut<'a, C>,
    pub a: Mat<'a, T>,
    pub b: Mat<'a, T>,
}

/// One [`Product`] on all threads.
pub(crate) fn gemm<T: Element, C: Element>(
    isa: Isa,
    c: MatMut<C>,
    a: Mat<T>,
    b: Mat<T>,
    store: Store,
) {
    let threads = if a.rows * a.cols * b.cols < SMALL { 1 } else { threads() };
    Product { c, a, b }.run(isa, threads, store);
}

impl<T: Element, C: Element> Product<'_, T, C> {
    /// With one thread it opens no parallel region, so it may be a task of one.
    fn run(self, isa: Isa, threads: usize, store: Store) {
        let Self { mut c, a, b } = self;
        assert!(a.cols == b.rows && c.view().rows == a.rows && c.view().cols == b.cols);
        if a.rows == 0 || b.cols == 0 {
        } else if a.cols == 0 {
            if store == Store::Overwrite {
                (0..a.rows).for_each(|row| c.row(row).fill(C::ZERO));
            }
        } else if store == Store::Overwrite
            && a.rows <= FEW_ROWS
            && let (Some(x), Some(w)) = (a.words(), b.t().words())
        {
            stream_weights::<T, C>(isa, threads, c, x, w);
        } else {
            stream_rows(isa, threads, c, a, b, store);
        }
    }
}
