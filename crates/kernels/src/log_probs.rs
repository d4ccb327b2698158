//! Log-probs and entropy from a chunk of logits, and their gradient in the same memory.

use tch::Tensor;

use crate::backend::Backend;
use crate::cuda;
use crate::flops::kernel_span;
use crate::types::{TokenGradient, TokenStats};

/// For f32 `logits` [T, V] and one token for each row.
pub fn token_stats(logits: &Tensor, tokens: &[u32], temperature: f32) -> Vec<TokenStats> {
    let _span = kernel_span("log-probs");
    match Backend::of(logits) {
        Backend::Cpu(isa) => tuned::stats(isa, logits, tokens, temperature),
        Backend::Plain => cuda::logits::stats(logits, tokens, temperature)
            .unwrap_or_else(|| plain::stats(logits, tokens, temperature)),
    }
}

/// Replaces `logits` by the gradient of the loss with respect to them.
pub fn logits_to_gradient(
    logits: &mut Tensor,
    tokens: &[u32],
    temperature: f32,
    stats: &[TokenStats],
    gradients: &[TokenGradient],
) {
    let _span = kernel_span("log-probs backward");
    match Backend::of(logits) {
        Backend::Cpu(isa) => tuned::gradient(isa, logits, tokens, temperature, stats, gradients),
        Backend::Plain => cuda::logits::gradient(logits, tokens, temperature, stats, gradients)
            .unwrap_or_else(|| plain::gradient(logits, tokens, temperature, stats, gradients)),
    }
}

/// A column [T, 1] with one value for each item, on the device of `beside`.
pub(crate) fn column<T, E: tch::kind::Element>(
    beside: &Tensor,
    items: &[T],
    value: impl Fn(&T) -> E,
) -> Tensor {
    let values: Vec<E> = items.iter().map(value).collect();
    ferl_tensor::vector(&values, beside.device()).unsqueeze(1)
}

mod plain {
    use tch::Tensor;

    use super::{TokenGradient, TokenStats, column};

    pub fn stats(logits: &Tensor, tokens: &[u32], temperature: f32) -> Vec<TokenStats> {
        let top = logits.amax(1, true);
        let shifted = (logits - &top) / f64::from(temperature);
        let log_total = shifted.logsumexp(1, true);
        let log_probs = shifted - &log_total;
        let probs = log_probs.exp();
        let columns = [
            log_probs.gather(1, &column(logits, tokens, |&token| i64::from(token)), false),
            -(&probs * &log_probs).sum_dim_intlist(1, true, None),
            probs.square().sum_dim_intlist(1, true, None),
            top,
            log_total,
        ];
        let values = Vec::<f32>::try_from(Tensor::cat(&columns, 1).view(-1)).expect("f32 values");
        let rows = values.as_chunks().0.iter();
        rows.map(|&[log_prob, entropy, sum_pi_squared, top_logit, log_total]| TokenStats {
            log_prob,
            entropy,
            sum_pi_squared,
            top_logit,
            log_total,
        })
        .collect()
    }

    pub fn gradient(
        logits: &mut Tensor,
        tokens: &[u32],
        temperature: f32,
        stats: &[TokenStats],
        gradients: &[TokenGradient],
    ) {
        let log_probs = (&*logits / f64::from(temperature)).log_softmax(1, None);
        let d_log_prob = column(logits, gradients, |d| d.log_prob / temperature);
        let d_entropy = column(logits, gradients, |d| d.entropy / temperature);
        let entropy = column(logits, stats, |stats| stats.entropy);
        let tokens = column(logits, tokens, |&token| i64::from(token));
        logits.copy_(&(-log_probs.exp() * (&d_log_prob + d_entropy * (log_probs + entropy))));
        let _ = logits.scatter_add_(1, &tokens, &d_log_prob);
    }
}

/// Values of a row that are summed in f32 before they join an f64 total.
pub(crate) const CHUNK: usize = 1024;

mod tuned {
    use tch::Tensor;

    use super::{CHUNK, TokenGradient, TokenStats};
    use crate::cpu::{Isa, for_each, lanes, values, values_mut};

    pub fn stats(isa: Isa, logits: &Tensor, tokens: &[u32], temperature: f32) -> Vec<TokenStats> {
        let mut stats = vec![TokenStats::default(); tokens.len()];
        let rows = values::<f32>(logits).chunks(logits.size()[1] as usize);
        for_each(stats.iter_mut().zip(rows).zip(tokens), |((stats, row), &token)| {
            *stats = isa.run(
                #[inline(always)]
                || row_stats(row, token, 1.0 / temperature),
            );
        });
        stats
    }

