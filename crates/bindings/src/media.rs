//! A model's processor, on top of `ferl._media`.

use std::sync::LazyLock;
use std::time::Duration;

use ferl_base::{Error, Result};
use ferl_media::{
    Content, Fetched, Grid, Layout, Modality, Processed, Processor, ProcessorFiles, Source,
};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes};
use serde_json::json;

use crate::errors::attached;

/// It is loaded for the first item, so a run on text never imports `ferl._media`. Threads wait for
/// that without the GIL.
pub struct PyProcessor(LazyLock<Result<Loaded>, Box<dyn FnOnce() -> Result<Loaded> + Send>>);

/// A `ferl._media.processor.Processor`.
struct Loaded {
    object: Py<PyAny>,
    image_token: String,
    video_token: Option<String>,
}

/// A `ferl._media.layouts.Layout`.
pub type PyLayout = (String, u32, Vec<(u32, u32, u32, f32)>);

impl PyProcessor {
    pub fn new(files: ProcessorFiles) -> Self {
        Self(LazyLock::new(Box::new(|| attached(|py| Loaded::new(py, files)))))
    }

    fn loaded(&self) -> Result<&Loaded> {
        self.0.as_ref().map_err(Error::clone)
    }
}

impl Loaded {
    fn new(
        py: Python<'_>,
        ProcessorFiles { model, files, options }: ProcessorFiles,
    ) -> PyResult<Self> {
        let class = py.import("ferl._media.processor")?.getattr("Processor")?;
        let object = class.call1((model, files.into_py_dict(py)?, options))?;
        Ok(Self {
            image_token: object.getattr("image_token")?.extract()?,
            video_token: object.getattr("video_token")?.extract()?,
            object: object.unbind(),
        })
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        method: &str,
        source: &Source,
    ) -> PyResult<Bound<'py, PyAny>> {
        let form = match source.content {
            Content::Frames(_) => "frames",
            _ => source.modality().name(),
        };
        let files = Vec::from_iter(source.files().iter().map(|file| PyBytes::new(py, file)));
        self.object.bind(py).call_method1(method, (form, files, json!(source.options).to_string()))
    }
}

pub fn layout((text, placeholder, grids): PyLayout) -> Layout {
    let grid = |(frames, rows, columns, seconds)| Grid { frames, rows, columns, seconds };
    Layout { text, placeholder, grids: grids.into_iter().map(grid).collect() }
}

impl Processor for PyProcessor {
    fn placeholder(&self, modality: Modality) -> Result<Option<&str>> {
        let loaded = self.loaded()?;
        Ok(match modality {
            Modality::Image => Some(&loaded.image_token),
            Modality::Video => loaded.video_token.as_deref(),
        })
    }

    fn measure(&self, source: &Source) -> Result<Layout> {
        let loaded = self.loaded()?;
        attached(|py| loaded.call(py, "measure", source)?.extract().map(layout))
    }

    fn process(&self, source: &Source) -> Result<Processed> {
        let loaded = self.loaded()?;
        attached(|py| {
            let (laid_out, size, tensors, preview): (
                PyLayout,
                [u32; 2],
                Bound<PyBytes>,
                Bound<PyBytes>,
            ) = loaded.call(py, "process", source)?.extract()?;
            let [tensors, preview] = [tensors, preview].map(|file| file.as_bytes().to_vec());
            Ok(Processed { layout: layout(laid_out), size, tensors, preview })
        })
    }

    fn fetch(&self, url: &str, limit: u64, timeout: Duration) -> Result<Fetched> {
        attached(|py| {
            let arguments = (url, limit, timeout.as_secs_f64());
            let answer = py.import("ferl._media.fetching")?.call_method1("fetch", arguments)?;
            match answer.cast::<PyBytes>() {
                Ok(body) => Ok(Fetched::Body(body.as_bytes().to_vec())),
                Err(_) => answer.extract().map(Fetched::Redirect),
            }
        })
    }
}
