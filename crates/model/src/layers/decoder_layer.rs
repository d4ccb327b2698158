use ferl_kernels::Qkv;
use ferl_params::Params;
use ferl_protocol::{ModelSpec, Split, Width};
use tch::Tensor;

use super::attention::{Attended, Attention, Context, select_rows, select_rows_backward};
use super::feed_forward::{Activated, FeedForward};
use super::norm::{Residual, RmsNorm};
use crate::config::DecoderConfig;
use crate::mixer::Packed;

/// Attention and then a feed-forward part, each behind a norm and beside a residual connection.
#[derive(Debug)]
pub struct DecoderLayer {
    attention_norm: RmsNorm,
    attention: Attention,
    mlp_norm: RmsNorm,
    mlp: FeedForward,
    residual_multiplier: f64,
}

/// What a layer's backward pass reads. Whatever is cheap to recompute is left out.
pub struct Activations<A = Attended> {
    pub input: Tensor,
    attention: A,
    /// The residual stream after attention [kept rows, D].
    middle: Tensor,
    mlp: Activated,
}

impl DecoderLayer {
    /// Begins the layer's bucket, in which the norms come before whatever `parts` declares.
    pub fn new(
        spec: &mut ModelSpec,
        prefix: &str,
        config: &DecoderConfig,
        parts: impl FnOnce(&mut ModelSpec, &str) -> (Attention, FeedForward),
    ) -> Self {
        let (hidden, eps) = (spec.hidden, config.norm_eps);
        spec.begin_bucket();
        spec.bucket().saved.extend([Width::Replicated(hidden); 2]);
        spec.bucket().transient.extend([Width::Replicated(hidden); 2]);
        let [attention_norm, mlp_norm] =
            ["input_layernorm", "post_attention_layernorm"].map(|name| {
                RmsNorm::new(spec, &format!("{prefix}.{name}"), hidden, eps, Split::Replicated)
            });
        let (attention, mlp) = parts(spec, prefix);
        Self {
            attention_norm,
            attention,
            mlp_norm,
            mlp,
            residual_multiplier: config.residual_multiplier,
        }
    }

    /// The forward pass up to the last projection, which recomputation can do without.
    pub fn activate<Saved>(
        &self,
        context: Context,
        x: Residual,
        attend: impl FnOnce(usize, Qkv) -> (Tensor, Saved),
    ) -> Activations<Attended<Saved>> {
        let params = context.params;
        let (input, normed) = self.attention_norm.add_and_forward(params, x);
        let (branch, attention) = self.attention.forward(context, normed, attend);
        let branch = scaled(&branch, self.residual_multiplier);
        let skip = Some(select_rows(input.shallow_clone(), context.keep));
        let (middle, normed) = self.mlp_norm.add_and_forward(params, Residual { branch, skip });
        Activations { input, attention, middle, mlp: self.mlp.activate(context, &normed) }
    }

    /// [`Self::activate`] for [`Self::backward`].
    pub fn activate_packed(&self, context: Context, x: Residual, packed: &Packed) -> Activations {
        self.activate(context, x, |mixer, qkv| {
            let rotated = qkv.rotate();
            let (heads, saved) = packed.attention(mixer).attend(&rotated);
            (heads, (rotated, saved))
        })
    }

    pub fn output<A>(&self, params: &Params, activations: &Activations<A>) -> Residual {
        let branch = scaled(&self.mlp.output(params, &activations.mlp), self.residual_multiplier);
        Residual { branch, skip: Some(activations.middle.shallow_clone()) }
    }

    pub fn backward(
        &self,
        context: Context,
        d_y: &Tensor,
        saved: Activations,
        packed: &Packed,
    ) -> Tensor {
        let (params, Activations { input, attention, middle, mlp }) = (context.params, saved);
        let d_branch = |d_sum| scaled(d_sum, self.residual_multiplier);
        let d_normed = self
            .mlp
            .backward(context, &d_branch(d_y), mlp, || self.mlp_norm.forward(params, &middle));
        let d_middle = self.mlp_norm.backward(params, &d_normed, Some(d_y), &middle);
        let normed = || self.attention_norm.forward(params, &input);
        let d_normed =
            self.attention.backward(context, &d_branch(&d_middle), attention, packed, normed);
        let d_skip = select_rows_backward(d_middle, context.keep, input.size()[0]);
        self.attention_norm.backward(params, &d_normed, Some(&d_skip), &input)
    }
}

/// `factor * x`, which is free for the usual factor of 1.
pub fn scaled(x: &Tensor, factor: f64) -> Tensor {
    if factor == 1.0 { x.shallow_clone() } else { x * factor }
}
