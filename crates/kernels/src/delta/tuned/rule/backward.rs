//! The backward pass of a [`Rule`]. A token's log-decay is in every path from an earlier token, or
//! from the chunk's start, to that token, a later one or the chunk's end. Its gradient is the sum
//! over those paths alone, since a difference of running sums would cancel.

use super::{Rule, corner, product, set_scaled, transposed};
use crate::cpu::Store::{Add, Overwrite};
use crate::cpu::{Mat, MatMut, Matrix, lanes, pointwise};
use crate::delta::tuned::CHUNK;
use crate::delta::tuned::tokens::Operands;
use crate::types::DeltaHeads;

/// The gradients of one value head's operands. Those of the queries and keys are added to.
pub struct Gradients<'a> {
    pub q: MatMut<'a>,
    pub k: MatMut<'a>,
    pub v: MatMut<'a>,
    /// Those of each token's beta and log-decay.
    pub gates: &'a mut [[f32; 2]],
}

/// The buffers of a backward pass.
pub struct Backward {
    /// The gradient of the system's right side.
    d_right: Matrix,
    /// The gradients of `Q K'` and `K K'`.
    d_qk: Matrix,
    d_kk: Matrix,
    /// [n, dk]: one term of the queries' or the keys' gradient.
    term: Matrix,
    transposed: Matrix,
}

impl Backward {
    pub fn new(DeltaHeads { key_width, value_width, .. }: DeltaHeads) -> Self {
        let [d_right, d_qk, d_kk, term] =
            [value_width, CHUNK, CHUNK, key_width].map(|width| Matrix::zeros(CHUNK, width));
        let transposed = Matrix::zeros(value_width, key_width.max(CHUNK));
        Self { d_right, d_qk, d_kk, term, transposed }
    }

    /// After `rule` has solved and read from `state`. `d_state` comes as the gradient of the state
    /// after the chunk, and leaves as that of `state`. `d_o` is used up.
    #[inline(always)]
    pub fn run(
        &mut self,
        (rule, x): (&Rule, Operands),
        (state, d_state): (&[f32], &mut [f32]),
        d_o: &mut Matrix,
        mut d_x: Gradients,
    ) {
        let n = x.gates.len();
        let through = rule.from_start[n - 1] * lanes::dot(state, d_state);
        d_x.gates.fill([0.0, through]);
        let d_end = Mat::new(d_state, x.k.width(), x.v.width());
        self.solve(rule, x, d_end, d_o.view().rows(0..n));
        self.between_tokens(rule, x, d_o.view().rows(0..n), &mut d_x);
        self.with_end(rule, x, d_end, &mut d_x);
        self.with_start(rule, x, (state, d_state), d_o, &mut d_x);
    }

    /// Finds `d_right` by back substitution.
    #[inline(always)]
    fn solve(&mut self, rule: &Rule, x: Operands, d_end: Mat, d_o: Mat) {
        let (isa, n) = (rule.isa, x.gates.len());
        product(isa, self.d_right.view_mut(), x.k, d_end, Overwrite);
        for i in 0..n {
            pointwise::scale(self.d_right.row_mut(i), rule.decays[n - 1][i]);
        }
        product(isa, self.d_right.view_mut(), corner(&rule.scores, n, n).t(), d_o, Add);
        for i in (0..n - 1).rev() {
            let mut later = self.d_right.view_mut();
            let mut rest = later.take_rows(i + 1);
            let weights = rule.system.view().t().rows(i..i + 1).cols(i + 1..n);
            product(isa, rest.rows(i..i + 1), weights, later.view().rows(0..n - i - 1), Add);
        }
    }

