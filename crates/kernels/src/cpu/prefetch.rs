//! Prefetching: memory that will be needed next is fetched a little at a time, behind arithmetic.

use super::element::Element;
use super::matrix::{Mat, MatMut};

const LINE_BYTES: usize = 64;

/// Prefetches the rows of a matrix, step by step. It reads no address, so it may run past the end.
///
/// It covers the matrix's two halves side by side, as a core fetches two streams faster than one.
#[derive(Clone, Copy)]
pub(crate) struct Prefetcher {
    next: *const u8,
    row_end: *const u8,
    row_bytes: usize,
    stride: usize,
    /// Bytes from the first half to the second.
    half: usize,
    /// Bytes to advance for each step of a tile's depth.
    pace: usize,
}

impl Prefetcher {
    /// A prefetcher with nothing to fetch. It points at mapped memory, since prefetching an
    /// unmapped address walks the page tables.
    pub fn nothing() -> Self {
        static ANYTHING: u8 = 0;
        let next = &raw const ANYTHING;
        Self { next, row_end: next.wrapping_add(1), row_bytes: 1, stride: 0, half: 0, pace: 0 }
    }

    /// Paced to cover `matrix`, whose rows or columns are contiguous, in `steps` steps of depth.
    pub fn over<T>(matrix: Mat<T>, steps: usize) -> Self {
        let matrix = if matrix.col_stride == 1 { matrix } else { matrix.t() };
        if matrix.rows == 0 || matrix.cols == 0 {
            return Self::nothing();
        }
        let start = matrix.data.cast::<u8>();
        let offset = start.addr() % LINE_BYTES;
        let lines = |values: usize| (offset + values * size_of::<T>()).next_multiple_of(LINE_BYTES);
        let (rows, row_bytes, stride) = if matrix.row_stride == matrix.cols || matrix.rows == 1 {
            let half = lines((matrix.rows * matrix.cols).div_ceil(2));
            (1, half, half)
        } else {
            (matrix.rows.div_ceil(2), lines(matrix.cols), matrix.row_stride * size_of::<T>())
        };
        let (next, pace) = (start.wrapping_sub(offset), (rows * row_bytes).div_ceil(steps.max(1)));
        let row_end = next.wrapping_add(row_bytes);
        Self { next, row_end, row_bytes, stride, half: rows * stride, pace }
    }

    /// Fetches a line of each half, and moves on by what `steps` steps call for, but skips no line.
    #[inline(always)]
    pub(super) fn advance(&mut self, steps: usize) {
        prefetch(self.next);
        prefetch(self.next.wrapping_add(self.half));
        self.next = self.next.wrapping_add((steps * self.pace).min(LINE_BYTES));
        if self.next >= self.row_end {
            // Keeps this a branch: conditional moves would cost every step.
            std::hint::black_box(());
            self.row_end = self.row_end.wrapping_add(self.stride);
            self.next = self.row_end.wrapping_sub(self.row_bytes);
        }
    }

    /// The address at which this prefetcher will have covered its matrix. Call it before the first
    /// step.
    #[inline(always)]
    pub(super) fn end(&self) -> *const u8 {
        self.next.wrapping_add(self.half)
    }

    /// Fetches whatever is left before [`end`](Self::end).
    #[inline(always)]
    pub(super) fn finish(mut self, end: *const u8) {
        self.next = self.next.wrapping_sub(self.next.addr() % LINE_BYTES);
        self.pace = LINE_BYTES;
        while self.next < end {
            self.advance(1);
        }
    }

    /// Fetches all of `matrix`, whose rows are contiguous, at once.
    #[inline(always)]
    pub fn fetch<T>(matrix: Mat<T>) {
        for_each_line(matrix, prefetch);
    }

    /// Fetches all of `matrix` for writing, which also takes its lines from any other core that
    /// read them.
    #[inline(always)]
    pub fn fetch_to_write<T: Element>(matrix: MatMut<T>) {
        for_each_line(matrix.view(), prefetch_to_write);
    }
}

#[inline(always)]
fn for_each_line<T>(matrix: Mat<T>, visit: impl Fn(*const u8)) {
    for row in 0..matrix.rows {
        let start = matrix.data.wrapping_add(row * matrix.row_stride).cast::<u8>();
        for offset in (0..matrix.cols * size_of::<T>()).step_by(LINE_BYTES) {
            visit(start.wrapping_add(offset));
        }
    }
}

#[inline(always)]
fn prefetch_to_write(_address: *const u8) {
    // SAFETY: a prefetch never faults. CPUs that lack this one and can run torch skip it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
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
