use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::DeltaHeads;

/// The recurrent layers' states, in slots that each belong to one sequence. They are f32 for any
/// model, since rounding a state at each token would add up.
pub struct StateSlots {
    /// [slots, layers, Hk, one key head's state].
    pub(crate) states: Tensor,
    pub(crate) heads: DeltaHeads,
}

impl StateSlots {
    pub fn new(slots: usize, layers: usize, heads: DeltaHeads, device: Device) -> Self {
        let size = [slots, layers, heads.key, heads.head_state_len()].map(|len| len as i64);
        Self { states: ferl_tensor::empty(size, (Kind::Float, device)), heads }
    }

    /// Fills the slots with noise, for timing passes whose prompts were never computed.
    pub fn randomise(&mut self) {
        let _ = self.states.normal_(0.0, 1.0);
    }

    pub fn copy_slot(&mut self, from: u32, to: u32) {
        self.states.get(to.into()).copy_(&self.states.get(from.into()));
    }
}

/// One sequence's new tokens, which are consecutive rows of a pass.
#[derive(Debug, Clone)]
pub struct StateSpan {
    pub positions: Range<usize>,
    /// Holds the state before these tokens, and is given the state after them. At position 0 its
    /// content is ignored. No two spans of a pass have one slot.
    pub slot: u32,
}
