//! Prefetching: memory that will be needed next is fetched a little at a time, behind arithmetic.

use super::matrix::Mat;

const LINE_BYTES: usize = 64;

/// A walk over the rows of a matrix. Its addresses are only ever prefetched, so it may overrun.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    next: *const u8,
    row_end: *const u8,
    row_bytes: usize,
    stride: usize,
    /// Bytes to advance for each step of a tile's depth.
    pace: usize,
}

impl Ahead {
    /// It stays on real memory, since prefetching an unmapped address walks the page tables.
    pub fn nothing() -> Self {
        static ANYTHING: u8 = 0;
        let next = &raw const ANYTHING;
        Self { next, row_end: next.wrapping_add(1), row_bytes: 1, stride: 0, pace: 0 }
    }

    /// Paced to cover `matrix`, whose rows or columns are contiguous, in `steps` steps of depth.
    pub fn over<T>(matrix: Mat<T>, steps: usize) -> Self {
        let matrix = if matrix.col_stride == 1 { matrix } else { matrix.t() };
        if matrix.rows == 0 || matrix.cols == 0 {
            return Self::nothing();
        }
        let (start, stride) = (matrix.data.cast::<u8>(), matrix.row_stride * size_of::<T>());
        let offset = start.addr() % LINE_BYTES;
        let (rows, cols) = match matrix.row_stride == matrix.cols {
            true => (1, matrix.rows * matrix.cols),
            false => (matrix.rows, matrix.cols),
        };
        let row_bytes = (offset + cols * size_of::<T>()).next_multiple_of(LINE_BYTES);
        let next = start.wrapping_sub(offset);
        let stride = if rows == 1 { row_bytes } else { stride };
        let pace = (rows * row_bytes).div_ceil(steps.max(1));
        Self { next, row_end: next.wrapping_add(row_bytes), row_bytes, stride, pace }
    }

    /// Fetches one line, and moves on by what `steps` steps call for, but never skips a line.
    #[inline(always)]
    pub(super) fn advance(&mut self, steps: usize) {
        prefetch(self.next);
        self.next = self.next.wrapping_add((steps * self.pace).min(LINE_BYTES));
        if self.next >= self.row_end {
            // Keeps this a branch: conditional moves would cost every step.
            std::hint::black_box(());
            self.row_end = self.row_end.wrapping_add(self.stride);
            self.next = self.row_end.wrapping_sub(self.row_bytes);
        }
    }

    /// Fetches all that one step calls for, which may be several lines.
    #[inline(always)]
    pub fn step(&mut self) {
        (0..self.pace.div_ceil(LINE_BYTES)).for_each(|_| self.advance(1));
    }

    /// Fetches all of `matrix`, whose rows are contiguous, at once.
    #[inline(always)]
    pub fn fetch<T>(matrix: Mat<T>) {
        for row in 0..matrix.rows {
            let start = matrix.data.wrapping_add(row * matrix.row_stride).cast::<u8>();
            for offset in (0..matrix.cols * size_of::<T>()).step_by(LINE_BYTES) {
                prefetch(start.wrapping_add(offset));
            }
        }
    }
}

#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}
