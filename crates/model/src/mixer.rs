use std::cell::OnceCell;

use ferl_kernels::{
    DeltaHeads, Heads, PackedPass, PackedScan, Qkv, Recurrence, Rotated, SavedTensors, Segment,
};
use ferl_params::Params;
use ferl_protocol::{AttentionSpec, Axis, RecurrenceSpec};
use tch::Tensor;

use crate::context_parallel::{Division, Exchange};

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

/// The learner's mixer, for one pack. Its operands and results have this context worker's
/// [rows](crate::RowShare::computed), and all context workers call it together.
pub struct Packed<'a> {
    segments: &'a [Segment],
    exchange: Exchange,
    /// One pass for each shape of attention in the model.
    passes: Vec<(PackedPass<'a>, Division<Heads>)>,
    /// Each mixer's index in `passes`, if it is attention.
    pass_of: Vec<Option<usize>>,
    /// Made when a recurrent layer first asks for it.
    scan: OnceCell<PackedScan>,
}

/// What attention saves for its backward pass.
pub struct SavedAttention {
    /// Its `qkv` has all rows of this context worker's heads.
    pub(crate) rotated: Rotated,
    tensors: SavedTensors,
}

impl<'a> Packed<'a> {
    pub fn new(params: &Params, segments: &'a [Segment]) -> Self {
        let rows = segments.last().map_or(0, |last| last.rows.end);
        let exchange = Exchange::new(&params.process_groups, rows);
        let (shapes, mixers) = (distinct_heads(params), &params.spec().mixers);
        let pass_of = mixers.iter().map(|mixer| {
            let heads = share(mixer.attention()?, params);
            shapes.iter().position(|&shape| shape == heads)
        });
        let passes = shapes.iter().map(|&heads| {
            let division = Division::of_attention(heads, exchange.rows);
            (PackedPass::new(division.own, segments, params.options()), division)
        });
        Self {
            segments,
            passes: passes.collect(),
            pass_of: pass_of.collect(),
            exchange,
            scan: OnceCell::new(),
        }
    }

    fn pass(&self, mixer: usize) -> &(PackedPass<'a>, Division<Heads>) {
        &self.passes[self.pass_of[mixer].expect("an attention layer")]
    }

    /// The output, the exchanged `qkv`, and what else the kernel saves.
    fn attend_rotated(
        &self,
        mixer: usize,
        qkv: Tensor,
        sinks: Option<&Tensor>,
    ) -> (Tensor, Tensor, SavedTensors) {
        let (exchange, (pass, division)) = (&self.exchange, self.pass(mixer));
        let qkv = exchange.to_heads(&division.input, qkv);
        let sinks = sinks.map(|sinks| exchange.select(&division.by_head, sinks));
        let (y, tensors) = pass.attend(Qkv { sinks: sinks.as_ref(), ..Qkv::from(&qkv) });
        (exchange.to_rows(&division.output, y), qkv, tensors)
    }

    /// [`Mixer::attend`] for [`Self::attend_backward`].
    pub fn attend_saving(&self, mixer: usize, qkv: Qkv) -> (Tensor, SavedAttention) {
        let (sinks, mut rotated) = (qkv.sinks, qkv.rotate());
        let (y, qkv, tensors) = self.attend_rotated(mixer, std::mem::take(&mut rotated.qkv), sinks);
        rotated.qkv = qkv;
        (y, SavedAttention { rotated, tensors })
    }

    /// The gradient of the rotated projections, and the f32 gradient [H] of any sinks.
    pub fn attend_backward(
        &self,
        mixer: usize,
        d_y: Tensor,
        SavedAttention { rotated, tensors }: &SavedAttention,
    ) -> (Tensor, Option<Tensor>) {
        let (exchange, (pass, division)) = (&self.exchange, self.pass(mixer));
        let (d_qkv, d_sinks) =
            pass.backward(&exchange.to_heads(&division.output, d_y), &rotated.qkv, tensors);
        let d_sinks = d_sinks.map(|own| exchange.select_backward(&division.by_head, own));
        (exchange.to_rows(&division.input, d_qkv), d_sinks)
    }

    /// Runs `kernel` with this context worker's heads of `x`, whose projections are exchanged.
    fn with_own_heads<T>(
        &self,
        division: &Division<DeltaHeads>,
        x: Recurrence,
        kernel: impl FnOnce(&PackedScan, Recurrence) -> T,
    ) -> T {
        let [conv, dt_bias, a_log, norm] = x.weights;
        let conv = self.exchange.select(&division.channels, conv);
        let [dt_bias, a_log] =
            [dt_bias, a_log].map(|it| self.exchange.select(&division.by_head, it));
        let options = (x.projections.kind(), x.projections.device());
        let scan = self.scan.get_or_init(|| PackedScan::new(self.segments, options));
        kernel(
            scan,
            Recurrence { heads: division.own, weights: [&conv, &dt_bias, &a_log, norm], ..x },
        )
    }

    /// [`Mixer::scan`], and the projections to give to [`Self::scan_backward`].
    pub(crate) fn scan_saving(&self, x: Recurrence) -> (Tensor, Tensor) {
        let division = Division::of_recurrence(x.heads, self.exchange.rows);
        let saved = self.exchange.to_heads(&division.input, x.projections.shallow_clone());
        let x = Recurrence { projections: &saved, ..x };
        let y = self.with_own_heads(&division, x, |scan, x| scan.scan(x));
        (self.exchange.to_rows(&division.output, y), saved)
    }

    /// The gradients of the projections and, in f32, of the weights.
    pub(crate) fn scan_backward(&self, d_y: Tensor, x: Recurrence) -> (Tensor, [Tensor; 4]) {
        let exchange = &self.exchange;
        let division = Division::of_recurrence(x.heads, exchange.rows);
        let d_y = exchange.to_heads(&division.output, d_y);
        let (d_projections, [d_conv, d_dt_bias, d_a_log, d_norm]) =
            self.with_own_heads(&division, x, move |scan, x| scan.backward(&d_y, x));
        let d_conv = exchange.select_backward(&division.channels, d_conv);
        let [d_dt_bias, d_a_log] =
            [d_dt_bias, d_a_log].map(|own| exchange.select_backward(&division.by_head, own));
        (exchange.to_rows(&division.input, d_projections), [d_conv, d_dt_bias, d_a_log, d_norm])
    }
}

impl Mixer for Packed<'_> {
    fn attend(&mut self, mixer: usize, qkv: Qkv) -> Tensor {
        let (sinks, qkv) = (qkv.sinks, qkv.rotate().qkv);
        self.attend_rotated(mixer, qkv, sinks).0
    }

    fn scan(&mut self, _: usize, recurrence: Recurrence) -> Tensor {
        self.scan_saving(recurrence).0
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
