use ferl_kernels::{HeadNorms, Qkv, Rotary, Rotated, Rotation, SavedTensors};
use ferl_params::Params;
use ferl_protocol::{AttentionSpec, MixerSpec, ModelSpec, Split, Width};
use tch::Tensor;

use super::linear::Linear;
use super::norm::RmsNorm;
use crate::mixer::{Packed, local_heads};
use crate::routers::Routers;

/// Grouped-query attention with RoPE.
#[derive(Debug)]
pub struct Attention {
    mixer: usize,
    qk_norms: Option<[RmsNorm; 2]>,
    qkv: Linear,
    output: Linear,
}

#[derive(Clone, Copy)]
pub struct AttentionOptions {
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Set for an RMS norm of each head's query and key, before RoPE.
    pub qk_norm_eps: Option<f64>,
}

/// What one layer reads in one pass, beside its input.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub params: &'a Params,
    pub rotation: &'a Rotation,
    pub routers: &'a Routers,
    /// The rows that go on after attention. `None` keeps all.
    pub keep: Option<&'a Tensor>,
}

/// What attention saves for its backward pass.
pub struct Attended<Saved = (Rotated, SavedTensors)> {
    /// The heads' outputs [kept rows, H d].
    heads: Tensor,
    mixer: Saved,
}

impl Attention {
    pub fn new(
        spec: &mut ModelSpec,
        prefix: &str,
        heads: AttentionSpec,
        options: AttentionOptions,
    ) -> Self {
        let AttentionSpec { query_heads, kv_heads, head_width, .. } = heads;
        let (query, kv) = (query_heads * head_width, kv_heads * head_width);
        // The projections, the heads' outputs, and the inputs of any norms.
        let saved =
            [query + 2 * kv, query].into_iter().chain(options.qk_norm_eps.map(|_| query + kv));
        spec.bucket().saved.extend(saved.map(Width::Partitioned));
        let qk_norms = options.qk_norm_eps.map(|eps| {
            let names = ["q_norm", "k_norm"].map(|name| format!("{prefix}.{name}"));
            names.map(|name| RmsNorm::new(spec, &name, head_width, eps, Split::Summed))
        });
        let qkv = [("q_proj", query), ("k_proj", kv), ("v_proj", kv)];
        let qkv = Linear::column_parallel(spec, prefix, &qkv, options.qkv_bias);
        let output =
            Linear::row_parallel(spec, &format!("{prefix}.o_proj"), query, options.output_bias);
        Self { mixer: spec.declare_mixer(MixerSpec::Attention(heads)), qk_norms, qkv, output }
    }

    fn rotary<'a>(&self, Context { params, rotation, .. }: Context<'a>) -> Rotary<'a> {
        let norms = self.qk_norms.as_ref().map(|[query, key]| HeadNorms {
            weights: [query.weight(params), key.weight(params)],
            eps: key.eps,
        });
        Rotary { heads: local_heads(params, self.mixer), rotation, norms }
    }

    /// The output [kept rows, D]. `attend` gets the projections with their norms and RoPE still to
    /// be applied, so that a GPU can fuse those with its next launch.
    pub fn forward<Saved>(
        &self,
        context: Context,
        x: Tensor,
        attend: impl FnOnce(usize, Qkv) -> (Tensor, Saved),
    ) -> (Tensor, Attended<Saved>) {
        let values = self.qkv.forward(context.params, &x);
        drop(x);
        let qkv = Qkv { values, rotary: Some(self.rotary(context)), sinks: None };
        let (heads, mixer) = attend(self.mixer, qkv);
        let heads = select_rows(heads, context.keep);
        (self.output.forward(context.params, &heads), Attended { heads, mixer })
    }

    /// `x` recomputes the input, as late as possible.
    pub fn backward(
        &self,
        context: Context,
        d_y: &Tensor,
        Attended { heads, mixer: (rotated, saved) }: Attended,
        packed: &Packed,
        x: impl FnOnce() -> Tensor,
    ) -> Tensor {
        let (params, rows) = (context.params, rotated.qkv.size()[0]);
        let d_heads =
            select_rows_backward(self.output.backward(params, d_y, &heads), context.keep, rows);
        let (mut d_qkv, _) = packed.attention(self.mixer).backward(&d_heads, &rotated.qkv, &saved);
        let d_weights = self.rotary(context).backward(&mut d_qkv, &rotated);
        for (norm, d_weight) in self.qk_norms.iter().flatten().zip(d_weights) {
            norm.add_gradient(params, d_weight);
        }
        self.qkv.backward(params, &d_qkv, &x())
    }
}

pub fn select_rows(x: Tensor, keep: Option<&Tensor>) -> Tensor {
    match keep {
        Some(rows) => x.index_select(0, rows),
        None => x,
    }
}

pub fn select_rows_backward(d_kept: Tensor, keep: Option<&Tensor>, rows: i64) -> Tensor {
    let Some(keep) = keep else { return d_kept };
    ferl_tensor::zeros([rows, d_kept.size()[1]], (d_kept.kind(), d_kept.device()))
        .index_add_(0, keep, &d_kept)
}
