//! `ferl_model::Operators`, lent to Python for one call.

use ferl_kernels::Norm;
use ferl_model::Operators;
use ferl_protocol::ModuleId;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::dispatch::PyDispatch;
use super::tensors::PyTensor;
use crate::errors::raising;

/// A module's bucket, and its index there.
type Id = (usize, usize);

/// Python may keep this for longer than the loan, and then its methods raise. They also fail on any
/// other thread, where the worker's GPU would be unknown.
#[pyclass(name = "Operators", unsendable)]
pub struct PyOperators(Option<*mut Operators<'static>>);

/// Ends a loan, however the call ends.
struct Loan<'py>(Bound<'py, PyOperators>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.borrow_mut().0 = None;
    }
}

impl PyOperators {
    pub fn lend<'py, T>(
        py: Python<'py>,
        operators: &mut Operators,
        call: impl FnOnce(&Bound<'py, Self>) -> PyResult<T>,
    ) -> PyResult<T> {
        let loan = Loan(Bound::new(py, Self(Some(std::ptr::from_mut(operators).cast())))?);
        call(&loan.0)
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut Operators) -> T) -> PyResult<T> {
        let lent = self.0.ok_or_else(|| PyRuntimeError::new_err("the pass has ended"))?;
        // SAFETY: `lend` holds the unique borrow until it clears the pointer, and PyO3 lets only
        // one method at a time have `&mut self`.
        raising(|| work(unsafe { &mut *lent }))
    }
}

fn module((bucket, index): Id) -> ModuleId {
    ModuleId { bucket, index }
}

fn norm((eps, offset): (f64, f64)) -> Norm {
    Norm { eps, offset }
}

#[pymethods]
impl PyOperators {
    fn parameter(&mut self, id: Id, is_bias: bool) -> PyResult<(PyTensor, bool)> {
        self.with(|operators| {
            let (value, is_trained) = operators.parameter(module(id), is_bias);
            (PyTensor(value), is_trained)
        })
    }

    fn gradient(&mut self, id: Id, is_bias: bool) -> PyResult<Option<PyTensor>> {
        self.with(|operators| operators.gradient(module(id), is_bias).map(PyTensor))
    }

    fn router_backward(&mut self, id: Id, d_weight: PyTensor) -> PyResult<()> {
        self.with(|operators| operators.router_backward(module(id), &d_weight.0))
    }

    fn embed(&mut self, ids: PyTensor) -> PyResult<PyTensor> {
        self.with(|operators| PyTensor(operators.embed(&ids.0)))
    }

    fn embed_backward(&mut self, ids: PyTensor, d_rows: PyTensor) -> PyResult<()> {
        self.with(|operators| operators.embed_backward(&ids.0, &d_rows.0))
    }

    fn linear(&mut self, id: Id, x: PyTensor) -> PyResult<PyTensor> {
        self.with(|operators| PyTensor(operators.linear(module(id), &x.0)))
    }

    fn linear_backward(&mut self, id: Id, d_y: PyTensor, x: PyTensor) -> PyResult<PyTensor> {
        self.with(|operators| PyTensor(operators.linear_backward(module(id), &d_y.0, &x.0)))
    }

    fn rms_norm(&mut self, id: Id, x: PyTensor, constants: (f64, f64)) -> PyResult<PyTensor> {
        self.with(|operators| PyTensor(operators.rms_norm(module(id), &x.0, norm(constants))))
    }

    fn rms_norm_backward(
        &mut self,
        id: Id,
        d_y: PyTensor,
        x: PyTensor,
        constants: (f64, f64),
    ) -> PyResult<PyTensor> {
        self.with(|operators| {
            PyTensor(operators.rms_norm_backward(module(id), &d_y.0, &x.0, norm(constants)))
        })
    }

    fn experts(&mut self, id: Id, rows: PyTensor, dispatch: &PyDispatch) -> PyResult<PyTensor> {
        self.with(|operators| PyTensor(operators.experts(module(id), &rows.0, &dispatch.lock())))
    }

    fn experts_backward(
        &mut self,
        id: Id,
        d_y: PyTensor,
        rows: PyTensor,
        dispatch: &PyDispatch,
    ) -> PyResult<PyTensor> {
        self.with(|operators| {
            PyTensor(operators.experts_backward(module(id), &d_y.0, &rows.0, &dispatch.lock()))
        })
    }

    fn choose_experts(
        &mut self,
        router: usize,
        logits: PyTensor,
        own: PyTensor,
    ) -> PyResult<PyTensor> {
        self.with(|operators| PyTensor(operators.routers.choose(router, &logits.0, own.0)))
    }

    fn balance_gradient(&mut self, router: usize, logits: PyTensor) -> PyResult<Option<PyTensor>> {
        self.with(|operators| operators.routers.balance_gradient(router, &logits.0).map(PyTensor))
    }

    fn attend(
        &mut self,
        mixer: usize,
        qkv: PyTensor,
        sinks: Option<PyTensor>,
    ) -> PyResult<PyTensor> {
        let sinks = sinks.as_ref().map(|sinks| &sinks.0);
        self.with(|operators| PyTensor(operators.attend(mixer, &qkv.0, sinks)))
    }

    fn attend_backward(
        &mut self,
        mixer: usize,
        d_y: PyTensor,
    ) -> PyResult<(PyTensor, Option<PyTensor>)> {
        self.with(|operators| {
            let (d_qkv, d_sinks) = operators.attend_backward(mixer, &d_y.0);
            (PyTensor(d_qkv), d_sinks.map(PyTensor))
        })
    }
}
