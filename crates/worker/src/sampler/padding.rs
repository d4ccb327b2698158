//! Keeps padding ids from being drawn: the embeddings that no token of the tokenizer stands for.
//!
//! They are cut off before top-k and top-p, and in the same way: log-probs and entropies remain
//! those of the whole head, which is what the learner and transformers compute.

use ferl_kernels::{Draw, Sampled, token_stats};
use ferl_model::Peers;
use tch::{Device, Tensor};

use super::draw::draw;

/// A logit with no probability. It is finite, since an entropy multiplies it by that probability.
const NEVER: f64 = -1e20;

/// The ids [P] on the worker's device, if there are any.
#[derive(Default)]
pub struct Padding(Option<Tensor>);

impl Padding {
    pub fn new(ids: &[u32], device: Device) -> Self {
        let ids = Vec::from_iter(ids.iter().map(|&id| i64::from(id)));
        Self((!ids.is_empty()).then(|| ferl_tensor::vector(&ids, device)))
    }

    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(0, Tensor::numel)
    }

    /// One token for each row of `logits` [T, V], in which the padding ids are left masked.
    pub fn draw(&self, peers: &Peers, logits: &mut Tensor, draws: &[Draw]) -> Vec<Sampled> {
        let Some(ids) = &self.0 else { return draw(peers, logits, draws) };
        let padding = logits.index_select(1, ids);
        let _ = logits.index_fill_(1, ids, NEVER);
        let mut sampled = draw(peers, logits, draws);

        let device = logits.device();
        let tokens = Vec::from_iter(sampled.iter().map(|sampled| i64::from(sampled.token)));
        let drawn = logits.gather(1, &ferl_tensor::vector(&tokens, device).unsqueeze(1), false);
        let numbers = draws.iter().zip(&sampled).flat_map(|(draw, sampled)| {
            [if draw.temperature == 0.0 { 1.0 } else { draw.temperature }, sampled.log_prob]
        });
        let numbers = ferl_tensor::vector(&Vec::from_iter(numbers), device).view([-1, 2]);
        // [T, 1 + P]: the log-weight of all real tokens together, which is 0, then each padding id's.
        let log_weights = ((padding - drawn) / numbers.narrow(1, 0, 1) + numbers.narrow(1, 1, 1))
            .constant_pad_nd([1, 0]);
        // The whole distribution first chooses one of those columns, and then a real token.
        let first_choices = token_stats(&log_weights, &vec![0; draws.len()], 1.0);
        for (sampled, real) in sampled.iter_mut().zip(first_choices) {
            sampled.log_prob += real.log_prob;
            sampled.entropy = real.entropy + real.log_prob.exp() * sampled.entropy;
        }
        sampled
    }
}

#[cfg(test)]
mod tests {
    use ferl_model::Place;
    use tch::Kind;

    use super::*;

    #[test]
    fn padding_is_never_drawn_and_still_counts_in_the_log_probs() {
        let (padding, peers) =
            (Padding::new(&[0, 3, 4], Device::Cpu), Peers::unconnected(Place::ALONE));
        let kinds = [(0.0, None, 1.0), (1.0, None, 1.0), (0.3, Some(2), 1.0), (2.0, Some(9), 0.9)];
        // The second is so far ahead that the real tokens' probabilities round to zero.
        for lead in [2.0, 500.0] {
            let row = ferl_tensor::vector(&[0.5f32, 0.1, 0.2, lead, -1.0], Device::Cpu);
            for (temperature, top_k, top_p) in kinds {
                let draws = [0.0, 0.999].map(|uniform| Draw { temperature, top_k, top_p, uniform });
                let sampled = padding.draw(&peers, &mut row.repeat([2, 1]), &draws);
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
