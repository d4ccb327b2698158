//! The trainer's traits, on top of `ferl._session.Host` and the objects that it makes.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use ferl_base::Result;
use ferl_cli::Stream;
use ferl_config::CustomClass;
use ferl_data::RowSource;
use ferl_media::{Processor, ProcessorFiles};
use ferl_train::{Download, Ending, Gpu, Host, Logger, Metrics, Ray, RunInfo, ValidationSample};
use pyo3::prelude::*;
use serde_json::Value;

use crate::errors::attached;
use crate::media::PyProcessor;
use crate::rows::PyRows;

pub struct PyHost {
    pub object: Py<PyAny>,
    pub python: PathBuf,
    pub is_interrupted: AtomicBool,
    /// Whether the work has begun to look for an interruption, and so will stop by itself.
    pub is_watching: AtomicBool,
}

impl PyHost {
    pub fn chart_library(&self) -> Result<String> {
        attached(|py| self.object.bind(py).call_method0("chart_library")?.extract())
    }
}

impl Host for PyHost {
    fn python(&self) -> &Path {
        &self.python
    }

    fn download(&self, repository: &str, files: Download) -> Result<PathBuf> {
        let arguments = match files {
            Download::Configs => (repository, "configs", None),
            Download::Weights => (repository, "weights", None),
            Download::Dataset(glob) => (repository, "dataset", Some(glob)),
        };
        attached(|py| (self.object.bind(py).call_method1("download", arguments)?).extract())
    }

    fn is_interrupted(&self) -> bool {
        self.is_watching.store(true, Ordering::Relaxed);
        self.is_interrupted.load(Ordering::Relaxed)
    }

    fn gpu(&self, index: usize) -> Result<Gpu> {
        let (name, memory) =
            attached(|py| (self.object.bind(py).call_method1("gpu", (index,))?).extract())?;
        Ok(Gpu { name, memory })
    }

    fn ray(&self) -> Result<Ray> {
        let (is_installed, address) =
            attached(|py| self.object.bind(py).call_method0("ray")?.extract())?;
        let version_without_tokens = attached(|py| {
            py.import("ferl._ray.private")?.call_method0("version_without_tokens")?.extract()
        })?;
        Ok(Ray { is_installed, version_without_tokens, address })
    }

    fn logger(&self, name: &str, run: &RunInfo) -> Result<Box<dyn Logger>> {
        let arguments = (
            name,
            &run.project,
            &run.experiment,
            run.folder.as_os_str(),
            run.settings.to_string(),
            run.is_resumed,
        );
        let logger = attached(|py| self.object.call_method1(py, "logger", arguments))?;
        Ok(Box::new(PyLogger(logger)))
    }

    fn processor(&self, files: ProcessorFiles) -> Box<dyn Processor> {
        Box::new(PyProcessor::new(files))
    }

    fn custom_dataset(
        &self,
        class: &CustomClass,
        files: &[PathBuf],
        tokenizer_folder: &Path,
        settings: &Value,
    ) -> Result<Box<dyn RowSource>> {
        let arguments = (
            class.path.as_deref().map(Path::as_os_str),
            &class.name,
            Vec::from_iter(files.iter().map(|file| file.as_os_str())),
            tokenizer_folder.as_os_str(),
            settings.to_string(),
        );
        attached(|py| {
            let object = (self.object.bind(py)).call_method1("custom_dataset", arguments)?;
            Ok(Box::new(object.extract::<PyRows>()?) as _)
        })
    }
}

struct PyLogger(Py<PyAny>);

impl Logger for PyLogger {
    fn log(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        attached(|py| self.0.call_method1(py, "log", (step, metrics)).map(drop))
    }

    fn log_samples(&mut self, step: u64, samples: &[ValidationSample]) -> Result<()> {
        let samples: Vec<_> =
            (samples.iter()).map(|sample| (&sample.input, &sample.output, sample.score)).collect();
        attached(|py| (self.0.call_method1(py, "log_samples", (step, samples))).map(drop))
    }

    fn finish(&mut self, ending: Option<Ending>) -> Result<()> {
        let status = match ending {
            Some(Ending::Interrupted) => "interrupted",
            Some(_) => "finished",
            None => "failed",
        };
        attached(|py| self.0.call_method1(py, "finish", (status,)).map(drop))
    }
}

/// A `ferl._session.Stream`.
pub struct PyStream(pub Py<PyAny>);

impl Stream for PyStream {
    fn write(&self, text: &str) {
        // There is nowhere left to report a failure to print.
        let _ = attached(|py| self.0.call_method1(py, "write", (text,)).map(drop));
    }

    fn is_terminal(&self) -> bool {
        attached(|py| self.0.bind(py).call_method0("is_terminal")?.is_truthy()).unwrap_or(false)
    }
}
