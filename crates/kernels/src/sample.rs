mod padding;

use tch::{Device, Kind, Tensor};

pub use self::padding::mask_padding;
use crate::backend::Backend;
use crate::cuda;
use crate::flops::kernel_span;
use crate::log_probs::column;

/// How to choose one token. Tokens that tie at a top-k or top-p boundary are all kept.
#[derive(Debug, Clone, Copy)]
pub struct Draw {
    /// 0 takes the first most likely token.
    pub temperature: f32,
    pub top_k: Option<usize>,
    /// Top-p is applied to the tokens that top-k leaves.
    pub top_p: f32,
    /// The random number, in `[0, 1)`.
    pub uniform: f64,
}

impl Draw {
    /// A row of the f64 `draws` [T, 4] that [`sample`] takes. All zeros is a greedy draw.
    pub fn row(&self) -> [f64; 4] {
        let top_k = self.top_k.map_or(0, |k| k.max(1));
        [self.temperature.into(), top_k as f64, self.top_p.into(), self.uniform]
    }

    pub(crate) fn tensor(draws: &[Self], device: Device) -> Tensor {
        ferl_tensor::vector(&Vec::from_iter(draws.iter().flat_map(Self::row)), device).view([-1, 4])
    }

    fn read(draws: &Tensor) -> Vec<Self> {
        let values = Vec::<f64>::try_from(draws.view(-1)).expect("f64 values");
        let draw = |&[temperature, top_k, top_p, uniform]: &[f64; 4]| Self {
            temperature: temperature as f32,
            top_k: (top_k > 0.0).then_some(top_k as usize),
            top_p: top_p as f32,
            uniform,
        };
        values.as_chunks().0.iter().map(draw).collect()
    }

    /// The temperature of the distribution whose log-probs are reported.
    pub fn reported_temperature(&self) -> f32 {
        if self.is_greedy() { 1.0 } else { self.temperature }
    }

    fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    fn scale(&self) -> f32 {
        1.0 / self.reported_temperature()
    }
}

/// A sampled token. Its log-prob and entropy are those of the whole vocabulary at the draw's
/// temperature (at 1 for a greedy draw), before top-k and top-p. They are NaN if a logit is.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sampled {
    pub token: u32,
    pub log_prob: f32,
    pub entropy: f32,
}

impl Sampled {
    /// Reads a row of the f32 [T, 3] that [`sample`] returns.
    pub fn of_row([token, log_prob, entropy]: [f32; 3]) -> Self {
        Self { token: token as u32, log_prob, entropy }
    }

    fn row(&self) -> [f32; 3] {
        [self.token as f32, self.log_prob, self.entropy]
    }

    pub(crate) fn read(sampled: &Tensor) -> Vec<Self> {
        let values = Vec::<f32>::try_from(sampled.view(-1)).expect("f32 values");
        values.as_chunks().0.iter().copied().map(Self::of_row).collect()
    }
}

/// Token ids are returned as f32, which holds every integer up to this.
const LARGEST_VOCABULARY: i64 = 1 << 24;

/// One token for each row of the f32 `logits` [T, V], as [rows](Sampled::of_row) [T, 3] on the same
/// device. `draws` [T, 4] has [a row](Draw::row) for each. A GPU's kernel never waits for the host.
///
/// The i64 `padding_ids` [P] are never drawn, and are left [masked](mask_padding) in `logits`. A
/// token is in the vocabulary even if the logits are not finite.
pub fn sample(logits: &mut Tensor, draws: &Tensor, padding_ids: Option<&Tensor>) -> Tensor {
    let _span = kernel_span("sample");
    assert!(logits.size()[1] <= LARGEST_VOCABULARY);
    if draws.numel() == 0 {
        return ferl_tensor::empty([0, 3], (Kind::Float, logits.device()));
    }
    cuda::logits::sample(logits, draws, padding_ids).unwrap_or_else(|| {
        let draws = Draw::read(draws);
        let draw = |logits: &Tensor| match Backend::of(logits) {
            Backend::Cpu(isa) => tuned::sample(isa, logits, &draws),
            Backend::Plain => plain::sample(logits, &draws),
        };
        let sampled = match padding_ids {
            Some(ids) => padding::draw_without(ids, logits, &draws, draw),
            None => draw(logits),
        };
        let values = Vec::from_iter(sampled.iter().flat_map(Sampled::row));
        ferl_tensor::vector(&values, logits.device()).view([-1, 3])
    })
}

mod plain {
    use tch::{Kind, Tensor};

