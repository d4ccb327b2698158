//! The blocks of all layers of one shape, and the kernels that use them.

use ferl_kernels::{
    DecodePass, DecodeScan, KvBlocks, PagedPass, PagedScan, Qkv, Recurrence, Span, StateSlots,
    StateSpan,
};
use ferl_params::Params;
use ferl_protocol::{Axis, MixerSpec};
use tch::Tensor;

use crate::mixer::{delta_heads, local_heads};

pub enum Store {
    Attention(KvBlocks),
    Recurrence(StateSlots),
}

/// One store's share of a pass. It takes the projections of one of its layers, and that layer's index.
pub enum Pass<'a> {
    Attend(Box<dyn FnMut(Qkv, usize) -> Tensor + 'a>),
    Scan(Box<dyn FnMut(Recurrence, usize) -> Tensor + 'a>),
}

impl Store {
    /// For as many `layers` as are of the shape of this `mixer`.
    pub fn new(params: &Params, mixer: usize, layers: usize, blocks: usize) -> Self {
        match &params.spec().mixers[mixer] {
            MixerSpec::Attention(_) => {
                let heads = local_heads(params, mixer);
                Self::Attention(KvBlocks::new(blocks, layers, heads, params.options()))
            }
            MixerSpec::Recurrence(recurrence) => {
                let heads = delta_heads(recurrence, params.process_groups.size(Axis::Tensor));
                Self::Recurrence(StateSlots::new(blocks, layers, heads, params.options().1))
            }
        }
    }

    pub fn copy_block(&mut self, from: u32, to: u32) {
        match self {
            Self::Attention(blocks) => blocks.copy_block(from, to),
            Self::Recurrence(slots) => slots.copy_slot(from, to),
        }
    }

    pub fn randomise(&mut self) {
        match self {
            Self::Attention(blocks) => blocks.randomise(),
            Self::Recurrence(slots) => slots.randomise(),
        }
    }

    pub fn pass<'a>(&'a mut self, spans: &'a [Span<'a>]) -> Pass<'a> {
        match self {
            Self::Attention(blocks) => {
                let pass = PagedPass::new(blocks, spans);
                Pass::Attend(Box::new(move |qkv, layer| pass.attend(qkv, blocks, layer)))
            }
            Self::Recurrence(slots) => {
                let pass = PagedScan::new(slots, &state_spans(spans));
                Pass::Scan(Box::new(move |x, layer| pass.scan(x, slots, layer)))
            }
        }
    }

    pub fn decode_pass(&mut self, words: Tensor) -> Option<Pass<'_>> {
        Some(match self {
            Self::Attention(blocks) => {
                let pass = DecodePass::new(blocks, words)?;
                Pass::Attend(Box::new(move |qkv, layer| pass.attend(qkv, blocks, layer)))
            }
            Self::Recurrence(slots) => {
                let pass = DecodeScan::new(slots, words)?;
                Pass::Scan(Box::new(move |x, layer| pass.scan(x, slots, layer)))
            }
        })
    }
}

/// A state's slot is the one block of its table.
pub fn state_spans(spans: &[Span]) -> Vec<StateSpan> {
    let of_span =
        |span: &Span| StateSpan { positions: span.positions.clone(), slot: span.blocks[0] };
    spans.iter().map(of_span).collect()
}
