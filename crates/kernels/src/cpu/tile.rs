//! The GEMM microkernel: one thread, on operands that are already in the CPU's cache.

use std::time::{Duration, Instant};

use super::element::Element;
use super::isa::Isa;
use super::matrix::{LINE, Mat, MatMut, Matrix};
use super::parallel::{for_each, threads};
use super::prefetch::{Prefetcher, prefetch};
use super::vector::{Kernel, MulAdd, Vector};

/// Whether a result overwrites its destination or is added to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Store {
    Overwrite,
    Add,
}

impl Store {
    /// For the `part`th term of a sum: only the first may overwrite.
    pub fn for_part(self, part: usize) -> Self {
        if part == 0 { self } else { Self::Add }
    }
}

/// The rows of a register tile whose width is one panel.
pub(super) const TILE: usize = 6;

/// The width of `b` at which a tile uses the registers best.
pub(super) fn panel_width(isa: Isa) -> usize {
    if isa.lanes() == 16 { 64 } else { 16 }
}

/// `c = a b` or `c += a b`, where `a` and `b` hold [words](Element) of `T`. `a` may have any
/// strides; the rows of `b` must be contiguous.
///
/// Each value is one chain of fused multiply-adds in order of depth, whatever the shapes.
#[inline]
pub(crate) fn multiply<T: Element>(
    isa: Isa,
    c: MatMut,
    a: Mat,
    b: Mat,
    store: Store,
    ahead: &mut Prefetcher,
) {
    let c = c.view();
    assert!(a.rows == c.rows && a.cols == b.rows && b.cols == c.cols && b.col_stride == 1);
    // SAFETY: the shapes agree, and `c` came from a `MatMut`.
    unsafe { Job { c, a, b, store, ahead }.run_on::<T>(isa) }
}

/// `multiply` of f32, while all of `next`, whose rows are contiguous, is fetched.
#[inline]
pub(crate) fn multiply_fetching<T>(
    isa: Isa,
    c: MatMut,
    a: Mat,
    b: Mat,
    store: Store,
    next: Mat<T>,
) {
    let tiles = a.rows.div_ceil(TILE) * b.cols.div_ceil(panel_width(isa));
    let mut ahead = Prefetcher::over(next, tiles * a.cols);
    let end = ahead.end();
    multiply::<f32>(isa, c, a, b, store, &mut ahead);
    ahead.finish(end);
}

/// The microkernel's FLOP/s on all threads, with operands that stay in the L1 cache.
pub(crate) fn peak<T: Element>(isa: Isa) -> f64 {
    let (rows, depth, cols) = (TILE, 512, panel_width(isa));
    let zeros = Matrix::zeros(rows, depth);
    let (a, mut b) = (zeros.view(), zeros.view().cols(0..cols));
    (b.rows, b.row_stride) = (depth, 0);
    best_rate(2 * rows * depth * T::PER_WORD * cols, || {
        let mut c = Matrix::zeros(rows, cols);
        move || multiply::<T>(isa, c.view_mut(), a, b, Store::Add, &mut Prefetcher::nothing())
    })
}

/// The FLOP/s of all threads together, in the best of a few short trials. Each thread repeats a job
/// that it gets from `job`, and that does this many `operations`.
fn best_rate<F: FnMut()>(operations: usize, job: impl Fn() -> F + Sync) -> f64 {
    let rates = (0..6).map(|_| {
        let (start, mut counts) = (Instant::now(), vec![0; threads()]);
        for_each(&mut counts, |total| {
            let (mut job, mut count) = (job(), 0);
            while start.elapsed() < Duration::from_micros(500) || count == 0 {
                (0..8).for_each(|_| job());
                count += 8;
            }
            *total = count;
        });
        (operations * counts.iter().sum::<usize>()) as f64 / start.elapsed().as_secs_f64()
    });
    rates.fold(0.0, f64::max)
}

/// One call of [`multiply`]. Its methods require the instructions of `V` and `P`, shapes that
/// agree, and sole access to `c`.
struct Job<'a> {
    c: Mat<'a>,
    a: Mat<'a>,
    b: Mat<'a>,
    store: Store,
    ahead: &'a mut Prefetcher,
}

impl Kernel for Job<'_> {
    unsafe fn run<V: Vector, P: MulAdd<V>>(&mut self) {
        let mut col = 0;
        while col < self.c.cols {
            let width = (self.c.cols - col).min(V::REGISTERS / 8 * V::LANES);
            // SAFETY: the caller's contract; each arm covers exactly `width` columns from `col`.
            unsafe {
                match (width.div_ceil(V::LANES), width.is_multiple_of(V::LANES)) {
                    (4, true) if const { V::REGISTERS == 32 } => {
                        self.panel::<V, P, 4, true>(col, width)
                    }
                    (4, false) if const { V::REGISTERS == 32 } => {
                        self.panel::<V, P, 4, false>(col, width)
                    }
                    (3, _) if const { V::REGISTERS == 32 } => {
                        self.panel::<V, P, 3, false>(col, width)
                    }
                    (2, true) => self.panel::<V, P, 2, true>(col, width),
                    (2, false) => self.panel::<V, P, 2, false>(col, width),
                    (_, true) => self.panel::<V, P, 1, true>(col, width),
                    _ => self.panel::<V, P, 1, false>(col, width),
                }
            }
            col += width;
        }
    }
}

