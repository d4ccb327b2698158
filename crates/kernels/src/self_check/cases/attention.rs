//! The cases of RoPE, of attention, and of a graph that holds attention.

use std::ops::Range;

use tch::Tensor;

use super::{Case, NORM};
use crate::cuda::paged::MAX_SPLITS;
use crate::cuda::tables::MIN_WIDTH;
use crate::cuda::{BlockTables, Gpu, Kernel};
use crate::{
    BLOCK_TOKENS, DecodePass, HeadNorms, Heads, KvBlocks, Norm, PackedPass, PagedPass, Qkv, Rotary,
    Rotation, Segment, Span,
};

/// The block tables of three sequences, of which two share their first block.
const TABLES: [&[u32]; 3] = [&[7, 0, 5, 2], &[7, 6, 3], &[1, 4]];

/// The heads with which those of a model are checked.
///
/// The scale, the window and the cap are arguments of the kernels. A model's own window and cap
/// would not touch inputs this small, and its scale may make their softmax flat or all but one-hot.
pub fn stand_in(heads: Heads) -> Heads {
    let scale = 0.8 / (heads.width as f64).sqrt();
    let (window, soft_cap) = (heads.window.map(|_| 45), heads.soft_cap.map(|_| 1.5));
    Heads { scale, window, soft_cap, ..heads }
}

impl Case {
    /// Angles for `rows` tokens, and the weights of two head norms. Partial angles turn about a
    /// quarter of a head.
    fn rotary_operands(self, rows: usize, is_partial: bool) -> (Rotation, [Tensor; 2]) {
        let half = self.heads.width / 2;
        let count = if is_partial { half.div_ceil(4).next_multiple_of(8).min(half) } else { half };
        let angles = self.wide().noise(2, &[rows, count]);
        let weights = [6, 7].map(|seed| self.noise(seed, &[self.heads.width]));
        (Rotation { cos: angles.cos(), sin: angles.sin() }, weights)
    }

