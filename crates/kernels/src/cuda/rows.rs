//! Launches of the kernels that work row by row: norm and SwiGLU.

use tch::{Kind, Tensor};

use super::Kernel;
use super::launch::{Argument, Module, options, rows_and_width, threads_for};
use crate::types::Norm;

/// `None` is a null pointer.
impl Argument for Option<&Tensor> {
    fn bits(&self) -> u64 {
        self.map_or(0, Tensor::bits)
    }
}

/// The blocks and their threads that give each eight values of a row one thread.
pub(super) fn across(width: usize) -> (usize, usize) {
    let threads = threads_for(width / 8, 128);
    (width.div_ceil(8 * threads), threads)
}

/// The threads of the block that normalises one row.
fn norm_threads(width: usize) -> usize {
    threads_for(width / 8, 256)
}

/// The parameters `eps` and `offset` of a kernel that normalises.
pub(super) fn constants(norm: Norm) -> [f32; 2] {
    [norm.eps as f32, norm.offset as f32]
}

/// The RMS norm of `x`, to which any `addend` is first added in place.
pub fn rms_norm(
    x: &Tensor,
    addend: Option<&Tensor>,
    weight: &Tensor,
    norm: Norm,
) -> Option<Tensor> {
    let (rows, width) = rows_and_width(x);
    let module = Module::on_eights(Kernel::Norm, &[x, addend.unwrap_or(x), weight], width)?;
    assert_eq!((addend.unwrap_or(x).size(), weight.numel()), (x.size(), width));
    let (y, [eps, offset]) = (x.empty_like(), constants(norm));
    let threads = norm_threads(width);
    module.launch(
        "rms_norm",
        [rows, 1, 1],
        threads,
        &[&y, x, &addend, weight, &width, &eps, &offset],
    );
    Some(y)
}

/// The gradients of `x`, to which any `d_sum` is added, and of `weight`.
pub fn rms_norm_backward(
    d_y: &Tensor,
    d_sum: Option<&Tensor>,
    x: &Tensor,
    weight: &Tensor,
    norm: Norm,
) -> Option<(Tensor, Tensor)> {
    let (rows, width) = rows_and_width(x);
    let module = Module::on_eights(Kernel::Norm, &[d_y, d_sum.unwrap_or(x), x, weight], width)?;
    assert_eq!((d_y.size(), weight.numel()), (x.size(), width));
    assert_eq!(d_sum.unwrap_or(x).size(), x.size());
    let (wide, part_count) = ((Kind::Float, x.device()), rows.div_ceil(16).min(1024));
    let (d_x, scales) = (x.empty_like(), ferl_tensor::empty([rows as i64], wide));
    let parts = ferl_tensor::empty([part_count as i64, width as i64], wide);
    let ((blocks, threads), [eps, offset]) = (across(width), constants(norm));
    module.launch(
        "input_gradient",
        [rows, 1, 1],
        norm_threads(width),
        &[&d_x, &scales, d_y, &d_sum, x, weight, &width, &eps, &offset],
    );
    let grid = [part_count, blocks, 1];
    module.launch("weight_gradient", grid, threads, &[&parts, &scales, d_y, x, &rows, &width]);
    Some((d_x, parts.sum_dim_intlist(0, false, None)))
}

pub fn swiglu(gate_up: &Tensor) -> Option<Tensor> {
    let (rows, both) = rows_and_width(gate_up);
    let width = both / 2;
    let module = Module::on_eights(Kernel::Swiglu, &[gate_up], width)?;
    let y = ferl_tensor::empty([rows as i64, width as i64], options(gate_up));
    let (blocks, threads) = across(width);
    module.launch("swiglu", [rows, blocks, 1], threads, &[&y, gate_up, &width]);
    Some(y)
}

pub fn swiglu_backward(d_y: &Tensor, gate_up: &Tensor) -> Option<Tensor> {
    let (rows, width) = rows_and_width(d_y);
    let module = Module::on_eights(Kernel::Swiglu, &[d_y, gate_up], width)?;
    assert_eq!(rows_and_width(gate_up), (rows, 2 * width));
    let (d_x, (blocks, threads)) = (gate_up.empty_like(), across(width));
    module.launch("swiglu_backward", [rows, blocks, 1], threads, &[&d_x, d_y, gate_up, &width]);
    Some(d_x)
}
