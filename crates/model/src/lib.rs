//! The networks. A model is `Params`, a [`Backbone`] and a head, and a [`Family`] builds a backbone
//! from shared [`layers`].
//!
//! Native backward passes are written out, layer by layer, and add into f32 gradients. Any other
//! family runs through [`Transformers`] and autograd. Shapes use the letters of `ferl_kernels`.

mod adapter;
mod backbone;
mod cache;
mod config;
mod context_parallel;
mod decoder;
mod families;
mod folder;
mod input;
pub mod layers;
mod lora_targets;
mod mixer;
mod model;
mod multimodal;
mod overrides;
mod rope;
mod routers;
mod tower;
mod transformers;

pub use adapter::Adapter;
pub use backbone::{Backbone, Tape};
pub use cache::{Cache, Paged, Reach, paged_hidden_states};
pub use context_parallel::RowShare;
pub use families::{Families, Family};
pub use input::{DeviceInput, Input, Visual};
pub use lora_targets::{LoraTargets, TargetsOrigin};
pub use mixer::{Mixer, Packed, SavedAttention, delta_heads, distinct_heads, local_heads};
pub use model::Model;
pub use routers::Routers;
pub use tower::Tower;
pub use transformers::{
    Operators, TorchModule, TorchTape, TorchTower, Towers, Transformers, add_tower, check_backbone,
    check_images, provide_towers, provide_transformers, tower_of,
};
