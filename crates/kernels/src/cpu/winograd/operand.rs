//! Scales an operand, and packs it for the tiles.
//!
//! A *lane* is a row of `a` or a column of `b`. A *factor* is what a tile reads: for `L` lanes,
//! minus the sum of each one's paired products, and then their steps of depth. A *group* is
//! `SIDE * L` lanes, cut into `SIDE` x `SIDE` blocks: a factor for each term of the method, then
//! what each lane's results are to be multiplied by.

use std::array::from_fn;

use super::tile::{NARROW, Shape, WIDE};
use super::{A_LANES, B_LANES};
use crate::cpu::isa::Isa;
use crate::cpu::matrix::Mat;
use crate::cpu::pack::pack_padded;

/// A block of a group: its place among the lanes, and in depth.
pub type Block = (usize, usize);

/// How one factor is made.
#[derive(Clone, Copy)]
pub enum Term {
    Just(Block),
    Sum(Block, Block),
    Difference(Block, Block),
}

/// The layout of groups of `SIDE * L` lanes, with `TERMS` factors of `steps` steps each.
#[derive(Clone, Copy)]
pub struct Groups<const L: usize, const SIDE: usize, const TERMS: usize> {
    steps: usize,
}

impl<const L: usize, const SIDE: usize, const TERMS: usize> Groups<L, SIDE, TERMS> {
    pub const LANES: usize = SIDE * L;

    #[inline(always)]
    pub fn of_depth(isa: Isa, depth: usize) -> Self {
        let depth = depth.div_ceil(SIDE);
        // Each arm divides by a constant.
        let steps = match Shape::of(isa) {
            WIDE => depth.next_multiple_of(WIDE.turn()),
            _ => depth.next_multiple_of(NARROW.turn()),
        };
        Self { steps }
    }

    pub fn factor_len(self) -> usize {
        (1 + self.steps) * L
    }

    pub fn group_len(self) -> usize {
        TERMS * self.factor_len() + Self::LANES
    }

    pub fn packed_len(self, lanes: usize) -> usize {
        lanes.div_ceil(Self::LANES) * self.group_len()
    }

    /// The scratch that [`Self::pack`] needs.
    pub fn staged_len(self, lanes: usize) -> usize {
        lanes.next_multiple_of(Self::LANES) * SIDE * self.steps
    }

    #[inline(always)]
    pub fn factor(self, group: &[f32], term: usize) -> &[f32] {
        &group[term * self.factor_len()..][..self.factor_len()]
    }

    /// What undoes the scaling of each of a group's lanes. It is 0 for a lane of zeros.
    #[inline(always)]
    pub fn sizes(self, group: &[f32]) -> &[[f32; L]] {
        group[TERMS * self.factor_len()..][..Self::LANES].as_chunks().0
    }

    /// Packs `from` [depth, lanes].
    pub fn pack(
        self,
        isa: Isa,
        to: &mut [f32],
        from: Mat,
        terms: &[Term; TERMS],
        staged: &mut [f32],
    ) {
        let staged = &mut staged[..self.staged_len(from.width())];
        pack_padded(isa, staged, L, SIDE * self.steps, from);
        let staged = staged.chunks(self.staged_len(1));
        for (to, staged) in to.chunks_mut(self.group_len()).zip(staged) {
            let (to, staged) = (to.as_chunks_mut().0, staged.as_chunks().0);
            match Shape::of(isa) {
                WIDE => isa.run(
                    #[inline(always)]
                    || self.pack_group::<{ WIDE.run }, { WIDE.rows }>(to, staged, terms),
                ),
                _ => isa.run(
                    #[inline(always)]
                    || self.pack_group::<{ NARROW.run }, { NARROW.rows }>(to, staged, terms),
                ),
            }
        }
    }

