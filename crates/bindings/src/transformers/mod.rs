//! The transformers backbone's traits, on top of `ferl._transformers`.

mod dispatch;
mod operators;
mod tensors;

use std::path::Path;

use ferl_base::{Error, Result};
use ferl_model::{DeviceInput, Operators, TorchModule, TorchTape, Transformers, Visual};
use pyo3::prelude::*;
use tch::{Device, Kind, Tensor};

pub use self::dispatch::PyDispatch;
pub use self::operators::PyOperators;
use self::tensors::PyTensor;
use crate::errors::attached;

pub struct PyTransformers;

impl Transformers for PyTransformers {
    fn describe(&self, path: &Path, config: &str) -> Result<String> {
        attached(|py| {
            let library = py.import("ferl._transformers.library")?;
            library.call_method1("describe", (path.as_os_str(), config))?.extract()
        })
    }

    fn check(&self, path: &Path, config: &str) -> Result<()> {
        attached(|py| {
            let library = py.import("ferl._transformers.library")?;
            library.call_method1("check", (path.as_os_str(), config)).map(drop)
        })
    }

    fn module(
        &self,
        config: &str,
        options: (Kind, Device),
        for_logits: bool,
    ) -> Result<Box<dyn TorchModule>> {
        let like = PyTensor(ferl_tensor::empty([0], options));
        attached(|py| {
            let class = py.import("ferl._transformers.runtime")?.getattr("Runtime")?;
            Ok(Box::new(PyRuntime(class.call1((config, like, for_logits))?.unbind())) as _)
        })
    }
}

/// A `ferl._transformers.runtime.Runtime`.
struct PyRuntime(Py<PyAny>);

impl TorchModule for PyRuntime {
    fn forward(&self, operators: &mut Operators, input: &DeviceInput) -> Result<Tensor> {
        with_operators(operators, |py, operators| {
            let hidden = self.0.bind(py).call_method1("forward", (operators, tensors(input)))?;
            Ok(hidden.extract::<PyTensor>()?.0)
        })
    }

    fn forward_with_tape(
        &self,
        operators: &mut Operators,
        input: &DeviceInput,
        recompute: bool,
    ) -> Result<(Tensor, TorchTape)> {
        let (PyTensor(hidden), tape) = with_operators(operators, |py, operators| {
            let arguments = (operators, tensors(input), recompute);
            self.0.bind(py).call_method1("forward_with_tape", arguments)?.extract()
        })?;
        let tape = PyTape(Some(tape));
        Ok((hidden, Box::new(move |operators, d_hidden| tape.run(operators, d_hidden))))
    }

    fn stays_on_device(&self, operators: &mut Operators, input: &DeviceInput) -> Result<bool> {
        with_operators(operators, |py, operators| {
            self.0.bind(py).call_method1("stays_on_device", (operators, tensors(input)))?.extract()
        })
    }
}

/// Without the GIL, PyO3 would put off the release, and with it that of the saved activations.
struct PyTape(Option<Py<PyAny>>);

impl PyTape {
    fn run(self, operators: &mut Operators, d_hidden: &Tensor) -> Result<()> {
        with_operators(operators, |py, operators| {
            let tape = self.0.as_ref().expect("it is set until the drop");
            tape.call1(py, (operators, PyTensor::from(d_hidden))).map(drop)
        })
    }
}

impl Drop for PyTape {
    fn drop(&mut self) {
        Python::attach(|_| self.0 = None);
    }
}

type PyVisual = (PyTensor, PyTensor, Option<PyTensor>);

fn tensors(input: &DeviceInput) -> (PyTensor, PyTensor, PyTensor, Option<PyVisual>) {
    let visual = input.visual.as_ref().map(|Visual { rows, features, gradient }| {
        (rows.into(), features.into(), gradient.as_ref().map(PyTensor::from))
    });
    ((&input.tokens).into(), (&input.positions).into(), (&input.outputs).into(), visual)
}

/// Runs Python with the `operators`. An exception's text ends with the line that raised it.
fn with_operators<T>(
    operators: &mut Operators,
    call: impl for<'py> FnOnce(Python<'py>, &Bound<'py, PyOperators>) -> PyResult<T>,
) -> Result<T> {
    Python::attach(|py| {
        PyOperators::lend(py, operators, |operators| call(py, operators)).map_err(|error| {
            let place = place_of(py, &error).ok().flatten();
            let place = place.map_or(String::new(), |place| format!(" ({place})"));
            Error::internal("transformers", format!("{error}{place}"))
        })
    })
}

fn place_of(py: Python<'_>, error: &PyErr) -> PyResult<Option<String>> {
    py.import("ferl._errors")?.call_method1("locate", (error.clone_ref(py),))?.extract()
}