impl Job<'_> {
    /// All rows of `width` columns, which take `N` vectors; the last is whole if `FULL`.
    #[inline(always)]
    unsafe fn panel<V: Vector, P: MulAdd<V>, const N: usize, const FULL: bool>(
        &mut self,
        col: usize,
        width: usize,
    ) {
        let last = width - (N - 1) * V::LANES;
        let mut row = 0;
        // Each tile is a function of its own, so that its loop has all the registers.
        macro_rules! tile {
            ($rows:literal) => {
                P::enable(
                    #[inline(always)]
                    || self.tile::<V, P, $rows, N, FULL>(row, col, last),
                )
            };
        }
        while row < self.c.rows {
            // SAFETY: the caller's contract; no arm takes more rows than are left.
            row += unsafe {
                match self.c.rows - row {
                    12.. if const { 13 * N < V::REGISTERS } => tile!(12),
                    6.. => tile!(6),
                    4.. => tile!(4),
                    3 => tile!(3),
                    2 => tile!(2),
                    _ => tile!(1),
                }
            };
        }
    }

    /// `M` rows of `N` vectors, summed in registers. The last vector has `last` lanes. Returns `M`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<V: Vector, P: MulAdd<V>, const M: usize, const N: usize, const FULL: bool>(
        &mut self,
        row: usize,
        col: usize,
        last: usize,
    ) -> usize {
        let Self { c, a, b, store, .. } = *self;
        let whole = |n: usize| FULL || n + 1 < N;
        // SAFETY: the tile lies within `c`, so its rows are within `a` and its columns within `b`.
        unsafe {
            let c_tile = c.data.add(row * c.row_stride + col).cast_mut();
            for m in 0..M {
                for line in 0..(N * V::LANES).div_ceil(LINE) {
                    prefetch(c_tile.wrapping_add(m * c.row_stride + line * LINE));
                }
            }
            let mut sums = [[V::splat(0.0); N]; M];
            // One pointer for each six rows, so that their offsets fit in registers.
            let mut a_cols = [row, row + 6].map(|row| a.data.wrapping_add(row * a.row_stride));
            let mut b_row = b.data.wrapping_add(col);
            macro_rules! step {
                () => {
                    for term in 0..P::TERMS {
                        for a_col in &mut a_cols[..M.div_ceil(6)] {
                            *a_col = opaque(*a_col);
                        }
                        b_row = opaque(b_row);
                        let mut right = [V::splat(0.0); N];
                        for n in 0..N {
                            let from = b_row.add(n * V::LANES);
                            let words =
                                if whole(n) { V::load(from) } else { V::load_first(from, last) };
                            right[n] = P::factor(words, term);
                        }
                        for m in 0..M {
                            let word = *a_cols[m / 6].add(m % 6 * a.row_stride);
                            let left = P::factor(V::splat(word), term);
                            for n in 0..N {
                                sums[m][n] = P::mul_add(left, right[n], sums[m][n]);
                            }
                        }
                    }
                    a_cols = a_cols.map(|a_col| a_col.wrapping_add(a.col_stride));
                    b_row = b_row.wrapping_add(b.row_stride);
                };
            }
            if a.cols % 2 == 1 {
                step!();
            }
            let mut ahead = *self.ahead;
            // With one step in a turn, the compiler moves the sums through the stack.
            for _ in 0..a.cols / 2 {
                ahead.advance(2);
                step!();
                step!();
            }
            *self.ahead = ahead;
            for m in 0..M {
                for n in 0..N {
                    let to = c_tile.add(m * c.row_stride + n * V::LANES);
                    let mut sum = sums[m][n];
                    if store == Store::Add {
                        let old = if whole(n) { V::load(to) } else { V::load_first(to, last) };
                        sum = old.mul_add(V::splat(1.0), sum);
                    }
                    if whole(n) { sum.store(to) } else { sum.store_first(to, last) }
                }
            }
        }
        M
    }
}

/// Returns `pointer`, hidden from the optimiser. The compiler would otherwise reach each row by
/// adding to the address of the one before, a chain that takes longer than the arithmetic.
#[inline(always)]
#[allow(unused_mut, clippy::pointers_in_nomem_asm_block)]
pub(super) fn opaque(mut pointer: *const f32) -> *const f32 {
    // SAFETY: there is no instruction.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) pointer, options(nomem, nostack, preserves_flags));
    }
    pointer
}
