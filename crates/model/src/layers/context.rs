use ferl_kernels::Rotation;
use ferl_params::Params;
use tch::Tensor;

use crate::routers::Routers;

/// What one layer reads in one pass, beside its input.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub params: &'a Params,
    pub rotation: &'a Rotation,
    pub routers: &'a Routers,
    /// The rows that go on after the token mixer. `None` keeps all.
    pub keep: Option<&'a Tensor>,
}

impl Context<'_> {
    /// The number of rows that enter the layer.
    pub fn rows(&self) -> i64 {
        self.rotation.cos.size()[0]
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
