//! The learner's scan over a prefix tree. A shared prefix is computed once: its state is handed
//! down to each branch, and the branches' gradients of that state are added up.

use tch::{Device, Kind, Tensor};

use super::chunks::{Chunk, cut};
use super::{plain, tuned};
use crate::backend::Backend;
use crate::cpu::{Isa, with_element};
use crate::flops::matmul_span;
use crate::types::{Recurrence, Segment};

/// The chunks of one pack, for all its layers.
pub struct PackedScan(Version);

enum Version {
    Tuned(Isa, Vec<Chunk>),
    Plain(plain::Plan),
}

impl PackedScan {
    pub fn new(segments: &[Segment], options: (Kind, Device)) -> Self {
        Self::on(Backend::of(&ferl_tensor::empty([0], options)), segments, options.1)
    }

    pub(super) fn on(backend: Backend, segments: &[Segment], device: Device) -> Self {
        Self(match backend {
            Backend::Cpu(isa) => Version::Tuned(isa, cut(segments, tuned::CHUNK)),
            // Before a sequence, one row of zeros stands for every input of the convolution.
            Backend::Plain => Version::Plain(plain::Plan::new(segments, 1, device)),
        })
    }

    /// The output [T, Hv dv].
    pub fn scan(&self, x: Recurrence) -> Tensor {
        let _span = matmul_span("delta rule", x.heads.multiply_adds(x.rows()));
        match &self.0 {
            Version::Tuned(isa, chunks) => {
                with_element!(x.projections, T => tuned::packed::forward::<T>(*isa, chunks, x))
            }
            Version::Plain(plan) => plain::forward(plan, x),
        }
    }

    /// The gradients of the projections and, in f32, of the weights. The states at the chunks'
    /// starts are computed again, so they exist for only one layer at a time.
    pub fn backward(&self, d_y: &Tensor, x: Recurrence) -> (Tensor, [Tensor; 4]) {
        let _span = matmul_span("delta rule backward", 2 * x.heads.multiply_adds(x.rows()));
        let (d_projections, d_weights) = match &self.0 {
            Version::Tuned(isa, chunks) => {
                with_element!(d_y, T => tuned::packed::backward::<T>(*isa, chunks, d_y, x))
            }
            Version::Plain(plan) => plain::backward(plan, d_y, x),
        };
        (d_projections, d_weights.into_gradients(x.heads))
    }
}
