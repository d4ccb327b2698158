//! The twin, which a GPU also runs for all but decoding: what surrounds the chunked [`Rule`].

mod plan;
mod rule;

use tch::{Kind, Tensor};

pub use self::plan::Plan;
use self::rule::{Operands, Rule};
use super::weights::{ByHead, join_heads, split_channels, split_heads};
use crate::norm::plain as rms_norm;
use crate::types::{DeltaHeads, Norm, Recurrence, Segment, StateSlots, StateSpan};

pub fn forward(plan: &Plan, x: Recurrence) -> Tensor {
    Pass::from_zeros(plan, x).0.output
}

pub fn backward(plan: &Plan, d_y: &Tensor, x: Recurrence) -> (Tensor, ByHead) {
    let (pass, rule) = Pass::from_zeros(plan, x);
    let Pass { weights, z, beta, step, log_decay, o, .. } = &pass;
    let d_y = d_y.to_kind(Kind::Float).view_as(o);
    let d_z = z.silu_backward(&(&d_y * rms_norm::forward(o, &weights.norm, Norm::new(x.eps))));
    let (d_o, d_norm) = rms_norm::backward(&(d_y * z.silu()), o, &weights.norm, Norm::new(x.eps));
    let d = rule.backward(plan, &plan.chunked(&d_o));
    let [d_q, d_k, d_v, d_beta, d_log_decay] =
        [d.q, d.k, d.v, d.beta, d.log_decay].map(|d| plan.unchunked(&d).flatten(2, 3));
    let d_b = d_beta * beta * (1.0 - beta);
    let d_a = -&d_log_decay * weights.a_log.exp() * step.sigmoid();
    let (d_inputs, conv) = pass.convolution_backward(plan, x.heads, [d_q, d_k, d_v]);
    let d_weights = ByHead {
        conv,
        dt_bias: d_a.sum_dim_intlist(0, false, None),
        a_log: (d_log_decay * log_decay).sum_dim_intlist(0, false, None),
        norm: d_norm.sum_dim_intlist(1, false, None),
    };
    let parts =
        Vec::from_iter(split_channels(x.heads, &d_inputs).into_iter().chain([d_z, d_b, d_a]));
    (join_heads(&parts).to_kind(x.projections.kind()), d_weights)
}

/// Sequences that go on from their slots.
pub struct Spans {
    plan: Plan,
    slots: Tensor,
    /// Whether each begins at position 0.
    is_new: Tensor,
    last_rows: Tensor,
}

impl Spans {
    pub fn new(slots: &StateSlots, spans: &[StateSpan]) -> Self {
        let segments = Vec::from_iter(spans.iter().scan(0..0, |rows, span| {
            *rows = rows.end..rows.end + span.positions.len();
            Some(Segment { rows: rows.clone(), prefix: Vec::new() })
        }));
        let words = spans.iter().zip(&segments).flat_map(|(span, segment)| {
            [span.slot.into(), span.positions.start as i64, segment.rows.end as i64 - 1]
        });
        let device = slots.states.device();
        let words = ferl_tensor::vector(&Vec::from_iter(words), device).view([-1, 3]).tr();
        Self {
            plan: Plan::new(&segments, slots.heads.conv_width - 1, device),
            slots: words.get(0),
            is_new: words.get(1).eq(0).view([-1, 1, 1]),
            last_rows: words.get(2),
        }
    }

    pub fn forward(&self, x: Recurrence, slots: &mut StateSlots, layer: usize) -> Tensor {
        let (plan, mut states) = (&self.plan, slots.states.select(1, layer as i64));
        let before = states.index_select(0, &self.slots).masked_fill(&self.is_new, 0.0);
        let before = before.split_with_sizes(x.heads.head_state().map(|len| len as i64), 2);
        let history = before[1].unflatten(2, [x.heads.conv_width as i64 - 1, -1]);
        let (pass, rule) = Pass::new(plan, x, &before[0], &history.transpose(1, 2).flatten(0, 1));
        let matrices = rule.ends.index_select(0, &plan.chunks_of(&self.last_rows)).flatten(2, 4);
        let history = pass.taps[1..].iter().map(|tap| tap.index_select(0, &self.last_rows));
        let after = Vec::from_iter([matrices].into_iter().chain(history));
        let _ = states.index_copy_(0, &self.slots, &Tensor::cat(&after, 2));
        pass.output
    }
}

/// What a forward pass computes for each token, in f32 but for its output.
struct Pass {
    weights: ByHead,
    /// The inputs that each of the convolution's W taps meets, oldest first. Each is [T, Hk, c].
    taps: Vec<Tensor>,
    convolved: Tensor,
    /// [T, Hk, g], as are the next two.
    beta: Tensor,
    /// `a + dt_bias`.
    step: Tensor,
    log_decay: Tensor,
    /// [T, Hk, g, dv], as is the next.
    z: Tensor,
    o: Tensor,
    output: Tensor,
}

/// The weights and the constants with which an RMS norm gives the queries and the keys their lengths.
fn l2_norms(heads: DeltaHeads, like: &Tensor) -> ([Tensor; 2], Norm) {
    let (width, one) =
        (heads.key_width as f64, ferl_tensor::zeros([1], (Kind::Float, like.device())) + 1);
    ([&one / width, &one / width.sqrt()], Norm::new(Recurrence::L2_EPS / width))
}

impl Pass {
    fn from_zeros(plan: &Plan, x: Recurrence) -> (Self, Rule) {
        let [matrices, history] = [x.heads.head_state()[0], x.heads.head_channels()].map(|len| {
            let size = [plan.roots(), x.heads.key as i64, len as i64];
            ferl_tensor::zeros(size, (Kind::Float, x.projections.device()))
        });
        Self::new(plan, x, &matrices, &history)
    }

    /// Before the roots, the states are `matrices` [roots, Hk, g dk dv] and `history` [rows, Hk, c].
    fn new(plan: &Plan, x: Recurrence, matrices: &Tensor, history: &Tensor) -> (Self, Rule) {
        let (heads, weights, group) = (x.heads, ByHead::new(&x), x.heads.group() as i64);
        let parts = split_heads(heads, &x.projections.to_kind(Kind::Float), 6);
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
        let output = rms_norm::forward(&o, &weights.norm, Norm::new(x.eps)) * z.silu();
        let output = output.flatten(1, 3).to_kind(x.projections.kind()).contiguous();
        (Self { weights, taps, convolved, beta, step, log_decay, z, o, output }, rule)
    }

    /// The gradients of the convolution's inputs [T, Hk, c] and weight, from those of the rule's
    /// queries, keys and values.
    fn convolution_backward(
        &self,
        plan: &Plan,
        heads: DeltaHeads,
        mut d_qkv: [Tensor; 3],
    ) -> (Tensor, Tensor) {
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
        let terms = self.weights.conv.unbind(1).into_iter().map(|weight| &padded * weight);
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
