//! `ferl_model::Operators`, lent to Python for one call.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use ferl_kernels::Norm;
use ferl_model::Operators;
use ferl_model::layers::Exchange;
use ferl_protocol::ModuleId;
use ferl_worker::CollectiveFailed;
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
pub struct PyOperators {
    lent: Option<*mut Operators<'static>>,
    /// A failed collective's panic, which goes on once Python has unwound. As an exception it would
    /// pass for this worker's own fault.
    failed_collective: Option<Box<dyn Any + Send>>,
}

/// Ends a loan, however the call ends.
struct Loan<'py>(Bound<'py, PyOperators>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.borrow_mut().lent = None;
    }
}

impl PyOperators {
    pub fn lend<'py, T>(
        py: Python<'py>,
        operators: &mut Operators,
        call: impl FnOnce(&Bound<'py, Self>) -> PyResult<T>,
    ) -> PyResult<T> {
        let lent = Some(std::ptr::from_mut(operators).cast());
        let loan = Loan(Bound::new(py, Self { lent, failed_collective: None })?);
        let result = call(&loan.0);
        let failed_collective = loan.0.borrow_mut().failed_collective.take();
        failed_collective.map_or(result, |panic| resume_unwind(panic))
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut Operators) -> T) -> PyResult<T> {
        let lent = self.lent.ok_or_else(|| PyRuntimeError::new_err("the pass has ended"))?;
        // SAFETY: `lend` holds the unique borrow until it clears the pointer, and PyO3 lets only
        // one method at a time have `&mut self`.
        match catch_unwind(AssertUnwindSafe(|| work(unsafe { &mut *lent }))) {
            Err(panic) if panic.is::<CollectiveFailed>() => {
                self.failed_collective = Some(panic);
                Err(PyRuntimeError::new_err("a collective has failed"))
            }
            outcome => raising(|| outcome.unwrap_or_else(|panic| resume_unwind(panic))),
        }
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

    fn dispatch(&mut self, ids: PyTensor, experts: usize) -> PyResult<PyDispatch> {
        self.with(|operators| {
            let groups = operators.process_groups();
            PyDispatch::new(
                Exchange::new(groups, &ids.0, experts),
                groups.rank.experts(experts).start,
            )
        })
    }

    fn permute(&mut self, dispatch: &PyDispatch, x: PyTensor) -> PyResult<PyTensor> {
        self.with(|operators| PyTensor(dispatch.lock().permute(operators.process_groups(), &x.0)))
    }

    fn combine(
        &mut self,
        dispatch: &PyDispatch,
        rows: PyTensor,
        weights: Option<PyTensor>,
    ) -> PyResult<PyTensor> {
        let weights = weights.as_ref().map(|it| &it.0);
        self.with(|operators| {
            PyTensor(dispatch.lock().combine(operators.process_groups(), rows.0, weights))
        })
    }

    fn combine_backward(
        &mut self,
        dispatch: &PyDispatch,
        d_y: PyTensor,
        rows: PyTensor,
        weights: PyTensor,
    ) -> PyResult<(PyTensor, PyTensor)> {
        self.with(|operators| {
            let groups = operators.process_groups();
            let (d_rows, d_weights) =
                dispatch.lock().combine_backward(groups, &d_y.0, &rows.0, &weights.0);
            (PyTensor(d_rows), PyTensor(d_weights))
        })
    }

    fn experts(&mut self, id: Id, rows: PyTensor, dispatch: &PyDispatch) -> PyResult<PyTensor> {
        self.with(|operators| {
            PyTensor(operators.experts(module(id), &rows.0, dispatch.lock().dispatch()))
        })
    }

    fn experts_backward(
        &mut self,
        id: Id,
        d_y: PyTensor,
        rows: PyTensor,
        dispatch: &PyDispatch,
    ) -> PyResult<PyTensor> {
        self.with(|operators| {
            PyTensor(operators.experts_backward(
                module(id),
                &d_y.0,
                &rows.0,
                dispatch.lock().dispatch(),
            ))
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
