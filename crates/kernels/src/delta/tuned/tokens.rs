//! The stages on either side of the rule, for a chunk of one key head: the convolution, the L2
//! norms and the gates before it, and the gated norm after it. All are inlined into `Isa::run`.

use std::ops::Range;

use super::head::{Head, HeadGradients};
use crate::cpu::pointwise::{self, sigmoid};
use crate::cpu::{Aligned, Element, Mat, lanes};
use crate::types::{DeltaHeads, Recurrence};

/// How one token changes one value head's state.
#[derive(Clone, Copy, Default)]
pub struct Gate {
    pub beta: f32,
    pub decay: f32,
    log_decay: f32,
    /// The derivative of `log_decay` by the projection `a`.
    slope: f32,
}

/// The rule's operands for one value head.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub q: Mat<'a>,
    pub k: Mat<'a>,
    /// `q` and `k` side by side.
    pub qk: Mat<'a>,
    pub v: Mat<'a>,
    pub gates: &'a [Gate],
}

/// A chunk's n tokens. The buffers are made once, and serve chunk after chunk.
pub struct Tokens {
    shape: DeltaHeads,
    rows: Range<usize>,
    /// [W - 1 + n, c]: the convolution's history, and then its inputs.
    window: Aligned,
    /// [n, c], as is the next.
    convolved: Aligned,
    qkv: Aligned,
    /// What each token's query and key were multiplied by.
    scales: Vec<[f32; 2]>,
    /// [g, n].
    gates: Vec<Gate>,
}

#[inline(always)]
fn silu_slope(x: f32) -> f32 {
    let open = sigmoid(x);
    open * (1.0 + x * (1.0 - open))
}

impl Tokens {
    /// For chunks of up to `most` tokens.
    pub fn new(shape: DeltaHeads, most: usize) -> Self {
        let [window, convolved, qkv] = [shape.conv_width - 1 + most, most, most]
            .map(|rows| Aligned::zeros(rows * shape.head_channels()));
        Self { shape, rows: 0..0, window, convolved, qkv, scales: Vec::new(), gates: Vec::new() }
    }

    /// The lengths that a query and a key are given.
    fn lengths(&self) -> [f32; 2] {
        [(self.shape.key_width as f32).sqrt().recip(), 1.0]
    }

    /// Computes the operands of `rows`, and advances the convolution's `history` past them.
    #[inline(always)]
    pub fn load<T: Element>(&mut self, head: &Head<T>, rows: Range<usize>, history: &mut [f32]) {
        let channels = self.shape.head_channels();
        self.rows = rows.clone();
        let (before, mut inputs) = self.window.split_at_mut(history.len());
        before.copy_from_slice(history);
        for row in rows.clone() {
            for part in &head.projections[..3] {
                let own = inputs.split_off_mut(..part.width()).expect("room for the chunk");
                for (input, x) in own.iter_mut().zip(part.row(row)) {
                    *input = x.widen();
                }
            }
        }
        history.copy_from_slice(&self.window[rows.len() * channels..][..history.len()]);
        self.convolve(head.conv);
        self.load_gates(head);
    }

    #[inline(always)]
    fn convolve(&mut self, weight: Mat) {
        let (channels, lengths) = (self.shape.head_channels(), self.lengths());
        let rows = self.convolved.chunks_mut(channels).zip(self.qkv.chunks_mut(channels));
        self.scales.clear();
        for (token, (convolved, qkv)) in rows.take(self.rows.len()).enumerate() {
            convolved.fill(0.0);
            for tap in 0..weight.height() {
                let inputs = &self.window[(token + tap) * channels..];
                pointwise::add_products(convolved, inputs, weight.row(tap));
            }
            for (y, &x) in qkv.iter_mut().zip(&*convolved) {
                *y = x * sigmoid(x);
            }
            let mut scales = lengths;
            for (x, scale) in qkv.chunks_mut(self.shape.key_width).zip(&mut scales) {
                *scale /= (lanes::dot(x, x) + Recurrence::L2_EPS as f32).sqrt();
                pointwise::scale(x, *scale);
            }
            self.scales.push(scales);
        }
    }

    #[inline(always)]
    fn load_gates<T: Element>(&mut self, head: &Head<T>) {
        let [.., b, a] = head.projections;
        self.gates.clear();
        for (member, (a_log, dt_bias)) in head.a_log.iter().zip(head.dt_bias).enumerate() {
            let rate = -a_log.exp();
            for row in self.rows.clone() {
                let step = a.row(row)[member].widen() + dt_bias;
                let log_decay = rate * (step.max(0.0) + (-step.abs()).exp().ln_1p());
                let (beta, slope) = (sigmoid(b.row(row)[member].widen()), rate * sigmoid(step));
                self.gates.push(Gate { beta, decay: lanes::exp(log_decay), log_decay, slope });
            }
        }
    }

    /// The columns of the `member`th value head, among those of its group.
    #[inline(always)]
    pub fn columns(&self, member: usize) -> Range<usize> {
        member * self.shape.value_width..(member + 1) * self.shape.value_width
    }

