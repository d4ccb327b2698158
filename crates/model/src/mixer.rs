use std::cell::OnceCell;

use ferl_kernels::{DeltaHeads, Heads, PackedPass, PackedScan, Qkv, Recurrence, Segment};
use ferl_params::Params;
use ferl_protocol::{AttentionSpec, Axis, RecurrenceSpec};
use tch::Tensor;

/// The attention backend: over packed sequences in the learner, or the paged KV cache in the
/// sampler. It is all that lets one token see another, so the rest of a network serves both.
///
/// `mixer` is the index that `ModelSpec::declare_mixer` gave the calling layer.
pub trait Mixer {
    /// Causal attention [T, H e] over one layer's projections.
    fn attend(&mut self, mixer: usize, qkv: Qkv) -> Tensor;

    /// The gated delta rule [T, Hv dv] over one layer's projections.
    fn scan(&mut self, mixer: usize, recurrence: Recurrence) -> Tensor;
}

/// The learner's mixer, for one pack.
pub struct Packed<'a> {
    pub segments: &'a [Segment],
    /// One pass for each shape of attention in the model.
    passes: Vec<PackedPass<'a>>,
    /// Each mixer's index in `passes`, if it is attention.
    pass_of: Vec<Option<usize>>,
    /// Made when a recurrent layer first asks for it.
    scan: OnceCell<PackedScan>,
}

impl<'a> Packed<'a> {
    pub fn new(params: &Params, segments: &'a [Segment]) -> Self {
        let (shapes, mixers) = (distinct_heads(params), &params.spec().mixers);
        let pass_of = mixers.iter().map(|mixer| {
            let heads = share(mixer.attention()?, params);
            shapes.iter().position(|&shape| shape == heads)
        });
        let passes = shapes.iter().map(|&heads| PackedPass::new(heads, segments, params.options()));
        Self {
            segments,
            passes: passes.collect(),
            pass_of: pass_of.collect(),
            scan: OnceCell::new(),
        }
    }

    pub fn attention(&self, mixer: usize) -> &PackedPass<'a> {
        &self.passes[self.pass_of[mixer].expect("an attention layer")]
    }

    /// The scan that all recurrent layers share, on the dtype and the device of `like`.
    pub fn recurrence(&self, like: &Tensor) -> &PackedScan {
        self.scan.get_or_init(|| PackedScan::new(self.segments, (like.kind(), like.device())))
    }
}

impl Mixer for Packed<'_> {
    fn attend(&mut self, mixer: usize, qkv: Qkv) -> Tensor {
        self.attention(mixer).attend(qkv).0
    }

    fn scan(&mut self, _: usize, recurrence: Recurrence) -> Tensor {
        self.recurrence(recurrence.projections).scan(recurrence)
    }
}

/// This tensor-parallel worker's heads of one attention layer.
pub fn local_heads(params: &Params, mixer: usize) -> Heads {
    share(params.spec().mixers[mixer].attention().expect("an attention layer"), params)
}

/// The heads of a recurrent layer that each of the tensor-parallel `workers` has.
pub fn delta_heads(recurrence: &RecurrenceSpec, workers: usize) -> DeltaHeads {
    let RecurrenceSpec { key_heads, value_heads, key_width, value_width, conv_width } = *recurrence;
    let (key, value) = (key_heads.div_ceil(workers), value_heads / workers);
    DeltaHeads { key, value, key_width, value_width, conv_width }
}

/// Each shape of attention that this worker computes, in the order of first use.
pub fn distinct_heads(params: &Params) -> Vec<Heads> {
    let mut shapes = Vec::new();
    for heads in params.spec().attentions().map(|attention| share(attention, params)) {
        if !shapes.contains(&heads) {
            shapes.push(heads);
        }
    }
    shapes
}

fn share(attention: &AttentionSpec, params: &Params) -> Heads {
    let AttentionSpec { query_heads, kv_heads, head_width, value_width, scale, window, soft_cap } =
        *attention;
    let workers = params.process_groups.size(Axis::Tensor);
    let (query, key_value) = (query_heads / workers, kv_heads.div_ceil(workers));
    Heads { query, key_value, width: head_width, value_width, scale, window, soft_cap }
}
