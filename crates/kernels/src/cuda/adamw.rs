//! Launches of the optimiser's kernels.

use tch::{Kind, Tensor};

use super::Kernel;
use super::launch::{Argument, Module};
use crate::types::AdamwStep;

const THREADS: usize = 256;

/// The thread blocks for `len` values: at most enough to fill the GPU several times over.
fn blocks(module: &Module, len: usize) -> usize {
    len.div_ceil(THREADS).min(32 * module.gpu.properties.multiprocessors)
}

pub fn adamw(
    weight: &Tensor,
    gradient: &Tensor,
    [mean, variance]: &[Tensor; 2],
    step: &AdamwStep,
) -> Option<()> {
    let (vectors, len) = ([weight, gradient, mean, variance], weight.numel());
    let module = Module::on(Kernel::Adamw, &vectors)?;
    assert!(weight.kind() == Kind::Float && vectors.iter().all(|vector| vector.numel() == len));
    let coefficients = step.coefficients();
    let mut arguments: Vec<&dyn Argument> = vec![weight, gradient, mean, variance, &len];
    arguments.extend(coefficients.iter().map(|value| value as &dyn Argument));
    module.launch("adamw", [blocks(&module, len), 1, 1], THREADS, &arguments);
    Some(())
}

pub fn sum_of_squares(values: &Tensor) -> Option<f64> {
    let module = Module::on(Kernel::Adamw, &[values]).filter(|_| values.kind() == Kind::Float)?;
    let (len, blocks) = (values.numel(), blocks(&module, values.numel()));
    let sums = ferl_tensor::empty([blocks as i64], (Kind::Float, values.device()));
    module.launch("sum_of_squares", [blocks, 1, 1], THREADS, &[&sums, values, &len]);
    Some(sums.sum(Kind::Double).double_value(&[]))
}
