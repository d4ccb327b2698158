//! The training loop, validation, checkpoints and metrics.
//!
//! A command first makes a plan, which checks everything and reads no weights. It then hands a
//! method, RL or SFT, to the one loop in `drive`.

mod cursor;
mod drive;
mod host;
mod job;
mod learn;
mod metrics;
mod plan;
mod profile;
mod rl;
mod run;
mod serving;
mod sft;
mod supervisor;
mod tools;
mod watch;

pub use ferl_cluster::Gpu;
pub use host::{Download, Host, Logger, Ray, RunInfo, ValidationSample};
pub use job::{Ending, Job, Outcome, Progress, Reporter, Summary};
pub use metrics::Metrics;
pub use rl::{evaluate, train};
pub use run::{METRICS, MetricsLine};
pub use serving::{Served, load_to_serve};
pub use sft::sft;
pub use tools::{export, log_probs};
pub use watch::{Warning, Watch};
