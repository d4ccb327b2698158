//! What surrounds the chunked [`Rule`]: the convolution, the gates and the norms.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::plan::Plan;
use super::rule::{Operands, Rule};
use crate::cpu::pieces;
use crate::delta::weights::{ByHead, split_channels, split_heads};
use crate::norm::plain as rms_norm;
use crate::types::{DeltaHeads, Norm, Recurrence};

/// The operands of some key heads, which are computed together. Hk and Hv count these alone.
pub struct Wave {
    range: Range<usize>,
    pub heads: DeltaHeads,
    /// The projections q, k, v, z, b and a, each [T, Hk, one key head's columns].
    parts: Vec<Tensor>,
    weights: ByHead,
    norm: Norm,
}

fn select(x: &Tensor, dim: i64, heads: &Range<usize>) -> Tensor {
    x.narrow(dim, heads.start as i64, heads.len() as i64)
}

impl Wave {
    pub fn all(plan: &Plan, x: Recurrence) -> Vec<Self> {
        let (parts, all) = (split_heads(x.heads, x.projections, 6), ByHead::new(&x));
        let wave = |range: Range<usize>| {
            let [conv, dt_bias, a_log] =
                [&all.conv, &all.dt_bias, &all.a_log].map(|weight| select(weight, 0, &range));
            Self {
                heads: DeltaHeads {
                    key: range.len(),
                    value: range.len() * x.heads.group(),
                    ..x.heads
                },
                parts: parts.iter().map(|part| select(part, 1, &range)).collect(),
                weights: ByHead { conv, dt_bias, a_log, norm: all.norm.shallow_clone() },
                norm: Norm::new(x.eps),
                range,
            }
        };
        pieces(0..x.heads.key, plan.heads_at_once(x.heads.key)).map(wave).collect()
    }

    /// This wave's share of `x`, whose dimension `dim` has all key heads.
    pub fn select(&self, x: &Tensor, dim: i64) -> Tensor {
        select(x, dim, &self.range)
    }
}

/// What a forward pass computes for each token, in f32 but for its output.
pub struct Pass {
    wave: Wave,
    /// The inputs that each of the convolution's W taps meets, oldest first. Each is [T, Hk, c].
    pub taps: Vec<Tensor>,
    convolved: Tensor,
    /// [T, Hk, g], as are the next two.
    beta: Tensor,
    /// `a + dt_bias`.
    step: Tensor,
    log_decay: Tensor,
    /// [T, Hk, g, dv], as is the next.
    z: Tensor,
    o: Tensor,
    /// [T, Hv dv].
    pub output: Tensor,
}

/// The weights and the constants with which an RMS norm gives the queries and the keys their lengths.
fn l2_norms(heads: DeltaHeads, like: &Tensor) -> ([Tensor; 2], Norm) {
    let (width, one) =
        (heads.key_width as f64, ferl_tensor::zeros([1], (Kind::Float, like.device())) + 1);
    ([&one / width, &one / width.sqrt()], Norm::new(Recurrence::L2_EPS / width))
}

impl Pass {
    pub fn from_zeros(plan: &Plan, x: Wave) -> (Self, Rule) {
        let [matrices, history] = [x.heads.head_state()[0], x.heads.head_channels()].map(|len| {
            let size = [plan.roots(), x.heads.key as i64, len as i64];
            ferl_tensor::zeros(size, (Kind::Float, x.parts[0].device()))
        });
        Self::new(plan, x, &matrices, &history)
    }

