//! Advantages, losses and KL terms.
//!
//! The driver gives an [`Algorithm`] the scored groups of a step and gets [`MiniBatch`]es back.
//! A worker runs the model on any micro-batch of one, and [`evaluate`] turns the outputs into
//! gradients. Nothing here sees a model or a device.

#![cfg_attr(test, allow(clippy::disallowed_methods))]

mod advantage;
mod algorithm;
mod batch;
mod combinations;
mod correction;
mod jagged;
mod kl;
mod loss;
mod mini_batch;
mod names;
mod plugins;
mod prepare;
mod row;
mod schedule;
mod staleness;
mod statistics;
#[cfg(test)]
mod tests;
mod turns;
mod variance_filter;

pub use algorithm::{Algorithm, AlgorithmState};
pub use batch::{Needs, Response, ResponseGroup, ResponseId};
pub use loss::{Evaluation, empty_tally, evaluate};
pub use mini_batch::MiniBatch;
pub use plugins::{
    CustomEstimator, CustomLoss, EstimatorInputs, EstimatorOutputs, LossInputs, LossOutputs,
    Matrix, Plugins,
};
pub use prepare::Prepared;
pub use schedule::learning_rate;
