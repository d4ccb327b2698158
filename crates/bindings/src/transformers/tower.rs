//! The vision tower's traits, on top of `ferl._tower`.

use std::path::Path;

use ferl_base::Result;
use ferl_media::Item;
use ferl_model::{Operators, TorchTape, TorchTower, Towers};
use pyo3::prelude::*;
use tch::{Device, Kind, Tensor};

use super::calls::{Library, tape_of, with_operators};
use super::tensors::PyTensor;
use crate::errors::attached;

const LIBRARY: Library = Library("ferl._tower.library");

pub struct PyTowers;

impl Towers for PyTowers {
    fn describe(&self, folder: &Path, config: &str) -> Result<String> {
        LIBRARY.describe(folder, config)
    }

    fn check(&self, folder: &Path, config: &str) -> Result<()> {
        LIBRARY.check(folder, config)
    }

    fn module(
        &self,
        config: &str,
        options: (Kind, Device),
        first_bucket: usize,
    ) -> Result<Box<dyn TorchTower>> {
        let like = PyTensor(ferl_tensor::empty([0], options));
        attached(|py| {
            let class = py.import("ferl._tower.runtime")?.getattr("Runtime")?;
            Ok(Box::new(PyTower(class.call1((config, like, first_bucket))?.unbind())) as _)
        })
    }
}

/// A `ferl._tower.runtime.Runtime`.
struct PyTower(Py<PyAny>);

impl TorchTower for PyTower {
    fn forward(&self, operators: &mut Operators, items: &[&Item]) -> Result<Tensor> {
        with_operators(operators, |py, operators| {
            let features = self.0.bind(py).call_method1("forward", (operators, files(items)))?;
            Ok(features.extract::<PyTensor>()?.0)
        })
    }

    fn forward_with_tape(
        &self,
        operators: &mut Operators,
        items: &[&Item],
        recompute: bool,
    ) -> Result<(Tensor, TorchTape)> {
        let (PyTensor(features), backward) = with_operators(operators, |py, operators| {
            let arguments = (operators, files(items), recompute);
            self.0.bind(py).call_method1("forward_with_tape", arguments)?.extract()
        })?;
        Ok((features, tape_of(backward)))
    }
}

fn files<'a>(items: &[&'a Item]) -> Vec<(&'static str, &'a [u8])> {
    items.iter().map(|item| (item.modality.name(), &item.tensors[..])).collect()
}
