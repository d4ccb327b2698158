//! The rule for one chunk of one value head, in the letters of `plain/rule.rs`. All of it is inlined
//! into `Isa::run`.

pub mod backward;

use super::CHUNK;
use super::tokens::Operands;
use crate::cpu::Store::{self, Add, Overwrite};
use crate::cpu::{Isa, Mat, MatMut, Matrix, Prefetcher, multiply, pointwise, transpose};
use crate::types::DeltaHeads;

/// A decay below this counts as 0, since the subnormal numbers that it leads to are slow.
const NEGLIGIBLE: f32 = 1e-20;

/// `c = a b` or `c += a b`, in the top left corner of `c`.
#[inline(always)]
fn product(isa: Isa, mut c: MatMut, a: Mat, b: Mat, store: Store) {
    let c = c.block(0..a.height(), 0..b.width());
    multiply::<f32>(isa, c, a, b, store, &mut Prefetcher::nothing());
}

/// `x'`, in the top left corner of `buffer`.
#[inline(always)]
fn transposed<'a>(isa: Isa, buffer: &'a mut Matrix, x: Mat) -> Mat<'a> {
    transpose(isa, buffer.view_mut().block(0..x.width(), 0..x.height()), x);
    corner(buffer, x.width(), x.height())
}

#[inline(always)]
fn corner(buffer: &Matrix, rows: usize, columns: usize) -> Mat<'_> {
    buffer.view().rows(0..rows).cols(0..columns)
}

#[inline(always)]
fn set_scaled(to: &mut [f32], from: &[f32], factor: f32) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = from * factor;
    }
}

/// A forward pass. The buffers are made once, and serve chunk after chunk.
pub struct Rule {
    isa: Isa,
    /// K'.
    keys: Matrix,
    /// D.
    decays: [[f32; CHUNK]; CHUNK],
    from_start: [f32; CHUNK],
    /// `D * K K'`. Only the entries below the diagonal are read, as of the next.
    overlaps: Matrix,
    /// -A.
    system: Matrix,
    /// `V - a K S`.
    errors: Matrix,
    /// U.
    written: Matrix,
    /// `e U`.
    written_at_end: Matrix,
    /// P.
    scores: Matrix,
}

impl Rule {
    pub fn new(isa: Isa, shape: DeltaHeads) -> Self {
        let [overlaps, system, scores] = [(); 3].map(|()| Matrix::zeros(CHUNK, CHUNK));
        let [errors, written, written_at_end] =
            [(); 3].map(|()| Matrix::zeros(CHUNK, shape.value_width));
        let (keys, decays) = (Matrix::zeros(shape.key_width, CHUNK), [[0.0; CHUNK]; CHUNK]);
        let from_start = [0.0; CHUNK];
        Self {
            isa,
            keys,
            decays,
            from_start,
            overlaps,
            system,
            errors,
            written,
            written_at_end,
            scores,
        }
    }

    #[inline(always)]
    fn accumulate_decays(&mut self, x: Operands) {
        let (mut from_tokens, mut from_start) = ([0.0; CHUNK], 1.0);
        let flushed = |decay: f32| if decay < NEGLIGIBLE { 0.0 } else { decay };
        for (i, gate) in x.gates.iter().enumerate() {
            for decay in &mut from_tokens {
                *decay = flushed(*decay * gate.decay);
            }
            (from_tokens[i], from_start) = (1.0, flushed(from_start * gate.decay));
            (self.decays[i], self.from_start[i]) = (from_tokens, from_start);
        }
    }

    /// Finds what the tokens write to `state` [dk, dv], by forward substitution. The other methods
    /// come after this one.
    #[inline(always)]
    pub fn solve(&mut self, x: Operands, state: Mat) {
        let (isa, n) = (self.isa, x.gates.len());
        self.accumulate_decays(x);
        product(
            isa,
            self.overlaps.view_mut(),
            x.k,
            transposed(isa, &mut self.keys, x.k),
            Overwrite,
        );
        product(isa, self.errors.view_mut(), x.k, state, Overwrite);
        for (i, gate) in x.gates.iter().enumerate() {
            pointwise::multiply(self.overlaps.row_mut(i), &self.decays[i]);
            set_scaled(self.system.row_mut(i), self.overlaps.row(i), -gate.beta);
            for (error, v) in self.errors.row_mut(i).iter_mut().zip(x.v.row(i)) {
                *error = v - self.from_start[i] * *error;
            }
            set_scaled(self.written.row_mut(i), self.errors.row(i), gate.beta);
            if i > 0 {
                let mut rest = self.written.view_mut();
                let (earlier, weights) = (rest.take_rows(i), self.system.view().rows(i..i + 1));
                product(isa, rest, weights.cols(0..i), earlier.view(), Add);
            }
            set_scaled(self.written_at_end.row_mut(i), self.written.row(i), self.decays[n - 1][i]);
        }
    }

    /// The outputs, into the first rows of `o`.
    #[inline(always)]
    pub fn read(&mut self, x: Operands, state: Mat, o: &mut Matrix) {
        let (isa, n) = (self.isa, x.gates.len());
        product(isa, self.scores.view_mut(), x.q, self.keys.view().cols(0..n), Overwrite);
        product(isa, o.view_mut(), x.q, state, Overwrite);
        for i in 0..n {
            pointwise::multiply(&mut self.scores.row_mut(i)[..n], &self.decays[i]);
            pointwise::scale(o.row_mut(i), self.from_start[i]);
        }
        product(isa, o.view_mut(), corner(&self.scores, n, n), self.written.view().rows(0..n), Add);
    }

    /// Turns `state` into that after the chunk.
    #[inline(always)]
    pub fn advance(&self, x: Operands, state: &mut [f32]) {
        let n = x.gates.len();
        pointwise::scale(state, self.from_start[n - 1]);
        let state = MatMut::new(state, x.k.width(), x.v.width());
        product(self.isa, state, x.k.t(), self.written_at_end.view().rows(0..n), Add);
    }
}
