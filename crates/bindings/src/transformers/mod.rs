//! The transformers backbone's traits, on top of `ferl._transformers`.

mod calls;
mod dispatch;
mod operators;
mod tensors;
mod tower;
mod two_way;

use std::path::Path;

use ferl_base::Result;
use ferl_model::{DeviceInput, Operators, TorchModule, TorchTape, Transformers, Visual};
use pyo3::prelude::*;
use tch::{Device, Kind, Tensor};

use self::calls::{Library, tape_of, with_operators};
pub use self::dispatch::PyDispatch;
pub use self::operators::PyOperators;
use self::tensors::PyTensor;
pub use self::tower::PyTowers;
pub use self::two_way::PyTwoWayAttention;
use crate::errors::attached;

const LIBRARY: Library = Library("ferl._transformers.library");

pub struct PyTransformers;

impl Transformers for PyTransformers {
    fn describe(&self, path: &Path, config: &str) -> Result<String> {
        LIBRARY.describe(path, config)
    }

    fn check(&self, path: &Path, config: &str) -> Result<()> {
        LIBRARY.check(path, config)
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
        Ok((hidden, tape_of(tape)))
    }

    fn stays_on_device(&self, operators: &mut Operators, input: &DeviceInput) -> Result<bool> {
        with_operators(operators, |py, operators| {
            self.0.bind(py).call_method1("stays_on_device", (operators, tensors(input)))?.extract()
        })
    }
}

type PyVisual = (PyTensor, PyTensor, Option<PyTensor>);

fn tensors(input: &DeviceInput) -> (PyTensor, PyTensor, PyTensor, Option<PyVisual>) {
    let visual = input.visual.as_ref().map(|Visual { rows, features, gradient }| {
        (rows.into(), features.into(), gradient.as_ref().map(PyTensor::from))
    });
    ((&input.tokens).into(), (&input.positions).into(), (&input.outputs).into(), visual)
}