    /// The gradients by way of `A` and `P`, and those of the values.
    #[inline(always)]
    fn between_tokens(&mut self, rule: &Rule, x: Operands, d_o: Mat, d_x: &mut Gradients) {
        let (isa, n) = (rule.isa, x.gates.len());
        let written = transposed(isa, &mut self.transposed, rule.written.view().rows(0..n));
        product(isa, self.d_qk.view_mut(), d_o, written, Overwrite);
        product(isa, self.d_kk.view_mut(), self.d_right.view().rows(0..n), written, Overwrite);
        // For each earlier token, the gradient along the paths from it to token i or a later one.
        let mut paths = [0.0; CHUNK];
        for (i, gate) in x.gates.iter().enumerate().rev() {
            let (d_qk, d_kk) = (&mut self.d_qk.row_mut(i)[..n], &mut self.d_kk.row_mut(i)[..n]);
            pointwise::add_products(&mut paths[..i], d_qk, rule.scores.row(i));
            pointwise::add_products(&mut paths[..i], d_kk, rule.system.row(i));
            let [d_beta, d_log_decay] = &mut d_x.gates[i];
            *d_log_decay += lanes::sum(&paths[..i], |path| path);
            *d_beta = lanes::dot(self.d_right.row(i), rule.errors.row(i))
                - lanes::dot(&d_kk[..i], &rule.overlaps.row(i)[..i]);
            pointwise::multiply(d_qk, &rule.decays[i]);
            pointwise::multiply(d_kk, &rule.decays[i]);
            pointwise::scale(d_kk, -gate.beta);
            d_kk[i] = 0.0;
            set_scaled(d_x.v.row(i), self.d_right.row(i), gate.beta);
        }
        let (d_qk, d_kk) = (corner(&self.d_qk, n, n), corner(&self.d_kk, n, n));
        product(isa, d_x.q.rows(0..n), d_qk, x.k, Add);
        for (weights, rows) in [(d_qk.t(), x.q), (d_kk, x.k), (d_kk.t(), x.k)] {
            product(isa, d_x.k.rows(0..n), weights, rows, Add);
        }
    }

    /// The gradients by way of the state after the chunk.
    #[inline(always)]
    fn with_end(&mut self, rule: &Rule, x: Operands, d_end: Mat, d_x: &mut Gradients) {
        let (isa, n) = (rule.isa, x.gates.len());
        let d_end = transposed(isa, &mut self.transposed, d_end);
        product(isa, self.term.view_mut(), rule.written_at_end.view().rows(0..n), d_end, Overwrite);
        let mut paths = 0.0;
        for i in 0..n {
            d_x.gates[i][1] += paths;
            paths += lanes::dot(self.term.row(i), x.k.row(i));
            pointwise::add(d_x.k.row(i), self.term.row(i));
        }
    }

    /// The gradients by way of `a Q S` and `a K S`, and that of the state `S` before the chunk.
    #[inline(always)]
    fn with_start(
        &mut self,
        rule: &Rule,
        x: Operands,
        (state, d_state): (&[f32], &mut [f32]),
        d_o: &mut Matrix,
        d_x: &mut Gradients,
    ) {
        let (isa, n, height, width) = (rule.isa, x.gates.len(), x.k.width(), x.v.width());
        for (i, gate) in x.gates.iter().enumerate() {
            pointwise::scale(d_o.row_mut(i), rule.from_start[i]);
            pointwise::scale(self.d_right.row_mut(i), -gate.beta * rule.from_start[i]);
        }
        pointwise::scale(d_state, rule.from_start[n - 1]);
        let state = transposed(isa, &mut self.transposed, Mat::new(state, height, width));
        let readers = [(x.q, &mut d_x.q, d_o.view()), (x.k, &mut d_x.k, self.d_right.view())];
        for (reader, d_reader, d_read) in readers {
            let d_read = d_read.rows(0..n);
            product(isa, MatMut::new(d_state, height, width), reader.t(), d_read, Add);
            product(isa, self.term.view_mut(), d_read, state, Overwrite);
            let mut paths = 0.0;
            for i in (0..n).rev() {
                paths += lanes::dot(self.term.row(i), reader.row(i));
                d_x.gates[i][1] += paths;
                pointwise::add(d_reader.row(i), self.term.row(i));
            }
        }
    }
}
