//! A layer's weights in f32 and grouped by key head, as the twin and the tuned version read them.

use tch::{Kind, Tensor};

use crate::types::{DeltaHeads, Recurrence};

/// The weights, or their gradients.
pub struct ByHead {
    /// [Hk, W, c].
    pub conv: Tensor,
    /// [Hk, g].
    pub dt_bias: Tensor,
    /// [Hk, g].
    pub a_log: Tensor,
    /// [dv]. Its gradient is [Hk, dv], with each key head's part of the sum.
    pub norm: Tensor,
}

impl ByHead {
    pub fn new(&Recurrence { heads, weights, .. }: &Recurrence) -> Self {
        let [conv, dt_bias, a_log, norm] = weights.map(|weight| weight.to_kind(Kind::Float));
        let [dt_bias, a_log] = [dt_bias, a_log].map(|x| x.view([heads.key as i64, -1]));
        let conv = Tensor::cat(&split_heads(heads, &conv.flatten(1, -1).tr(), 3), 2);
        Self { conv: conv.transpose(0, 1).contiguous(), dt_bias, a_log, norm }
    }

    /// The gradients, in the order and the shapes of [`Recurrence::weights`].
    pub fn into_gradients(self, heads: DeltaHeads) -> [Tensor; 4] {
        let conv = join_heads(&split_channels(heads, &self.conv.transpose(0, 1))).tr();
        let norm = self.norm.sum_dim_intlist(0, false, None);
        [conv, self.dt_bias.view(-1), self.a_log.view(-1), norm]
    }
}

/// The first `count` of q, k, v, z, b and a, each as [rows, Hk, one key head's columns].
pub fn split_heads(heads: DeltaHeads, x: &Tensor, count: usize) -> Vec<Tensor> {
    let parts = x.split_with_sizes(&heads.widths().map(|width| width as i64)[..count], 1);
    parts.iter().map(|part| part.unflatten(1, [heads.key as i64, -1])).collect()
}

/// Undoes [`split_heads`].
pub fn join_heads(parts: &[Tensor]) -> Tensor {
    Tensor::cat(&Vec::from_iter(parts.iter().map(|part| part.flatten(1, -1))), 1)
}

/// The q, k and v of channels [rows, Hk, c].
pub fn split_channels(heads: DeltaHeads, x: &Tensor) -> Vec<Tensor> {
    x.split_with_sizes(&heads.head_widths().map(|width| width as i64)[..3], 2)
}
