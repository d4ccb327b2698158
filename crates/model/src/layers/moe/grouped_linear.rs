use ferl_kernels::{Dispatch, add_grouped_gradient, add_grouped_matmul, grouped_matmul};
use ferl_params::{LowRank, Module, Param, Params};
use ferl_protocol::ModuleId;
use tch::Tensor;

/// A linear layer for each expert, with weights [E, outputs, inputs] and any LoRA adapter, on the
/// rows of a [`Dispatch`]. It adds no bias, and leaves the all-reduce to its caller.
#[derive(Debug, Clone, Copy)]
pub struct GroupedLinear(pub ModuleId);

impl GroupedLinear {
    pub fn forward(self, params: &Params, x: &Tensor, dispatch: &Dispatch) -> Tensor {
        let Module { weight, adapters, .. } = &params[self.0];
        let mut y = grouped_matmul(x, &transposed(weight), dispatch);
        for adapter in adapters {
            let low_rank = low_rank(adapter, x, dispatch);
            add_grouped_matmul(&mut y, &low_rank, &transposed(&adapter.b), dispatch);
        }
        y
    }

    pub fn backward(
        self,
        params: &Params,
        d_y: &Tensor,
        x: &Tensor,
        dispatch: &Dispatch,
    ) -> Tensor {
        let Module { weight, adapters, .. } = &params[self.0];
        let add_gradient = |weight: &Param, d_y: &Tensor, x: &Tensor| {
            if let Some(mut gradient) = weight.gradient() {
                add_grouped_gradient(&mut gradient, d_y, x, dispatch);
            }
        };
        let mut d_x = grouped_matmul(d_y, &weight.value, dispatch);
        add_gradient(weight, d_y, x);
        for adapter in adapters {
            let d_low_rank = grouped_matmul(d_y, &adapter.b.value, dispatch) * adapter.scale;
            add_gradient(&adapter.b, d_y, &low_rank(adapter, x, dispatch));
            add_gradient(&adapter.a, &d_low_rank, x);
            add_grouped_matmul(&mut d_x, &d_low_rank, &adapter.a.value, dispatch);
        }
        d_x
    }
}

fn transposed(weight: &Param) -> Tensor {
    weight.value.transpose(1, 2)
}

/// `scale * x a[e]'`, [N, rank].
fn low_rank(adapter: &LowRank, x: &Tensor, dispatch: &Dispatch) -> Tensor {
    grouped_matmul(x, &transposed(&adapter.a), dispatch) * adapter.scale
}
