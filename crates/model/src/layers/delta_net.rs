use ferl_kernels::Recurrence;
use ferl_params::Params;
use ferl_protocol::{
    Axis, MixerSpec, ModelSpec, ModuleId, ParamSpec, Part, RecurrenceSpec, Split, Width,
};
use tch::Tensor;

use super::context::{Context, select_rows, select_rows_backward};
use super::linear::Linear;
use crate::mixer::{Packed, delta_heads};

/// Gated DeltaNet: linear attention whose past is a state of fixed size. The tensor-parallel workers
/// divide its heads, and repeat the key heads if there are too few.
#[derive(Debug)]
pub struct DeltaNet {
    mixer: usize,
    heads: RecurrenceSpec,
    input: Linear,
    /// In the order of [`Recurrence::weights`].
    weights: [ModuleId; 4],
    eps: f64,
    output: Linear,
}

/// How a checkpoint stores the projections q, k, v, z, b and a.
#[derive(Clone, Copy)]
pub enum Projections {
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    Separate,
    /// `in_proj_qkvz` and `in_proj_ba`, each with one key head's rows after another's.
    Interleaved,
}

/// What a delta net saves for its backward pass.
pub struct Scanned<Saved = Tensor> {
    projections: Saved,
    /// The heads' outputs [kept rows, Hv dv].
    heads: Tensor,
}

impl Projections {
    fn parts(self, prefix: &str, heads: &RecurrenceSpec) -> Vec<Part> {
        let [q, k, v, z, b, a] = delta_heads(heads, 1).widths();
        let name = |name: &str| format!("{prefix}.in_proj_{name}.weight");
        match self {
            Self::Separate => {
                let others =
                    [("z", z), ("b", b), ("a", a)].map(|(it, rows)| Part::whole(name(it), rows));
                Part::fused(name("qkv"), 1, [q, k, v]).into_iter().chain(others).collect()
            }
            Self::Interleaved => {
                let gates = Part::fused(name("ba"), heads.key_heads, [b, a]);
                Part::fused(name("qkvz"), heads.key_heads, [q, k, v, z])
                    .into_iter()
                    .chain(gates)
                    .collect()
            }
        }
    }
}

/// Marks the first two of `parts`, the queries and the keys, as having the key heads.
fn with_key_heads(parts: impl IntoIterator<Item = Part>, heads: &RecurrenceSpec) -> Vec<Part> {
    let mut parts = Vec::from_iter(parts);
    parts[..2].iter_mut().for_each(|part| part.heads = Some(heads.key_heads));
    parts
}

/// What the chunked scan holds for each token, beside its input and its output.
fn scan_activations(heads: &RecurrenceSpec) -> [Width; 2] {
    let [q, k, v, ..] = delta_heads(heads, 1).widths();
    // An f32 state for every 32 tokens on a CPU, which is two values of bf16.
    let states = v * heads.key_width / 16;
    // The twin also has the convolution's taps, about eight more tensors of their size, and for
    // every 64 tokens and each head five matrices of 64 x 64.
    let twin = (heads.conv_width + 8) * (q + k + v) + 5 * 64 * heads.value_heads + states / 2;
    [Width::Partitioned(states), Width::GpuScratch(twin)]
}

impl DeltaNet {
    /// `eps` is that of the output's norm.
    pub fn new(
        spec: &mut ModelSpec,
        prefix: &str,
        heads: RecurrenceSpec,
        projections: Projections,
        eps: f64,
    ) -> Self {
        let [q, k, v, z, b, a] = delta_heads(&heads, 1).widths();
        let keys = Width::Heads { count: heads.key_heads, width: 2 * heads.key_width };
        spec.bucket().saved.extend([
            keys,
            Width::Partitioned(v + z + b + a),
            Width::Partitioned(v),
        ]);
        spec.bucket().transient.extend(scan_activations(&heads));
        let parts = with_key_heads(projections.parts(prefix, &heads), &heads);
        let input = Linear::stacked(spec, parts, false);
        let channels = Part::fused(format!("{prefix}.conv1d.weight"), 1, [q, k, v]);
        let weights = [
            ParamSpec::stacked(
                with_key_heads(channels, &heads),
                &[1, heads.conv_width],
                Split::Rows,
            ),
            ParamSpec::vector(format!("{prefix}.dt_bias"), heads.value_heads, Split::Rows),
            ParamSpec::vector(format!("{prefix}.A_log"), heads.value_heads, Split::Rows),
            ParamSpec::vector(format!("{prefix}.norm.weight"), heads.value_width, Split::Summed),
        ];
        let weights = weights.map(|weight| spec.declare(weight));
        let output = Linear::row_parallel(spec, &format!("{prefix}.out_proj"), v, false);
        let mixer = spec.declare_mixer(MixerSpec::Recurrence(heads));
        Self { mixer, heads, input, weights, eps, output }
    }

    fn recurrence<'a>(&self, params: &'a Params, projections: &'a Tensor) -> Recurrence<'a> {
        let heads = delta_heads(&self.heads, params.process_groups.size(Axis::Tensor));
        let weights = self.weights.map(|id| &params[id].weight.value);
        Recurrence { heads, projections, weights, eps: self.eps }
    }

    /// The output [kept rows, D].
    pub fn forward<Saved>(
        &self,
        Context { params, keep, .. }: Context,
        x: Tensor,
        scan: impl FnOnce(usize, Recurrence) -> (Tensor, Saved),
    ) -> (Tensor, Scanned<Saved>) {
        let projected = self.input.forward(params, &x);
        drop(x);
        let (heads, projections) = scan(self.mixer, self.recurrence(params, &projected));
        drop(projected);
        let heads = select_rows(heads, keep);
        (self.output.forward(params, &heads), Scanned { projections, heads })
    }

    /// `x` recomputes the input, as late as possible.
    pub fn backward(
        &self,
        context @ Context { params, keep, .. }: Context,
        d_y: &Tensor,
        Scanned { projections, heads }: Scanned,
        packed: &Packed,
        x: impl FnOnce() -> Tensor,
    ) -> Tensor {
        let d_heads = self.output.backward(params, d_y, &heads);
        let d_heads = select_rows_backward(d_heads, keep, context.rows());
        let (d_projections, d_weights) =
            packed.scan_backward(d_heads, self.recurrence(params, &projections));
        for (&id, d_weight) in self.weights.iter().zip(d_weights) {
            if let Some(mut gradient) = params[id].weight.gradient() {
                gradient += d_weight.view_as(&gradient);
            }
        }
        self.input.backward(params, &d_projections, &x())
    }
}
