//! How much multiplying has been done, and how fast it could be: the two halves of `perf/mfu`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use ferl_base::trace::{self, Span};
use tch::{Device, Kind};

use crate::cpu::{self, with_element};
use crate::route::Route;

static OPERATIONS: AtomicU64 = AtomicU64::new(0);

/// The floating-point operations of all the matrix multiplications, those of attention included,
/// that this process has begun. The count wraps around.
pub fn operations() -> u64 {
    OPERATIONS.load(Ordering::Relaxed)
}

/// Counts a kernel's multiply-adds, and traces it.
pub(crate) fn multiplying(name: &'static str, multiply_adds: usize) -> Span {
    let operations = 2 * multiply_adds as u64;
    OPERATIONS.fetch_add(operations, Ordering::Relaxed);
    trace::kernel(name, operations as f64)
}

/// Traces a kernel that multiplies no matrices.
pub(crate) fn streaming(name: &'static str) -> Span {
    trace::kernel(name, 0.0)
}

/// Measures the operations a second of matrix multiplication at its best.
///
/// For the tuned kernels, that is their inner loop on operands in the L1 cache, on every thread,
/// which takes about 3 ms. Otherwise it is torch's product of two square matrices.
pub fn peak(options: (Kind, Device)) -> f64 {
    let sample = ferl_tensor::empty([0], options);
    match Route::of_product(&sample) {
        Route::Cpu(isa) => with_element!(sample, T => cpu::peak::<T>(isa)),
        Route::Plain => plain_peak(options),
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
