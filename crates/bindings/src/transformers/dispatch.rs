//! `ferl_model::layers::Exchange`, for the experts of transformers' modules.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ferl_model::layers::Exchange;
use pyo3::prelude::*;

use super::tensors::PyTensor;
use crate::errors::raising;

/// `Operators` makes it, and moves rows by it.
#[pyclass(name = "Dispatch", frozen)]
pub struct PyDispatch {
    exchange: Mutex<Exchange>,
    /// The first of this worker's experts.
    #[pyo3(get)]
    first_expert: usize,
}

impl PyDispatch {
    pub fn new(exchange: Exchange, first_expert: usize) -> Self {
        Self { exchange: exchange.into(), first_expert }
    }

    pub fn lock(&self) -> MutexGuard<'_, Exchange> {
        self.exchange.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl PyDispatch {
    /// Each row's place among this worker's experts.
    fn row_experts(&self) -> PyResult<PyTensor> {
        raising(|| PyTensor(self.lock().dispatch().row_experts()))
    }
}
