//! cuBLAS GEMMs that do more than `mm`. A *wide* one keeps its f32 sums of bf16 unrounded, for
//! logits and weights' gradients. One with an *epilogue* scales or adds as it stores.

use tch::{Kind, Tensor};

use super::{Gpu, Kernel};

fn is_wide(result: &Tensor, a: &Tensor) -> Option<()> {
    Gpu::trusting(Kernel::WideProduct, a.device())?;
    ((result.kind(), a.kind()) == (Kind::Float, Kind::BFloat16)).then_some(())
}

pub fn matmul_into(product: &Tensor, a: &Tensor, b: &Tensor) -> Option<()> {
    is_wide(product, a).map(|()| drop(a.mm_dtype_out(product, b, Kind::Float)))
}

pub fn add_matmul(sum: &mut Tensor, a: &Tensor, b: &Tensor) -> Option<()> {
    if sum.kind() == a.kind() {
        return has_epilogue(a).then(|| drop(sum.addmm_(a, b)));
    }
    is_wide(sum, a).map(|()| drop(sum.addmm_dtype_out(sum, a, b, Kind::Float)))
}

/// Whether a GEMM on the device of `a` may scale or add in the same launch.
pub fn has_epilogue(a: &Tensor) -> bool {
    Gpu::trusting(Kernel::Epilogue, a.device()).is_some()
}

/// `scale * a b`. In tch only the batched GEMM takes a scale. Its addend is never read.
pub fn scaled_matmul(a: &Tensor, b: &Tensor, scale: f64) -> Tensor {
    let unread = ferl_tensor::empty([1], (a.kind(), a.device()));
    unread.baddbmm(&a.unsqueeze(0), &b.unsqueeze(0), 0.0, scale).squeeze_dim(0)
}
