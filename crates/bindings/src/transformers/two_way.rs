//! The CPU's kernel for a vision tower's attention.

use std::ops::Range;

use ferl_kernels::{Heads, two_way_attention, two_way_attention_backward};
use pyo3::prelude::*;

use super::tensors::PyTensor;
use crate::errors::raising;

/// Attention within each run of the rows of `qkv` [T, H d + 2 G d].
#[pyclass(name = "TwoWayAttention", frozen)]
pub struct PyTwoWayAttention {
    heads: Heads,
    runs: Vec<Range<usize>>,
}

#[pymethods]
impl PyTwoWayAttention {
    /// `shape` is (H, G, d). `bounds` has the first row of each run, and then T.
    #[new]
    fn new(shape: (usize, usize, usize), scale: Option<f64>, bounds: Vec<usize>) -> Self {
        let heads = Heads::new(shape.0, shape.1, shape.2);
        let runs = bounds.windows(2).map(|pair| pair[0]..pair[1]).collect();
        Self { heads: Heads { scale: scale.unwrap_or(heads.scale), ..heads }, runs }
    }

    fn forward(&self, qkv: PyTensor) -> PyResult<PyTensor> {
        raising(|| PyTensor(two_way_attention(&qkv.0, self.heads, &self.runs)))
    }

    fn backward(&self, d_y: PyTensor, qkv: PyTensor) -> PyResult<PyTensor> {
        raising(|| PyTensor(two_way_attention_backward(&d_y.0, &qkv.0, self.heads, &self.runs)))
    }
}
