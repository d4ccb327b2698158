//! Causal grouped-query attention: over packed sequences for training, and over a paged KV cache
//! for sampling. Both take queries, keys and values side by side, as `qkv` [T, H d + G d + G e],
//! and any sinks as f32 [H]. A vision tower's `two_way` attention shares the packed kernel.

mod packed;
mod packed_tuned;
mod paged;
mod paged_tuned;
mod passes;
mod plain;
mod softmax;
#[cfg(test)]
mod testing;
mod two_way;

pub use packed::{packed_attention, packed_attention_backward};
pub use paged::paged_attention;
pub use passes::{DecodePass, PackedPass, PagedPass, SavedTensors};
pub use two_way::{two_way_attention, two_way_attention_backward};
