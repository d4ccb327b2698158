//! Small inputs for each kernel, whose sizes fill no block, warp or tile evenly.

mod attention;
mod delta;
mod experts;

use ferl_base::{Purpose, Stream};
use tch::{Device, Kind, Tensor};

pub use self::attention::stand_in;
use crate::cuda::Kernel;
use crate::{AdamwStep, Draw, Heads, Norm, Sampled, TokenGradient};

/// A vocabulary size that is odd, and long enough for the largest thread block.
const VOCABULARY: usize = 16_411;

const NORM: Norm = Norm { eps: 0.1, offset: 0.5 };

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
            Kernel::DeltaRule => self.delta_step(),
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
            let (d_x, d_weight) = crate::rms_norm_backward(&d_y, &x, &weight, NORM);
            let of_sum = crate::add_rms_norm(&mut sum, &addend, &weight, NORM);
            let (d_sum, _) = crate::add_rms_norm_backward(&d_y, &addend, &x, &weight, NORM);
            [crate::rms_norm(&x, &weight, NORM), d_x, d_weight, of_sum, sum, d_sum]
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
}
