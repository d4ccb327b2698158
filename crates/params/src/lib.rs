//! A model's parameters: sharded over workers, and read and written in Hugging Face's and PEFT's
//! formats. All that it knows of the network is a `ModelSpec`.

mod bucket;
mod gradients;
pub mod json;
mod loading;
mod param;
mod partition;
pub mod peft;
mod process_groups;
mod saving;
mod storage;
mod store;
mod tensor_file;
mod tensor_writer;

pub use bucket::Bucket;
pub use param::{LowRank, Module, Param, TensorOptions};
pub use process_groups::{CollectiveFailed, Collectives, Pending, ProcessGroups};
pub use saving::GENERATION_FILE;
pub use storage::Storage;
pub use store::{Params, Weights};
pub use tensor_file::{checksum, fingerprint};
