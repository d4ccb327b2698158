//! Attention for all layers of one pass. What describes the pass is planned, or uploaded, only once.

use tch::{Device, Kind, Tensor};

use super::{Heads, KvBlocks, Segment, Span, packed, paged, paged_tuned};
use crate::Qkv;
use crate::cpu::Isa;
use crate::cuda::{self, flash};

/// [`packed_attention`](super::packed_attention) and its backward pass.
pub struct PackedPass<'a> {
    heads: Heads,
    segments: &'a [Segment],
    flash: Option<flash::Plan>,
}

/// What the backward pass of one layer's attention needs beside `qkv`.
#[derive(Default)]
pub struct Memo(Option<flash::Saved>);

impl<'a> PackedPass<'a> {
    pub fn new(heads: Heads, segments: &'a [Segment], options: (Kind, Device)) -> Self {
        Self { heads, segments, flash: flash::Plan::new(heads, segments, options) }
    }

    /// The backward pass reads the [rotated](Qkv::rotate) projections.
    pub fn attend<'b>(&self, qkv: impl Into<Qkv<'b>>) -> (Tensor, Memo) {
        let qkv = &qkv.into().rotate().qkv;
        let Some(flash) = &self.flash else {
            return (packed::packed_attention(qkv, self.heads, self.segments), Memo(None));
        };
        let _span = packed::forward_span(self.heads, self.segments);
        let saved = flash.forward(qkv);
        (saved.output.shallow_clone(), Memo(Some(saved)))
    }

    pub fn backward(&self, d_y: &Tensor, qkv: &Tensor, memo: &Memo) -> Tensor {
        let (Some(flash), Some(saved)) = (&self.flash, &memo.0) else {
            return packed::packed_attention_backward(d_y, qkv, self.heads, self.segments);
        };
        let _span = packed::backward_span(self.heads, self.segments);
        flash.backward(d_y, qkv, saved)
    }
}

/// [`Qkv::rotate`], and then [`paged_attention`](super::paged_attention).
pub struct PagedPass<'a> {
    spans: &'a [Span<'a>],
    plan: Option<cuda::paged::Plan>,
    tuned: Option<(Isa, paged_tuned::Plan)>,
}

impl<'a> PagedPass<'a> {
    pub fn new(cache: &KvBlocks, spans: &'a [Span<'a>]) -> Self {
        Self {
            spans,
            plan: cuda::paged::Plan::new(cache, spans),
            tuned: paged::tuned_plan(cache, spans),
        }
    }

    pub fn attend<'b>(
        &self,
        qkv: impl Into<Qkv<'b>>,
        cache: &mut KvBlocks,
        layer: usize,
    ) -> Tensor {
        let qkv = qkv.into();
        let Some(plan) = &self.plan else {
            return paged::attend(&qkv.rotate().qkv, cache, layer, self.spans, self.tuned.as_ref());
        };
        let _span = paged::trace_span(cache.heads, self.spans);
        plan.attend(qkv, cache, layer)
    }
}
