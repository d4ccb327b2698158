//! Small inputs for each kernel, whose sizes fill no block, warp or tile evenly.

use std::ops::Range;

use ferl_base::{Purpose, Stream};
use tch::{Device, Kind, Tensor};

use crate::cuda::paged::MAX_SPLITS;
use crate::cuda::tables::MIN_WIDTH;
use crate::cuda::{BlockTables, Gpu, Kernel};
use crate::{
    AdamwStep, BLOCK_TOKENS, DecodePass, Draw, HeadNorms, Heads, KvBlocks, PackedPass, PagedPass,
    Qkv, Rotary, Rotation, Sampled, Segment, Span, TokenGradient,
};

/// A vocabulary size that is odd, and long enough for the largest thread block.
const VOCABULARY: usize = 16_411;

/// The block tables of three sequences, of which two share their first block.
const TABLES: [&[u32]; 3] = [&[7, 0, 5, 2], &[7, 6, 3], &[1, 4]];

#[derive(Clone, Copy)]
pub struct Case {
    pub kind: Kind,
    pub device: Device,
    pub heads: Heads,
}

impl Case {
    /// The results of the kernel's public functions: from the kernel if it is trusted, and
    /// otherwise from its twin.
    pub fn run(self, kernel: Kernel) -> Vec<Tensor> {
        match kernel {
            Kernel::Norm => self.norm(),
            Kernel::Rope => self.rope(),
            Kernel::Swiglu => self.swiglu(),
            Kernel::LogProbs => self.wide().log_probs(),
            Kernel::Sample => self.wide().sample(),
            Kernel::Adamw => self.wide().adamw(),
            Kernel::Epilogue => self.epilogues(),
            Kernel::WideProduct => self.wide_gemms(),
            Kernel::Sort => self.sort(),
            Kernel::Experts => self.experts(),
            Kernel::FlashAttention => self.packed_attention(),
            Kernel::PagedAttention => self.paged_attention(),
            Kernel::Graph => self.graph(),
        }
    }

    fn wide(self) -> Self {
        Self { kind: Kind::Float, ..self }
    }

    /// Multiples of 1/64 in [-2, 2), which bf16 holds exactly.
    pub fn noise(self, seed: u64, shape: &[usize]) -> Tensor {
        let random = Stream::new(seed, Purpose::Initialisation);
        let len = shape.iter().product::<usize>() as u64;
        let values: Vec<f32> = (0..len).map(|i| random.below(i, 256) as f32 / 64.0 - 2.0).collect();
        let shape: Vec<i64> = shape.iter().map(|&len| len as i64).collect();
        ferl_tensor::vector(&values, self.device).view(&*shape).to_kind(self.kind)
    }

    fn column<T>(self, items: &[T], value: impl Fn(&T) -> f32) -> Tensor {
        ferl_tensor::vector(&Vec::from_iter(items.iter().map(value)), self.device)
    }

    fn norm(self) -> Vec<Tensor> {
        let results = [(37, self.heads.width), (3, 2120)].map(|(rows, width)| {
            let [x, d_y, addend] = [1, 2, 4].map(|seed| self.noise(seed, &[rows, width]));
            let (weight, mut sum) = (self.noise(3, &[width]), x.copy());
            let (d_x, d_weight) = crate::rms_norm_backward(&d_y, &x, &weight, 0.1);
            let of_sum = crate::add_rms_norm(&mut sum, &addend, &weight, 0.1);
            let (d_sum, _) = crate::add_rms_norm_backward(&d_y, &addend, &x, &weight, 0.1);
            [crate::rms_norm(&x, &weight, 0.1), d_x, d_weight, of_sum, sum, d_sum]
        });
        results.into_iter().flatten().collect()
    }

    /// Angles for `rows` tokens, and the weights of two head norms.
    fn rotary_operands(self, rows: usize) -> (Rotation, [Tensor; 2]) {
        let angles = self.wide().noise(2, &[rows, self.heads.width / 2]);
        let weights = [6, 7].map(|seed| self.noise(seed, &[self.heads.width]));
        (Rotation { cos: angles.cos(), sin: angles.sin() }, weights)
    }

