use tch::Tensor;

use crate::backend::Backend;
use crate::cpu::with_element;
use crate::flops::kernel_span;

/// `x * sigmoid(gate)` [T, D]. The rows of `gate` need not be adjacent.
pub fn sigmoid_gate(x: &Tensor, gate: &Tensor) -> Tensor {
    let _span = kernel_span("gate");
    match Backend::of(x) {
        Backend::Cpu(isa) => with_element!(x, T => tuned::forward::<T>(isa, x, gate)),
        Backend::Plain => x * gate.sigmoid(),
    }
}

/// The gradients of `x` and of `gate`, from the output `y` and its gradient.
pub fn sigmoid_gate_backward(d_y: &Tensor, y: &Tensor, gate: &Tensor) -> (Tensor, Tensor) {
    (sigmoid_gate(d_y, gate), sigmoid_gate(&(d_y * y), &-gate))
}

mod tuned {
    use tch::Tensor;

    use crate::cpu::pointwise::sigmoid;
    use crate::cpu::{Element, Isa, Mat, for_each, rows_per_task, values_mut};

    pub fn forward<T: Element>(isa: Isa, x: &Tensor, gate: &Tensor) -> Tensor {
        let mut y = ferl_tensor::empty(x.size(), (x.kind(), x.device()));
        let (x, gate) = (Mat::<T>::of(x), Mat::<T>::of(gate));
        let (width, rows) = (x.width(), rows_per_task(x.width()));
        for_each(values_mut::<T>(&mut y).chunks_mut(rows * width).enumerate(), |(task, y)| {
            isa.run(
                #[inline(always)]
                || {
                    for (row, y) in (task * rows..).zip(y.chunks_mut(width)) {
                        for ((y, x), gate) in y.iter_mut().zip(x.row(row)).zip(gate.row(row)) {
                            *y = T::narrow(x.widen() * sigmoid(gate.widen()));
                        }
                    }
                },
            );
        });
        y
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::{Bf16, Isa};
    use crate::testing::{assert_close, assert_rounded, bf16, coarse_noise, seeded};

    proptest! {
        #![proptest_config(seeded(8))]

        #[test]
        fn it_agrees_with_autograd(rows in 1..600usize, width in 1..150usize) {
            let [x, d_y] = [1, 2].map(|seed| coarse_noise(seed, &[rows, width]));
            let wider = coarse_noise(3, &[rows, width + 3]) * 4.0;
            let [gate, narrow_gate] = [&wider, &bf16(&wider)].map(|it| it.narrow(1, 3, width as i64));
            let leaves = [&x, &gate].map(|it| it.copy().set_requires_grad(true));
            let y = &leaves[0] * leaves[1].sigmoid();
            let expected = Tensor::run_backward(&[(&y * &d_y).sum(None)], &leaves, false, false);
            let (d_x, d_gate) = sigmoid_gate_backward(&d_y, &y.detach(), &gate);
            assert_close(&d_x, &expected[0], 1e-6);
            assert_close(&d_gate, &expected[1], 1e-6);
            for isa in Isa::available() {
                assert_close(&tuned::forward::<f32>(isa, &x, &gate), &y, 1e-6);
                assert_rounded(&tuned::forward::<Bf16>(isa, &bf16(&x), &narrow_gate), &y);
            }
        }
    }
}
