//! The inner loop.

#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;

use std::ops::Range;

use super::{A_LANES, B_LANES};
use crate::cpu::isa::{Isa, Level};
use crate::cpu::ranges::parts;

/// What a tile's registers make of the operands' layout, and of the rounding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// Of each run of this many steps of depth, the first two are paired.
    pub run: usize,
    /// The lanes of `a` that lie together.
    pub rows: usize,
    /// The most groups of `a` in one call.
    pub groups: usize,
}

/// For AVX2. A pair takes half of its registers, and with more pairs it would wait for its loads.
pub const NARROW: Shape = Shape { run: 4, rows: 4, groups: 1 };
/// For AVX-512. A run is two additions and two multiplications, so both kinds of unit are full.
pub const WIDE: Shape = Shape { run: 3, rows: A_LANES, groups: 3 };

impl Shape {
    #[inline(always)]
    pub fn of(isa: Isa) -> Self {
        if isa.lanes() == B_LANES { WIDE } else { NARROW }
    }

    /// A factor's steps are a multiple of this.
    pub const fn turn(self) -> usize {
        2 * self.run
    }

    /// The groups that each call takes, of this many `rows` of a factor.
    #[inline(always)]
    pub fn calls(self, rows: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        parts(rows.div_ceil(A_LANES), self.groups, 1)
    }
}

pub type Sums = [[f32; B_LANES]; A_LANES];

/// Keeps a vector's store from touching two lines of the cache.
#[derive(Default)]
#[repr(align(64))]
pub struct OnLines<T>(pub T);

/// One tile's lanes of a [factor](super::operand).
#[derive(Clone, Copy)]
struct Lanes<'a, const N: usize> {
    paired: &'a [f32; N],
    steps: &'a [[f32; N]],
}

impl<'a, const N: usize> Lanes<'a, N> {
    /// The `tile`th of the `tiles` that `factor` holds.
    #[inline(always)]
    fn of(factor: &'a [f32], tile: usize, tiles: usize) -> Self {
        let (paired, steps) = factor.as_chunks().0.split_at(tiles);
        let depth = steps.len() / tiles;
        Self { paired: &paired[tile], steps: &steps[tile * depth..][..depth] }
    }
}

/// At least the first `rows` of `sums = a' b`, while `next` is fetched. `b` is a factor, and `a`
/// gives one for each of the groups in `sums`, which are those of one of [`Shape::calls`].
#[inline(always)]
pub fn multiply<'a>(
    isa: Isa,
    sums: &mut [Sums],
    rows: usize,
    a: impl Fn(usize) -> &'a [f32],
    b: &[f32],
    next: &mut Stream,
) {
    debug_assert!(sums.len() <= Shape::of(isa).groups);
    let b = Lanes::of(b, 0, 1);
    if Shape::of(isa) == WIDE {
        macro_rules! lanes {
            ($($group:expr),*) => { [$(Lanes::of(a($group), 0, 1)),*] };
        }
        #[cfg(target_arch = "x86_64")]
        if matches!(isa.level(), Level::Avx512Bf16 | Level::Avx512) {
            // SAFETY: `isa` proves the instructions.
            return unsafe {
                match sums.len() {
                    1 => avx512::multiply(sums, lanes![0], b, next),
                    2 => avx512::multiply(sums, lanes![0, 1], b, next),
                    _ => avx512::multiply::<{ WIDE.groups }>(sums, lanes![0, 1, 2], b, next),
                }
            };
        }
        for (group, sums) in sums.iter_mut().enumerate() {
            portable(WIDE, sums, Lanes::of(a(group), 0, 1), b);
        }
        return;
    }
    let halves = sums[0].as_chunks_mut::<{ NARROW.rows }>().0;
    for (half, sums) in halves.iter_mut().enumerate().take(rows.div_ceil(NARROW.rows)) {
        let a = Lanes::of(a(0), half, A_LANES / NARROW.rows);
        #[cfg(target_arch = "x86_64")]
        if isa.level() == Level::Avx2 {
            // SAFETY: as above.
            unsafe {
                match next.is_hurried {
                    true => avx2::multiply::<2>(sums, a, b, next),
                    false => avx2::multiply::<1>(sums, a, b, next),
                }
            };
            continue;
        }
        portable(NARROW, sums, a, b);
    }
}

/// Memory that the tiles fetch as they go. It is only ever prefetched, so it may overrun.
pub struct Stream {
    next: *const f32,
    /// Bytes from one fetch to the next, which is at most a line.
    pace: usize,
    /// Whether the rows are so few that the narrow tile fetches twice in a run of steps, not once.
    is_hurried: bool,
}

impl Stream {
    /// Paced to cover one factor of `b` while this many `rows` are multiplied by another. With up
    /// to 12 rows the narrow tile may cover only half, and leave the rest to the CPU's prefetcher.
    #[inline(always)]
    pub fn new(shape: Shape, from: &[f32], rows: usize) -> Self {
        let fetches_in_a_run = match shape {
            WIDE => WIDE.run * WIDE.calls(rows).count(),
            _ => rows.div_ceil(NARROW.rows).max(NARROW.run),
        };
        let pace = (shape.run * B_LANES * size_of::<f32>()).div_ceil(fetches_in_a_run);
        Self { next: from.as_ptr(), pace, is_hurried: rows <= 2 * NARROW.rows }
    }
}

/// The same arithmetic as the tuned tile of that shape.
fn portable<const ROWS: usize>(
    Shape { run, .. }: Shape,
    sums: &mut [[f32; B_LANES]; ROWS],
    a: Lanes<ROWS>,
    b: Lanes<B_LANES>,
) {
    for (m, sums) in sums.iter_mut().enumerate() {
        for (n, sum) in sums.iter_mut().enumerate() {
            *sum = a.paired[m] + b.paired[n];
            for (a, b) in a.steps.chunks(run).zip(b.steps.chunks(run)) {
                *sum = (a[0][m] + b[1][n]).mul_add(a[1][m] + b[0][n], *sum);
                *sum = (2..run).fold(*sum, |sum, k| a[k][m].mul_add(b[k][n], sum));
            }
        }
    }
}
