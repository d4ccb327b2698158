use tch::Tensor;

use super::{Heads, Norm};

/// The rotary angles of each token, as f32 cosines and sines [T, r/2]. They turn the first r <= d
/// features of each head, pairing feature i with i + r/2.
pub struct Rotation {
    pub cos: Tensor,
    pub sin: Tensor,
}

impl Rotation {
    /// The rotation that carries gradients back through this one.
    #[must_use]
    pub fn transposed(&self) -> Self {
        Self { cos: self.cos.shallow_clone(), sin: -&self.sin }
    }
}

/// One layer's rotary embedding, for the tokens of one pass.
#[derive(Clone, Copy)]
pub struct Rotary<'a> {
    pub heads: Heads,
    pub rotation: &'a Rotation,
    pub norms: Option<HeadNorms<'a>>,
}

/// RMS norms of each query head and each key head.
#[derive(Clone, Copy)]
pub struct HeadNorms<'a> {
    /// The weights of the query norm and of the key norm, each [d].
    pub weights: [&'a Tensor; 2],
    pub norm: Norm,
}
