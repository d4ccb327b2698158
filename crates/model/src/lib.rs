//! The decoder, its backward pass, and Hugging Face import and export.
//!
//! Backward functions are written out, block by block, and add into f32 gradients. Autograd is not
//! involved. Shapes use the letters of `ferl_kernels`.

mod architecture;
mod base;
mod block;
mod bucket;
mod decoder;
mod embedding;
mod folder;
mod gradients;
mod input;
mod json;
mod layout;
mod linear;
mod loading;
mod lora;
mod param;
mod peers;
mod rope;
mod saving;
mod shape;
mod storage;
mod tensor_file;
mod tensor_writer;

pub use architecture::Architecture;
pub use base::Base;
pub use bucket::Bucket;
pub use decoder::{Model, Output, Tape};
pub use folder::ModelFolder;
pub use input::{Input, Uploaded};
pub use layout::{Collectives, Group, Layout, Pending, Place};
pub use lora::{Adapter, Lora};
pub use param::Placement;
pub use peers::{CollectiveFailed, Peers};
pub use saving::Digests;
pub use storage::{Storage, Weights};
pub use tensor_file::fingerprint;
pub use tensor_writer::Digest;
