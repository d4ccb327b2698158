//! GEMM in general: blocks of `b` are packed into panels, and the rows of `a` stream by.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;

use super::{DEPTH, STRIP};
use crate::cpu::element::Element;
use crate::cpu::isa::{Isa, l2_cache_bytes};
use crate::cpu::matrix::{LINE, Mat, MatMut};
use crate::cpu::pack::{convert, pack};
use crate::cpu::parallel::{for_each, locked, with_scratch};
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::ranges::{parts, steps};
use crate::cpu::tile::{Store, TILE, multiply, panel_width};

/// The most columns of `b` that a task packs, which take 1.6 MB at the full depth.
const WIDTH: usize = 640;
/// The most rows in a task that needs f32 sums beside its result.
const MAX_SUMMED_ROWS: usize = 2048;
/// The fewest waiting strips that another thread takes half of, since it must first pack its own
/// panels, which takes about as long as a strip.
const MIN_SHARED_STRIPS: usize = 3;

pub fn stream_rows<T: Element, C: Element>(
    isa: Isa,
    threads: usize,
    c: MatMut<C>,
    a: Mat<T>,
    b: Mat<T>,
    store: Store,
) {
    let depths = depth_parts::<T>(a.cols);
    let tasks = Task::all(isa, threads, c, a, b, &depths);
    if threads == 1 {
        return tasks.iter().for_each(|task| task.run(isa, store));
    }
    for_each(0..tasks.len() + threads - 1, |index| match tasks.get(index) {
        Some(task) => task.run(isa, store),
        None => std::iter::from_fn(|| Task::half_of_longest(&tasks))
            .for_each(|half| half.run(isa, store)),
    });
}

fn depth_parts<T: Element>(depth: usize) -> Vec<Range<usize>> {
    parts(depth, DEPTH * T::PER_WORD, LINE * T::PER_WORD).collect()
}

/// One block of the result.
struct Task<'a, T, C> {
    a: Mat<'a, T>,
    b: Mat<'a, T>,
    /// The parts of the depth, in values.
    depths: &'a [Range<usize>],
    /// The strips still to do. A strip goes to the back after each part of the depth, so all have
    /// had one part before any has the next.
    waiting: Mutex<VecDeque<Strip<'a, C>>>,
}

struct Strip<'a, C> {
    c: MatMut<'a, C>,
    /// The strip's rows of the task's `a`.
    rows: Range<usize>,
    /// The part of the depth that it needs next.
    part: usize,
}

impl<'a, T: Element, C: Element> Task<'a, T, C> {
    fn all(
        isa: Isa,
        threads: usize,
        mut c: MatMut<'a, C>,
        a: Mat<'a, T>,
        b: Mat<'a, T>,
        depths: &'a [Range<usize>],
    ) -> Vec<Self> {
        let panel = panel_width(isa);
        // Rows that need no packing cost little to read again, so their panels get half of L2.
        let resident = l2_cache_bytes() / 2 / size_of::<T>() / depths[0].len();
        let widest = if a.words().is_some() { resident.min(WIDTH) } else { WIDTH };
        // Each task packs its own panels, which pays only if enough rows then use them.
        let most_row_parts = (a.rows / (4 * STRIP)).clamp(1, threads);
        let share = b.cols.div_ceil(threads.div_ceil(most_row_parts)).next_multiple_of(panel);
        let col_parts: Vec<_> = parts(b.cols, widest.min(share), panel).collect();
        // Only the columns that do not go round the threads evenly are cut by rows.
        let left_over = col_parts.len() % threads;
        let last_row_parts = (1..most_row_parts)
            .find(|n| (n * left_over).is_multiple_of(threads))
            .unwrap_or(most_row_parts);
        let (uncut, mut tasks) = (col_parts.len() - left_over, Vec::new());
        for (index, cols) in col_parts.into_iter().enumerate() {
            let mut row_parts = if index < uncut { 1 } else { last_row_parts };
            if C::PER_WORD > 1 {
                row_parts *= a.rows.div_ceil(row_parts * MAX_SUMMED_ROWS);
            }
            let (mut c, b) = (c.take_cols(cols.len()), b.cols(cols));
            for rows in steps(a.rows, a.rows.div_ceil(row_parts).next_multiple_of(TILE)) {
                let strip =
                    |rows: Range<usize>| Strip { c: c.take_rows(rows.len()), rows, part: 0 };
                let waiting = Mutex::new(steps(rows.len(), STRIP).map(strip).collect());
                tasks.push(Self { a: a.rows(rows), b, depths, waiting });
            }
        }
        tasks
    }

