//! The twin, which a GPU also runs for all but decoding.

mod pass;
mod plan;
mod rule;

use tch::{Kind, Tensor};

use self::pass::{Pass, Wave};
pub use self::plan::Plan;
use super::weights::{ByHead, join_heads};
use crate::types::{Recurrence, Segment, StateSlots, StateSpan};

pub fn forward(plan: &Plan, x: Recurrence) -> Tensor {
    let outputs = Wave::all(plan, x).into_iter().map(|wave| Pass::from_zeros(plan, wave).0.output);
    Tensor::cat(&Vec::from_iter(outputs), 1)
}

pub fn backward(plan: &Plan, d_y: &Tensor, x: Recurrence) -> (Tensor, ByHead) {
    let d_y = d_y.unflatten(1, [x.heads.key as i64, -1]);
    let (mut d_parts, mut d_weights) = ([const { Vec::new() }; 6], Vec::new());
    for wave in Wave::all(plan, x) {
        let d_y = wave.select(&d_y, 1).to_kind(Kind::Float);
        let (pass, rule) = Pass::from_zeros(plan, wave);
        let (of_parts, of_weights) = pass.backward(plan, rule, &d_y);
        for (all, d_part) in d_parts.iter_mut().zip(of_parts) {
            all.push(d_part.to_kind(x.projections.kind()));
        }
        d_weights.push(of_weights);
    }
    let joined = |field: fn(&ByHead) -> &Tensor| {
        Tensor::cat(&Vec::from_iter(d_weights.iter().map(field)), 0)
    };
    let d_weights = ByHead {
        conv: joined(|it| &it.conv),
        dt_bias: joined(|it| &it.dt_bias),
        a_log: joined(|it| &it.a_log),
        norm: joined(|it| &it.norm),
    };
    (join_heads(&d_parts.map(|waves| Tensor::cat(&waves, 1))), d_weights)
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
        let states = slots.states.select(1, layer as i64);
        let outputs = Wave::all(&self.plan, x).into_iter().map(|wave| self.advance(wave, &states));
        Tensor::cat(&Vec::from_iter(outputs), 1)
    }

    /// The wave's output. `states` are one layer's [slots, Hk, one key head's state].
    fn advance(&self, wave: Wave, states: &Tensor) -> Tensor {
        let (plan, heads, mut states) = (&self.plan, wave.heads, wave.select(states, 1));
        let before = states.index_select(0, &self.slots).masked_fill(&self.is_new, 0.0);
        let before = before.split_with_sizes(heads.head_state().map(|len| len as i64), 2);
        let history = before[1].unflatten(2, [heads.conv_width as i64 - 1, -1]);
        let (pass, rule) =
            Pass::new(plan, wave, &before[0], &history.transpose(1, 2).flatten(0, 1));
        let matrices = rule.ends.index_select(0, &plan.chunks_of(&self.last_rows)).flatten(2, 4);
        let history = pass.taps[1..].iter().map(|tap| tap.index_select(0, &self.last_rows));
        let after = Vec::from_iter([matrices].into_iter().chain(history));
        let _ = states.index_copy_(0, &self.slots, &Tensor::cat(&after, 2));
        pass.output
    }
}
