//! Row arithmetic written so that the compiler vectorises it inside [`super::Isa::run`].
//!
//! Reductions keep a fixed number of partial results, so every instruction set rounds alike.

use std::ops::Range;

use super::element::Element;

const LANES: usize = 32;

/// The sum of `term(a[i], b[i])`.
#[inline(always)]
pub fn sum_pairs<A: Element, B: Element>(a: &[A], b: &[B], term: impl Fn(f32, f32) -> f32) -> f32 {
    assert_eq!(a.len(), b.len());
    let mut sums = [0.0; LANES];
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane].widen(), b[lane].widen());
        }
    }
    let mut rest = [0.0; LANES];
    for ((slot, &a), &b) in rest.iter_mut().zip(a_rest).zip(b_rest) {
        *slot = term(a.widen(), b.widen());
    }
    fold(sums, rest, |a, b| a + b)
}

#[inline(always)]
pub fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    sum_pairs(
        values,
        values,
        #[inline(always)]
        |value, _| term(value),
    )
}

#[inline(always)]
pub fn dot<A: Element, B: Element>(a: &[A], b: &[B]) -> f32 {
    sum_pairs(a, b, |a, b| a * b)
}

/// The largest value that is not NaN.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let larger = |best: f32, value: f32| if value > best { value } else { best };
    let mut best = [f32::NEG_INFINITY; LANES];
    let mut rest = best;
    let (chunks, tail) = values.as_chunks::<LANES>();
    for chunk in chunks {
        for lane in 0..LANES {
            best[lane] = larger(best[lane], chunk[lane]);
        }
    }
    rest[..tail.len()].copy_from_slice(tail);
    fold(best, rest, larger)
}

// Not inlined: when it sees the pairing, the compiler narrows the callers' loops to match it.
#[inline(never)]
fn fold(mut lanes: [f32; LANES], rest: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for lane in 0..LANES {
        lanes[lane] = combine(lanes[lane], rest[lane]);
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// `e^x` for `x <= 0`, within about one unit in the last place. NaN stays NaN.
///
/// Below `e^-50` it gives 0: such a weight cannot change a sum that holds a 1, and the subnormal
/// numbers that it would lead to slow some CPUs a hundredfold.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUND);
    let exponent = shifted - ROUND;
    let r = exponent.mul_add(-LN_2_LOW, exponent.mul_add(-LN_2_HIGH, x));
    let mut series = 1.0 / 5040.0_f32;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(r, coefficient);
    }
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -50.0 { 0.0 } else { series * power_of_two }
}

/// `tanh(x)`, within a few units in the last place. NaN stays NaN.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // Near 0 the exponentials would cancel, so Lambert's continued fraction serves there.
    let (square, decay) = (x * x, exp(-2.0 * x.abs()));
    let (above, below) = match square < 0.5 {
        true => (
            x * (square + 105.0).mul_add(square, 945.0),
            square.mul_add(15.0, 420.0).mul_add(square, 945.0),
        ),
        false => ((1.0 - decay).copysign(x), 1.0 + decay),
    };
    above / below
}

/// Rows of attention scores are padded to a multiple of this, so that no loop has a scalar tail.
pub const PADDED: usize = 16;

/// Replaces the `seen` scores by their `softmax(scale * scores)`, and the rest by 0. A `sink` is
/// one more logit in the softmax, whose weight is returned.
#[inline(always)]
pub fn softmax(scores: &mut [f32], seen: Range<usize>, scale: f32, sink: Option<f32>) -> f32 {
    let (scores, later) = scores.split_at_mut(seen.end.next_multiple_of(PADDED));
    later.fill(0.0);
    scores[seen.end..].fill(f32::NEG_INFINITY);
    let (earlier, scores) = scores.split_at_mut(seen.start / PADDED * PADDED);
    if seen.start > 0 {
        earlier.fill(0.0);
        scores[..seen.start % PADDED].fill(f32::NEG_INFINITY);
    }
    let scores = scores.as_chunks_mut::<PADDED>().0;
    let larger = |best: f32, value: f32| if value > best { value } else { best };
    let mut tops = [f32::NEG_INFINITY; PADDED];
    for scores in scores.iter() {
        tops = std::array::from_fn(|lane| larger(tops[lane], scores[lane]));
    }
    let top = fold_padded(&tops, larger);
    for score in scores.as_flattened_mut() {
        *score = exp((*score - top) * scale);
    }
    let mut sums = [0.0; PADDED];
    for weights in scores.iter() {
        sums = std::array::from_fn(|lane| sums[lane] + weights[lane]);
    }
    let total = fold_padded(&sums, |a, b| a + b);
    // This may be infinite, and then the sink has all the weight.
    let of_sink = sink.map(|sink| (sink - top * scale).exp());
    let share = 1.0 / (total + of_sink.unwrap_or(0.0));
    for weight in scores.as_flattened_mut() {
        *weight *= share;
    }
    of_sink.map_or(0.0, |of_sink| 1.0 / (1.0 + total / of_sink))
}

#[inline(never)]
fn fold_padded(lanes: &[f32; PADDED], combine: impl Fn(f32, f32) -> f32) -> f32 {
    let quarter =
        |i: usize| combine(combine(lanes[i], lanes[i + 8]), combine(lanes[i + 4], lanes[i + 12]));
    let [a, b, c, d] = [0, 1, 2, 3].map(quarter);
    combine(combine(a, c), combine(b, d))
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_accurate_down_to_its_cut_off() {
        for x in (0..50_000).map(|i| i as f32 * -0.001) {
            let exact = f64::from(x).exp();
            assert!((f64::from(super::exp(x)) / exact - 1.0).abs() < 1.5e-7, "at {x}");
        }
        assert_eq!(super::exp(0.0), 1.0);
        assert_eq!(super::exp(f32::NEG_INFINITY), 0.0);
        assert!(super::exp(f32::NAN).is_nan());
    }

    #[test]
    fn tanh_is_accurate_near_zero_and_far_from_it() {
        for x in (0..3000).flat_map(|i| [1.0, -1.0].map(|sign| sign * 1e-8 * 1.01_f32.powi(i))) {
            let exact = f64::from(x).tanh();
            assert!((f64::from(super::tanh(x)) / exact - 1.0).abs() < 3e-7, "at {x}");
        }
        assert_eq!(super::tanh(f32::NEG_INFINITY), -1.0);
        assert!(super::tanh(f32::NAN).is_nan());
    }
}
