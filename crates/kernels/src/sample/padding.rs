//! Keeps padding ids from being sampled. Those are rows of the embedding that no token of the
//! tokenizer stands for.
//!
//! They are cut off before top-k and top-p, and in the same way: log-probs and entropies remain
//! those of the whole head, which is what the learner and transformers compute.

use tch::Tensor;

use super::{Draw, Sampled};
use crate::log_probs::column;
use crate::token_stats;

/// A logit with no probability. It is finite, since an entropy multiplies it by that probability.
const NEVER: f64 = -1e20;

/// Takes all probability from the `ids` [P] in `logits` [T, V].
pub fn mask_padding(logits: &mut Tensor, ids: &Tensor) {
    let _ = logits.index_fill_(1, ids, NEVER);
}

/// `draw` on the masked logits, with its log-probs and entropies corrected for the masked `ids`.
pub(super) fn draw_without(
    ids: &Tensor,
    logits: &mut Tensor,
    draws: &[Draw],
    draw: impl FnOnce(&Tensor) -> Vec<Sampled>,
) -> Vec<Sampled> {
    let padding = logits.index_select(1, ids);
    mask_padding(logits, ids);
    let mut sampled = draw(logits);

    let drawn = logits.gather(1, &column(logits, &sampled, |it| i64::from(it.token)), false);
    let temperatures = column(logits, draws, Draw::reported_temperature);
    let log_probs = column(logits, &sampled, |sampled| sampled.log_prob);
    // [T, 1 + P]: the log-weight of all real tokens together, which is 0, then each padding id's.
    let log_weights = ((padding - drawn) / temperatures + log_probs).constant_pad_nd([1, 0]);
    // The whole distribution first chooses one of those columns, and then a real token.
    let first_choices = token_stats(&log_weights, &vec![0; draws.len()], 1.0);
    for (sampled, real) in sampled.iter_mut().zip(first_choices) {
        sampled.log_prob += real.log_prob;
        sampled.entropy = real.entropy + real.log_prob.exp() * sampled.entropy;
    }
    sampled
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind};

    use super::super::tests::drawn;
    use super::*;

    #[test]
    fn padding_is_never_drawn_and_still_counts_in_the_log_probs() {
        let ids = ferl_tensor::vector(&[0i64, 3, 4], Device::Cpu);
        let kinds = [(0.0, None, 1.0), (1.0, None, 1.0), (0.3, Some(2), 1.0), (2.0, Some(9), 0.9)];
        // The second is so far ahead that the real tokens' probabilities round to zero.
        for lead in [2.0, 500.0] {
            let row = ferl_tensor::vector(&[0.5f32, 0.1, 0.2, lead, -1.0], Device::Cpu);
            for (temperature, top_k, top_p) in kinds {
                let draws = [0.0, 0.999].map(|uniform| Draw { temperature, top_k, top_p, uniform });
                let sampled = drawn(&row.repeat([2, 1]), &draws, Some(&ids));
                let expected = if temperature == 0.0 { [2, 2] } else { [1, 2] };
                assert_eq!([sampled[0].token, sampled[1].token], expected);

                let temperature = if temperature == 0.0 { 1.0 } else { f64::from(temperature) };
                let log_probs = (&row / temperature).log_softmax(0, Kind::Double);
                let entropy = -(log_probs.exp() * &log_probs).sum(None).double_value(&[]);
                for sampled in sampled {
                    let log_prob = log_probs.double_value(&[sampled.token.into()]);
                    assert!((f64::from(sampled.log_prob) / log_prob - 1.0).abs() < 1e-5);
                    assert!((f64::from(sampled.entropy) - entropy).abs() < 1e-5);
                }
            }
        }
    }
}
