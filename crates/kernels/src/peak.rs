//! The device's peak FLOP/s: the denominator of `perf/mfu`.

use std::time::Instant;

use tch::{Device, Kind};

use crate::backend::Backend;
use crate::cpu::{self, with_element};

/// Measures the FLOP/s of a GEMM at its best.
///
/// For the tuned CPU kernels, that is the speed of their inner loop on operands in the L1 cache, on
/// every thread, which takes about 3 ms to measure. Otherwise it is the speed of torch's GEMM on
/// two large square matrices.
pub fn peak(options: (Kind, Device)) -> f64 {
    let sample = ferl_tensor::empty([0], options);
    match Backend::of_gemm(&sample) {
        Backend::Cpu(isa) => with_element!(sample, T => cpu::peak::<T>(isa)),
        Backend::Plain => plain_peak(options),
    }
}

fn plain_peak(options: (Kind, Device)) -> f64 {
    let side: i64 = if options.1 == Device::Cpu { 1024 } else { 8192 };
    let square = ferl_tensor::empty([side, side], options).fill_(1.0);
    let rates = (0..4).map(|_| {
        let start = Instant::now();
        // Reading a value waits for the device.
        square.mm(&square).double_value(&[0, 0]);
        2.0 * side.pow(3) as f64 / start.elapsed().as_secs_f64()
    });
    rates.fold(0.0, f64::max)
}
