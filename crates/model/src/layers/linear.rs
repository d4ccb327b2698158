use ferl_kernels::{add_matmul, matmul, project, project_scaled, project_with_bias};
use ferl_params::{LowRank, Module, Params};
use ferl_protocol::{Axis, ModelSpec, ModuleId, ModuleSpec, ParamKind, ParamSpec, Split};
use tch::Tensor;

/// A linear layer, with any LoRA adapters that the parameter store holds for it. A column-parallel
/// layer feeds a row-parallel one, so the pair needs one all-reduce in each direction.
#[derive(Debug)]
pub struct Linear {
    id: ModuleId,
    is_row_parallel: bool,
}

impl Linear {
    /// Projections of the hidden state, side by side, each with its name under `prefix` and its
    /// width. The tensor-parallel workers divide the outputs of each.
    pub fn column_parallel(
        spec: &mut ModelSpec,
        prefix: &str,
        outputs: &[(&str, usize)],
        bias: bool,
    ) -> Self {
        let stacked = |suffix: &str, columns| {
            let parts =
                outputs.iter().map(|(name, rows)| (format!("{prefix}.{name}.{suffix}"), *rows));
            ParamSpec { parts: parts.collect(), columns, split: Split::Rows, kind: ParamKind::Base }
        };
        let (weight, bias) =
            (stacked("weight", Some(spec.hidden)), bias.then(|| stacked("bias", None)));
        let id = spec.declare(ModuleSpec { weight, bias, takes_lora: true });
        Self { id, is_row_parallel: false }
    }

    /// A projection back to the hidden state. The tensor-parallel workers divide its `inputs`.
    pub fn row_parallel(spec: &mut ModelSpec, name: &str, inputs: usize, bias: bool) -> Self {
        let hidden = spec.hidden;
        let weight = ParamSpec::matrix(format!("{name}.weight"), [hidden, inputs], Split::Columns);
        let bias =
            bias.then(|| ParamSpec::vector(format!("{name}.bias"), hidden, Split::Replicated));
        let id = spec.declare(ModuleSpec { weight, bias, takes_lora: true });
        Self { id, is_row_parallel: true }
    }

    pub fn forward(&self, params: &Params, x: &Tensor) -> Tensor {
        let Module { weight, bias, adapters } = &params[self.id];
        // The all-reduce must count the bias once.
        let adds_bias = !self.is_row_parallel || params.process_groups.is_first(Axis::Tensor);
        let y = match bias.as_ref().filter(|_| adds_bias) {
            Some(bias) => project_with_bias(x, &weight.value, &bias.value),
            None => project(x, &weight.value),
        };
        for adapter in adapters {
            add_matmul(&mut columns(adapter, &y), &low_rank(adapter, x), &adapter.b.value.tr());
        }
        if self.is_row_parallel {
            params.process_groups.all_reduce(Axis::Tensor, &y);
        }
        y
    }

    pub fn backward(&self, params: &Params, d_y: &Tensor, x: &Tensor) -> Tensor {
        let Module { weight, bias, adapters } = &params[self.id];
        let mut d_x = matmul(d_y, &weight.value);
        weight.add_product_gradient(d_y, x);
        if let Some(bias) = bias {
            bias.add_bias_gradient(d_y);
        }
        for adapter in adapters {
            let d_y = columns(adapter, d_y);
            let d_low_rank = matmul(&d_y, &adapter.b.value) * adapter.scale;
            adapter.b.add_product_gradient(&d_y, &low_rank(adapter, x));
            adapter.a.add_product_gradient(&d_low_rank, x);
            add_matmul(&mut d_x, &d_low_rank, &adapter.a.value);
        }
        if !self.is_row_parallel {
            params.process_groups.all_reduce(Axis::Tensor, &d_x);
        }
        d_x
    }
}

/// The columns of the layer's output that `adapter` adds to.
fn columns(adapter: &LowRank, y: &Tensor) -> Tensor {
    y.narrow(1, adapter.outputs.start as i64, adapter.outputs.len() as i64)
}

/// `scale * x a'`, [T, rank].
fn low_rank(adapter: &LowRank, x: &Tensor) -> Tensor {
    project_scaled(x, &adapter.a.value, adapter.scale)
}