    fn rotary(self, (rotation, weights): &(Rotation, [Tensor; 2]), has_norms: bool) -> Rotary<'_> {
        let norms = has_norms.then(|| HeadNorms { weights: weights.each_ref(), eps: 0.3 });
        Rotary { heads: self.heads, rotation, norms }
    }

    fn rope(self) -> Vec<Tensor> {
        let operands = self.rotary_operands(19);
        let results = [false, true].map(|has_norms| {
            let [values, mut d_qkv] =
                [1, 3].map(|seed| self.noise(seed, &[19, self.heads.qkv_width()]));
            let rotary = self.rotary(&operands, has_norms);
            let rotated = Qkv { values, rotary: Some(rotary) }.rotate();
            let d_weights = rotary.backward(&mut d_qkv, &rotated);
            [rotated.qkv, d_qkv].into_iter().chain(d_weights)
        });
        results.into_iter().flatten().collect()
    }

    fn swiglu(self) -> Vec<Tensor> {
        let (gate_up, d_y) = (self.noise(1, &[5, 2 * 1096]), self.noise(2, &[5, 1096]));
        // The second overflows the exponential.
        let results = [2.0, 64.0].map(|scale| {
            let gate_up = &gate_up * scale;
            [crate::swiglu(&gate_up), crate::swiglu_backward(&d_y, &gate_up)]
        });
        results.into_iter().flatten().collect()
    }

    fn log_probs(self) -> Vec<Tensor> {
        let logits = self.noise(1, &[3, VOCABULARY]) * 4.0;
        let tokens = [0, 977, VOCABULARY as u32 - 1];
        let stats = crate::token_stats(&logits, &tokens, 0.7);
        // Without the large value at the token, the rest of the gradient shows too.
        let results = [(1.5, 0.3), (0.0, 1.0)].map(|(log_prob, entropy)| {
            let mut logits = logits.copy();
            let gradients = [TokenGradient { log_prob, entropy }; 3];
            crate::logits_to_gradient(&mut logits, &tokens, 0.7, &stats, &gradients);
            logits
        });
        let columns = [
            self.column(&stats, |stats| stats.log_prob),
            self.column(&stats, |stats| stats.entropy),
            self.column(&stats, |stats| stats.sum_pi_squared),
        ];
        results.into_iter().chain(columns).collect()
    }

    fn sample(self) -> Vec<Tensor> {
        let draws = [
            (0.0, None, 1.0, 0.5),
            (1.0, None, 1.0, 0.0),
            (1.0, None, 1.0, 0.37),
            (0.6, None, 1.0, 0.98),
            (1.0, Some(5), 1.0, 0.71),
            (2.0, Some(1), 1.0, 0.01),
            (2.0, Some(2), 1.0, 0.99),
            (1.3, None, 0.6, 0.52),
            (0.8, Some(40), 0.9, 0.23),
        ]
        .map(|(temperature, top_k, top_p, uniform)| Draw {
            temperature,
            top_k,
            top_p,
            uniform,
        });
        // Few tokens are likely, so no draw lies within rounding of the next token.
        let [a, b, c] = [1, 2, 3].map(|seed| self.noise(seed, &[draws.len(), VOCABULARY]));
        let (mut logits, draws) = ((a + b + c) * 4.0, Draw::tensor(&draws, self.device));
        let mut sampled = Sampled::read(&crate::sample(&mut logits, &draws, None));
        // Padding ids, of which there are more than a block has threads.
        let ids = Vec::from_iter((0..VOCABULARY as i64).step_by(7));
        let ids = ferl_tensor::vector(&ids, self.device);
        let [mut logits, draws] = [logits, draws].map(|all| all.narrow(0, 0, 4));
        sampled.extend(Sampled::read(&crate::sample(&mut logits, &draws, Some(&ids))));
        vec![
            // Small numbers, so that a neighbouring token is a large error.
            self.column(&sampled, |sampled| (sampled.token % 101) as f32),
            self.column(&sampled, |sampled| sampled.log_prob),
            self.column(&sampled, |sampled| sampled.entropy),
        ]
    }

    fn adamw(self) -> Vec<Tensor> {
        let [mut weight, mut gradient, mean, variance] =
            [1, 2, 3, 4].map(|seed| self.noise(seed, &[20_011]));
        let mut moments = [mean, variance.abs() + 0.1];
        let step = AdamwStep {
            learning_rate: 0.1,
            betas: (0.9, 0.99),
            eps: 1e-2,
            weight_decay: 0.3,
            number: 7,
            gradient_scale: 0.7,
        };
        let squares = ferl_tensor::vector(&[crate::sum_of_squares(&gradient)], self.device);
        crate::adamw(&mut weight, &mut gradient, &mut moments, &step);
        [squares, weight, gradient].into_iter().chain(moments).collect()
    }

    /// GEMMs in the layouts of a projection with a bias, and of an adapter's two factors.
    fn epilogues(self) -> Vec<Tensor> {
        let (x, weight) = (self.noise(1, &[37, 72]), self.noise(2, &[136, 72]));
        let sum = self.noise(3, &[37, 160]) * 8.0;
        crate::add_matmul(&mut sum.narrow(1, 16, 136), &x, &weight.tr());
        let biased = crate::project_with_bias(&x, &weight, &(self.noise(4, &[136]) * 8.0));
        vec![biased, crate::project_scaled(&x, &weight, 0.75), sum]
    }

    /// bf16 GEMMs into f32, in the layouts of the head and of a weight's gradient.
    fn wide_gemms(self) -> Vec<Tensor> {
        let (x, weight) = (self.noise(1, &[37, 72]), self.noise(2, &[131, 72]));
        let [mut product, mut sum] =
            [[37, 131], [131, 72]].map(|shape| self.wide().noise(3, &shape));
        crate::matmul_into(&mut product, &x, &weight.tr());
        crate::add_matmul(&mut sum, &self.noise(4, &[37, 131]).tr(), &x);
        vec![product, sum]
    }

    fn packed_attention(self) -> Vec<Tensor> {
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
        let d_y = self.noise(2, &[150, self.heads.query_width()]);
        let pass = PackedPass::new(self.heads, &segments, (self.kind, self.device));
        let (y, saved) = pass.attend(&qkv);
        vec![y, pass.backward(&d_y, &qkv, &saved)]
    }

    /// A KV cache of two layers, with NaN wherever nothing has been stored.
    fn cache(self) -> KvBlocks {
        let mut cache = KvBlocks::new(8, 2, self.heads, (self.kind, self.device));
        let _ = (cache.keys.fill_(f64::NAN), cache.values.fill_(f64::NAN));
        cache
    }

    fn attend(self, cache: &mut KvBlocks, positions: [Range<usize>; 3]) -> Tensor {
        let (seed, rows) = (positions[0].start as u64, positions.iter().map(Range::len).sum());
        let (qkv, spans) = (self.noise(seed, &[rows, self.heads.qkv_width()]), spans(positions));
        let operands = self.rotary_operands(rows);
        let rotary = Some(self.rotary(&operands, seed % 2 == 0));
        PagedPass::new(cache, &spans).attend(Qkv { values: qkv, rotary }, cache, 1)
    }

    fn paged_attention(self) -> Vec<Tensor> {
        let passes = [[0..95, 32..40, 0..1], [95..96, 40..66, 1..2], [96..97, 66..67, 2..3]];
        let mut cache = self.cache();
        let mut results = Vec::from(passes.map(|positions| self.attend(&mut cache, positions)));
        // So long that every warp reads several blocks, however many share the context.
        let blocks = [TABLES[0][..3].repeat(MAX_SPLITS), vec![2]].concat();
        let position = (blocks.len() - 1) * BLOCK_TOKENS + 1;
        let long = [Span { positions: position..position + 1, blocks: &blocks }];
        let qkv = self.noise(1, &[1, self.heads.qkv_width()]);
        results.push(PagedPass::new(&cache, &long).attend(&qkv, &mut cache, 1));
        results
    }

    /// Captures a GEMM, a norm and padded attention, and replays them on other values. The first
    /// sequence enters a new block. In the last pass, a sequence so long that the block tables move
    /// joins it.
    fn graph(self) -> Vec<Tensor> {
        let (mut cache, width) = (self.cache(), self.heads.qkv_width());
        drop(self.attend(&mut cache, [0..63, 32..34, 0..2]));
        let (weight, bias) = (self.noise(1, &[width, 64]), self.noise(2, &[width]));
        let project = |x: &Tensor| {
            crate::rms_norm(&crate::project_with_bias(x, &weight, &bias), &bias, 0.1) / 2.0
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
