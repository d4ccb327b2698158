//! The Python extension module, `ferl._native`.
//!
//! Rust runs without the GIL, and calls back into the objects of `ferl._session` for whatever needs
//! Python. Settings and rows cross as JSON text, and tensors as bytes, or as handles
//! for the transformers backbone.

mod errors;
mod gpu;
mod gpu_check;
mod host;
mod media;
mod plugins;
mod rows;
mod session;
mod transformers;
mod worker;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::path::PathBuf;

    use ferl_model::{Families, add_tower};
    use ferl_protocol::BackboneKind;
    use ferl_worker::Trial;
    use pyo3::prelude::*;

    use crate::errors::detached;
    #[pymodule_export]
    use crate::gpu_check::{check_kernels, print_stack_on, time_attention, time_decode};
    use crate::media::{PyLayout, layout};
    #[pymodule_export]
    use crate::session::Session;
    #[pymodule_export]
    use crate::transformers::{PyDispatch, PyOperators, PyTwoWayAttention};

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        ferl_kernels::cuda::provide_torch(crate::gpu::open);
        ferl_model::provide_transformers(&crate::transformers::PyTransformers);
        ferl_model::provide_towers(&crate::transformers::PyTowers);
        Ok(())
    }

    #[pyfunction]
    fn call_builtin(py: Python<'_>, name: &str, arguments: &str) -> PyResult<String> {
        detached(py, || Ok(ferl_train::call_host_function(name, arguments)))
    }

    /// Runs this process as a worker until its driver shuts it down.
    #[pyfunction]
    fn serve_worker(
        py: Python<'_>,
        token: String,
        python: PathBuf,
        torch: Py<PyAny>,
    ) -> PyResult<()> {
        detached(py, || crate::worker::serve(token, python, torch))
    }

    /// [`ferl_worker::trial`] of a model through transformers. Returns the responses as JSON.
    #[pyfunction]
    fn trial(
        py: Python<'_>,
        model: PathBuf,
        saved: PathBuf,
        prompts: Vec<Vec<u32>>,
        images: Vec<(PyLayout, Vec<u8>)>,
        unsampled: Vec<u32>,
    ) -> PyResult<String> {
        detached(py, || {
            let families = Families::only(BackboneKind::Transformers);
            let mut model = families.open(&model, &Default::default())?;
            if !images.is_empty() {
                add_tower(&mut model)?;
            }
            let images = images.into_iter().map(|(it, tensors)| (layout(it), tensors)).collect();
            let trial = Trial { prompts, images, unsampled };
            Ok(serde_json::json!(ferl_worker::trial(model, &saved, trial)?).to_string())
        })
    }

    /// Every row of some dataset files, as a JSON array. Images are `data:` URIs.
    #[pyfunction]
    #[pyo3(signature = (files, media_columns = Vec::new()))]
    fn read_rows(
        py: Python<'_>,
        files: Vec<PathBuf>,
        media_columns: Vec<String>,
    ) -> PyResult<String> {
        detached(py, || {
            let source = ferl_data::open_files(
                &files,
                &Vec::from_iter(media_columns.iter().map(String::as_str)),
            )?;
            let rows = source.rows(&Vec::from_iter(0..source.len()))?;
            Ok(serde_json::Value::from(rows).to_string())
        })
    }
}
