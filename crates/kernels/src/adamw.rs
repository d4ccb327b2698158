use tch::{Kind, Tensor};

use crate::backend::Backend;
use crate::cuda;
use crate::flops::kernel_span;
use crate::types::AdamwStep;

/// Updates an f32 weight and its two moments, and leaves the gradient at zero.
pub fn adamw(
    weight: &mut Tensor,
    gradient: &mut Tensor,
    moments: &mut [Tensor; 2],
    step: &AdamwStep,
) {
    let _span = kernel_span("AdamW");
    match Backend::of(weight) {
        Backend::Cpu(isa) => tuned::adamw(isa, weight, gradient, moments, step),
        Backend::Plain => cuda::adamw::adamw(weight, gradient, moments, step)
            .unwrap_or_else(|| plain::adamw(weight, gradient, moments, step)),
    }
}

pub fn sum_of_squares(values: &Tensor) -> f64 {
    let _span = kernel_span("gradient norm");
    match Backend::of(values) {
        Backend::Cpu(isa) => tuned::sum_of_squares(isa, values),
        Backend::Plain => cuda::adamw::sum_of_squares(values)
            .unwrap_or_else(|| values.square().sum(Kind::Double).double_value(&[])),
    }
}

mod plain {
    use tch::Tensor;

    pub fn adamw(
        weight: &mut Tensor,
        gradient: &mut Tensor,
        moments: &mut [Tensor; 2],
        step: &super::AdamwStep,
    ) {
        let [mean, variance] = moments;
        *gradient *= step.gradient_scale;
        let _ = mean.lerp_(gradient, 1.0 - step.betas.0);
        let _ = variance.lerp_(&gradient.square(), 1.0 - step.betas.1);
        *weight *= step.decay();
        *weight -=
            &*mean / (variance.sqrt() * step.variance_correction() + step.eps) * step.step_size();
        let _ = gradient.zero_();
    }
}

mod tuned {
    use tch::Tensor;

    use crate::cpu::{Isa, for_each, lanes, values, values_mut};

    const TASK: usize = 1 << 15;

    pub fn adamw(
        isa: Isa,
        weight: &mut Tensor,
        gradient: &mut Tensor,
        moments: &mut [Tensor; 2],
        step: &super::AdamwStep,
    ) {
        let [mean, variance] = moments;
        let [scale, mean_rate, variance_rate, decay, step_size, correction, eps] =
            step.coefficients();
        let [weight, gradient, mean, variance] = [weight, gradient, mean, variance]
            .map(|tensor| values_mut::<f32>(tensor).chunks_mut(TASK));
        for_each(
            weight.zip(gradient).zip(mean.zip(variance)),
            |((weight, gradient), (mean, variance))| {
                isa.run(
                    #[inline(always)]
                    move || {
                        let moments = mean.iter_mut().zip(variance);
                        for ((weight, gradient), (mean, variance)) in
                            weight.iter_mut().zip(gradient).zip(moments)
                        {
                            let gradient = std::mem::take(gradient) * scale;
                            *mean += (gradient - *mean) * mean_rate;
                            *variance += (gradient * gradient - *variance) * variance_rate;
                            *weight = *weight * decay
                                - *mean / (variance.sqrt() * correction + eps) * step_size;
                        }
                    },
                );
            },
        );
    }

    pub fn sum_of_squares(isa: Isa, tensor: &Tensor) -> f64 {
        let tasks = values::<f32>(tensor).chunks(TASK);
        let mut sums = vec![0.0; tasks.len()];
        for_each(sums.iter_mut().zip(tasks), |(sum, values)| {
            *sum = f64::from(isa.run(
                #[inline(always)]
                || lanes::dot(values, values),
            ));
        });
        sums.iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::Isa;
    use crate::testing::{assert_close, noise, seeded};

    proptest! {
        #![proptest_config(seeded(12))]

        #[test]
        fn agrees_with_its_twin(len in 1..70_000usize, number in 1..50u64) {
            let step = AdamwStep {
                learning_rate: 0.1, betas: (0.9, 0.99), eps: 1e-8, weight_decay: 0.3, number, gradient_scale: 0.7,
            };
            let start = || (noise(1, &[len]), noise(2, &[len]), [noise(3, &[len]), noise(4, &[len]).abs()]);
            let mut expected = start();
            let squares = expected.1.square().sum(Kind::Double).double_value(&[]);
            plain::adamw(&mut expected.0, &mut expected.1, &mut expected.2, &step);
            for isa in Isa::available() {
                let mut actual = start();
                prop_assert!((tuned::sum_of_squares(isa, &actual.1) / squares - 1.0).abs() < 1e-6);
                tuned::adamw(isa, &mut actual.0, &mut actual.1, &mut actual.2, &step);
                assert_close(&actual.0, &expected.0, 1e-6);
                assert_close(&actual.1, &expected.1, 0.0);
                assert_close(&actual.2[0], &expected.2[0], 1e-6);
                assert_close(&actual.2[1], &expected.2[1], 1e-6);
            }
        }
    }
}
