//! Copies between layouts and dtypes.

use super::element::Element;
use super::isa::Isa;
use super::matrix::{Mat, MatMut};
use super::prefetch::Prefetcher;
use super::tile::Store;
use super::transpose::transpose;

/// How many rows ahead of a copy to prefetch. Rows are often pages apart, which the CPU cannot
/// foresee.
const LEAD: usize = 8;

/// Copies `from` [depth, n] into panels [depth in words, `panel`] that follow each other in `to`.
/// An odd depth is padded with zeros.
pub(super) fn pack<T: Element>(isa: Isa, to: &mut [f32], panel: usize, from: Mat<T>) {
    let depth = from.rows.div_ceil(T::PER_WORD);
    let to = &mut to[..from.cols.div_ceil(panel) * depth * panel];
    match (from.col_stride, panel) {
        (1, 6) => return pack_rows::<T, 6>(isa, to, from),
        (1, 8) => return pack_rows::<T, 8>(isa, to, from),
        (1, 16) => return pack_rows::<T, 16>(isa, to, from),
        (1, 64) => return pack_rows::<T, 64>(isa, to, from),
        _ => {}
    }
    for (start, to) in (0..from.cols).step_by(panel).zip(to.chunks_mut(depth * panel)) {
        let from = from.cols(start..from.cols.min(start + panel));
        let mut to = MatMut::new(to, depth, panel).take_cols(from.cols);
        if let Some(words) = from.t().words() {
            transpose(isa, to, words);
            continue;
        }
        for (row, col) in (0..depth).flat_map(|row| (0..from.cols).map(move |col| (row, col))) {
            let at = |row| if row < from.rows { from.at(row, col) } else { T::ZERO };
            to.row(row)[col] = T::word(at(row * T::PER_WORD), at(row * T::PER_WORD + 1));
        }
    }
}

/// [`pack`] for contiguous rows. `PANEL` is a constant because a panel's row is too short for a
/// loop of unknown length.
fn pack_rows<T: Element, const PANEL: usize>(isa: Isa, to: &mut [f32], from: Mat<T>) {
    let (depth, to) = (from.rows.div_ceil(T::PER_WORD), to.as_chunks_mut::<PANEL>().0);
    isa.run(
        #[inline(always)]
        || {
            for row in 0..depth {
                let (first, last) = (row * T::PER_WORD, (row + 1) * T::PER_WORD - 1);
                if last + LEAD < from.rows {
                    Prefetcher::fetch(from.rows(first + LEAD..last + 1 + LEAD));
                }
                let (firsts, seconds) =
                    (from.row(first), (last < from.rows).then(|| from.row(last)));
                let (first_runs, second_runs) = (
                    firsts.as_chunks::<PANEL>().0,
                    seconds.unwrap_or_default().as_chunks::<PANEL>().0,
                );
                for (index, (firsts, seconds)) in first_runs.iter().zip(second_runs).enumerate() {
                    to[index * depth + row] =
                        std::array::from_fn(|i| T::word(firsts[i], seconds[i]));
                }
                for col in second_runs.len() * PANEL..from.cols {
                    let second = seconds.map_or(T::ZERO, |seconds| seconds[col]);
                    to[col / PANEL * depth + row][col % PANEL] = T::word(firsts[col], second);
                }
            }
        },
    );
}

/// `to = from` or `to += from`, rounded once. The rows of `from` must be contiguous.
pub(crate) fn convert<To: Element, From: Element>(
    isa: Isa,
    mut to: MatMut<To>,
    from: Mat<From>,
    store: Store,
) {
    assert!(to.view().rows == from.rows && to.view().cols == from.cols);
    isa.run(
        #[inline(always)]
        || {
            for row in 0..from.rows {
                for (to, from) in to.row(row).iter_mut().zip(from.row(row)) {
                    *to = To::narrow(match store {
                        Store::Overwrite => from.widen(),
                        Store::Add => from.widen() + to.widen(),
                    });
                }
            }
        },
    );
}
