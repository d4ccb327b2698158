//! A model's parameters: sharded over workers, and read and written in Hugging Face's and PEFT's
//! formats. All that it knows of the network is a `ModelSpec`.

mod assembler;
mod bucket;
mod carried;
mod checksums;
mod dealing;
mod exchange;
mod flat;
mod gradients;
pub mod json;
mod loading;
mod param;
mod partition;
pub mod peft;
mod placement;
mod process_groups;
mod quantisation;
mod ranges;
mod raw_tensor;
mod rearranging;
mod repeated;
mod saving;
mod sources;
mod storage;
mod store;
mod stored_tensor;
mod tensor_file;
mod tensor_writer;
#[cfg(test)]
mod tests;
mod transfer;
mod weights;

pub use bucket::Bucket;
pub use checksums::{checksum, fingerprint};
pub use flat::{ALIGNMENT, Holders};
pub use param::{LowRank, Module, Param, TensorOptions};
pub use process_groups::{CollectiveFailed, Collectives, Parts, Peers, Pending, ProcessGroups};
pub use quantisation::Quantisation;
pub use saving::GENERATION_FILE;
pub use sources::lacks_tower;
pub use storage::Storage;
pub use store::Params;
pub use transfer::Transfer;
pub use weights::Weights;
