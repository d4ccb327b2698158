//! The operations that let one token see another, as plain data. Head counts are over all workers.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    Recurrence(RecurrenceSpec),
}

/// Causal grouped-query attention.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AttentionSpec {
    pub query_heads: usize,
    pub kv_heads: usize,
    /// The width of a query and of a key.
    pub head_width: usize,
    pub value_width: usize,
    /// Multiplies the product of a query and a key.
    pub scale: f64,
    /// A token sees this many positions, its own included. `None` sees all.
    pub window: Option<usize>,
    /// A score becomes `cap * tanh(score / cap)`.
    pub soft_cap: Option<f64>,
}

/// The gated delta rule, behind a causal convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecurrenceSpec {
    /// The heads of queries and of keys. They divide `value_heads`.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The tokens that the convolution reads, the present one included.
    pub conv_width: usize,
}

impl AttentionSpec {
    /// Scaled dot-product attention over the whole context.
    pub fn new(query_heads: usize, kv_heads: usize, head_width: usize) -> Self {
        let scale = (head_width as f64).sqrt().recip();
        let (value_width, window, soft_cap) = (head_width, None, None);
        Self { query_heads, kv_heads, head_width, value_width, scale, window, soft_cap }
    }
}

impl MixerSpec {
    pub fn attention(&self) -> Option<&AttentionSpec> {
        match self {
            Self::Attention(attention) => Some(attention),
            Self::Recurrence(_) => None,
        }
    }

    /// The heads that give outputs, and the key heads that groups of them share.
    pub(crate) fn heads(&self) -> (usize, usize) {
        match self {
            Self::Attention(it) => (it.query_heads, it.kv_heads),
            Self::Recurrence(it) => (it.value_heads, it.key_heads),
        }
    }
}