    /// Work stealing: takes half the strips of the task that has most left, for a thread that has
    /// run out.
    fn half_of_longest(tasks: &[Self]) -> Option<Self> {
        let longest = tasks.iter().max_by_key(|task| locked(&task.waiting).len())?;
        // A bf16 result's unfinished sums are in one thread's scratch, so its rows must stay there.
        if C::PER_WORD > 1 && longest.depths.len() > 1 {
            return None;
        }
        let mut waiting = locked(&longest.waiting);
        let len = waiting.len();
        (len >= MIN_SHARED_STRIPS)
            .then(|| Self { waiting: Mutex::new(waiting.split_off(len.div_ceil(2))), ..*longest })
    }

    fn operand(&self, strip: &Strip<C>) -> Mat<'a, T> {
        self.a.rows(strip.rows.clone()).cols(self.depths[strip.part].clone())
    }

    /// The first strip that waits, and the operand of the one after it.
    fn next_strip(&self) -> Option<(Strip<'a, C>, Mat<'a, T>)> {
        let mut waiting = locked(&self.waiting);
        let strip = waiting.pop_front()?;
        Some((strip, waiting.front().map_or(self.a.rows(0..0), |next| self.operand(next))))
    }

    fn run(&self, isa: Isa, store: Store) {
        let (panel, deepest) = (panel_width(isa), self.depths[0].len().div_ceil(T::PER_WORD));
        let (cols, width) = (self.b.cols, self.b.cols.next_multiple_of(panel));
        let sums_len = if C::PER_WORD > 1 { self.a.rows * width } else { 0 };
        with_scratch(deepest * (width + STRIP) + sums_len, |scratch| {
            let (panels, scratch) = scratch.split_at_mut(deepest * width);
            let (staged, own_sums) = scratch.split_at_mut(deepest * STRIP);
            let mut packed_part = None;
            while let Some((mut strip, next)) = self.next_strip() {
                let (part, height) = (strip.part, strip.rows.len());
                if packed_part.replace(part) != Some(part) {
                    pack(isa, panels, panel, self.b.rows(self.depths[part].clone()));
                }
                let (operands, c) = ([self.operand(&strip), next], &mut strip.c);
                let is_last = part + 1 == self.depths.len();
                if let Some(c) = c.rows(0..height).into_f32() {
                    strip_by_panels(isa, c, operands, staged, panels, store.for_part(part));
                } else {
                    let own_sums = &mut own_sums[strip.rows.start * width..];
                    let mut sums = MatMut::new(own_sums, height, width).take_cols(cols);
                    let sum_store = Store::Overwrite.for_part(part);
                    strip_by_panels(isa, sums.cols(0..cols), operands, staged, panels, sum_store);
                    if is_last {
                        convert(isa, c.rows(0..height), sums.view(), store);
                    }
                }
                if !is_last {
                    locked(&self.waiting).push_back(Strip { part: part + 1, ..strip });
                }
            }
        });
    }
}

