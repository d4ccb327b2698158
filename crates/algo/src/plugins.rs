//! Estimators and policy losses that users supply. Their arguments have verl's names.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferl_base::{Error, Result};
use ferl_protocol::Aggregation;

/// Users' functions, by the names that settings select them with. They take precedence over
/// built-in ones.
#[derive(Clone, Default)]
pub struct Plugins {
    pub estimators: BTreeMap<String, Arc<dyn CustomEstimator>>,
    pub losses: BTreeMap<String, Arc<dyn CustomLoss>>,
}

/// Called once a step, on the whole batch.
pub trait CustomEstimator: Send + Sync {
    fn estimate(&self, inputs: &EstimatorInputs) -> Result<EstimatorOutputs>;
}

/// Called once for each optimiser step, on the whole mini-batch. The entropy bonus and the KL loss
/// are added to what it returns.
pub trait CustomLoss: Send + Sync {
    fn evaluate(&self, inputs: &LossInputs) -> Result<LossOutputs>;
}

/// A row for each response and a column for each position, padded on the right with 0.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// In row-major order.
    pub values: Vec<f64>,
}

#[derive(Debug, Clone)]
pub struct EstimatorInputs {
    pub token_level_rewards: Matrix,
    pub response_mask: Matrix,
    /// The group of each row.
    pub index: Vec<usize>,
}

/// Only unmasked positions are read.
#[derive(Debug, Clone)]
pub struct EstimatorOutputs {
    pub advantages: Matrix,
    pub returns: Matrix,
}

#[derive(Debug, Clone)]
pub struct LossInputs {
    pub response_mask: Matrix,
    /// The per-token arguments by name: `log_prob`, `old_log_prob`, `advantages` and, where the
    /// loss is weighted, `rollout_is_weights`. Those are 1 if tokens may be stale, since the gradient
    /// is then weighted afterwards.
    pub columns: BTreeMap<&'static str, Matrix>,
    /// verl's `loss_agg_mode` and `config.global_batch_info`.
    pub aggregation: Aggregation,
}

#[derive(Debug, Clone)]
pub struct LossOutputs {
    pub loss: f64,
    /// The gradient of `loss` with respect to `log_prob`. Only unmasked positions are read.
    pub gradient: Matrix,
    /// Metrics under their full names. Any that is not finite is left out of the log.
    pub metrics: BTreeMap<String, f64>,
}

impl Matrix {
    pub(crate) fn pad<T: Copy + Into<f64>>(rows: &[impl AsRef<[T]>]) -> Self {
        let columns = rows.iter().map(|row| row.as_ref().len()).max().unwrap_or(0);
        let mut values = Vec::with_capacity(rows.len() * columns);
        for (number, row) in rows.iter().enumerate() {
            values.extend(row.as_ref().iter().map(|&value| value.into()));
            values.resize((number + 1) * columns, 0.0);
        }
        Self { rows: rows.len(), columns, values }
    }

    /// Checks `what` a `plugin` returned, and cuts it into rows with 0 at masked positions.
    pub(crate) fn unpad(
        &self,
        masks: &[&[bool]],
        plugin: &str,
        what: &str,
    ) -> Result<Vec<Vec<f64>>> {
        let columns = masks.iter().map(|mask| mask.len()).max().unwrap_or(0);
        let rows = masks.len();
        if (self.rows, self.columns, self.values.len()) != (rows, columns, rows * columns) {
            return Err(Error::new(
                plugin,
                format!(
                    "gave {what} of shape [{}, {}], but `response_mask` has shape [{rows}, {columns}]",
                    self.rows, self.columns
                ),
                "return one value for each position, as in `x[:, None] * response_mask`",
            ));
        }
        let read = |row: usize, column: usize| match self.values[row * columns + column] {
            _ if !masks[row][column] => Ok(0.0),
            value if value.is_finite() => Ok(value),
            value => Err(not_finite(plugin, format!("{value} in {what} at [{row}, {column}]"))),
        };
        (0..rows)
            .map(|row| (0..masks[row].len()).map(|column| read(row, column)).collect())
            .collect()
    }
}

pub(crate) fn not_finite(plugin: &str, what: String) -> Error {
    Error::new(
        plugin,
        format!("gave {what}"),
        "guard its divisions and logarithms: a group may have one response or equal rewards, and \
         a row may be masked throughout",
    )
}
