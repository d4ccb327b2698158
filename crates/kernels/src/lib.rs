//! The operations that a decoder, its backward pass and its optimiser are made of.
//!
//! Each file holds one operation three times: the public function, a `plain` twin in libtorch
//! operators that runs on any device and dtype, and a `tuned` version for f32 and bf16 on the
//! CPU. Tests compare the two. Tuned results do not depend on the thread count, and a row's result
//! does not depend on the rows beside it, except in attention's backward pass.
//! The versions for a GPU are in [`cuda`].
//!
//! Imports run one way: `self_check`, then the operations, `backend`, `cuda`, `types` and `cpu`.
//!
//! Shapes: T tokens, D hidden width, I feed-forward width, V vocabulary, H query heads,
//! G key/value heads, d head width, E experts, k experts for each token, N = T k.

#![cfg_attr(test, allow(clippy::disallowed_methods))]

mod adamw;
mod add;
mod attention;
mod backend;
mod cpu;
pub mod cuda;
mod delta;
mod dispatch;
mod flops;
mod gate;
mod grouped;
mod log_probs;
mod matmul;
mod norm;
mod peak;
mod qkv;
mod rope;
mod sample;
mod self_check;
mod swiglu;
#[cfg(test)]
mod testing;
mod types;

pub use adamw::{adamw, sum_of_squares};
pub use attention::{
    DecodePass, PackedPass, PagedPass, SavedTensors, packed_attention, packed_attention_backward,
    paged_attention, two_way_attention, two_way_attention_backward,
};
pub use cpu::{has_bf16_instructions, instruction_set};
pub use delta::{DecodeScan, PackedScan, PagedScan};
pub use flops::operations;
pub use gate::{sigmoid_gate, sigmoid_gate_backward};
pub use grouped::{add_grouped_gradient, add_grouped_matmul, grouped_matmul};
pub use log_probs::{logits_to_gradient, token_stats};
pub use matmul::{add_matmul, matmul, matmul_into, project, project_scaled, project_with_bias};
pub use norm::{add_rms_norm, add_rms_norm_backward, rms_norm, rms_norm_backward};
pub use peak::peak;
pub use qkv::{Qkv, Rotated};
pub use sample::{Draw, Sampled, mask_padding, sample};
pub use self_check::Verdicts;
pub use swiglu::{swiglu, swiglu_backward};
pub use types::{
    AdamwStep, BLOCK_TOKENS, DeltaHeads, Dispatch, HeadNorms, Heads, KvBlocks, Norm, Recurrence,
    Rotary, Rotation, Segment, Span, StateSlots, StateSpan, TokenGradient, TokenStats,
};
