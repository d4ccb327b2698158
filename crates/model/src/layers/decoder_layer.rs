use ferl_params::Params;
use ferl_protocol::{ModelSpec, Split, Width};
use tch::Tensor;

use super::context::{Context, select_rows, select_rows_backward};
use super::feed_forward::{Activated, FeedForward};
use super::norm::{Residual, RmsNorm};
use super::token_mixer::{Mixed, TokenMixer};
use crate::config::DecoderConfig;
use crate::mixer::Packed;

/// A token mixer and then a feed-forward part, each behind a norm and beside a residual connection.
#[derive(Debug)]
pub struct DecoderLayer {
    mixer_norm: RmsNorm,
    mixer: TokenMixer,
    mlp_norm: RmsNorm,
    mlp: FeedForward,
    residual_multiplier: f64,
}

/// What a layer's backward pass reads. Whatever is cheap to recompute is left out.
pub struct Activations<A = Mixed> {
    pub input: Tensor,
    mixer: A,
    /// The residual stream after the token mixer [kept rows, D].
    middle: Tensor,
    mlp: Activated,
}

impl DecoderLayer {
    /// Begins the layer's bucket, in which the norms come before whatever `parts` declares.
    pub fn new(
        spec: &mut ModelSpec,
        prefix: &str,
        config: &DecoderConfig,
        parts: impl FnOnce(&mut ModelSpec, &str) -> (TokenMixer, FeedForward),
    ) -> Self {
        let hidden = spec.hidden;
        spec.begin_bucket();
        spec.bucket().saved.extend([Width::Replicated(hidden); 2]);
        spec.bucket().transient.extend([Width::Replicated(hidden); 2]);
        let [mixer_norm, mlp_norm] = ["input_layernorm", "post_attention_layernorm"].map(|name| {
            RmsNorm::new(spec, &format!("{prefix}.{name}"), hidden, config.norm, Split::Replicated)
        });
        let (mixer, mlp) = parts(spec, prefix);
        Self { mixer_norm, mixer, mlp_norm, mlp, residual_multiplier: config.residual_multiplier }
    }

    /// The forward pass up to the last projection, which recomputation can do without. `mix` runs
    /// the token mixer on its input.
    pub fn activate<Saved>(
        &self,
        context: Context,
        x: Residual,
        mix: impl FnOnce(&TokenMixer, Tensor) -> (Tensor, Saved),
    ) -> Activations<Saved> {
        let params = context.params;
        let (input, normed) = self.mixer_norm.add_and_forward(params, x);
        let (branch, mixer) = mix(&self.mixer, normed);
        let branch = scaled(&branch, self.residual_multiplier);
        let skip = Some(select_rows(input.shallow_clone(), context.keep));
        let (middle, normed) = self.mlp_norm.add_and_forward(params, Residual { branch, skip });
        Activations { input, mixer, middle, mlp: self.mlp.activate(context, &normed) }
    }

    /// [`Self::activate`] for [`Self::backward`].
    pub fn activate_packed(&self, context: Context, x: Residual, packed: &Packed) -> Activations {
        self.activate(context, x, |mixer, normed| mixer.forward_packed(context, normed, packed))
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
        let (params, Activations { input, mixer, middle, mlp }) = (context.params, saved);
        let d_branch = |d_sum| scaled(d_sum, self.residual_multiplier);
        let d_normed = self
            .mlp
            .backward(context, &d_branch(d_y), mlp, || self.mlp_norm.forward(params, &middle));
        let d_middle = self.mlp_norm.backward(params, &d_normed, Some(d_y), &middle);
        let normed = || self.mixer_norm.forward(params, &input);
        let d_normed = self.mixer.backward(context, &d_branch(&d_middle), mixer, packed, normed);
        let d_skip = select_rows_backward(d_middle, context.keep, input.size()[0]);
        self.mixer_norm.backward(params, &d_normed, Some(&d_skip), &input)
    }
}

/// `factor * x`, which is free for the usual factor of 1.
pub fn scaled(x: &Tensor, factor: f64) -> Tensor {
    if factor == 1.0 { x.shallow_clone() } else { x * factor }
}
