//! Calls of transformers' modules, forward and backward, which borrow ferl's operators.

use ferl_base::{Error, Result};
use ferl_model::{Operators, TorchTape};
use pyo3::prelude::*;
use tch::Tensor;

use super::operators::PyOperators;
use super::tensors::PyTensor;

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
