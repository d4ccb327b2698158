//! The gated delta rule of Gated DeltaNet: all of a layer between its two projections.
//!
//! A short causal convolution and SiLU mix each channel of q, k and v with its last inputs. Each
//! key is scaled to length 1, and each query to length `1 / sqrt(dk)`. Then, for each value head
//! and with a state `S` [dk, dv] that starts at zero, a token computes:
//!
//! ```text
//! S = exp(-exp(A_log) softplus(a + dt_bias)) S
//! S = S + sigmoid(b) k (v - k' S)'
//! y = rms_norm(q' S) silu(z)
//! ```
//!
//! All of that is in f32, and only `y` is rounded. For a chunk of tokens, the same is a few matrix
//! products, which `plain/rule.rs` derives. The shapes' letters are those of `DeltaHeads`.

mod chunks;
mod packed;
mod paged;
mod plain;
#[cfg(test)]
mod tests;
mod tuned;
mod weights;

pub use packed::PackedScan;
pub use paged::{DecodeScan, PagedScan};
