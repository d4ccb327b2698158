//! The building blocks of the tuned CPU kernels. All of those kernels' `unsafe` is in this module.

mod element;
mod gemm;
mod isa;
pub(crate) mod lanes;
mod matrix;
mod pack;
mod parallel;
pub(crate) mod pointwise;
mod prefetch;
mod ranges;
mod tile;
mod transpose;
mod transposing_tile;
mod vector;

pub(crate) use element::{Bf16, Element, with_element};
pub(crate) use gemm::{Product, gemm, grouped_gemm};
pub(crate) use isa::Isa;
pub(crate) use matrix::{Aligned, Mat, MatMut, Matrix, values, values_mut};
pub(crate) use pack::convert;
pub(crate) use parallel::{for_each, in_runs, rows_per_task, threads, with_scratch};
pub(crate) use prefetch::Prefetcher;
pub(crate) use ranges::pieces;
pub(crate) use tile::{Store, multiply, multiply_fetching, peak};
pub(crate) use transpose::transpose;

/// The name of the instruction set that the tuned kernels use on this machine.
pub fn instruction_set() -> &'static str {
    Isa::best().name()
}

/// Whether this CPU has instructions that multiply bf16 faster than f32.
pub fn has_bf16_instructions() -> bool {
    Isa::best().has_bf16()
}
