//! What queries and keys go through before attention: an optional norm of each head, then RoPE.
//!
//! A GPU does both in one launch, which in decoding also stores the keys and values in the cache.
//! The twin, which the CPU runs too, is the norm and the rotation one after the other.

use tch::{Kind, Tensor};

use crate::cuda::rope::{Fused, Operands};
use crate::flops::kernel_span;
use crate::norm::{rms_norm, rms_norm_backward};
use crate::rope::rotate;
use crate::types::{HeadNorms, Norm, Rotary};

/// A layer's query, key and value projections, with any norms and rotation that are still to be
/// applied.
pub struct Qkv<'a> {
    /// [T, H d + G d + G e]. `rotary` is applied in place.
    pub values: Tensor,
    pub rotary: Option<Rotary<'a>>,
    /// [H]: for each query head, a logit that takes part in its softmax and has no value.
    pub sinks: Option<&'a Tensor>,
}

/// Projections after their norms and rotation, ready for attention.
pub struct Rotated {
    pub qkv: Tensor,
    /// f32 [H].
    pub(crate) sinks: Option<Tensor>,
    /// The queries [T, H d] and the keys [T, G d] before their norms, if they have any.
    norm_inputs: Vec<Tensor>,
}

impl From<&Tensor> for Qkv<'_> {
    fn from(rotated: &Tensor) -> Self {
        Self { values: rotated.shallow_clone(), rotary: None, sinks: None }
    }
}

impl<'a> From<&'a Rotated> for Qkv<'a> {
    fn from(rotated: &'a Rotated) -> Self {
        Self { sinks: rotated.sinks.as_ref(), ..Self::from(&rotated.qkv) }
    }
}

impl<'a> Qkv<'a> {
    pub fn rotate(self) -> Rotated {
        let Self { values: mut qkv, rotary, sinks } = self;
        let norm_inputs = rotary.map_or_else(Vec::new, |rotary| rotary.forward(&mut qkv));
        let sinks = sinks.map(|sinks| sinks.detach().to_kind(Kind::Float).contiguous());
        Rotated { qkv, sinks, norm_inputs }
    }

    /// The projections, and the operands with which the GPU rotates them as it fills the KV cache.
    /// Where that kernel cannot, they are rotated here, and the operands rotate nothing.
    pub(crate) fn defer_rotation(self) -> (Rotated, Operands<'a>) {
        match self.rotary.and_then(|rotary| Fused::new(&self.values, rotary)) {
            Some(fused) => (Self { rotary: None, ..self }.rotate(), fused.operands),
            None => (self.rotate(), Operands::default()),
        }
    }
}

impl Rotary<'_> {
    /// Normalises and rotates `qkv` in place. Returns the norms' inputs, for the backward pass.
    fn forward(self, qkv: &mut Tensor) -> Vec<Tensor> {
        if let Some(fused) = Fused::new(qkv, self) {
            let _span = kernel_span("RoPE");
            return fused.forward(qkv);
        }
        let normalise = |(mut columns, weight, norm): (Tensor, &Tensor, Norm)| {
            let input = columns.copy();
            columns.copy_(&rms_norm(&self.by_head(&input), weight, norm).view_as(&input));
            input
        };
        let inputs = self.normalised_columns(qkv).into_iter().map(normalise).collect();
        rotate(qkv, self.heads, self.rotation);
        inputs
    }

    /// Turns the gradient of `saved.qkv` into that of the projections, in place. Returns the f32
    /// gradients of the norms' weights.
    pub fn backward(self, d_qkv: &mut Tensor, saved: &Rotated) -> Vec<Tensor> {
        if let Some(fused) = Fused::new(d_qkv, self) {
            let _span = kernel_span("RoPE");
            return fused.backward(d_qkv, &saved.norm_inputs);
        }
        rotate(d_qkv, self.heads, &self.rotation.transposed());
        let norms = self.normalised_columns(d_qkv).into_iter().zip(&saved.norm_inputs);
        let d_weights = norms.map(|((mut d_columns, weight, norm), input)| {
            let (d_input, d_weight) =
                rms_norm_backward(&self.by_head(&d_columns), &self.by_head(input), weight, norm);
            d_columns.copy_(&d_input.view_as(input));
            d_weight
        });
        d_weights.collect()
    }

    /// For each norm: its columns of `qkv`, its weight and its constants.
    fn normalised_columns(&self, qkv: &Tensor) -> Vec<(Tensor, &Tensor, Norm)> {
        let Some(HeadNorms { weights, norm }) = self.norms else { return Vec::new() };
        let [queries, keys, _] = self.heads.split(qkv);
        vec![(queries, weights[0], norm), (keys, weights[1], norm)]
    }

    /// [T, heads * d] as [T * heads, d].
    fn by_head(self, x: &Tensor) -> Tensor {
        x.contiguous().view([-1, self.heads.width as i64])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, noise};
    use crate::types::{Heads, Rotation};

    #[test]
    fn the_twin_agrees_with_autograd() {
        agrees_with_autograd(Heads::new(4, 2, 6), 3);
        agrees_with_autograd(Heads { value_width: 5, ..Heads::new(4, 2, 6) }, 2);
    }

    /// With `half` angles for each token.
    fn agrees_with_autograd(heads: Heads, half: i64) {
        let inputs = [noise(1, &[5, heads.qkv_width()]), noise(2, &[6]), noise(3, &[6])];
        let (mut d_qkv, angles) =
            (noise(4, &[5, heads.qkv_width()]), noise(5, &[5, half as usize]));

        let leaves = inputs.each_ref().map(|input| input.copy().set_requires_grad(true));
        let parts = heads.split(&leaves[0]);
        let both_halves = angles.repeat([1, 2]).unsqueeze(1);
        let [q, k] = [0, 1].map(|part| {
            let x = parts[part].unflatten(1, [-1, 6]).rms_norm([6], Some(&leaves[1 + part]), 0.1);
            let (x, rest) = (x.narrow(2, 0, 2 * half), x.narrow(2, 2 * half, 6 - 2 * half));
            let turned = Tensor::cat(&[-x.narrow(2, half, half), x.narrow(2, 0, half)], 2);
            Tensor::cat(&[x * both_halves.cos() + turned * both_halves.sin(), rest], 2)
                .flatten(1, 2)
        });
        let expected = Tensor::cat(&[&q, &k, &parts[2]], 1);
        let d_expected =
            Tensor::run_backward(&[(&expected * &d_qkv).sum(None)], &leaves, false, false);

        let rotation = Rotation { cos: angles.cos(), sin: angles.sin() };
        let norms = Some(HeadNorms { weights: [&inputs[1], &inputs[2]], norm: Norm::new(0.1) });
        let rotary = Rotary { heads, rotation: &rotation, norms };
        let rotated = Qkv { values: inputs[0].copy(), rotary: Some(rotary), sinks: None }.rotate();
        assert_close(&rotated.qkv, &expected, 1e-6);
        let d_weights = rotary.backward(&mut d_qkv, &rotated);
        for (actual, expected) in [&d_qkv, &d_weights[0], &d_weights[1]].iter().zip(&d_expected) {
            assert_close(actual, expected, 1e-5);
        }
    }
}
