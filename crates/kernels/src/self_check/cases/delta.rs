//! The case of the gated delta rule's step.

use tch::Tensor;

use super::Case;
use crate::{DeltaHeads, PagedScan, Recurrence, StateSlots, StateSpan};

/// The kernel takes its sizes at run time. These are Qwen3.5's, and some that fill no warp.
const SHAPES: [DeltaHeads; 2] = [
    DeltaHeads { key: 1, value: 2, key_width: 128, value_width: 128, conv_width: 4 },
    DeltaHeads { key: 2, value: 2, key_width: 40, value_width: 12, conv_width: 3 },
];

impl Case {
    /// The outputs and all slots after a pass in which one sequence goes on and another begins.
    pub(super) fn delta_step(self) -> Vec<Tensor> {
        let results = SHAPES.map(|heads| {
            let mut slots = StateSlots::new(3, 2, heads, self.device);
            let noise = self.noise(1, &[slots.states.numel()]).view_as(&slots.states);
            slots.states.copy_(&(noise / 8));
            let conv = self.noise(2, &[heads.key * heads.head_channels(), heads.conv_width]);
            let [dt_bias, a_log] = [3, 4].map(|seed| self.noise(seed, &[heads.value]) / 4);
            let norm = self.noise(5, &[heads.value_width]);
            let projections = &self.noise(6, &[2, heads.widths().iter().sum()]);
            let weights = [&conv, &dt_bias, &a_log, &norm];
            let spans =
                [(7..8, 2), (0..1, 0)].map(|(positions, slot)| StateSpan { positions, slot });
            let x = Recurrence { heads, projections, weights, eps: 0.01 };
            [PagedScan::new(&slots, &spans).scan(x, &mut slots, 1), slots.states]
        });
        results.into_iter().flatten().collect()
    }
}
