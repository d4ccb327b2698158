//! Flash attention on the learner's packs, forward and backward.

use tch::{Device, Kind, Tensor};

use super::{Call, State, by_head, calls, is_available};
use crate::cuda::launch::options;
use crate::types::{Heads, Segment};

/// A pack's segments as variable-length flash attention takes them, uploaded once for all layers.
pub struct Varlen {
    heads: Heads,
    calls: Vec<Call>,
    /// The rows that each segment sees, end to end.
    contexts: Tensor,
}

/// What a layer's backward pass needs of its forward pass.
pub struct Saved {
    pub output: Tensor,
    states: Vec<State>,
}

impl Varlen {
    pub fn new(heads: Heads, segments: &[Segment], options: (Kind, Device)) -> Option<Self> {
        if !is_available(heads, options) || segments.is_empty() {
            return None;
        }
        let segments = Vec::from_iter(segments.iter().map(|segment| segment.windowed(heads)));
        let runs: Vec<_> =
            segments.iter().map(|segment| (segment.rows.len(), segment.positions().end)).collect();
        let rows = segments.iter().flat_map(Segment::context).flatten().map(|row| row as i64);
        let contexts = ferl_tensor::vector(&Vec::from_iter(rows), options.1);
        Some(Self { heads, calls: calls(&runs, options.1), contexts })
    }

    /// A call's queries, and the keys and values of its contexts.
    fn operands(&self, call: &Call, qkv: &Tensor) -> [Tensor; 3] {
        let ([q, k, v], contexts) = (by_head(qkv, self.heads), call.keys(&self.contexts));
        [call.queries(&q), k.index_select(0, &contexts), v.index_select(0, &contexts)]
    }

    pub fn forward(&self, qkv: &Tensor, sinks: Option<&Tensor>) -> Saved {
        let forward =
            |call: &Call| call.forward(self.operands(call, qkv).each_ref(), sinks, self.heads);
        let (mut outputs, states): (Vec<_>, _) = self.calls.iter().map(forward).unzip();
        let output = if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(&outputs, 0) };
        Saved { output: output.contiguous().flatten(1, 2), states }
    }

    pub fn backward(
        &self,
        d_y: &Tensor,
        qkv: &Tensor,
        sinks: Option<&Tensor>,
        saved: &Saved,
    ) -> (Tensor, Option<Tensor>) {
        let (heads, d_qkv) = (self.heads, ferl_tensor::empty(qkv.size(), options(qkv)));
        let outputs = [d_y, &saved.output].map(|x| x.unflatten(1, [heads.query as i64, -1]));
        let [d_q, mut d_context @ ..] = by_head(&d_qkv, heads);
        // A prefix gets a gradient from every run that sees it.
        let mut sums =
            d_context.each_ref().map(|x| ferl_tensor::zeros(x.size(), (Kind::Float, x.device())));
        for (call, state) in self.calls.iter().zip(&saved.states) {
            let (outputs, operands) =
                (outputs.each_ref().map(|x| call.queries(x)), self.operands(call, qkv));
            let [d_queries, parts @ ..] =
                call.backward(outputs.each_ref(), operands.each_ref(), state, heads);
            call.queries(&d_q).copy_(&d_queries);
            for (sum, part) in sums.iter_mut().zip(parts) {
                let _ = sum.index_add_(0, &call.keys(&self.contexts), &part.to_kind(Kind::Float));
            }
        }
        d_context.iter_mut().zip(sums).for_each(|(gradient, sum)| gradient.copy_(&sum));
        (d_qkv, sinks.map(|sinks| sinks_backward(&outputs, sinks, &saved.states)))
    }
}

/// Raising a sink shrinks each output `y` [T, H, e] at the rate of the sink's weight.
fn sinks_backward([d_y, y]: &[Tensor; 2], sinks: &Tensor, states: &[State]) -> Tensor {
    let log_totals = Tensor::cat(&Vec::from_iter(states.iter().map(|state| &state[0])), 1);
    let along_y = (d_y.to_kind(Kind::Float) * y).sum_dim_intlist(2, false, None);
    -((sinks - log_totals.tr()).exp() * along_y).sum_dim_intlist(0, false, None)
}
