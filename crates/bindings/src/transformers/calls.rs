//! Calls into transformers: of a library that judges a config, and of modules, forward and
//! backward, which borrow ferl's operators.

use std::path::Path;

use ferl_base::{Error, Result};
use ferl_model::{Operators, TorchTape};
use pyo3::prelude::*;
use tch::Tensor;

use super::operators::PyOperators;
use super::tensors::PyTensor;
use crate::errors::attached;

/// The name of a Python module that describes and checks the model in a folder.
pub struct Library(pub &'static str);

impl Library {
    pub fn describe(&self, folder: &Path, config: &str) -> Result<String> {
        attached(|py| self.call(py, "describe", folder, config)?.extract())
    }

    pub fn check(&self, folder: &Path, config: &str) -> Result<()> {
        attached(|py| self.call(py, "check", folder, config).map(drop))
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        function: &str,
        folder: &Path,
        config: &str,
    ) -> PyResult<Bound<'py, PyAny>> {
        py.import(self.0)?.call_method1(function, (folder.as_os_str(), config))
    }
}

/// Runs Python with the `operators`. An exception's text ends with the line that raised it.
pub fn with_operators<T>(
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

/// `backward` takes the operators and the gradient of the output.
pub fn tape_of(backward: Py<PyAny>) -> TorchTape {
    let tape = PyTape(Some(backward));
    Box::new(move |operators, d_output| tape.run(operators, d_output))
}

/// Without the GIL, PyO3 would put off the release, and with it that of the saved activations.
struct PyTape(Option<Py<PyAny>>);

impl PyTape {
    fn run(self, operators: &mut Operators, d_output: &Tensor) -> Result<()> {
        with_operators(operators, |py, operators| {
            let tape = self.0.as_ref().expect("it is set until the drop");
            tape.call1(py, (operators, PyTensor::from(d_output))).map(drop)
        })
    }
}

impl Drop for PyTape {
    fn drop(&mut self) {
        Python::attach(|_| self.0 = None);
    }
}
