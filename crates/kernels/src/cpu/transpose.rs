use super::isa::Isa;
use super::matrix::{Mat, MatMut};

/// `to = from'`. The rows of `from` must be contiguous.
pub(crate) fn transpose(isa: Isa, mut to: MatMut, from: Mat) {
    assert!(to.view().rows == from.cols && to.view().cols == from.rows && from.col_stride == 1);
    let (rows_done, cols_done) = whole_squares(isa, &mut to, from);
    for row in 0..from.rows {
        let first = if row < rows_done { cols_done } else { 0 };
        for (col, &value) in from.row(row).iter().enumerate().skip(first) {
            to.row(col)[row] = value;
        }
    }
}

/// Transposes as many 8 x 8 squares as fit, and returns the shape that they cover.
#[cfg(target_arch = "x86_64")]
fn whole_squares(isa: Isa, to: &mut MatMut, from: Mat) -> (usize, usize) {
    use std::arch::x86_64::__m256;

    use super::isa::Level;
    use super::vector::Vector;

    #[target_feature(enable = "avx2")]
    unsafe fn squares(to: Mat, from: Mat, rows: usize, cols: usize) {
        for row in (0..rows).step_by(8) {
            for col in (0..cols).step_by(4) {
                let start = |i| from.data.wrapping_add((row + i) * from.row_stride + col);
                // SAFETY: the square lies within `from`.
                let columns = unsafe { __m256::load_columns(start) };
                for (i, column) in columns.into_iter().enumerate() {
                    let at = to.data.wrapping_add((col + i) * to.row_stride + row);
                    // SAFETY: the transposed square lies within `to`.
                    unsafe { column.store(at.cast_mut()) };
                }
            }
        }
    }

    if !matches!(isa.level(), Level::Avx512Bf16 | Level::Avx512 | Level::Avx2) {
        return (0, 0);
    }
    let (rows, cols) = (from.rows / 8 * 8, from.cols / 8 * 8);
    // SAFETY: these levels include AVX2, the shapes were checked, and `to` is a `MatMut`.
    unsafe { squares(to.view(), from, rows, cols) };
    (rows, cols)
}

#[cfg(not(target_arch = "x86_64"))]
fn whole_squares(_: Isa, _: &mut MatMut, _: Mat) -> (usize, usize) {
    (0, 0)
}
