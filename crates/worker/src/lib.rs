//! The sampler and the learner, on one device and one worker's share of each model.

mod free;
mod held;
mod learner;
mod local;
mod logits;
pub mod machine;
pub mod memory;
mod meter;
mod offload;
mod phase;
mod sampler;
mod shortage;
pub mod timing;

pub use held::{export, weights_folder};
pub use local::LocalWorker;
