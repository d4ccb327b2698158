use proptest::test_runner::{Config, RngSeed};
use tch::{Kind, Tensor};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

pub fn with_threads<R>(threads: i32, body: impl FnOnce() -> R) -> R {
    let usual = tch::get_num_threads();
    tch::set_num_threads(threads);
    let result = body();
    tch::set_num_threads(usual);
    result
}

/// Values in (-2, 2) that depend only on the shape and `seed`; torch's generator is shared.
pub fn noise(seed: u32, shape: &[usize]) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product::<usize>())
        .map(|i| {
            ((i as f64 * 12.9898 + f64::from(seed) * 78.233).sin() * 43758.5453).fract() as f32
                * 2.0
        })
        .collect();
    let shape: Vec<i64> = shape.iter().map(|&n| n as i64).collect();
    Tensor::from_slice(&values).view(&*shape)
}

/// Agreement to `tolerance`, as a share of the largest expected value.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(actual.size(), expected.size());
    if expected.numel() > 0 {
        let largest = |t: Tensor| t.abs().max().double_value(&[]);
        let error = largest(actual.to_kind(Kind::Double) - expected);
        let scale = largest(expected.shallow_clone()).max(1e-3);
        assert!(error <= tolerance * scale, "off by {error:e} at a scale of {scale:e}");
    }
}

pub fn bf16(tensor: &Tensor) -> Tensor {
    tensor.to_kind(Kind::BFloat16)
}

/// [`noise`] that bf16 holds exactly, so that one f32 result is the oracle for both dtypes.
pub fn coarse_noise(seed: u32, shape: &[usize]) -> Tensor {
    bf16(&noise(seed, shape)).to_kind(Kind::Float)
}

/// Each bf16 value is as near to the f32 one as a single rounding leaves it.
#[track_caller]
pub fn assert_rounded(actual: &Tensor, expected: &Tensor) {
    assert_eq!((actual.kind(), actual.size()), (Kind::BFloat16, expected.size()));
    if expected.numel() > 0 {
        let slack = 1e-5 * expected.abs().max().double_value(&[]);
        assert!(actual.to_kind(Kind::Float).allclose(expected, 1.0 / 256.0, slack, false));
    }
}
