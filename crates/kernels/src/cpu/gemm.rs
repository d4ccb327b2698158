//! Threaded matrix multiplication: one operand is packed into the cache, the other streams by.
//!
//! Depths here are in [words](Element). Sums are f32, and are rounded to the result's dtype once.

use std::ops::Range;

use super::ahead::Ahead;
use super::element::Element;
use super::isa::{Isa, l2_cache_bytes};
use super::matrix::{LINE, Mat, MatMut};
use super::pack::{convert, pack};
use super::parallel::{for_each, threads, with_scratch, with_shared_scratch};
use super::tile::{Store, multiply, panel_width};
use super::transpose::transpose;

/// Sums are taken in parts of at most this depth. It fixes the rounding, so it is the same on both
/// routes and on every CPU.
const DEPTH: usize = 640;
/// The most columns that a task packs, which is 1.6 MB. Each panel serves a whole strip at a time,
/// so the L3 cache is near enough for them, and the L2 cache's size does not matter.
const WIDTH: usize = 640;
/// Rows of the streamed operand that are handled together: a whole number of tiles and of lines.
const STRIP: usize = 48;
/// The rows of a tile that is a panel wide.
const TILE: usize = 6;
/// With up to this many rows, transposing them costs less than transposing the weights.
const FEW_ROWS: usize = 192;
/// Multiply-adds below which waking another thread costs more than it saves.
const SMALL: usize = 1 << 18;
/// The most rows in a task that needs f32 sums beside its result.
const MOST_SUMMED_ROWS: usize = 2048;

/// `c = a b` or `c += a b`, where each operand has contiguous rows or contiguous columns.
pub(crate) fn gemm<T: Element, C: Element>(
    isa: Isa,
    mut c: MatMut<C>,
    a: Mat<T>,
    b: Mat<T>,
    store: Store,
) {
    assert!(a.cols == b.rows && c.view().rows == a.rows && c.view().cols == b.cols);
    let threads = if a.rows * a.cols * b.cols < SMALL { 1 } else { threads() };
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

/// `0..len` in the fewest parts of at most `most`, as equal as multiples of `unit` allow.
pub(super) fn parts(
    len: usize,
    most: usize,
    unit: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let count = len.div_ceil((most / unit).max(1) * unit).max(1);
    steps(len, len.div_ceil(count).next_multiple_of(unit))
}

pub(super) fn steps(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len.div_ceil(step.max(1))).map(move |index| index * step..len.min((index + 1) * step))
}

/// Up to `count` rows of `matrix` from `start` on.
fn rows_from<T>(matrix: Mat<T>, start: usize, count: usize) -> Mat<T> {
    matrix.rows(matrix.rows.min(start)..matrix.rows.min(start + count))
}

/// The general route: blocks of `b` are packed into panels, and the rows of `a` stream by.
fn stream_rows<T: Element, C: Element>(
    isa: Isa,
    threads: usize,
    mut c: MatMut<C>,
    a: Mat<T>,
    b: Mat<T>,
    store: Store,
) {
    let (panel, words) = (panel_width(isa), a.cols.div_ceil(T::PER_WORD));
    let deepest = parts(words, DEPTH, LINE).next().map_or(1, |part| part.len());
    // Each task packs its own panels, which pays only if enough rows then use them.
    let most_row_parts = (a.rows / (4 * STRIP)).clamp(1, threads);
    let widest =
        WIDTH.min(b.cols.div_ceil(threads.div_ceil(most_row_parts)).next_multiple_of(panel));
    let col_parts: Vec<_> = parts(b.cols, widest, panel).collect();
    let mut row_parts = if col_parts.len() >= 16 * threads {
        1
    } else {
        (1..most_row_parts)
            .find(|n| (n * col_parts.len()).is_multiple_of(threads))
            .unwrap_or(most_row_parts)
    };
    let has_own_sums = C::PER_WORD > 1;
    if has_own_sums {
        row_parts *= a.rows.div_ceil(row_parts * MOST_SUMMED_ROWS);
    }
    let mut tasks = Vec::new();
    for cols in col_parts {
        let mut c = c.take_cols(cols.len());
        for rows in steps(a.rows, a.rows.div_ceil(row_parts).next_multiple_of(TILE)) {
            tasks.push((c.take_rows(rows.len()), a.rows(rows), b.cols(cols.clone())));
        }
    }
    for_each(tasks, |(mut c, a, b)| {
        let width = b.cols.next_multiple_of(panel);
        let sums_len = if has_own_sums { a.rows * width } else { 0 };
        with_scratch(deepest * (width + STRIP) + sums_len, |scratch| {
            let (panels, scratch) = scratch.split_at_mut(deepest * width);
            let (strip, own_sums) = scratch.split_at_mut(deepest * STRIP);
            for (part, depth) in parts(words, DEPTH, LINE).enumerate() {
                let values = depth.start * T::PER_WORD..a.cols.min(depth.end * T::PER_WORD);
                pack(isa, panels, panel, b.rows(values.clone()));
                let (a, panels) = (a.cols(values), &panels[..depth.len() * width]);
                for rows in steps(a.rows, STRIP) {
                    let strips = [rows.start, rows.end].map(|start| rows_from(a, start, STRIP));
                    if let Some(c) = C::floats_mut(c.rows(rows.clone())) {
                        strip_by_panels(isa, c, strips, strip, panels, store.for_part(part));
                        continue;
                    }
                    let own_sums = &mut own_sums[rows.start * width..];
                    let mut sums = MatMut::new(own_sums, rows.len(), width).take_cols(b.cols);
                    let sum_store = Store::Overwrite.for_part(part);
                    strip_by_panels(isa, sums.cols(0..b.cols), strips, strip, panels, sum_store);
                    if depth.end == words {
                        convert(isa, c.rows(rows), sums.view(), store);
                    }
                }
            }
        });
    });
}

