use ferl_kernels::{DecodePass, Heads, KvBlocks, PackedPass, PagedPass, Qkv};
use ferl_params::Params;
use ferl_protocol::{AttentionSpec, Axis};
use tch::Tensor;

/// The attention backend: over packed sequences in the learner, or the paged KV cache in the
/// sampler. It is all that lets one token see another, so the rest of a network serves both.
pub trait Mixer {
    /// Causal attention [T, H d] over one layer's projections.
    fn attend(&mut self, layer: usize, qkv: Qkv) -> Tensor;
}

impl Mixer for PackedPass<'_> {
    fn attend(&mut self, _: usize, qkv: Qkv) -> Tensor {
        PackedPass::attend(self, qkv).0
    }
}

/// A pass that stores its keys and values in the KV pool, and attends to those there.
pub struct Paged<'a, Pass>(pub &'a Pass, pub &'a mut KvBlocks);

impl Mixer for Paged<'_, PagedPass<'_>> {
    fn attend(&mut self, layer: usize, qkv: Qkv) -> Tensor {
        self.0.attend(qkv, self.1, layer)
    }
}

impl Mixer for Paged<'_, DecodePass> {
    fn attend(&mut self, layer: usize, qkv: Qkv) -> Tensor {
        self.0.attend(qkv, self.1, layer)
    }
}

/// The attention heads of this tensor-parallel worker.
pub fn local_heads(params: &Params) -> Heads {
    let AttentionSpec { query_heads, kv_heads, head_width } = params.spec().attention;
    let workers = params.process_groups.size(Axis::Tensor);
    Heads { query: query_heads / workers, key_value: kv_heads / workers, width: head_width }
}
