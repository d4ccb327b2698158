//! `ferl gpu-check`, which is in Python because its oracle is transformers, and its hooks.

use std::backtrace::Backtrace;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ferl_base::{Error, Result};
use ferl_kernels::Heads;
use ferl_kernels::cuda::Gpu;
use ferl_worker::timing::{self, Batch};
use pyo3::prelude::*;
use serde_json::Value;
use tch::{Device, Kind};

use crate::errors::{attached, detached};

pub fn run(report: &Path, stages: &[String]) -> Result<bool> {
    let arguments = (report, stages.to_vec());
    attached(|py| py.import("ferl._gpu.check")?.call_method1("check_gpu", arguments)?.extract())
}

/// Does `work` on the GPU of this index, or on an emulated one, as a worker would.
fn on_gpu<T: Send>(
    py: Python<'_>,
    index: Option<usize>,
    work: impl FnOnce(&Rc<Gpu>, Device) -> Result<T> + Send,
) -> PyResult<T> {
    detached(py, || {
        let device = index.map_or(Device::Cpu, Device::Cuda);
        let gpu = Gpu::open(device)?;
        let gpu = gpu.ok_or_else(|| Error::internal("gpu-check", "the device is no GPU"))?;
        let _entered = gpu.enter();
        work(&gpu, device)
    })
}

fn to_heads([query, key_value, width]: [usize; 3]) -> Heads {
    Heads::new(query, key_value, width)
}

/// A JSON object of each kernel's verdict for H, G and d, from a self-check that ignores the cache.
#[pyfunction]
#[pyo3(signature = (gpu, is_bf16, heads, value_width=None, window=None, soft_cap=None))]
pub fn check_kernels(
    py: Python<'_>,
    gpu: Option<usize>,
    is_bf16: bool,
    heads: [usize; 3],
    value_width: Option<usize>,
    window: Option<usize>,
    soft_cap: Option<f64>,
) -> PyResult<String> {
    let value_width = value_width.unwrap_or(heads[2]);
    let heads = Heads { value_width, window, soft_cap, ..to_heads(heads) };
    let kind = if is_bf16 { Kind::BFloat16 } else { Kind::Float };
    let verdicts = on_gpu(py, gpu, |gpu, _| gpu.check(kind, heads))?.into_iter();
    let named = verdicts
        .map(|(kernel, verdict)| (kernel.name(), verdict.map_or_else(Value::from, Value::from)));
    Ok(Value::from_iter(named).to_string())
}

/// See [`timing::decode_pass`].
#[pyfunction]
pub fn time_decode(
    py: Python<'_>,
    gpu: Option<usize>,
    model: PathBuf,
    rows: usize,
    context: usize,
    passes: usize,
) -> PyResult<f64> {
    let batch = Batch { rows, context };
    on_gpu(py, gpu, |gpu, device| timing::decode_pass(gpu, device, &model, batch, passes))
}

/// See [`timing::attention`].
#[pyfunction]
pub fn time_attention(
    py: Python<'_>,
    gpu: Option<usize>,
    heads: [usize; 3],
    layers: usize,
    rows: usize,
    context: usize,
) -> PyResult<(f64, f64)> {
    let batch = Batch { rows, context };
    on_gpu(py, gpu, |gpu, device| timing::attention(gpu, device, to_heads(heads), layers, batch))
}

/// On this signal the process prints the native stack of the thread that takes it, and ends. Linux
/// prefers the main thread, on which a lone worker computes.
#[pyfunction]
pub fn print_stack_on(signal: c_int) {
    extern "C" fn print_and_exit(_: c_int) {
        eprintln!("Native stack:\n{}", Backtrace::force_capture());
        // SAFETY: `_exit` may be called at any time.
        unsafe { libc::_exit(1) }
    }
    // SAFETY: the handler never returns to the code that it interrupts. It allocates, so it may
    // deadlock or crash, in a process that the sender is about to kill anyway.
    unsafe { libc::signal(signal, print_and_exit as *const () as libc::sighandler_t) };
}