    use super::{Draw, Sampled, column};

    pub fn sample(logits: &Tensor, draws: &[Draw]) -> Vec<Sampled> {
        let vocabulary = logits.size()[1];
        let log_probs = (logits * column(logits, draws, Draw::scale)).log_softmax(1, None);
        let mut probs = log_probs.exp();
        let entropy = -(&probs * &log_probs).sum_dim_intlist(1, true, None);
        if draws.iter().any(|draw| draw.top_k.is_some() || draw.top_p < 1.0) {
            let (sorted, _) = probs.sort(1, true);
            let kth = column(logits, draws, |d| {
                d.top_k.map_or(vocabulary, |k| vocabulary.min(k as i64)) - 1
            });
            let top_k_floor = sorted.gather(1, &kth, false);
            let mass = (&sorted * sorted.ge_tensor(&top_k_floor)).cumsum(1, Kind::Double);
            let wanted = mass.narrow(1, vocabulary - 1, 1) * column(logits, draws, |d| d.top_p);
            let last = mass.lt_tensor(&wanted).sum_dim_intlist(1, true, Kind::Int64);
            probs *= probs.ge_tensor(&sorted.gather(1, &last, false));
        }
        let mass = probs.cumsum(1, Kind::Double);
        let point = mass.narrow(1, vocabulary - 1, 1) * column(logits, draws, |draw| draw.uniform);
        let drawn =
            mass.le_tensor(&point).sum_dim_intlist(1, true, Kind::Int64).clamp_max(vocabulary - 1);
        let tokens =
            logits.argmax(1, true).where_self(&column(logits, draws, Draw::is_greedy), &drawn);
        let columns =
            [log_probs.gather(1, &tokens, false), entropy, tokens].map(|c| c.to_kind(Kind::Double));
        let values = Vec::<f64>::try_from(Tensor::cat(&columns, 1).view(-1)).expect("f64 values");
        let rows = values.as_chunks().0.iter();
        rows.map(|&[log_prob, entropy, token]| Sampled {
            token: token as u32,
            log_prob: log_prob as f32,
            entropy: entropy as f32,
        })
        .collect()
    }
}

mod tuned {
    use tch::Tensor;

    use super::{Draw, Sampled};
    use crate::cpu::{Isa, for_each, lanes, values, with_scratch};
    use crate::log_probs::CHUNK;

    pub fn sample(isa: Isa, logits: &Tensor, draws: &[Draw]) -> Vec<Sampled> {
        let mut sampled = vec![Sampled::default(); draws.len()];
        let rows = values::<f32>(logits).chunks(logits.size()[1] as usize);
        for_each(sampled.iter_mut().zip(rows).zip(draws), |((sampled, row), draw)| {
            *sampled = with_scratch(row.len(), |weights| {
                isa.run(
                    #[inline(always)]
                    || sample_row(row, draw, weights),
                )
            });
        });
        sampled
    }

