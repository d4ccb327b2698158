//! The sampler and the learner, on one device and one worker's share of each model.

mod free_memory;
mod learner;
mod loaded;
mod local;
mod logits;
pub mod machine;
pub mod memory;
mod meter;
mod offload;
mod oom;
mod phase;
mod sampler;
mod sampling_layout;
pub mod timing;
mod trial;
mod visual;

pub use ferl_params::{CollectiveFailed, Collectives, Parts, Peers, Pending};
pub use loaded::{export, weights_folder};
pub use local::LocalWorker;
pub use trial::{Trial, TrialResponse, trial};