    #[inline(always)]
    fn row_stats(row: &[f32], token: u32, scale: f32) -> TokenStats {
        let top_logit = lanes::max(row);
        let (mut total, mut weighted, mut squared) = (0.0, 0.0, 0.0);
        let mut buffer = [0.0; CHUNK];
        for logits in row.chunks(CHUNK) {
            let weights = &mut buffer[..logits.len()];
            for (weight, logit) in weights.iter_mut().zip(logits) {
                *weight = lanes::exp((logit - top_logit) * scale);
            }
            total += f64::from(lanes::sum(weights, |weight| weight));
            weighted +=
                f64::from(lanes::sum_pairs(weights, logits, |w, logit| w * (logit - top_logit)));
            squared += f64::from(lanes::dot(weights, weights));
        }
        let log_total = total.ln() as f32;
        TokenStats {
            log_prob: (row[token as usize] - top_logit) * scale - log_total,
            entropy: log_total - (weighted / total) as f32 * scale,
            sum_pi_squared: (squared / (total * total)) as f32,
            top_logit,
            log_total,
        }
    }

    pub fn gradient(
        isa: Isa,
        logits: &mut Tensor,
        tokens: &[u32],
        temperature: f32,
        stats: &[TokenStats],
        gradients: &[TokenGradient],
    ) {
        let (vocabulary, scale) = (logits.size()[1] as usize, 1.0 / temperature);
        let rows = values_mut::<f32>(logits).chunks_mut(vocabulary).zip(tokens);
        for_each(rows.zip(stats.iter().zip(gradients)), |((row, &token), (&stats, gradient))| {
            let (d_log_prob, d_entropy) = (gradient.log_prob * scale, gradient.entropy * scale);
            isa.run(
                #[inline(always)]
                move || {
                    for logit in row.iter_mut() {
                        let log_prob = (*logit - stats.top_logit) * scale - stats.log_total;
                        *logit = -lanes::exp(log_prob)
                            * (d_log_prob + d_entropy * (log_prob + stats.entropy));
                    }
                    row[token as usize] += d_log_prob;
                },
            );
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::Isa;
    use crate::testing::{assert_close, noise, seeded};

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn both_versions_agree_with_autograd(
            rows in 1..9usize, vocabulary in 5..3000usize, temperature in 0.3..2.0f32, spread in 1.0..12.0,
        ) {
            let logits: Tensor = noise(1, &[rows, vocabulary]) * spread;
            let tokens: Vec<u32> = (0..rows).map(|row| (row * 977 % vocabulary) as u32).collect();
            let gradients: Vec<_> =
                (0..rows).map(|row| TokenGradient { log_prob: 1.5 - row as f32, entropy: 0.3 }).collect();

            let leaf = logits.copy().set_requires_grad(true);
            let log_probs = (&leaf / f64::from(temperature)).log_softmax(1, tch::Kind::Double);
            let chosen = log_probs.gather(1, &column(&logits, &tokens, |&t| i64::from(t)), false);
            let entropy = -(log_probs.exp() * &log_probs).sum_dim_intlist(1, true, None);
            let sum_pi_squared = log_probs.exp().square().sum_dim_intlist(1, true, None);
            let loss = (&chosen * column(&logits, &gradients, |d| d.log_prob) + &entropy * 0.3).sum(None);
            let expected = Tensor::run_backward(&[loss], &[&leaf], false, false).remove(0);

            for isa in Isa::available().into_iter().map(Some).chain([None]) {
                let mut actual = logits.copy();
                let stats = match isa {
                    Some(isa) => tuned::stats(isa, &logits, &tokens, temperature),
                    None => plain::stats(&logits, &tokens, temperature),
                };
                match isa {
                    Some(isa) => tuned::gradient(isa, &mut actual, &tokens, temperature, &stats, &gradients),
                    None => plain::gradient(&mut actual, &tokens, temperature, &stats, &gradients),
                }
                assert_close(&column(&logits, &stats, |s| s.log_prob), &chosen, 1e-5);
                assert_close(&column(&logits, &stats, |s| s.entropy), &entropy, 1e-5);
                assert_close(&column(&logits, &stats, |s| s.sum_pi_squared), &sum_pi_squared, 1e-5);
                assert_close(&actual, &expected, 1e-5);
            }
        }
    }
}