/// `c = a panels` or `c += a panels`, while the `next` strip is fetched.
///
/// `a` is read where it lies if its rows are words. Otherwise each step of the depth would touch
/// another page, so it is first packed into `strip`, tile by tile.
fn strip_by_panels<T: Element>(
    isa: Isa,
    mut c: MatMut,
    [a, next]: [Mat<T>; 2],
    strip: &mut [f32],
    panels: &[f32],
    store: Store,
) {
    let (panel, width, depth) = (panel_width(isa), c.view().cols, a.cols.div_ceil(T::PER_WORD));
    let ahead = &mut Ahead::over(next, a.rows.div_ceil(TILE) * width.div_ceil(panel) * depth);
    let in_place = a.words();
    if in_place.is_none() {
        pack(isa, strip, TILE, a.t());
    }
    for (cols, words) in steps(width, panel).zip(panels.chunks(depth * panel)) {
        let (b, mut c) = (Mat::new(words, depth, panel).cols(0..cols.len()), c.cols(cols));
        if let Some(a) = in_place {
            multiply::<T>(isa, c, a, b, store, ahead);
            continue;
        }
        for tile in steps(a.rows, TILE) {
            let a = Mat::new(&strip[tile.start * depth..], depth, TILE).cols(0..tile.len()).t();
            multiply::<T>(isa, c.rows(tile), a, b, store, ahead);
        }
    }
}

/// `y = x w'` for few rows of `x`, as in decoding, computed as `y' = w x'`. Both are in words.
///
/// The weights are read once, in the order in which they are stored, so they need no second copy.
fn stream_weights<T: Element, C: Element>(
    isa: Isa,
    threads: usize,
    mut y: MatMut<C>,
    x: Mat,
    w: Mat,
) {
    // All of `x` is read for every few rows of `w`, so it gets half of the L2 cache.
    let resident = (l2_cache_bytes() / 2 / size_of::<f32>() / x.cols).max(64);
    for rows in parts(x.rows, resident, LINE) {
        let (mut y, x) = (y.take_rows(rows.len()), x.rows(rows));
        let panel = panel_width(isa).min(x.rows.next_multiple_of(8));
        let count = w.rows.div_ceil(16 * STRIP).next_multiple_of(threads);
        let tasks: Vec<_> = steps(w.rows, w.rows.div_ceil(count).next_multiple_of(STRIP))
            .map(|outputs| (y.take_cols(outputs.len()), w.rows(outputs)))
            .collect();
        with_shared_scratch(x.cols * x.rows.next_multiple_of(panel), |panels| {
            pack(isa, panels, panel, x.t());
            for_each(tasks, |(y, w)| weights_by_panels::<T, C>(isa, y, w, panels, panel));
        });
    }
}

/// `y' = w panels`, on one thread.
fn weights_by_panels<T: Element, C: Element>(
    isa: Isa,
    mut y: MatMut<C>,
    w: Mat,
    panels: &[f32],
    panel: usize,
) {
    let rows = y.view().rows;
    // While these rows of weights are multiplied, the next are fetched.
    let height = 2 * TILE;
    let width = rows.next_multiple_of(panel);
    let tiles = if rows <= panel_width(isa) / 2 { 1 } else { 2 * width / panel };
    with_scratch(2 * STRIP * width, |scratch| {
        let (sums, upright) = scratch.split_at_mut(STRIP * width);
        for outputs in steps(w.rows, STRIP) {
            let mut sums = MatMut::new(sums, outputs.len(), width).take_cols(rows);
            for tile in steps(outputs.len(), height) {
                let first = outputs.start + tile.start;
                let upcoming = rows_from(w, first + height, height);
                let mut ahead = Ahead::over(upcoming, tiles * w.cols);
                for (part, depth) in parts(w.cols, DEPTH, LINE).enumerate() {
                    let left = rows_from(w, first, tile.len()).cols(depth.clone());
                    for (cols, words) in steps(rows, panel).zip(panels.chunks(w.cols * panel)) {
                        let right = Mat::new(words, w.cols, panel).rows(depth.clone());
                        let (right, store) =
                            (right.cols(0..cols.len()), Store::Overwrite.for_part(part));
                        multiply::<T>(
                            isa,
                            sums.block(tile.clone(), cols),
                            left,
                            right,
                            store,
                            &mut ahead,
                        );
                    }
                }
            }
            // Rows of `y` may compete for the same cache sets, so each is written in one go.
            let mut upright = MatMut::new(upright, rows, outputs.len());
            transpose(isa, upright.rows(0..rows), sums.view());
            convert(isa, y.cols(outputs), upright.view(), Store::Overwrite);
        }
    });
}
