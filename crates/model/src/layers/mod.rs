//! The layers that families share. A constructor declares the layer's parameters and activations in
//! the `ModelSpec`. A `backward` adds to the parameters' gradients, and returns that of the input.

mod attention;
mod context;
mod decoder_layer;
mod delta_net;
mod embedding;
mod feed_forward;
mod linear;
mod mlp;
mod moe;
mod norm;
mod token_mixer;
mod visual;

pub(crate) use attention::{Attention, AttentionOptions};
pub(crate) use context::{Context, select_rows, select_rows_backward};
pub(crate) use decoder_layer::{Activations, DecoderLayer, scaled};
pub(crate) use delta_net::{DeltaNet, Projections};
pub use embedding::Embedding;
pub(crate) use feed_forward::FeedForward;
pub use linear::Linear;
pub(crate) use mlp::Mlp;
pub use moe::{Exchange, GroupedLinear};
pub(crate) use moe::{Moe, MoeOptions, StoredExperts};
pub(crate) use norm::{Residual, RmsNorm};
pub(crate) use token_mixer::TokenMixer;
