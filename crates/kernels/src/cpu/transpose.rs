use super::isa::Isa;
use super::matrix::{Mat, MatMut};

/// `to = from'`. The rows of `from` must be contiguous.
pub(crate) fn transpose(isa: Isa, mut to: MatMut, from: Mat) {
    assert!(to.view().rows == from.cols && to.view().cols == from.rows && from.col_stride == 1);
    let (rows_done, cols_done) = whole_squares(isa, &mut to, from);
    let whole_rows = if cols_done == from.cols { rows_done } else { 0 };
    for row in whole_rows..from.rows {
        let first = if row < rows_done { cols_done } else { 0 };
        for (col, &value) in from.row(row).iter().enumerate().skip(first) {
            to.row(col)[row] = value;
        }
    }
}

/// Transposes as many 8 x 8 squares as fit, and returns the shape that they cover.
#[cfg(target_arch = "x86_64")]
fn whole_squares(isa: Isa, to: &mut MatMut, from: Mat) -> (usize, usize) {
    use std::arch::x86_64::{__m256, __m512};

    use super::isa::Level;

    let (rows, cols) = (from.rows / 8 * 8, from.cols / 8 * 8);
    let wide_rows = match isa.level() {
        Level::Avx512Bf16 | Level::Avx512 => rows / 16 * 16,
        Level::Avx2 => 0,
        _ => return (0, 0),
    };
    let (to, from) = (to.view().rows(0..cols), from.cols(0..cols));
    // SAFETY: the levels have these instructions, the shapes were checked, and `to` is a `MatMut`.
    unsafe {
        if wide_rows > 0 {
            strips::<__m512>(to.cols(0..wide_rows), from.rows(0..wide_rows));
        }
        strips::<__m256>(to.cols(wide_rows..rows), from.rows(wide_rows..rows));
    }
    (rows, cols)
}

/// # Safety
///
/// The CPU has the instructions of `V`. `from` has a multiple of its lanes as rows and of four as
/// columns, and `to` has the transposed shape and may be written.
#[cfg(target_arch = "x86_64")]
unsafe fn strips<V: super::vector::Vector>(to: Mat, from: Mat) {
    use super::matrix::LINE;
    use super::prefetch::prefetch;

    /// How many columns ahead to prefetch. In decoding, another core has just written `from`.
    const LEAD: usize = 4 * LINE;
    // SAFETY: the caller's contract; each step reads `LANES` x 4 values and writes their places.
    unsafe {
        V::enable(
            #[inline(always)]
            || {
                for row in (0..from.rows).step_by(V::LANES) {
                    for col in (0..from.cols).step_by(4) {
                        let source = |i| from.data.wrapping_add((row + i) * from.row_stride + col);
                        let target = |i| to.data.wrapping_add((col + i) * to.row_stride + row);
                        if col + LEAD < from.cols {
                            // Each step of a line fetches for a quarter of the rows.
                            let first = col % LINE * V::LANES / LINE;
                            (0..V::LANES / 4)
                                .for_each(|i| prefetch(source(first + i).wrapping_add(LEAD)));
                        }
                        for (i, column) in V::load_columns(source).into_iter().enumerate() {
                            column.store(target(i).cast_mut());
                        }
                    }
                }
                0
            },
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn whole_squares(_: Isa, _: &mut MatMut, _: Mat) -> (usize, usize) {
    (0, 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{noise, seeded};

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn fills_its_window_and_nothing_else(rows in 1..60usize, cols in 1..100usize) {
            let (from, before) = (noise(1, &[rows, cols + 3]), noise(2, &[cols + 2, rows + 2]));
            let from = from.narrow(1, 3, cols as i64);
            let window = |all: &tch::Tensor| all.narrow(0, 1, cols as i64).narrow(1, 1, rows as i64);
            let expected = before.copy();
            window(&expected).copy_(&from.tr());
            for isa in Isa::available() {
                let after = before.copy();
                transpose(isa, MatMut::of(&mut window(&after)), Mat::of(&from));
                assert!(after.equal(&expected));
            }
        }
    }
}
