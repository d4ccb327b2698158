//! Causal grouped-query attention: over packed sequences for training, and over a paged KV cache
//! for sampling. Both take queries, keys and values side by side, as `qkv` [T, (H + 2G) d].

mod packed;
mod packed_tuned;
mod paged;
mod paged_tuned;
mod passes;
mod plain;
mod softmax;

pub use packed::{packed_attention, packed_attention_backward};
pub use paged::paged_attention;
pub use passes::{DecodePass, PackedPass, PagedPass, SavedTensors};
