//! The plan and the training loop, for RL and SFT.
//!
//! A command first makes a plan, which checks everything and reads no weights. It then hands a
//! `Trainer`, RL or SFT, to the one loop in `trainer`.

mod checkpoint;
mod host;
mod job;
mod loggers;
mod metrics;
mod model_commands;
mod optimiser_step;
mod origins;
mod plan;
mod profile;
mod rl;
mod run;
mod serving;
mod sft;
mod supervisor;
mod trainer;

pub use ferl_cluster::Gpu;
pub use ferl_rollout::formats::{call_host_function, host_functions};
pub use ferl_runs::{Metrics, RunInfo};
pub use host::{Download, Host, Logger, Ray};
pub use job::{Ending, Job, Outcome, Progress, Reporter, Summary, ValidationSample};
pub use model_commands::{export, log_probs};
pub use rl::{evaluate, train};
pub use serving::load_to_serve;
pub use sft::sft;