    fn rotary(self, (rotation, weights): &(Rotation, [Tensor; 2]), has_norms: bool) -> Rotary<'_> {
        let norms = has_norms
            .then(|| HeadNorms { weights: weights.each_ref(), norm: Norm { eps: 0.3, ..NORM } });
        Rotary { heads: self.heads, rotation, norms }
    }

    /// Sinks that take from next to none to most of a softmax.
    fn sinks(self) -> Tensor {
        self.noise(8, &[self.heads.query]) + 2.0
    }

    pub(super) fn rope(self) -> Vec<Tensor> {
        let results =
            [(false, false), (true, false), (true, true)].map(|(has_norms, is_partial)| {
                let operands = self.rotary_operands(19, is_partial);
                let [values, mut d_qkv] =
                    [1, 3].map(|seed| self.noise(seed, &[19, self.heads.qkv_width()]));
                let rotary = self.rotary(&operands, has_norms);
                let rotated = Qkv { values, rotary: Some(rotary), sinks: None }.rotate();
                let d_weights = rotary.backward(&mut d_qkv, &rotated);
                [rotated.qkv, d_qkv].into_iter().chain(d_weights)
            });
        results.into_iter().flatten().collect()
    }

    pub(super) fn packed_attention(self) -> Vec<Tensor> {
        let segments = [
            (0..131, vec![]),
            (131..140, vec![(0, 70)]),
            (140..141, vec![(0, 70), (131, 135)]),
            (141..150, vec![]),
        ]
        .map(|(rows, prefix)| Segment {
            rows,
            prefix: prefix.iter().map(|&(a, b)| a..b).collect(),
        });
        let qkv = self.noise(1, &[150, self.heads.qkv_width()]);
        let d_y = self.noise(2, &[150, self.heads.output_width()]);
        let pass = PackedPass::new(self.heads, &segments, (self.kind, self.device));
        let results = [None, Some(self.sinks())].map(|sinks| {
            let (y, saved) = pass.attend(Qkv { sinks: sinks.as_ref(), ..Qkv::from(&qkv) });
            // With a part along the output, the terms of a sink's gradient do not cancel.
            let (d_qkv, d_sinks) = pass.backward(&(&d_y + &y), &qkv, &saved);
            [y, d_qkv].into_iter().chain(d_sinks)
        });
        results.into_iter().flatten().collect()
    }

    /// A KV cache of two layers, with NaN wherever nothing has been stored.
    fn cache(self) -> KvBlocks {
        let mut cache = KvBlocks::new(8, 2, self.heads, (self.kind, self.device));
        let _ = (cache.keys.fill_(f64::NAN), cache.values.fill_(f64::NAN));
        cache
    }

    /// The first position decides whether the pass has norms, a partial rotation and sinks.
    fn attend(self, cache: &mut KvBlocks, positions: [Range<usize>; 3]) -> Tensor {
        let (seed, rows) = (positions[0].start as u64, positions.iter().map(Range::len).sum());
        let (qkv, spans) = (self.noise(seed, &[rows, self.heads.qkv_width()]), spans(positions));
        let (operands, sinks) =
            (self.rotary_operands(rows, seed > 0), (seed % 2 == 1).then(|| self.sinks()));
        let rotary = Some(self.rotary(&operands, seed % 2 == 0));
        let qkv = Qkv { values: qkv, rotary, sinks: sinks.as_ref() };
        PagedPass::new(cache, &spans).attend(qkv, cache, 1)
    }

    pub(super) fn paged_attention(self) -> Vec<Tensor> {
        let passes = [[0..95, 32..40, 0..1], [95..96, 40..66, 1..2], [96..97, 66..67, 2..3]];
        let mut cache = self.cache();
        let mut results = Vec::from(passes.map(|positions| self.attend(&mut cache, positions)));
        // So long that every warp reads several blocks, however many share the context.
        let mut blocks = [TABLES[0][..3].repeat(MAX_SPLITS), vec![2]].concat();
        let position = (blocks.len() - 1) * BLOCK_TOKENS + 1;
        if let Some(window) = &mut cache.heads.window {
            // The window has left the first block, whose entry is now that of a block with NaN.
            (*window, blocks[0]) = (position - BLOCK_TOKENS - 9, 3);
        }
        let long = [Span { positions: position..position + 1, blocks: &blocks }];
        let qkv = self.noise(1, &[1, self.heads.qkv_width()]);
        results.push(PagedPass::new(&cache, &long).attend(&qkv, &mut cache, 1));
        results
    }

    /// Captures a GEMM, a norm and padded attention, and replays them on other values. The first
    /// sequence enters a new block. In the last pass, a sequence so long that the block tables move
    /// joins it.
    pub(super) fn graph(self) -> Vec<Tensor> {
        let (mut cache, width) = (self.cache(), self.heads.qkv_width());
        drop(self.attend(&mut cache, [0..63, 32..34, 0..2]));
        let (weight, bias) = (self.noise(1, &[width, 64]), self.noise(2, &[width]));
        let project = |x: &Tensor| {
            crate::rms_norm(&crate::project_with_bias(x, &weight, &bias), &bias, Norm::new(0.1))
                / 2.0
        };
        let long = [vec![7; MIN_WIDTH], vec![2]].concat();
        let end = MIN_WIDTH * BLOCK_TOKENS + 1;
        let mut passes: [[Span; 3]; 3] =
            [[63..64, 34..35, 2..3], [64..65, 35..36, 3..4], [65..66, 36..37, 4..5]].map(spans);
        // Block 3 holds NaN, so the table must take the block that replaces it.
        passes[0][0].blocks = &[7, 0, 3];
        passes[2][1] = Span { positions: end - 1..end, blocks: &long };
        let inputs = [3, 4, 5].map(|seed| self.noise(seed, &[4, 64]));
        let steps = passes.iter().zip(&inputs);

        let mut tables = BlockTables::new(self.device);
        let mut describe = |spans: &[Span]| {
            ferl_tensor::vector(&tables.describe(spans, &[0, 1, 2], 4), self.device)
        };
        let mut description = describe(&passes[0]);
        let gpu = Gpu::trusting(Kernel::Graph, self.device);
        let Some((gpu, decoding)) = gpu.zip(DecodePass::new(&cache, description.shallow_clone()))
        else {
            let directly = |(spans, x): (&[Span; 3], &Tensor)| {
                PagedPass::new(&cache, spans).attend(&project(&x.narrow(0, 0, 3)), &mut cache, 1)
            };
            return steps.map(directly).collect();
        };
        let (mut x, mut y) = (inputs[0].copy(), None);
        let graph = gpu.capture(|| y = Some(decoding.attend(&project(&x), &mut cache, 1)));
        let y = y.expect("the work has run").narrow(0, 0, 3);
        let replayed = |(spans, input): (&[Span; 3], &Tensor)| {
            x.copy_(input);
            description.copy_(&describe(spans));
            graph.replay();
            y.copy()
        };
        steps.map(replayed).collect()
    }
}

fn spans(positions: [Range<usize>; 3]) -> [Span<'static>; 3] {
    std::array::from_fn(|i| Span { positions: positions[i].clone(), blocks: TABLES[i] })
}
