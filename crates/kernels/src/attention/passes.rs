//! Attention for all layers of one forward pass, whose metadata is built and uploaded only once.

use tch::{Device, Kind, Tensor};

use super::{packed, paged, paged_tuned};
use crate::cpu::Isa;
use crate::cuda::{self, flash};
use crate::qkv::{Qkv, Rotated};
use crate::types::{Heads, KvBlocks, Segment, Span};

/// [`packed_attention`](super::packed_attention) and its backward pass.
pub struct PackedPass<'a> {
    heads: Heads,
    segments: &'a [Segment],
    flash: Option<flash::Varlen>,
}

/// The tensors that one layer's attention saves for its backward pass, beside `qkv`.
#[derive(Default)]
pub struct SavedTensors {
    sinks: Option<Tensor>,
    flash: Option<flash::Saved>,
}

impl<'a> PackedPass<'a> {
    pub fn new(heads: Heads, segments: &'a [Segment], options: (Kind, Device)) -> Self {
        Self { heads, segments, flash: flash::Varlen::new(heads, segments, options) }
    }

    /// The attention output [T, H e], and what [`Self::backward`] needs beside the
    /// [rotated](Qkv::rotate) projections.
    pub fn attend<'b>(&self, qkv: impl Into<Qkv<'b>>) -> (Tensor, SavedTensors) {
        let Rotated { qkv, sinks, .. } = qkv.into().rotate();
        let Some(flash) = &self.flash else {
            let y = packed::packed_attention(&qkv, sinks.as_ref(), self.heads, self.segments);
            return (y, SavedTensors { sinks, flash: None });
        };
        let _span = packed::forward_span(self.heads, self.segments);
        let saved = flash.forward(&qkv, sinks.as_ref());
        (saved.output.shallow_clone(), SavedTensors { sinks, flash: Some(saved) })
    }

    /// The gradient of the rotated projections `qkv`, and the f32 gradient [H] of any sinks.
    pub fn backward(
        &self,
        d_y: &Tensor,
        qkv: &Tensor,
        saved: &SavedTensors,
    ) -> (Tensor, Option<Tensor>) {
        let sinks = saved.sinks.as_ref();
        let (Some(flash), Some(saved)) = (&self.flash, &saved.flash) else {
            return packed::packed_attention_backward(d_y, qkv, sinks, self.heads, self.segments);
        };
        let _span = packed::backward_span(self.heads, self.segments);
        flash.backward(d_y, qkv, sinks, saved)
    }
}

/// [`Qkv::rotate`], and then [`paged_attention`](super::paged_attention).
pub struct PagedPass<'a> {
    spans: &'a [Span<'a>],
    on_gpu: Option<cuda::paged::Metadata>,
    tuned: Option<(Isa, paged_tuned::Schedule)>,
}

impl<'a> PagedPass<'a> {
    pub fn new(cache: &KvBlocks, spans: &'a [Span<'a>]) -> Self {
        Self {
            spans,
            on_gpu: cuda::paged::Metadata::new(cache, spans),
            tuned: paged::tuned_schedule(cache, spans),
        }
    }

    pub fn attend<'b>(
        &self,
        qkv: impl Into<Qkv<'b>>,
        cache: &mut KvBlocks,
        layer: usize,
    ) -> Tensor {
        let qkv = qkv.into();
        let Some(on_gpu) = &self.on_gpu else {
            let Rotated { qkv, sinks, .. } = qkv.rotate();
            return paged::attend(
                &qkv,
                sinks.as_ref(),
                cache,
                layer,
                self.spans,
                self.tuned.as_ref(),
            );
        };
        let _span = paged::trace_span(cache.heads, self.spans);
        let (Rotated { qkv, sinks, .. }, rotation) = qkv.defer_rotation();
        on_gpu.attend(&qkv, sinks.as_ref(), &rotation, cache, layer)
    }
}

/// Paged attention on a GPU for a fixed number of decoding rows, whose launches a CUDA graph can
/// record: from pass to pass only the content of one buffer changes. Rows beyond those of the spans
/// store nothing.
pub struct DecodePass(cuda::paged::Launches);

impl DecodePass {
    /// Before each pass, the caller copies into `queries` what
    /// [`BlockTables::describe`](cuda::BlockTables::describe) returns. `None` without the GPU's
    /// attention kernel.
    pub fn new(cache: &KvBlocks, queries: Tensor) -> Option<Self> {
        cuda::paged::Launches::for_decoding(cache, queries).map(Self)
    }

    /// As [`PagedPass::attend`], on the spans that were last described.
    pub fn attend<'a>(
        &self,
        qkv: impl Into<Qkv<'a>>,
        cache: &mut KvBlocks,
        layer: usize,
    ) -> Tensor {
        let (Rotated { qkv, sinks, .. }, rotation) = qkv.into().defer_rotation();
        self.0.store(&qkv, &rotation, cache, layer);
        self.0.attend(&qkv, sinks.as_ref(), cache, layer)
    }
}
