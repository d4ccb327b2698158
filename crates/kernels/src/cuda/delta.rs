//! The launch of the gated delta rule's step.

use tch::{Kind, Tensor};

use super::launch::{Module, rows_and_width, threads_for};
use super::{Gpu, Kernel};
use crate::types::{Recurrence, StateSlots};

/// As in `delta.cu`.
const MAX_KEY_WIDTH: usize = 128;
/// The most threads of a block that can each have as many registers as the kernel may ask for.
const MAX_VALUE_WIDTH: usize = 256;

/// A pass of one token for each row.
pub struct Step {
    /// i64 [rows, 2]: each row's `Token` of `delta.cu`.
    tokens: Tensor,
}

impl Step {
    pub fn new(slots: &StateSlots, tokens: Tensor) -> Option<Self> {
        assert!(tokens.is_contiguous() && tokens.kind() == Kind::Int64);
        Gpu::trusting(Kernel::DeltaRule, slots.states.device())?;
        (slots.heads.key_width <= MAX_KEY_WIDTH && slots.heads.value_width <= MAX_VALUE_WIDTH)
            .then_some(Self { tokens })
    }

    pub fn launch(&self, x: Recurrence, slots: &mut StateSlots, layer: usize) -> Tensor {
        let (heads, [conv, dt_bias, a_log, norm]) = (x.heads, x.weights);
        let module = Module::on(Kernel::DeltaRule, &[x.projections, conv, dt_bias, a_log, norm]);
        let module = module.expect("contiguous operands, all f32 or all bf16");
        let (rows, width) = rows_and_width(x.projections);
        assert!(heads == slots.heads && width == heads.widths().iter().sum::<usize>());
        let taps = heads.key * heads.head_channels() * heads.conv_width;
        assert_eq!(
            x.weights.map(Tensor::numel),
            [taps, heads.value, heads.value, heads.value_width]
        );
        assert_eq!(self.tokens.numel(), 2 * rows);
        let (y, states) = (x.empty_output(), slots.states.select(1, layer as i64));
        module.launch(
            "delta_step",
            [rows, heads.key, 1],
            threads_for(heads.key_width.max(heads.value_width), MAX_VALUE_WIDTH),
            &[
                &y,
                &states,
                &(states.stride()[0] as usize),
                &self.tokens,
                x.projections,
                conv,
                dt_bias,
                a_log,
                norm,
                &heads.group(),
                &heads.key_width,
                &heads.value_width,
                &heads.conv_width,
                &(Recurrence::L2_EPS as f32),
                &(x.eps as f32),
            ],
        );
        y
    }
}
