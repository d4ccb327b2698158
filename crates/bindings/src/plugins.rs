//! Users' functions that run in this process: rewards, estimators and policy losses.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferl_algo::{
    CustomEstimator, CustomLoss, EstimatorInputs, EstimatorOutputs, LossInputs, LossOutputs,
    Matrix, Plugins,
};
use ferl_base::{Problems, Result};
use ferl_config::{Settings, Sources, resolve_partly};
use ferl_reward::RewardFunction;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use serde_json::json;

use crate::errors::attached;

/// A `ferl._host.Caller`.
pub struct PyReward(pub Py<PyAny>);

impl RewardFunction for PyReward {
    fn call(&self, request: &str) -> Result<String> {
        attached(|py| self.0.bind(py).call1((request,))?.extract())
    }
}

/// The adapters of `ferl._plugins`, by their registered names.
#[derive(FromPyObject)]
pub struct Registry {
    estimators: BTreeMap<String, Py<PyAny>>,
    losses: BTreeMap<String, Py<PyAny>>,
}

impl Registry {
    pub fn bind(&self, sources: &Sources) -> Plugins {
        let mut plugins = Plugins::default();
        if self.estimators.is_empty() && self.losses.is_empty() {
            return plugins;
        }
        // The trainer reports the problems.
        let settings: Settings = resolve_partly(sources, &mut Problems::default()).settings;
        let bind = |adapter: &Py<PyAny>, config: serde_json::Value| {
            Arc::new(Plugin {
                adapter: Python::attach(|py| adapter.clone_ref(py)),
                config: config.to_string(),
            })
        };
        for (name, adapter) in &self.estimators {
            let estimator = bind(adapter, json!(settings.algorithm));
            plugins.estimators.insert(name.clone(), estimator);
        }
        for (name, adapter) in &self.losses {
            let loss = bind(adapter, json!(settings.actor));
            plugins.losses.insert(name.clone(), loss);
        }
        plugins
    }
}

struct Plugin {
    adapter: Py<PyAny>,
    /// The section of the settings that verl passes as `config`.
    config: String,
}

impl CustomEstimator for Plugin {
    fn estimate(&self, inputs: &EstimatorInputs) -> Result<EstimatorOutputs> {
        attached(|py| {
            let arguments = (
                &self.config,
                pack(py, &inputs.token_level_rewards),
                pack(py, &inputs.response_mask),
                &inputs.index,
            );
            let (advantages, returns) = self.adapter.bind(py).call1(arguments)?.extract()?;
            Ok(EstimatorOutputs { advantages: unpack(advantages), returns: unpack(returns) })
        })
    }
}

impl CustomLoss for Plugin {
    fn evaluate(&self, inputs: &LossInputs) -> Result<LossOutputs> {
        attached(|py| {
            let LossInputs { response_mask, columns, aggregation } = inputs;
            let arguments = (
                &self.config,
                pack(py, response_mask),
                BTreeMap::from_iter(columns.iter().map(|(name, column)| (name, pack(py, column)))),
                aggregation.mode.name(),
                aggregation.tokens,
                aggregation.responses,
                aggregation.scale_factor,
            );
            let (loss, gradient, metrics) = self.adapter.bind(py).call1(arguments)?.extract()?;
            Ok(LossOutputs { loss, gradient: unpack(gradient), metrics })
        })
    }
}

/// Rows, columns, and the bytes of the values in f64.
fn pack<'py>(py: Python<'py>, matrix: &Matrix) -> (usize, usize, Bound<'py, PyByteArray>) {
    let bytes = Vec::from_iter(matrix.values.iter().flat_map(|value| value.to_ne_bytes()));
    (matrix.rows, matrix.columns, PyByteArray::new(py, &bytes))
}

fn unpack((rows, columns, bytes): (usize, usize, PyBackedBytes)) -> Matrix {
    let values = bytes.as_chunks().0.iter().copied().map(f64::from_ne_bytes);
    Matrix { rows, columns, values: values.collect() }
}
