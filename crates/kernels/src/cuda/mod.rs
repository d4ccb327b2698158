//! The fast versions for a GPU: a few kernels that NVRTC compiles at run time, and torch's CUDA-only
//! operators.
//!
//! Each function here returns `None` where the plain twin must run instead: on a thread that has
//! not [entered](Gpu::enter) a GPU, for a shape that it does not take, or after it has failed the
//! [self-check](Gpu::verify). Nothing asks whether a tensor is on CUDA, so tests run all of this on
//! CPU tensors, with a [`Torch`] whose driver is an emulator.

pub(crate) mod adamw;
pub(crate) mod delta;
mod dispatcher;
mod driver;
pub(crate) mod experts;
pub(crate) mod flash;
pub(crate) mod gemm;
mod gpu;
mod kernel;
mod launch;
pub(crate) mod logits;
pub(crate) mod paged;
pub(crate) mod rope;
pub(crate) mod rows;
pub(crate) mod tables;
mod transfer;

pub use driver::Driver;
pub use gpu::{Entered, Gpu, Graph, PeakMemory, Properties, Torch, provide_torch};
pub use kernel::Kernel;
pub use tables::BlockTables;
pub use transfer::{Lane, Pinned, Transfer};