/// `c = a panels` or `c += a panels`, while `next` is fetched.
///
/// `a` is read where it lies if its rows are words. Otherwise each step of the depth would touch
/// another page, so it is first packed into `staged`, tile by tile.
fn strip_by_panels<T: Element>(
    isa: Isa,
    mut c: MatMut,
    [a, next]: [Mat<T>; 2],
    staged: &mut [f32],
    panels: &[f32],
    store: Store,
) {
    let (panel, width, depth) = (panel_width(isa), c.view().cols, a.cols.div_ceil(T::PER_WORD));
    let (tiles, count) = (a.rows.div_ceil(TILE), width.div_ceil(panel));
    let nth = |index: usize| Mat::new(&panels[index * depth * panel..], depth, panel);
    if let Some(a) = a.words() {
        let ahead = &mut Prefetcher::over(next, tiles * count * depth);
        for (index, cols) in steps(width, panel).enumerate() {
            let b = nth(index).cols(0..cols.len());
            multiply::<T>(isa, c.cols(cols), a, b, store, ahead);
        }
        return;
    }
    pack(isa, staged, TILE, a.t());
    // These panels are too many for the L2 cache, so most tiles fetch the following one.
    let early_tiles = tiles * 3 / 4;
    let mut ahead = Prefetcher::over(next, (tiles - early_tiles) * count * depth);
    for (index, cols) in steps(width, panel).enumerate() {
        let (b, mut c) = (nth(index).cols(0..cols.len()), c.cols(cols));
        let mut next_panel = Prefetcher::over(nth((index + 1) % count), early_tiles * depth);
        for (tile, rows) in steps(a.rows, TILE).enumerate() {
            let a = Mat::new(&staged[rows.start * depth..], depth, TILE).cols(0..rows.len()).t();
            let ahead = if tile < early_tiles { &mut next_panel } else { &mut ahead };
            multiply::<T>(isa, c.rows(rows), a, b, store, ahead);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Bf16;
    use crate::testing::{assert_close, bf16, noise};

    #[test]
    fn rows_that_change_hands_between_parts_keep_their_bits() {
        let (left, right, isa) = (noise(1, &[300, 1300]), noise(2, &[1300, 16]), Isa::best());
        let (a, b) = (Mat::<f32>::of(&left), Mat::of(&right));
        let depths = depth_parts::<f32>(1300);
        let (mut alone, mut shared) = (noise(3, &[300, 16]), noise(4, &[300, 16]));
        stream_rows::<f32, f32>(isa, 1, MatMut::of(&mut alone), a, b, Store::Overwrite);

        // The last two of seven strips have had their first part.
        let mut c = MatMut::<f32>::of(&mut shared);
        Task::all(isa, 1, c.rows(240..300), a.rows(240..300), b, &depths[..1])[0]
            .run(isa, Store::Overwrite);
        let tasks = Task::all(isa, 1, c, a, b, &depths);
        locked(&tasks[0].waiting).iter_mut().skip(5).for_each(|strip| strip.part = 1);
        let halves: Vec<_> = std::iter::from_fn(|| Task::half_of_longest(&tasks)).collect();
        assert_eq!(Vec::from_iter(halves.iter().map(|half| locked(&half.waiting).len())), [3, 2]);
        halves.iter().chain(&tasks).for_each(|task| task.run(isa, Store::Overwrite));

        assert!(shared.equal(&alone));
        assert_close(&shared, &left.mm(&right), 2e-6);
    }

    #[test]
    fn rows_of_bf16_change_hands_only_if_no_sums_are_carried_between_parts() {
        for (depth, can_share) in [(2 * DEPTH, true), (2 * DEPTH + 1, false)] {
            let [a, b, mut c] =
                [[300, depth], [depth, 16], [300, 16]].map(|shape| bf16(&noise(1, &shape)));
            let depths = depth_parts::<Bf16>(depth);
            let (c, a, b) = (MatMut::<Bf16>::of(&mut c), Mat::<Bf16>::of(&a), Mat::of(&b));
            let tasks = Task::all(Isa::best(), 1, c, a, b, &depths);
            assert_eq!(Task::half_of_longest(&tasks).is_some(), can_share);
        }
    }
}
