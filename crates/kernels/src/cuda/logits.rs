//! Launches of the kernels that give each row of f32 logits [T, V] a block.

use tch::{Kind, Tensor};

use super::Kernel;
use super::launch::{Argument, Module, WARP, options, rows_and_width, threads_for};
use crate::types::{TokenGradient, TokenStats};

struct Rows {
    module: Module,
    count: usize,
    vocabulary: usize,
}

impl Rows {
    fn of(kernel: Kernel, logits: &Tensor, count: usize) -> Option<Self> {
        let module = Module::on(kernel, &[logits])?;
        let (rows, vocabulary) = rows_and_width(logits);
        assert_eq!((logits.kind(), rows), (Kind::Float, count));
        Some(Self { module, count, vocabulary })
    }

    fn launch(&self, name: &'static str, arguments: &[&dyn Argument]) {
        let threads = threads_for(self.vocabulary / 16, 1024).max(2 * WARP);
        self.module.launch(name, [self.count, 1, 1], threads, arguments);
    }

    fn tokens(&self, tokens: &[u32]) -> Tensor {
        assert!(tokens.iter().all(|&token| (token as usize) < self.vocabulary));
        let tokens: Vec<i32> = tokens.iter().map(|&token| token as i32).collect();
        ferl_tensor::vector(&tokens, self.module.gpu.device)
    }
}

/// Waits for the GPU, and makes an item of each `N` values.
fn download<T, const N: usize>(values: &Tensor, item: impl Fn([f32; N]) -> T) -> Vec<T> {
    let values = Vec::<f32>::try_from(values).expect("f32 values");
    values.as_chunks().0.iter().copied().map(item).collect()
}

pub fn stats(logits: &Tensor, tokens: &[u32], temperature: f32) -> Option<Vec<TokenStats>> {
    let rows = Rows::of(Kernel::LogProbs, logits, tokens.len())?;
    let stats = ferl_tensor::empty([5 * rows.count as i64], options(logits));
    let (tokens, scale) = (rows.tokens(tokens), 1.0 / temperature);
    rows.launch("token_stats", &[&stats, logits, &tokens, &rows.vocabulary, &scale]);
    Some(download(&stats, |[log_prob, entropy, sum_pi_squared, top_logit, log_total]| TokenStats {
        log_prob,
        entropy,
        sum_pi_squared,
        top_logit,
        log_total,
    }))
}

pub fn gradient(
    logits: &Tensor,
    tokens: &[u32],
    temperature: f32,
    stats: &[TokenStats],
    gradients: &[TokenGradient],
) -> Option<()> {
    let rows = Rows::of(Kernel::LogProbs, logits, tokens.len())?;
    assert_eq!((stats.len(), gradients.len()), (rows.count, rows.count));
    let numbers = stats.iter().zip(gradients).flat_map(|(stats, d)| {
        [stats.entropy, stats.top_logit, stats.log_total, d.log_prob, d.entropy]
    });
    let numbers = ferl_tensor::vector(&Vec::from_iter(numbers), logits.device());
    let (tokens, scale) = (rows.tokens(tokens), 1.0 / temperature);
    rows.launch("logits_to_gradient", &[logits, &numbers, &tokens, &rows.vocabulary, &scale]);
    Some(())
}

pub fn sample(logits: &Tensor, draws: &Tensor, padding_ids: Option<&Tensor>) -> Option<Tensor> {
    let rows = Rows::of(Kernel::Sample, logits, rows_and_width(draws).0)?;
    assert!(draws.is_contiguous() && options(draws) == (Kind::Double, logits.device()));
    assert!(padding_ids.is_none_or(|ids| options(ids) == (Kind::Int64, logits.device())));
    let (ids, id_count) = padding_ids.map_or((0, 0), |ids| (ids.bits() as usize, ids.numel()));
    let sampled = ferl_tensor::empty([rows.count as i64, 3], options(logits));
    rows.launch("sample", &[&sampled, logits, draws, &rows.vocabulary, &ids, &id_count]);
    Some(sampled)
}
