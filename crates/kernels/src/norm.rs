use tch::Tensor;

use crate::add::add;
use crate::backend::Backend;
use crate::cpu::with_element;
use crate::cuda;
use crate::flops::kernel_span;
use crate::types::Norm;

/// RMS norm of each row of `x` [T, D], times `weight` [D] plus any offset.
pub fn rms_norm(x: &Tensor, weight: &Tensor, norm: Norm) -> Tensor {
    let _span = kernel_span("norm");
    match Backend::of(x) {
        Backend::Cpu(isa) => with_element!(x, T => tuned::forward::<T>(isa, x, weight, norm)),
        Backend::Plain => cuda::rows::rms_norm(x, None, weight, norm)
            .unwrap_or_else(|| plain::forward(x, weight, norm)),
    }
}

/// The gradients of `x` [T, D] and, in f32, of `weight` [D].
pub fn rms_norm_backward(
    d_y: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    norm: Norm,
) -> (Tensor, Tensor) {
    let _span = kernel_span("norm backward");
    match Backend::of(x) {
        Backend::Cpu(isa) => with_element!(x, T => tuned::backward::<T>(isa, d_y, x, weight, norm)),
        Backend::Plain => cuda::rows::rms_norm_backward(d_y, None, x, weight, norm)
            .unwrap_or_else(|| plain::backward(d_y, x, weight, norm)),
    }
}

/// `sum += addend`, and then [`rms_norm`] of the sum. It is one launch on a GPU.
pub fn add_rms_norm(sum: &mut Tensor, addend: &Tensor, weight: &Tensor, norm: Norm) -> Tensor {
    let fused = on_gpu(sum, "norm", || cuda::rows::rms_norm(sum, Some(addend), weight, norm));
    fused.unwrap_or_else(|| {
        add(sum, addend);
        rms_norm(sum, weight, norm)
    })
}

/// The gradients of `sum` [T, D] and, in f32, of `weight` [D]. `d_sum` is the gradient that reaches
/// `sum` by the residual connection.
pub fn add_rms_norm_backward(
    d_y: &Tensor,
    d_sum: &Tensor,
    sum: &Tensor,
    weight: &Tensor,
    norm: Norm,
) -> (Tensor, Tensor) {
    let launch = || cuda::rows::rms_norm_backward(d_y, Some(d_sum), sum, weight, norm);
    on_gpu(sum, "norm backward", launch).unwrap_or_else(|| {
        let (mut d_x, d_weight) = rms_norm_backward(d_y, sum, weight, norm);
        d_x += d_sum;
        (d_x, d_weight)
    })
}

/// Runs and traces a fused GPU kernel. `None` on the CPU, which runs and traces the unfused parts.
fn on_gpu<T>(x: &Tensor, name: &'static str, launch: impl FnOnce() -> Option<T>) -> Option<T> {
    let Backend::Plain = Backend::of(x) else { return None };
    let _span = kernel_span(name);
    launch()
}

pub(crate) mod plain {
    use tch::{Kind, Tensor};

    use crate::types::Norm;

    fn inverse_rms(x: &Tensor, norm: Norm) -> Tensor {
        (x.to_kind(Kind::Float).square().mean_dim(-1, true, None) + norm.eps).rsqrt()
    }

    fn gain(weight: &Tensor, norm: Norm) -> Tensor {
        weight.to_kind(Kind::Float) + norm.offset
    }

    pub fn forward(x: &Tensor, weight: &Tensor, norm: Norm) -> Tensor {
        (x * inverse_rms(x, norm) * gain(weight, norm)).to_kind(x.kind())
    }

    pub fn backward(d_y: &Tensor, x: &Tensor, weight: &Tensor, norm: Norm) -> (Tensor, Tensor) {
        let scale = inverse_rms(x, norm);
        let unit = x * &scale;
        let d_unit = d_y.to_kind(Kind::Float) * gain(weight, norm);
        let d_x = (&d_unit - &unit * (&d_unit * &unit).mean_dim(-1, true, None)) * scale;
        (d_x.to_kind(x.kind()), (unit * d_y).sum_dim_intlist(0, false, None))
    }
}

mod tuned {
    use tch::Tensor;

    use crate::cpu::{
        Element, Isa, for_each, lanes, pointwise, rows_per_task, values, values_mut, with_scratch,
    };
    use crate::types::Norm;

