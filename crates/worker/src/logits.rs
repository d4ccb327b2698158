use ferl_kernels::cuda::Gpu;
use ferl_model::Model;
use tch::{Kind, Tensor};

/// The buffer for a chunk of logits. Every head reuses it, since a fresh one of this size would be
/// paged in anew.
#[derive(Default)]
pub struct Logits(Option<Tensor>);

impl Logits {
    /// The rows of one chunk of logits: enough for an efficient GEMM. That takes about 100 MB on a
    /// CPU, and 1.3 GB on a GPU, which also waits for the loss of each chunk.
    pub fn rows_on(is_gpu: bool, width: usize) -> usize {
        let values = if is_gpu { 320_000_000 } else { 25_200_000 };
        (values / width).clamp(256, 8192)
    }

    pub fn rows_at_once(model: &Model) -> usize {
        Self::rows_on(Gpu::current(model.options().1).is_some(), model.output_width())
    }

    /// The buffer, grown to hold `rows` if it did not. Up to that size, calls reuse its address.
    pub fn reserve(&mut self, model: &Model, rows: usize) -> &Tensor {
        let len = rows * model.params.local_outputs().len();
        self.0.take_if(|buffer| buffer.numel() < len);
        let options = (Kind::Float, model.options().1);
        self.0.get_or_insert_with(|| ferl_tensor::empty([len as i64], options))
    }

    /// This worker's f32 logits [T, own outputs] of `hidden` [T, D], valid until the next call.
    pub fn of(&mut self, model: &Model, hidden: &Tensor) -> Tensor {
        let (rows, width) = (hidden.size()[0], model.params.local_outputs().len() as i64);
        let buffer = self.reserve(model, rows as usize);
        let mut logits = buffer.narrow(0, 0, rows * width).view([rows, width]);
        model.head(hidden, &mut logits);
        logits
    }

    /// The f32 logits [T, V] of the whole vocabulary, gathered from all workers of the replica.
    pub fn whole(&mut self, model: &Model, hidden: &Tensor) -> Tensor {
        model.process_groups().join(&self.of(model, hidden), 1, model.output_width()).contiguous()
    }
}
