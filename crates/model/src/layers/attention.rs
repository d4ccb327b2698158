use ferl_kernels::{HeadNorms, Norm, Qkv, Rotary, sigmoid_gate, sigmoid_gate_backward};
use ferl_protocol::{AttentionSpec, MixerSpec, ModelSpec, Part, Split, Width};
use tch::Tensor;

use super::context::{Context, select_rows, select_rows_backward};
use super::linear::Linear;
use super::norm::RmsNorm;
use crate::mixer::{Packed, SavedAttention, local_heads};

/// Grouped-query attention with RoPE.
#[derive(Debug)]
pub struct Attention {
    mixer: usize,
    qk_norms: Option<[RmsNorm; 2]>,
    /// The queries, keys and values, and then any output gate.
    qkv: Linear,
    has_gate: bool,
    output: Linear,
}

#[derive(Clone, Copy)]
pub struct AttentionOptions {
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Set for an RMS norm of each head's query and key, before RoPE.
    pub qk_norm: Option<Norm>,
    /// Whether `q_proj` also gives each head a gate, whose sigmoid multiplies the head's output.
    pub output_gate: bool,
}

/// What attention saves for its backward pass.
pub struct Attended<Saved = SavedAttention> {
    /// The heads' outputs [kept rows, H d], after any gate.
    heads: Tensor,
    gate: Option<Tensor>,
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
        let normed = usize::from(options.qk_norm.is_some());
        spec.bucket().saved.extend([
            Width::Partitioned((2 + normed) * query),
            Width::Heads { count: kv_heads, width: (2 + normed) * head_width },
        ]);
        let qk_norms = options.qk_norm.map(|norm| {
            let names = ["q_norm", "k_norm"].map(|name| format!("{prefix}.{name}"));
            names.map(|name| RmsNorm::new(spec, &name, head_width, norm, Split::Summed))
        });
        let [q, k, v] = ["q", "k", "v"].map(|name| format!("{prefix}.{name}_proj.weight"));
        let [k, v] = [k, v].map(|name| Part::whole(name, kv).of_heads(kv_heads));
        let parts = if options.output_gate {
            // The gate, and the output before it, which flash attention saves.
            spec.bucket().saved.push(Width::Partitioned(2 * query));
            let [q, gate] = Part::fused(q, query_heads, [query; 2]);
            vec![q, k, v, gate]
        } else {
            vec![Part::whole(q, query), k, v]
        };
        let qkv = Linear::stacked(spec, parts, options.qkv_bias);
        let output =
            Linear::row_parallel(spec, &format!("{prefix}.o_proj"), query, options.output_bias);
        Self {
            mixer: spec.declare_mixer(MixerSpec::Attention(heads)),
            qk_norms,
            qkv,
            has_gate: options.output_gate,
            output,
        }
    }

    fn rotary<'a>(&self, Context { params, rotation, .. }: Context<'a>) -> Rotary<'a> {
        let norms = self.qk_norms.as_ref().map(|[query, key]| HeadNorms {
            weights: [query.weight(params), key.weight(params)],
            norm: key.norm,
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
        let (mut values, rotary) = (self.qkv.forward(context.params, &x), self.rotary(context));
        drop(x);
        let gate = self.has_gate.then(|| {
            let widths = [rotary.heads.qkv_width(), rotary.heads.output_width()];
            let parts = values.split_with_sizes_copy(widths.map(|width| width as i64), 1);
            let [qkv, gate] = parts.try_into().expect("two parts");
            values = qkv;
            select_rows(gate, context.keep)
        });
        let (heads, mixer) = attend(self.mixer, Qkv { values, rotary: Some(rotary), sinks: None });
        let mut heads = select_rows(heads, context.keep);
        if let Some(gate) = &gate {
            heads = sigmoid_gate(&heads, gate);
        }
        (self.output.forward(context.params, &heads), Attended { heads, gate, mixer })
    }

    /// `x` recomputes the input, as late as possible.
    pub fn backward(
        &self,
        context: Context,
        d_y: &Tensor,
        Attended { heads, gate, mixer: saved }: Attended,
        packed: &Packed,
        x: impl FnOnce() -> Tensor,
    ) -> Tensor {
        let (params, rows) = (context.params, context.rows());
        let (mut d_heads, mut d_gate) = (self.output.backward(params, d_y, &heads), None);
        if let Some(gate) = gate {
            let (d_ungated, d_kept) = sigmoid_gate_backward(&d_heads, &heads, &gate);
            (d_heads, d_gate) = (d_ungated, Some(select_rows_backward(d_kept, context.keep, rows)));
        }
        let d_heads = select_rows_backward(d_heads, context.keep, rows);
        let (mut d_qkv, _) = packed.attend_backward(self.mixer, d_heads, &saved);
        let d_weights = self.rotary(context).backward(&mut d_qkv, &saved.rotated);
        for (norm, d_weight) in self.qk_norms.iter().flatten().zip(d_weights) {
            norm.add_gradient(params, d_weight);
        }
        if let Some(d_gate) = d_gate {
            d_qkv = Tensor::cat(&[d_qkv, d_gate], 1);
        }
        self.qkv.backward(params, &d_qkv, &x())
    }
}