    /// Before the roots, the states are `matrices` [roots, Hk, g dk dv] and `history` [rows, Hk, c].
    pub fn new(plan: &Plan, wave: Wave, matrices: &Tensor, history: &Tensor) -> (Self, Rule) {
        let (heads, weights, group) = (wave.heads, &wave.weights, wave.heads.group() as i64);
        let parts = Vec::from_iter(wave.parts.iter().map(|part| part.to_kind(Kind::Float)));
        let taps = taps(plan, heads, &Tensor::cat(&parts[..3], 2), history);
        let terms = taps.iter().zip(weights.conv.unbind(1)).map(|(tap, weight)| tap * weight);
        let convolved = terms.reduce(|sum, term| sum + term).expect("a tap");
        let (beta, step) = (parts[4].sigmoid(), &parts[5] + &weights.dt_bias);
        let log_decay = -weights.a_log.exp() * step.softplus();

        let qkv = split_channels(heads, &convolved.silu());
        let (gains, l2) = l2_norms(heads, &convolved);
        let [q, k] = [0, 1].map(|part| rms_norm::forward(&qkv[part], &gains[part], l2));
        let [q, k, v, rate, decay] =
            [(&q, 1), (&k, 1), (&qkv[2], group), (&beta, group), (&log_decay, group)]
                .map(|(operand, heads)| plan.chunked(&operand.unflatten(2, [heads, -1])));
        let initial = matrices.unflatten(2, [group, heads.key_width as i64, -1]);
        let rule = Rule::new(plan, Operands { q, k, v, beta: rate, log_decay: decay }, &initial);

        let (o, z) = (plan.unchunked(&rule.output()), parts[3].unflatten(2, [group, -1]));
        let output = rms_norm::forward(&o, &weights.norm, wave.norm) * z.silu();
        let output = output.flatten(1, 3).to_kind(wave.parts[0].kind()).contiguous();
        (Self { wave, taps, convolved, beta, step, log_decay, z, o, output }, rule)
    }

    /// The gradients of the wave's six projections and of its weights. `d_y` is f32 [T, Hk, g dv].
    pub fn backward(&self, plan: &Plan, rule: Rule, d_y: &Tensor) -> (Vec<Tensor>, ByHead) {
        let Self { wave: Wave { heads, weights, norm, .. }, z, beta, step, log_decay, o, .. } =
            self;
        let d_y = d_y.view_as(o);
        let d_z = z.silu_backward(&(&d_y * rms_norm::forward(o, &weights.norm, *norm)));
        let (d_o, d_norm) = rms_norm::backward(&(d_y * z.silu()), o, &weights.norm, *norm);
        let d = rule.backward(plan, &plan.chunked(&d_o));
        let [d_q, d_k, d_v, d_beta, d_log_decay] =
            [d.q, d.k, d.v, d.beta, d.log_decay].map(|d| plan.unchunked(&d).flatten(2, 3));
        let d_b = d_beta * beta * (1.0 - beta);
        let d_a = -&d_log_decay * weights.a_log.exp() * step.sigmoid();
        let (d_inputs, conv) = self.convolution_backward(plan, [d_q, d_k, d_v]);
        let d_weights = ByHead {
            conv,
            dt_bias: d_a.sum_dim_intlist(0, false, None),
            a_log: (d_log_decay * log_decay).sum_dim_intlist(0, false, None),
            norm: d_norm.sum_dim_intlist(1, false, None),
        };
        let d_parts = split_channels(*heads, &d_inputs).into_iter().chain([d_z, d_b, d_a]);
        (d_parts.collect(), d_weights)
    }

    /// The gradients of the convolution's inputs [T, Hk, c] and weight, from those of the rule's
    /// queries, keys and values.
    fn convolution_backward(&self, plan: &Plan, mut d_qkv: [Tensor; 3]) -> (Tensor, Tensor) {
        let heads = self.wave.heads;
        let (gains, l2) = l2_norms(heads, &self.convolved);
        let qkv = split_channels(heads, &self.convolved.silu());
        for ((d, x), gain) in d_qkv.iter_mut().zip(&qkv).zip(&gains) {
            *d = rms_norm::backward(d, x, gain, l2).0;
        }
        let d_convolved = self.convolved.silu_backward(&Tensor::cat(&d_qkv, 2));
        let d_taps =
            self.taps.iter().map(|tap| (tap * &d_convolved).sum_dim_intlist(0, false, None));
        let (rows, history) = (d_convolved.size()[0], plan.roots());
        let padded = d_convolved.constant_pad_nd([0, 0, 0, 0, 0, history]);
        let terms = self.wave.weights.conv.unbind(1).into_iter().map(|weight| &padded * weight);
        let d_inputs = terms.reduce(|older, term| term.index_add(0, &plan.previous, &older));
        (d_inputs.expect("a tap").narrow(0, 0, rows), Tensor::stack(&Vec::from_iter(d_taps), 1))
    }
}

/// [`Pass::taps`].
fn taps(plan: &Plan, heads: DeltaHeads, inputs: &Tensor, history: &Tensor) -> Vec<Tensor> {
    let mut taps = vec![Tensor::cat(&[inputs, history], 0)];
    while taps.len() < heads.conv_width {
        taps.insert(0, taps[0].index_select(0, &plan.previous));
    }
    taps.iter().map(|tap| tap.narrow(0, 0, inputs.size()[0])).collect()
}
