//! `ferl_kernels::Dispatch`, for the experts of transformers' modules.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ferl_kernels::Dispatch;
use pyo3::prelude::*;

use super::tensors::PyTensor;
use crate::errors::raising;

#[pyclass(name = "Dispatch", frozen)]
pub struct PyDispatch(Mutex<Dispatch>);

impl PyDispatch {
    pub fn lock(&self) -> MutexGuard<'_, Dispatch> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl PyDispatch {
    #[new]
    fn new(ids: PyTensor, experts: usize) -> PyResult<Self> {
        raising(|| Self(Dispatch::new(&ids.0, experts).into()))
    }

    fn row_experts(&self) -> PyResult<PyTensor> {
        raising(|| PyTensor(self.lock().row_experts()))
    }

    fn permute(&self, x: PyTensor) -> PyResult<PyTensor> {
        raising(|| PyTensor(self.lock().permute(&x.0)))
    }

    fn combine(&self, rows: PyTensor, weights: Option<PyTensor>) -> PyResult<PyTensor> {
        raising(|| PyTensor(self.lock().combine(&rows.0, weights.as_ref().map(|it| &it.0))))
    }

    /// The gradients of `rows` and of `weights`.
    fn combine_backward(
        &self,
        d_y: PyTensor,
        rows: PyTensor,
        weights: PyTensor,
    ) -> PyResult<(PyTensor, PyTensor)> {
        raising(|| {
            let dispatch = self.lock();
            let mut d_rows = dispatch.permute(&d_y.0);
            let d_weights = dispatch.dots(&d_rows, &rows.0);
            dispatch.weigh(&mut d_rows, &weights.0);
            (PyTensor(d_rows), PyTensor(d_weights))
        })
    }
}
