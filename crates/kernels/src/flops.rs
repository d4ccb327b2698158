//! Counts floating-point operations, the numerator of `perf/mfu`, and opens each kernel's trace
//! span.

use std::sync::atomic::{AtomicU64, Ordering};

use ferl_base::trace::{self, Span};

static OPERATIONS: AtomicU64 = AtomicU64::new(0);

/// The floating-point operations of all the matrix multiplications, those of attention included,
/// that this process has begun. The count wraps around.
pub fn operations() -> u64 {
    OPERATIONS.load(Ordering::Relaxed)
}

/// Counts a kernel's multiply-adds, and traces the kernel until the span is dropped.
pub(crate) fn matmul_span(name: &'static str, multiply_adds: usize) -> Span {
    let operations = 2 * multiply_adds as u64;
    OPERATIONS.fetch_add(operations, Ordering::Relaxed);
    trace::kernel(name, operations as f64)
}

/// Traces a kernel that multiplies no matrices.
pub(crate) fn kernel_span(name: &'static str) -> Span {
    trace::kernel(name, 0.0)
}
