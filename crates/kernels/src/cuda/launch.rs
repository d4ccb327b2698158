//! Starts our kernels on torch's current stream.

use std::ptr::null_mut;
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::driver::Handle;
use super::gpu::or_unwind;
use super::kernel::Variant;
use super::{Gpu, Kernel};
use crate::types::Heads;

pub const WARP: usize = 32;

/// An argument of a kernel. The driver reads as many low bytes of `bits` as the kernel's parameter
/// has.
pub trait Argument {
    fn bits(&self) -> u64;
}

impl Argument for Tensor {
    fn bits(&self) -> u64 {
        self.data_ptr() as u64
    }
}

impl Argument for usize {
    fn bits(&self) -> u64 {
        *self as u64
    }
}

impl Argument for f32 {
    fn bits(&self) -> u64 {
        self.to_bits().into()
    }
}

/// The kernels of one source file.
#[derive(Clone)]
pub struct Module {
    pub gpu: Rc<Gpu>,
    variant: Variant,
}

impl Module {
    pub fn new(kernel: Kernel, (kind, device): (Kind, Device)) -> Option<Self> {
        let is_bf16 = match kind {
            Kind::Float => false,
            Kind::BFloat16 => true,
            _ => return None,
        };
        let variant = Variant { kernel, is_bf16, heads: None };
        Some(Self { gpu: Gpu::trusting(kernel, device)?, variant })
    }

    /// The module for `tensors`, or `None` unless all are contiguous, and alike in dtype and
    /// device.
    pub fn on(kernel: Kernel, tensors: &[&Tensor]) -> Option<Self> {
        let module = Self::new(kernel, options(tensors[0]))?;
        let suits = |x: &&Tensor| x.is_contiguous() && options(x) == options(tensors[0]);
        tensors.iter().all(suits).then_some(module)
    }

    /// [`Self::on`] for a kernel that loads eight aligned values at a time along rows of `width`.
    pub fn on_eights(kernel: Kernel, tensors: &[&Tensor], width: usize) -> Option<Self> {
        let is_aligned = |x: &&Tensor| x.bits().is_multiple_of(16);
        Self::on(kernel, tensors)
            .filter(|_| width.is_multiple_of(8) && tensors.iter().all(is_aligned))
    }

    pub fn for_heads(mut self, heads: Heads, of_a_warp: usize) -> Self {
        self.variant.heads =
            Some([heads.query, heads.key_value, heads.width, heads.value_width, of_a_warp]);
        self
    }

    /// Launches the kernel `name`. The arguments must match its parameters, and the tensors have
    /// the sizes that it expects.
    pub fn launch(
        &self,
        name: &'static str,
        grid: [usize; 3],
        threads: usize,
        arguments: &[&dyn Argument],
    ) {
        if grid.contains(&0) {
            return;
        }
        let (function, driver) = (self.function(name), &self.gpu.driver);
        let mut values: Vec<u64> = arguments.iter().map(|argument| argument.bits()).collect();
        let mut pointers: Vec<Handle> =
            values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
        let ([x, y, z], threads) = (grid.map(|blocks| blocks as u32), threads as u32);
        let (stream, arguments) = (self.gpu.compute_stream(), pointers.as_mut_ptr());
        // SAFETY: the driver copies the arguments before it returns. torch reuses a freed tensor's
        // memory only for later work on the same stream, so the kernel may outlast its tensors.
        let status = unsafe {
            (driver.launch)(function, x, y, z, threads, 1, 1, 0, stream, arguments, null_mut())
        };
        driver.check(status, format_args!("the kernel `{name}`"));
    }

    fn function(&self, name: &'static str) -> Handle {
        let compile = || or_unwind(self.gpu.torch.function(&self.variant.source(), name)) as Handle;
        *self.gpu.functions.borrow_mut().entry((self.variant, name)).or_insert_with(compile)
    }
}

pub fn options(tensor: &Tensor) -> (Kind, Device) {
    (tensor.kind(), tensor.device())
}

pub fn rows_and_width(matrix: &Tensor) -> (usize, usize) {
    let (rows, width) = matrix.size2().expect("a matrix");
    (rows as usize, width as usize)
}

/// The threads of a block, in whole warps: one for each of `items`, but at most `most`.
pub fn threads_for(items: usize, most: usize) -> usize {
    items.next_multiple_of(WARP).clamp(WARP, most)
}
