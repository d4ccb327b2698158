//! The operations that a decoder, its backward pass and its optimiser are made of.
//!
//! Each file holds one operation three times: the public function, a `plain` twin in libtorch
//! operators that runs on any device and dtype, and a `tuned` version for f32 and bf16 on the
//! CPU. Tests compare the two. Tuned results do not depend on the thread count, and a row's result
//! does not depend on the rows beside it, except in attention's backward pass.
//! The versions for a GPU are in [`cuda`].
//!
//! Shapes: T tokens, D hidden width, I feed-forward width, V vocabulary, H query heads,
//! G key/value heads, d head width.

#![cfg_attr(test, allow(clippy::disallowed_methods))]

mod adamw;
mod add;
mod attention;
mod cpu;
pub mod cuda;
mod log_probs;
mod matmul;
mod norm;
mod qkv;
mod rope;
mod route;
mod sample;
mod swiglu;
#[cfg(test)]
mod testing;
mod work;

pub use adamw::{AdamwStep, adamw, sum_of_squares};
pub use attention::{
    BLOCK_TOKENS, Heads, KvBlocks, Memo, PackedPass, PagedPass, Segment, Span, packed_attention,
    packed_attention_backward, paged_attention,
};
pub use cpu::{has_bf16_instructions, instruction_set};
pub use log_probs::{TokenGradient, TokenStats, logits_to_gradient, token_stats};
pub use matmul::{add_matmul, matmul, matmul_into, project, project_scaled, project_with_bias};
pub use norm::{add_rms_norm, add_rms_norm_backward, rms_norm, rms_norm_backward};
pub use qkv::{HeadNorms, Qkv, Rotary, Rotated};
pub use rope::Rotation;
pub use sample::{Draw, Sampled, mask_padding, sample};
pub use swiglu::{swiglu, swiglu_backward};
pub use work::{operations, peak};