    pub fn forward<T: Element>(isa: Isa, x: &Tensor, weight: &Tensor, norm: Norm) -> Tensor {
        let mut y = ferl_tensor::empty(x.size(), (x.kind(), x.device()));
        let (weight, offset) = (values::<T>(weight), norm.offset as f32);
        let (width, task) = (weight.len(), weight.len() * rows_per_task(weight.len()));
        for_each(
            values_mut::<T>(&mut y).chunks_mut(task).zip(values::<T>(x).chunks(task)),
            |(y, x)| {
                isa.run(
                    #[inline(always)]
                    || {
                        for (y, x) in y.chunks_mut(width).zip(x.chunks(width)) {
                            let scale = pointwise::inverse_rms(x, norm.eps as f32);
                            for ((y, x), weight) in y.iter_mut().zip(x).zip(weight) {
                                *y = T::narrow(x.widen() * scale * (weight.widen() + offset));
                            }
                        }
                    },
                );
            },
        );
        y
    }

    pub fn backward<T: Element>(
        isa: Isa,
        d_y: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        norm: Norm,
    ) -> (Tensor, Tensor) {
        let mut d_x = x.empty_like();
        let mut d_weight = ferl_tensor::zeros(weight.size(), tch::kind::FLOAT_CPU);
        let (weight, offset) = (values::<T>(weight), norm.offset as f32);
        let (width, task) = (weight.len(), weight.len() * rows_per_task(weight.len()));
        // One partial sum for each task, so that the total does not depend on the threads.
        let mut partial = vec![0.0; x.numel().div_ceil(task) * width];
        let outputs = values_mut::<T>(&mut d_x).chunks_mut(task).zip(partial.chunks_mut(width));
        let inputs = values::<T>(d_y).chunks(task).zip(values::<T>(x).chunks(task));
        for_each(outputs.zip(inputs), |((d_x, d_weight), (d_y, x))| {
            with_scratch(width, |d_unit| {
                isa.run(
                    #[inline(always)]
                    || {
                        for ((d_x, d_y), x) in
                            d_x.chunks_mut(width).zip(d_y.chunks(width)).zip(x.chunks(width))
                        {
                            let scale = pointwise::inverse_rms(x, norm.eps as f32);
                            for ((d_unit, d_y), weight) in d_unit.iter_mut().zip(d_y).zip(weight) {
                                *d_unit = d_y.widen() * (weight.widen() + offset);
                            }
                            let along_x = lanes::dot(d_unit, x) * scale * scale / width as f32;
                            for ((d_x, d_unit), x) in d_x.iter_mut().zip(&*d_unit).zip(x) {
                                *d_x = T::narrow((d_unit - x.widen() * along_x) * scale);
                            }
                            for ((d_weight, d_y), x) in d_weight.iter_mut().zip(d_y).zip(x) {
                                *d_weight += d_y.widen() * x.widen() * scale;
                            }
                        }
                    },
                );
            });
        });
        let total = values_mut::<f32>(&mut d_weight);
        for part in partial.chunks(width) {
            total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
        }
        (d_x, d_weight)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::{Bf16, Isa};
    use crate::testing::{assert_close, assert_rounded, bf16, coarse_noise, seeded};

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn both_versions_agree_with_autograd(rows in 1..400usize, width in 3..200usize, offset in 0..2u8) {
            let norm = Norm { eps: 1e-5, offset: offset.into() };
            let [x, d_y] = [1, 3].map(|seed| coarse_noise(seed, &[rows, width]));
            let weight = coarse_noise(2, &[width]);
            let leaves = [x.copy().set_requires_grad(true), weight.copy().set_requires_grad(true)];
            let y = leaves[0].rms_norm([width as i64], Some(&(&leaves[1] + norm.offset)), 1e-5);
            let expected = Tensor::run_backward(&[(&y * &d_y).sum(None)], &leaves, false, false);
            let check = |actual: Tensor, (d_x, d_weight): (Tensor, Tensor)| {
                assert_close(&actual, &y, 1e-6);
                assert_close(&d_x, &expected[0], 1e-5);
                assert_close(&d_weight, &expected[1], 1e-5);
            };
            check(plain::forward(&x, &weight, norm), plain::backward(&d_y, &x, &weight, norm));
            for isa in Isa::available() {
                check(tuned::forward::<f32>(isa, &x, &weight, norm), tuned::backward::<f32>(isa, &d_y, &x, &weight, norm));
                let [x, weight, d_y] = [&x, &weight, &d_y].map(bf16);
                let (d_x, d_weight) = tuned::backward::<Bf16>(isa, &d_y, &x, &weight, norm);
                assert_rounded(&tuned::forward::<Bf16>(isa, &x, &weight, norm), &y);
                assert_rounded(&d_x, &expected[0]);
                assert_close(&d_weight, &expected[1], 1e-5);
            }
        }
    }
}
