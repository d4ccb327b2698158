use ferl_kernels::{swiglu, swiglu_backward};
use ferl_params::Params;
use ferl_protocol::{ModelSpec, Width};
use tch::Tensor;

use super::linear::Linear;

/// A SwiGLU feed-forward network.
#[derive(Debug)]
pub struct Mlp {
    pub(super) gate_up: Linear,
    pub(super) down: Linear,
}

impl Mlp {
    pub fn new(spec: &mut ModelSpec, prefix: &str, intermediate: usize, bias: bool) -> Self {
        spec.bucket().saved.extend([Width::Partitioned(intermediate); 2]);
        spec.bucket().transient.push(Width::Partitioned(intermediate));
        let gate_up = [("gate_proj", intermediate), ("up_proj", intermediate)];
        Self {
            gate_up: Linear::column_parallel(spec, prefix, &gate_up, bias),
            down: Linear::row_parallel(spec, &format!("{prefix}.down_proj"), intermediate, bias),
        }
    }

    /// The gate and up projections [T, 2 I], which are all that the backward pass needs saved.
    pub fn activate(&self, params: &Params, x: &Tensor) -> Tensor {
        self.gate_up.forward(params, x)
    }

    pub fn output(&self, params: &Params, gate_up: &Tensor) -> Tensor {
        self.down.forward(params, &swiglu(gate_up))
    }

    /// `x` recomputes the input, as late as possible.
    pub fn backward(
        &self,
        params: &Params,
        d_y: &Tensor,
        gate_up: Tensor,
        x: impl FnOnce() -> Tensor,
    ) -> Tensor {
        let d_gate_up =
            swiglu_backward(&self.down.backward(params, d_y, &swiglu(&gate_up)), &gate_up);
        self.gate_up.backward(params, &d_gate_up, &x())
    }
}
