use ferl_kernels::{matmul, project, project_with_bias};
use ferl_params::{Module, Params};
use ferl_protocol::{Axis, ModelSpec, ModuleId, ModuleSpec, ParamSpec, Part, Split};
use tch::Tensor;

/// A linear layer, with any LoRA adapters that the parameter store holds for it. A column-parallel
/// layer feeds a row-parallel one, so the pair needs one all-reduce in each direction.
#[derive(Debug)]
pub struct Linear {
    id: ModuleId,
    split: Split,
}

impl Linear {
    /// The layer of a module that is declared already.
    pub(crate) fn of(params: &Params, id: ModuleId) -> Self {
        Self { id, split: params[id].weight.spec().split }
    }

    /// Projections of the hidden state, side by side, each with its name under `prefix` and its
    /// width. The tensor-parallel workers divide the outputs of each.
    pub fn column_parallel(
        spec: &mut ModelSpec,
        prefix: &str,
        outputs: &[(&str, usize)],
        bias: bool,
    ) -> Self {
        let part =
            |&(name, rows): &(&str, usize)| Part::whole(format!("{prefix}.{name}.weight"), rows);
        Self::stacked(spec, outputs.iter().map(part), bias)
    }

    /// [`Self::column_parallel`] for any parts, such as the blocks of a fused projection.
    pub fn stacked(
        spec: &mut ModelSpec,
        parts: impl IntoIterator<Item = Part>,
        bias: bool,
    ) -> Self {
        let weight = ParamSpec::stacked(parts, &[spec.hidden], Split::Rows);
        let bias = bias.then(|| weight.bias());
        let id = spec.declare(ModuleSpec { weight, bias, takes_lora: true });
        Self { id, split: Split::Rows }
    }

    /// A projection back to the hidden state. The tensor-parallel workers divide its `inputs`.
    pub fn row_parallel(spec: &mut ModelSpec, name: &str, inputs: usize, bias: bool) -> Self {
        let hidden = spec.hidden;
        let weight = ParamSpec::matrix(format!("{name}.weight"), [hidden, inputs], Split::Columns);
        let bias = bias.then(|| weight.bias());
        let id = spec.declare(ModuleSpec { weight, bias, takes_lora: true });
        Self { id, split: Split::Columns }
    }

    pub fn forward(&self, params: &Params, x: &Tensor) -> Tensor {
        let y = self.forward_local(params, x);
        if self.split == Split::Columns {
            params.process_groups.all_reduce(Axis::Tensor, &y);
        }
        y
    }

    pub fn backward(&self, params: &Params, d_y: &Tensor, x: &Tensor) -> Tensor {
        let d_x = self.backward_local(params, d_y, x);
        if self.split == Split::Rows {
            params.process_groups.all_reduce(Axis::Tensor, &d_x);
        }
        d_x
    }

    /// [`Self::forward`] without its all-reduce, for a caller that first adds other terms.
    pub(super) fn forward_local(&self, params: &Params, x: &Tensor) -> Tensor {
        let Module { weight, bias, adapters } = &params[self.id];
        let is_row_parallel = self.split == Split::Columns;
        // The all-reduce must count the bias once.
        let adds_bias = !is_row_parallel || params.process_groups.is_first(Axis::Tensor);
        let y = match bias.as_ref().filter(|_| adds_bias) {
            Some(bias) => project_with_bias(x, &weight.value, &bias.value),
            None => project(x, &weight.value),
        };
        adapters.iter().for_each(|adapter| adapter.add_output(&y, x));
        y
    }

    /// [`Self::backward`] without its all-reduce.
    pub(super) fn backward_local(&self, params: &Params, d_y: &Tensor, x: &Tensor) -> Tensor {
        let Module { weight, bias, adapters } = &params[self.id];
        let mut d_x = matmul(d_y, &weight.value);
        weight.add_product_gradient(d_y, x);
        if let Some(bias) = bias {
            bias.add_bias_gradient(d_y);
        }
        adapters.iter().for_each(|adapter| adapter.backward(d_y, x, &mut d_x));
        d_x
    }
}