    #[inline(always)]
    fn sample_row(logits: &[f32], draw: &Draw, weights: &mut [f32]) -> Sampled {
        let (top, scale) = (lanes::max(logits), draw.scale());
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = lanes::exp((logit - top) * scale);
        }
        let total = mass_from(weights, 0.0);
        let weighted = lanes::sum_pairs(weights, logits, |weight, logit| weight * (logit - top));
        let token = if draw.is_greedy() {
            logits.iter().position(|&logit| logit == top).unwrap_or(0)
        } else {
            let mut floor = 0.0;
            if let Some(k) = draw.top_k {
                floor = highest_floor(
                    #[inline(always)]
                    |floor| lanes::sum(weights, |weight| f32::from(weight >= floor)) >= k as f32,
                );
            }
            if draw.top_p < 1.0 {
                let wanted = mass_from(weights, floor) * f64::from(draw.top_p);
                floor = floor.max(highest_floor(
                    #[inline(always)]
                    |floor| mass_from(weights, floor) >= wanted,
                ));
            }
            let kept = if floor == 0.0 { total } else { mass_from(weights, floor) };
            token_at(weights, floor, kept * draw.uniform)
        };
        let log_total = total.ln() as f32;
        Sampled {
            token: token as u32,
            log_prob: (logits[token] - top) * scale - log_total,
            entropy: log_total - weighted / total as f32 * scale,
        }
    }

    #[inline(always)]
    fn chunk_mass(weights: &[f32], floor: f32) -> f64 {
        f64::from(lanes::sum(weights, |weight| if weight < floor { 0.0 } else { weight }))
    }

    /// The sum of those `weights`, which are unnormalised probabilities, that are at least `floor`.
    #[inline(always)]
    fn mass_from(weights: &[f32], floor: f32) -> f64 {
        let mut mass = 0.0;
        for chunk in weights.chunks(CHUNK) {
            mass += chunk_mass(chunk, floor);
        }
        mass
    }

    /// The highest weight in `[0, 1]` that `keeps_enough`. Such floats order as their bits do,
    /// so thirty vectorised passes replace a sort.
    #[inline(always)]
    fn highest_floor(keeps_enough: impl Fn(f32) -> bool) -> f32 {
        let (mut low, mut high) = (0, 1f32.to_bits());
        while low < high {
            let middle = (low + high).div_ceil(2);
            if keeps_enough(f32::from_bits(middle)) { low = middle } else { high = middle - 1 }
        }
        f32::from_bits(low)
    }

    /// The token whose share of the kept mass, laid out in vocabulary order, holds `point`.
    #[inline(always)]
    fn token_at(weights: &[f32], floor: f32, mut point: f64) -> usize {
        let is_kept = |weight: f32| weight >= floor && weight > 0.0;
        let mut start = 0;
        for chunk in weights.chunks(CHUNK) {
            let mass = chunk_mass(chunk, floor);
            if point < mass {
                break;
            }
            point -= mass;
            start += chunk.len();
        }
        let mut kept = (start..weights.len()).filter(|&token| is_kept(weights[token]));
        kept.find(|&token| {
            point -= f64::from(weights[token]);
            point < 0.0
        })
        // Rounding can leave the point just past the end.
        .or_else(|| weights.iter().rposition(|&weight| is_kept(weight)))
        .unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::Isa;
    use crate::testing::{noise, seeded};

    pub fn drawn(logits: &Tensor, draws: &[Draw], padding_ids: Option<&Tensor>) -> Vec<Sampled> {
        Sampled::read(&sample(&mut logits.copy(), &Draw::tensor(draws, Device::Cpu), padding_ids))
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn agrees_with_its_twin(
            vocabulary in 2..2500usize,
            temperature in prop_oneof![1 => Just(0.0f32), 5 => 0.3..2.0f32],
            top_k in proptest::option::of(1..60usize),
            top_p in prop_oneof![Just(1.0f32), 0.05..0.99f32],
            uniforms in proptest::collection::vec(0.0..1.0, 1..6),
        ) {
            let logits = noise(1, &[uniforms.len(), vocabulary]) * 3.0;
            let draws: Vec<_> = uniforms.iter().map(|&uniform| Draw { temperature, top_k, top_p, uniform }).collect();
            let expected = plain::sample(&logits, &draws);
            for isa in Isa::available() {
                for (actual, expected) in tuned::sample(isa, &logits, &draws).iter().zip(&expected) {
                    prop_assert_eq!(actual.token, expected.token);
                    prop_assert!((actual.log_prob - expected.log_prob).abs() < 1e-5);
                    prop_assert!((actual.entropy - expected.entropy).abs() < 1e-4);
                }
            }
        }
    }

    #[test]
    fn kept_tokens_are_drawn_in_proportion() {
        let logits = Tensor::from_slice(&[0.1f32, 0.4, 0.05, 0.3, 0.15]).log().repeat([700, 1]);
        let counts = |top_k, top_p| {
            let draws: Vec<_> = (0..700)
                .map(|i| Draw {
                    temperature: 1.0,
                    top_k,
                    top_p,
                    uniform: (f64::from(i) + 0.5) / 700.0,
                })
                .collect();
            let mut counts = [0; 5];
            drawn(&logits, &draws, None).iter().for_each(|s| counts[s.token as usize] += 1);
            counts
        };
        assert_eq!(counts(None, 1.0), [70, 280, 35, 210, 105]);
        assert_eq!(counts(Some(2), 1.0), [0, 400, 0, 300, 0]);
        assert_eq!(counts(None, 0.6), [0, 400, 0, 300, 0]);
        assert_eq!(counts(Some(2), 0.5), [0, 700, 0, 0, 0]);
    }

    #[test]
    fn a_nan_logit_shows_in_the_log_prob() {
        let draw = Draw { temperature: 1.0, top_k: Some(1), top_p: 0.5, uniform: 0.5 };
        let logits = Tensor::from_slice(&[1.0, f32::NAN, 0.0]).unsqueeze(0);
        assert!(drawn(&logits, &[draw], None)[0].log_prob.is_nan());
    }
}
