//! A GPU's missing parts, on top of `ferl._gpu`.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use ferl_base::Result;
use ferl_kernels::cuda::{Driver, PeakMemory, Properties, Torch};
use pyo3::prelude::*;
use tch::Device;

use crate::errors::attached;

pub fn open(device: Device) -> Result<Option<Box<dyn Torch>>> {
    let index = if let Device::Cuda(index) = device { Some(index) } else { None };
    let gpu: Option<Py<PyAny>> = attached(|py| {
        let gpu = py.import("ferl._gpu")?.call_method1("open_gpu", (index,))?;
        Ok((!gpu.is_none()).then(|| gpu.unbind()))
    })?;
    Ok(gpu.map(|gpu| Box::new(PyGpu(gpu)) as _))
}

struct PyGpu(Py<PyAny>);

impl PyGpu {
    /// Python's `with self.method() as value: work()`. `work` runs without the GIL.
    fn within<T>(&self, method: &str, work: impl FnOnce() -> T) -> Result<(Py<PyAny>, T)> {
        let manager = attached(|py| self.0.call_method0(py, method))?;
        let value = attached(|py| manager.call_method0(py, "__enter__"))?;
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let exit = attached(move |py| {
            manager.call_method1(py, "__exit__", (py.None(), py.None(), py.None())).map(drop)
        });
        let result = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        exit.map(|()| (value, result))
    }
}

impl Torch for PyGpu {
    fn properties(&self) -> Result<Properties> {
        let (identity, multiprocessors, total_memory, cache_folder) =
            attached(|py| self.0.bind(py).call_method0("properties")?.extract())?;
        Ok(Properties { identity, multiprocessors, total_memory, cache_folder })
    }

    fn driver(&self) -> Result<Driver> {
        let find = |name: &str| {
            attached(|py| {
                self.0.bind(py).call_method0("driver")?.call_method1("symbol", (name,))?.extract()
            })
        };
        // SAFETY: `Driver.symbol` looks the name up, and never unloads a library.
        unsafe { Driver::from_symbols(find) }
    }

    fn function(&self, source: &str, name: &str) -> Result<usize> {
        attached(|py| self.0.bind(py).call_method1("function", (source, name))?.extract())
    }

    fn capture(&self, work: &mut dyn FnMut()) -> Result<Box<dyn Fn() -> Result<()>>> {
        let (_, recorded) = self.within("aside", || {
            // The first run loads kernels and makes cuBLAS's workspace, which a capture must not.
            work();
            self.within("recording", work)
        })?;
        let graph = PyGraph(Some(recorded?.0));
        Ok(Box::new(move || graph.replay()))
    }

    fn free_memory(&self) -> Result<u64> {
        attached(|py| self.0.bind(py).call_method0("free_memory")?.extract())
    }

    fn take_peak_memory(&self) -> Result<PeakMemory> {
        let (allocated, reserved) =
            attached(|py| self.0.bind(py).call_method0("take_peak_memory")?.extract())?;
        Ok(PeakMemory { allocated, reserved })
    }

    fn empty_cache(&self) -> Result<()> {
        attached(|py| self.0.call_method0(py, "empty_cache").map(drop))
    }

    fn warn(&self, text: &str) {
        // There is nowhere left to report a failure to print.
        let _ = attached(|py| self.0.call_method1(py, "warn", (text,)).map(drop));
    }
}

/// Without the GIL, PyO3 would put off the release, and the graph's memory with it.
struct PyGraph(Option<Py<PyAny>>);

impl PyGraph {
    fn replay(&self) -> Result<()> {
        attached(|py| {
            self.0.iter().try_for_each(|graph| graph.call_method0(py, "replay").map(drop))
        })
    }
}

impl Drop for PyGraph {
    fn drop(&mut self) {
        Python::attach(|_| self.0 = None);
    }
}
