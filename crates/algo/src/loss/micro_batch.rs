//! Some rows of a mini-batch as tensors, and how their tokens' losses add up.

use ferl_base::{Error, Result};
use ferl_config::LossAggMode;
use ferl_protocol::{Aggregation, Objective, Scores, TokenData};
use tch::{Kind, Tensor};

use crate::jagged::Jagged;

/// The N unmasked tokens of some rows, with the model's outputs for them.
pub(super) struct MicroBatch<'a> {
    pub objective: &'a Objective,
    pub tokens: Jagged<'a>,
    /// [N], taking a gradient: log-probs, or the critic's values.
    pub outputs: Tensor,
    /// [N], taking a gradient. It may be empty if the objective does not read it.
    pub entropy: Tensor,
}

impl<'a> MicroBatch<'a> {
    pub fn new(
        objective: &'a Objective,
        rows: &[&'a TokenData],
        outputs: &[Scores],
    ) -> Result<Self> {
        let fits = |(row, output): (&&TokenData, &Scores)| {
            output.values.len() == row.mask.len()
                && (output.entropy.len() == row.mask.len() || !objective.needs_entropy())
        };
        if rows.len() != outputs.len() || !rows.iter().zip(outputs).all(fits) {
            let cause = "the model's outputs do not match its rows token for token";
            return Err(Error::internal("the loss", cause));
        }
        let tokens = Jagged::new(rows.iter().copied());
        let leaf = |pick: fn(&Scores) -> &Vec<f32>| {
            tokens.gather(outputs.iter().map(pick)).set_requires_grad(true)
        };
        let (outputs, entropy) = (leaf(|row| &row.values), leaf(|row| &row.entropy));
        Ok(Self { objective, tokens, outputs, entropy })
    }

    /// These rows' share of the mini-batch's loss, from [N] terms.
    pub fn aggregate(&self, terms: &Tensor) -> Tensor {
        aggregate(terms, &self.tokens, &self.objective.aggregation)
    }

    /// Each row's gradient, after the backward pass.
    pub fn gradients(&self) -> Vec<Scores> {
        let rows = |leaf: &Tensor| {
            let narrow = |row: Vec<f64>| row.into_iter().map(|slope| slope as f32).collect();
            self.tokens.scatter(&leaf.grad()).into_iter().map(narrow)
        };
        let mut entropies =
            self.objective.needs_entropy().then(|| rows(&self.entropy)).into_iter().flatten();
        let gradient = |values| Scores {
            values,
            entropy: entropies.next().unwrap_or_default(),
            ..Scores::default()
        };
        rows(&self.outputs).map(gradient).collect()
    }
}

/// The share of the mini-batch's loss that the [N] `terms` of `tokens` make up.
pub(super) fn aggregate(terms: &Tensor, tokens: &Jagged, aggregation: &Aggregation) -> Tensor {
    let responses = aggregation.responses as f64;
    let divisors = tokens.by_length(|length| match aggregation.mode {
        LossAggMode::TokenMean => aggregation.tokens as f64,
        LossAggMode::TokenSum => 1.0,
        LossAggMode::SeqMeanTokenSum => responses,
        LossAggMode::SeqMeanTokenMean => responses * length as f64,
        LossAggMode::SeqMeanTokenSumNorm => responses * aggregation.scale_factor,
    });
    (terms / divisors).sum(Kind::Double)
}
