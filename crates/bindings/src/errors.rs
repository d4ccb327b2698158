//! Crosses between Rust and Python, and carries errors along as `ferl.FerlError`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ferl_base::{Error, Problem, Problems, Result, panic_text};
use ferl_config::scrub;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Runs Rust for Python, without the GIL.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(|| ferl_cli::catch_panics(work)).or_else(|error| Err(to_python(py, &error)?))
}

/// Runs Python for Rust, on any thread.
pub fn attached<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| work(py).map_err(|error| to_rust(py, &error)))
}

/// Turns a panic, such as libtorch's when memory runs out, into an exception with the same text.
pub fn raising<T>(work: impl FnOnce() -> T) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work))
        .map_err(|panic| PyRuntimeError::new_err(panic_text(&*panic)))
}

/// The error for JSON from the Python side that cannot be parsed.
pub fn malformed(error: serde_json::Error) -> Error {
    Error::internal("a value from Python", error)
}

fn to_python(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    let problems: Vec<_> = (error.problems().iter())
        .map(|problem| [&problem.subject, &problem.cause, &problem.remedy].map(|it| scrub(it)))
        .map(|[subject, cause, remedy]| (subject, cause, remedy))
        .collect();
    let class = py.import("ferl._errors")?.getattr("FerlError")?;
    Ok(PyErr::from_value(class.call1((problems,))?))
}

/// The Python side explains every failure that it expects, so any other is an internal error.
fn to_rust(py: Python<'_>, error: &PyErr) -> Error {
    let listed: PyResult<Vec<(String, String, String)>> =
        (error.value(py).getattr("problems")).and_then(|problems| problems.extract());
    let mut problems = Problems::default();
    for (subject, cause, remedy) in listed.unwrap_or_default() {
        problems.add(Problem::new(subject, cause, remedy));
    }
    (problems.finish().err()).unwrap_or_else(|| Error::internal("Python", error))
}
