use tch::Tensor;

use crate::backend::Backend;
use crate::cpu::with_element;
use crate::cuda;
use crate::flops::kernel_span;

/// `silu(gate) * up` [T, I], from the two side by side in `gate_up` [T, 2I].
pub fn swiglu(gate_up: &Tensor) -> Tensor {
    let _span = kernel_span("SwiGLU");
    match Backend::of(gate_up) {
        Backend::Cpu(isa) => with_element!(gate_up, T => tuned::forward::<T>(isa, gate_up)),
        Backend::Plain => cuda::rows::swiglu(gate_up).unwrap_or_else(|| plain::forward(gate_up)),
    }
}

/// The gradient of `gate_up` [T, 2I], from that of the output [T, I].
pub fn swiglu_backward(d_y: &Tensor, gate_up: &Tensor) -> Tensor {
    let _span = kernel_span("SwiGLU backward");
    match Backend::of(gate_up) {
        Backend::Cpu(isa) => with_element!(gate_up, T => tuned::backward::<T>(isa, d_y, gate_up)),
        Backend::Plain => cuda::rows::swiglu_backward(d_y, gate_up)
            .unwrap_or_else(|| plain::backward(d_y, gate_up)),
    }
}

mod plain {
    use tch::Tensor;

    pub fn forward(gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu() * &halves[1]
    }

    pub fn backward(d_y: &Tensor, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        let (gate, up) = (&halves[0], &halves[1]);
        Tensor::cat(&[gate.silu_backward(&(d_y * up)), d_y * gate.silu()], 1)
    }
}

mod tuned {
    use tch::Tensor;

    use crate::cpu::pointwise::sigmoid;
    use crate::cpu::{Element, Isa, for_each, rows_per_task, values, values_mut};

    pub fn forward<T: Element>(isa: Isa, gate_up: &Tensor) -> Tensor {
        let size = gate_up.size();
        let mut y = ferl_tensor::empty([size[0], size[1] / 2], (gate_up.kind(), gate_up.device()));
        let width = size[1] as usize / 2;
        let task = width * rows_per_task(2 * width);
        for_each(
            values_mut::<T>(&mut y).chunks_mut(task).zip(values::<T>(gate_up).chunks(2 * task)),
            |(y, gate_up)| {
                isa.run(
                    #[inline(always)]
                    || {
                        for (y, gate_up) in y.chunks_mut(width).zip(gate_up.chunks(2 * width)) {
                            let (gate, up) = gate_up.split_at(width);
                            for ((y, gate), up) in y.iter_mut().zip(gate).zip(up) {
                                let gate = gate.widen();
                                *y = T::narrow(gate * sigmoid(gate) * up.widen());
                            }
                        }
                    },
                );
            },
        );
        y
    }

    pub fn backward<T: Element>(isa: Isa, d_y: &Tensor, gate_up: &Tensor) -> Tensor {
        let mut d_x = gate_up.empty_like();
        let width = d_y.size()[1] as usize;
        let task = width * rows_per_task(2 * width);
        let inputs = values::<T>(d_y).chunks(task).zip(values::<T>(gate_up).chunks(2 * task));
        for_each(values_mut::<T>(&mut d_x).chunks_mut(2 * task).zip(inputs), |(d_x, (d_y, x))| {
            isa.run(
                #[inline(always)]
                || {
                    for ((d_x, d_y), x) in
                        d_x.chunks_mut(2 * width).zip(d_y.chunks(width)).zip(x.chunks(2 * width))
                    {
                        let ((d_gate, d_up), (gate, up)) =
                            (d_x.split_at_mut(width), x.split_at(width));
                        let inputs = gate.iter().zip(up).zip(d_y);
                        for ((d_gate, d_up), ((gate, up), d_y)) in
                            d_gate.iter_mut().zip(d_up).zip(inputs)
                        {
                            let (gate, up, d_y) = (gate.widen(), up.widen(), d_y.widen());
                            let open = sigmoid(gate);
                            *d_gate = T::narrow(d_y * up * open * (1.0 + gate * (1.0 - open)));
                            *d_up = T::narrow(d_y * gate * open);
                        }
                    }
                },
            );
        });
        d_x
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::{Bf16, Isa};
    use crate::testing::{assert_close, assert_rounded, bf16, coarse_noise, noise, seeded};

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn both_versions_agree_with_autograd(rows in 1..300usize, width in 1..150usize, scale in 0.1..60.0) {
            let x = bf16(&(noise(1, &[rows, 2 * width]) * scale)).to_kind(tch::Kind::Float);
            let d_y = coarse_noise(2, &[rows, width]);
            let leaf = x.copy().set_requires_grad(true);
            let y = plain::forward(&leaf);
            let d_x = Tensor::run_backward(&[(&y * &d_y).sum(None)], &[&leaf], false, false).remove(0);
            assert_close(&plain::backward(&d_y, &x), &d_x, 1e-6);
            for isa in Isa::available() {
                assert_close(&tuned::forward::<f32>(isa, &x), &y, 1e-6);
                assert_close(&tuned::backward::<f32>(isa, &d_y, &x), &d_x, 1e-5);
                assert_rounded(&tuned::forward::<Bf16>(isa, &bf16(&x)), &y);
                assert_rounded(&tuned::backward::<Bf16>(isa, &bf16(&d_y), &bf16(&x)), &d_x);
            }
        }
    }
}
