//! GEMM for decoding: the few rows of `x` are packed, and the weights stream by.

use super::{DEPTH, STRIP};
use crate::cpu::element::Element;
use crate::cpu::isa::{Isa, l2_cache_bytes};
use crate::cpu::matrix::{LINE, Mat, MatMut};
use crate::cpu::pack::{convert, pack};
use crate::cpu::parallel::{in_runs, with_operand_scratch, with_scratch};
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::ranges::{parts, steps};
use crate::cpu::tile::{Store, TILE, multiply, panel_width};
use crate::cpu::transpose::transpose;
use crate::cpu::transposing_tile::{self, OUTPUTS, ROWS};

/// `y = x w'`, where `x` and `w` are given in [words](Element) of `T`.
///
/// The weights are read once, in the order in which they are stored, so they need no second copy.
pub fn stream_weights<T: Element, C: Element>(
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
        let panel = panel_width(isa).min(x.rows.next_multiple_of(ROWS));
        let transposes_weights = transposing_tile::suits(isa, x.rows, w);
        // A GEMM that is not worth a second thread is one task.
        let task_len = if threads == 1 { w.rows } else { STRIP };
        let mut tasks: Vec<_> = steps(w.rows, task_len)
            .map(|outputs| (y.take_cols(outputs.len()), w.rows(outputs.start..w.rows)))
            .collect();
        // Each thread packs all of `x`, which takes no longer than waiting for one to do it.
        in_runs(&mut tasks, |tasks| {
            with_operand_scratch(x.cols * x.rows.next_multiple_of(panel), |panels| {
                pack(isa, panels, panel, x.t());
                tasks.for_each(|(y, w)| match transposes_weights {
                    true => panel_by_weights::<T, C>(isa, y, panels.as_chunks().0, *w),
                    false => weights_by_panels::<T, C>(isa, y, *w, panels, panel),
                })
            })
        });
    }
}

/// `y = panel' w'`, on one thread. Any further rows of `w` are only fetched.
fn panel_by_weights<T: Element, C: Element>(
    isa: Isa,
    y: &mut MatMut<C>,
    panel: &[[f32; ROWS]],
    w: Mat,
) {
    let mut sums = [0.0; ROWS * OUTPUTS];
    let mut sums = MatMut::new(&mut sums, y.view().rows, OUTPUTS);
    for outputs in steps(y.view().cols, OUTPUTS) {
        let mut ahead = Prefetcher::over(rows_from(w, outputs.end, OUTPUTS), w.cols / 2);
        for (part, depth) in parts(w.cols, DEPTH, LINE).enumerate() {
            let (x, w) = (&panel[depth.clone()], w.rows(outputs.clone()).cols(depth));
            let (sums, store) = (sums.cols(0..OUTPUTS), Store::Overwrite.for_part(part));
            transposing_tile::multiply::<T>(isa, sums, x, w, store, &mut ahead);
        }
        convert(isa, y.cols(outputs), sums.view(), Store::Overwrite);
    }
}

/// `y' = w panels`, on one thread. Any further rows of `w` are only fetched.
fn weights_by_panels<T: Element, C: Element>(
    isa: Isa,
    y: &mut MatMut<C>,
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
        for outputs in steps(y.view().cols, STRIP) {
            let mut sums = MatMut::new(sums, outputs.len(), width).take_cols(rows);
            // Each tile prefetches some rows of `y`, since all at once would stall the core.
            let mut shares = steps(rows, rows.div_ceil(outputs.len().div_ceil(height)));
            for tile in steps(outputs.len(), height) {
                Prefetcher::fetch_to_write(
                    y.block(shares.next().unwrap_or_default(), outputs.clone()),
                );
                let first = outputs.start + tile.start;
                let upcoming = rows_from(w, first + height, height);
                let mut ahead = Prefetcher::over(upcoming, tiles * w.cols);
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
            // Rows of `y` may compete for the same cache sets, so lines are written in one go: by
            // the transposition itself where a vector fills a line, and otherwise from a copy.
            if isa.lanes() == LINE
                && let Some(y) = y.cols(outputs.clone()).into_f32()
            {
                transpose(isa, y, sums.view());
                continue;
            }
            let mut upright = MatMut::new(upright, rows, outputs.len());
            transpose(isa, upright.rows(0..rows), sums.view());
            convert(isa, y.cols(outputs), upright.view(), Store::Overwrite);
        }
    });
}

/// Up to `count` rows of `matrix` from `start` on.
fn rows_from<T>(matrix: Mat<T>, start: usize, count: usize) -> Mat<T> {
    matrix.rows(matrix.rows.min(start)..matrix.rows.min(start + count))
}