    #[inline(always)]
    pub fn operands(&self, member: usize) -> Operands<'_> {
        let (count, width) = (self.rows.len(), self.shape.key_width);
        let qkv = Mat::new(&self.qkv, count, self.shape.head_channels());
        let v = qkv.cols(2 * width..qkv.width()).cols(self.columns(member));
        let gates = &self.gates[member * count..][..count];
        let qk = qkv.cols(0..2 * width);
        Operands { q: qk.cols(0..width), k: qk.cols(width..2 * width), qk, v, gates }
    }

    /// `y = rms_norm(o) silu(z)`, for one token and value head.
    #[inline(always)]
    pub fn gate_output<T: Element>(
        &self,
        head: &Head<T>,
        (token, member): (usize, usize),
        o: &[f32],
        y: &mut [T],
    ) {
        let z = &head.projections[3].row(self.rows.start + token)[self.columns(member)];
        let scale = pointwise::inverse_rms(o, head.eps);
        for (((y, o), z), weight) in y[self.columns(member)].iter_mut().zip(o).zip(z).zip(head.norm)
        {
            *y = T::narrow(o * scale * weight * (z.widen() * sigmoid(z.widen())));
        }
    }

    /// Replaces `o` by its gradient.
    #[inline(always)]
    pub fn gate_output_backward<T: Element>(
        &self,
        (head, d_head): (&Head<T>, &mut HeadGradients<T>),
        (token, member): (usize, usize),
        (o, d_unit): (&mut [f32], &mut [f32]),
        d_y: Mat<T>,
    ) {
        let (row, columns, width) = (self.rows.start + token, self.columns(member), o.len());
        let [z, d_y] = [head.projections[3], d_y].map(|x| &x.row(row)[columns.start..][..width]);
        let d_z = &mut d_head.projections[3].row(row)[columns.start..][..width];
        let (weight, d_weight) = (&head.norm[..width], &mut d_head.norm[..width]);
        let (d_unit, scale) = (&mut d_unit[..width], pointwise::inverse_rms(o, head.eps));
        pointwise::scale(o, scale);
        for i in 0..width {
            let (z, d_y) = (z[i].widen(), d_y[i].widen());
            let d_normed = d_y * z * sigmoid(z);
            d_z[i] = T::narrow(d_y * o[i] * weight[i] * silu_slope(z));
            d_weight[i] += d_normed * o[i];
            d_unit[i] = d_normed * weight[i];
        }
        let along = lanes::dot(d_unit, o) / width as f32;
        for (o, d_unit) in o.iter_mut().zip(&*d_unit) {
            *o = (d_unit - *o * along) * scale;
        }
    }

    /// `d_gates` has the gradients of each token's beta and log-decay.
    #[inline(always)]
    pub fn gates_backward<T: Element>(
        &self,
        d_head: &mut HeadGradients<T>,
        member: usize,
        d_gates: &[[f32; 2]],
    ) {
        let (gates, [.., d_b, d_a]) = (self.operands(member).gates, &mut d_head.projections);
        for ((row, gate), [d_beta, d_log_decay]) in self.rows.clone().zip(gates).zip(d_gates) {
            d_b.row(row)[member] = T::narrow(d_beta * gate.beta * (1.0 - gate.beta));
            d_a.row(row)[member] = T::narrow(d_log_decay * gate.slope);
            d_head.dt_bias[member] += d_log_decay * gate.slope;
            d_head.a_log[member] += d_log_decay * gate.log_decay;
        }
    }

    /// Turns the gradient of the operands [n, c] into that of the convolution's output.
    #[inline(always)]
    fn activation_backward(&self, d_qkv: &mut [f32]) {
        let (channels, width) = (self.shape.head_channels(), self.shape.key_width);
        let rows = d_qkv.chunks_mut(channels).zip(self.qkv.chunks(channels));
        for ((d_qkv, qkv), scales) in rows.zip(&self.scales) {
            let parts = d_qkv.chunks_mut(width).zip(qkv.chunks(width));
            for ((d_y, y), (scale, length)) in parts.zip(scales.iter().zip(self.lengths())) {
                let along = lanes::dot(d_y, y) / (length * length);
                for (d_y, y) in d_y.iter_mut().zip(y) {
                    *d_y = (*d_y - y * along) * scale;
                }
            }
        }
        for (d, &x) in d_qkv.iter_mut().zip(&*self.convolved) {
            *d *= silu_slope(x);
        }
    }

    /// The backward pass of [`Self::load`] but for the gates, which uses up the gradient of the
    /// operands [n, c]. `d_history` comes as that of the history after the chunk, and leaves as that
    /// of the history before it.
    #[inline(always)]
    pub fn backward<T: Element>(
        &self,
        (head, d_head): (&Head<T>, &mut HeadGradients<T>),
        d_qkv: &mut [f32],
        d_history: &mut [f32],
    ) {
        let channels = self.shape.head_channels();
        self.activation_backward(d_qkv);
        let mut d_window = vec![0.0; d_qkv.len() + d_history.len()];
        d_window[d_qkv.len()..].copy_from_slice(d_history);
        for (token, d_convolved) in d_qkv.chunks(channels).enumerate() {
            for tap in 0..self.shape.conv_width {
                let start = (token + tap) * channels;
                pointwise::add_products(&mut d_window[start..], d_convolved, head.conv.row(tap));
                pointwise::add_products(d_head.conv.row(tap), d_convolved, &self.window[start..]);
            }
        }
        let (before, mut d_inputs) = d_window.split_at(d_history.len());
        d_history.copy_from_slice(before);
        for row in self.rows.clone() {
            for d_part in &mut d_head.projections[..3] {
                let d_part = d_part.row(row);
                let own = d_inputs.split_off(..d_part.len()).expect("the chunk's inputs");
                for (d_part, &d_input) in d_part.iter_mut().zip(own) {
                    *d_part = T::narrow(d_input);
                }
            }
        }
    }
}