    #[inline(always)]
    fn pack_group<const RUN: usize, const ROWS: usize>(
        self,
        to: &mut [[f32; L]],
        staged: &[[f32; L]],
        terms: &[Term; TERMS],
    ) {
        /// Steps that all terms take in turn, while these are in the L1 cache.
        const STRETCH: usize = 48;
        let (factors, sizes) = to.split_at_mut(TERMS * (1 + self.steps));
        let mut scales = [[0.0; L]; SIDE];
        for (side, lanes) in staged.chunks(SIDE * self.steps).enumerate() {
            (sizes[side], scales[side]) = measure(lanes);
        }
        for start in (0..self.steps).step_by(STRETCH) {
            let len = STRETCH.min(self.steps - start);
            let block = |(side, depth): Block| {
                let steps = &staged[(side * SIDE + depth) * self.steps + start..][..len];
                (steps.as_chunks::<RUN>().0, scales[side])
            };
            for (factor, &term) in factors.chunks_mut(1 + self.steps).zip(terms) {
                let (paired, to) = factor.split_first_mut().expect("a factor");
                if start == 0 {
                    *paired = [0.0; L];
                }
                let to = to.as_flattened_mut();
                match term {
                    Term::Just(x) => {
                        let (x, scale) = block(x);
                        write::<L, RUN, ROWS>(to, paired, start, x, x, |x, _, lane| {
                            x * scale[lane]
                        });
                    }
                    Term::Sum(x, y) | Term::Difference(x, y) => {
                        let ((x, x_scale), (y, y_scale)) = (block(x), block(y));
                        let sign = if matches!(term, Term::Sum(..)) { 1.0 } else { -1.0 };
                        let y_scale: [f32; L] = from_fn(|lane| sign * y_scale[lane]);
                        write::<L, RUN, ROWS>(to, paired, start, x, y, |x, y, lane| {
                            x.mul_add(x_scale[lane], y * y_scale[lane])
                        });
                    }
                }
            }
        }
    }
}

/// Writes a factor's steps from `start` on, and takes the products of their pairs from `paired`.
#[inline(always)]
fn write<const L: usize, const RUN: usize, const ROWS: usize>(
    to: &mut [f32],
    paired: &mut [f32; L],
    start: usize,
    xs: &[[[f32; L]; RUN]],
    ys: &[[[f32; L]; RUN]],
    value: impl Fn(f32, f32, usize) -> f32,
) {
    // Each tile's lanes lie together: all of `b`'s, and `ROWS` of `a`'s.
    const { assert!(A_LANES != B_LANES) };
    let width = if L == A_LANES { ROWS } else { L };
    let (first, second) = to.split_at_mut(to.len() / L * width);
    let mut sum = *paired;
    for (index, (x, y)) in xs.iter().zip(ys).enumerate() {
        let mut run = [[0.0; L]; RUN];
        for (step, values) in run.iter_mut().enumerate() {
            for (lane, slot) in values.iter_mut().enumerate() {
                *slot = value(x[step][lane], y[step][lane], lane);
            }
        }
        // A step that both operands negate keeps its product. Doing so in every other pair stops a
        // lane with a common offset from building up a large sum, whose roundings would remain.
        let sign = if index % 2 == 0 { 1.0 } else { -1.0 };
        for lane in 0..L {
            run[1][lane] *= sign;
            sum[lane] = (-run[0][lane]).mul_add(run[1][lane], sum[lane]);
        }
        for (tile, to) in [&mut *first, &mut *second].into_iter().take(L / width).enumerate() {
            let to = &mut to[(start + index * RUN) * width..][..RUN * width];
            for (to, values) in to.chunks_exact_mut(width).zip(&run) {
                to.copy_from_slice(&values[tile * width..][..width]);
            }
        }
    }
    *paired = sum;
}

/// For each lane, a power of two near its length, and the inverse of that.
///
/// The length is taken as `sqrt(max |x| * sum |x|)`, since squares of gradients can underflow.
#[inline(always)]
fn measure<const L: usize>(steps: &[[f32; L]]) -> ([f32; L], [f32; L]) {
    const WIDTH: usize = 32;
    let (mut tops, mut totals) = ([0; WIDTH], [0.0f32; WIDTH]);
    let (whole, rest) = steps.as_flattened().as_chunks::<WIDTH>();
    for (index, value) in rest.iter().enumerate() {
        (tops[index], totals[index]) = (value.abs().to_bits(), value.abs());
    }
    for values in whole {
        for index in 0..WIDTH {
            let size = values[index].abs();
            // Such floats order as their bits do.
            tops[index] = size.to_bits().max(tops[index]);
            totals[index] += size;
        }
    }
    // If the compiler sees what follows, it narrows the loop above to match.
    let (tops, totals) = std::hint::black_box((tops, totals));
    let (mut top, mut total) = ([0; L], [0.0f32; L]);
    for (tops, totals) in tops.as_chunks::<L>().0.iter().zip(totals.as_chunks::<L>().0) {
        for lane in 0..L {
            top[lane] = tops[lane].max(top[lane]);
            total[lane] += totals[lane];
        }
    }
    let (mut sizes, mut scales) = ([0.0; L], [0.0; L]);
    for lane in 0..L {
        // The mean of two floats' bits is near their geometric mean.
        let exponent = ((top[lane] + total[lane].abs().to_bits()) >> 24).clamp(1, 253);
        sizes[lane] = f32::from_bits(if top[lane] == 0 { 0 } else { exponent << 23 });
        scales[lane] = f32::from_bits((254 - exponent) << 23);
    }
    (sizes, scales)
}
