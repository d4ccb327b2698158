//! Vocabulary-parallel log-probs, entropy and their gradient, from the logits of one worker's share
//! of the vocabulary.
//!
//! Each worker takes the softmax q of its own logits. With w the probability of its whole share,
//! p = w q, so a few numbers for each row are all that workers exchange.

use ferl_kernels::{TokenGradient, TokenStats, logits_to_gradient, token_stats};
use ferl_model::Model;
use ferl_protocol::{Axis, Scores};
use tch::{Kind, Tensor};

/// The softmax of one chunk of logits.
pub struct Softmax {
    temperature: f32,
    /// The column of each row's token. Any column will do for another worker's token.
    columns: Vec<u32>,
    own: Vec<TokenStats>,
    /// Each row's statistics over the whole vocabulary. `None` if this worker has all of it.
    whole: Option<Vec<Row>>,
}

struct Row {
    has_token: bool,
    /// ln w: the log-probability of this worker's share of the vocabulary.
    log_weight: f64,
    log_prob: f64,
    entropy: f64,
    sum_pi_squared: f64,
}

/// What a worker says of a row: `ln` of its sum of `exp(logit / temperature)`; the log-prob, entropy
/// and sum_pi_squared of its q; and 1 if the token is in its share, or else 0.
type Share = [f64; 5];

impl Softmax {
    pub fn new(model: &Model, logits: &Tensor, tokens: &[u32], temperature: f32) -> Self {
        let range = model.params.local_outputs();
        if range.len() == model.output_width() {
            let own = token_stats(logits, tokens, temperature);
            return Self { temperature, columns: tokens.to_vec(), own, whole: None };
        }
        let has = |token: u32| range.contains(&(token as usize));
        let columns: Vec<u32> = tokens
            .iter()
            .map(|&token| if has(token) { token - range.start as u32 } else { 0 })
            .collect();
        let own = token_stats(logits, &columns, temperature);
        let chosen = logits.gather(1, &index(&columns, logits), false).view(-1);
        let chosen = Vec::<f32>::try_from(chosen).expect("f32 logits");
        let shares = own.iter().zip(chosen).zip(tokens).map(|((stats, logit), &token)| -> Share {
            let (log_prob, has_token) = (f64::from(stats.log_prob), f64::from(has(token)));
            let log_total = f64::from(logit) / f64::from(temperature) - log_prob;
            [log_total, log_prob, stats.entropy.into(), stats.sum_pi_squared.into(), has_token]
        });
        let shares: Vec<Share> = shares.collect();
        let all = model.process_groups().all_gather_scalars(Axis::Tensor, shares.as_flattened());
        let of_row = |row: usize| all.as_chunks().0[row..].iter().step_by(tokens.len()).copied();
        let whole = shares.iter().enumerate().map(|(row, own)| Row::new(own, of_row(row)));
        Self { temperature, columns, own, whole: Some(whole.collect()) }
    }

    pub fn append_to(&self, scores: &mut Scores) {
        let mut push = |log_prob, entropy, sum_pi_squared| {
            scores.values.push(log_prob);
            scores.entropy.push(entropy);
            scores.sum_pi_squared.push(sum_pi_squared);
        };
        match &self.whole {
            None => {
                self.own.iter().for_each(|own| push(own.log_prob, own.entropy, own.sum_pi_squared))
            }
            Some(rows) => rows.iter().for_each(|row| {
                push(row.log_prob as f32, row.entropy as f32, row.sum_pi_squared as f32)
            }),
        }
    }

    /// Replaces this worker's `logits` by the gradient of the loss with respect to them.
    pub fn backward(&self, logits: &mut Tensor, gradients: &[TokenGradient]) {
        let Self { temperature, columns, own, whole } = self;
        let Some(rows) = whole else {
            return logits_to_gradient(logits, columns, *temperature, own, gradients);
        };
        let (of_own, corrections): (Vec<_>, Vec<_>) = (rows.iter().zip(own).zip(gradients))
            .map(|((row, own), gradient)| row.through_own(own, gradient))
            .unzip();
        logits_to_gradient(logits, columns, *temperature, own, &of_own);
        let corrections = ferl_tensor::vector(&corrections, logits.device()).unsqueeze(1)
            / f64::from(*temperature);
        let corrections = corrections.to_kind(Kind::Float);
        let _ = logits.scatter_add_(1, &index(columns, logits), &corrections);
    }
}

impl Row {
    fn new(own: &Share, shares: impl Iterator<Item = Share> + Clone) -> Self {
        let log_totals = shares.clone().map(|[log_total, ..]| log_total);
        let top = log_totals.clone().fold(f64::MIN, f64::max);
        let log_total = top + log_totals.map(|part| (part - top).exp()).sum::<f64>().ln();
        let [own_log_total, .., has_token] = *own;
        let mut row = Self {
            has_token: has_token == 1.0,
            log_weight: own_log_total - log_total,
            log_prob: 0.0,
            entropy: 0.0,
            sum_pi_squared: 0.0,
        };
        for [part, log_prob, entropy, sum_pi_squared, has_token] in shares {
            let log_weight = part - log_total;
            row.log_prob += has_token * (log_prob + log_weight);
            row.entropy += log_weight.exp() * (entropy - log_weight);
            row.sum_pi_squared += (2.0 * log_weight).exp() * sum_pi_squared;
        }
        row
    }

    /// A gradient of q's statistics that gives the logits the same gradient as `gradient` of p's,
    /// once the second number is added in the token's column.
    fn through_own(&self, own: &TokenStats, gradient: &TokenGradient) -> (TokenGradient, f64) {
        let (d_log_prob, d_entropy) = (f64::from(gradient.log_prob), f64::from(gradient.entropy));
        let weight = self.log_weight.exp();
        let shift = self.log_weight + self.entropy - f64::from(own.entropy);
        let of_own = TokenGradient {
            log_prob: (weight * (d_log_prob + d_entropy * shift)) as f32,
            entropy: (weight * d_entropy) as f32,
        };
        (of_own, f64::from(self.has_token) * d_log_prob - f64::from(of_own.log_prob))
    }
}

/// `columns` as an i64 index [T, 1], on the device of `beside`.
fn index(columns: &[u32], beside: &Tensor) -> Tensor {
    let columns: Vec<i64> = columns.iter().map(|&column| column.into()).collect();
    ferl_tensor::vector(&columns, beside.device()).unsqueeze(1)
}
