//! What a run needs from the program that it is part of. The bindings implement it in Python.

use std::path::{Path, PathBuf};

use ferl_base::Result;
use ferl_config::CustomClass;
use ferl_data::RowSource;
use ferl_media::{Processor, ProcessorFiles};
use serde_json::Value;

use crate::{Ending, Gpu, Metrics, RunInfo, ValidationSample};

pub trait Host {
    /// The interpreter for plug-in processes.
    fn python(&self) -> &Path;

    /// Fetches files of a repository on the hub, or finds them in its cache. Returns their folder,
    /// which is the same for every kind of download from one repository.
    fn download(&self, repository: &str, files: Download) -> Result<PathBuf>;

    /// Whether the user has asked the run to stop. It is called between forward passes, so it is cheap.
    fn is_interrupted(&self) -> bool;

    fn gpu(&self, index: usize) -> Result<Gpu>;

    /// What is known of Ray without importing it.
    fn ray(&self) -> Result<Ray>;

    /// Starts any of `trainer.logger` but `console`. An error costs the run a warning.
    fn logger(&self, name: &str, run: &RunInfo) -> Result<Box<dyn Logger>>;

    /// A model's processor of images and videos. It loads nothing before its first use.
    fn processor(&self, files: ProcessorFiles) -> Box<dyn Processor>;

    /// The rows of `data.custom_cls`. `settings` is the whole `data` section.
    fn custom_dataset(
        &self,
        class: &CustomClass,
        files: &[PathBuf],
        tokenizer_folder: &Path,
        settings: &Value,
    ) -> Result<Box<dyn RowSource>>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Download<'a> {
    /// A model's configs, tokenizer and chat template.
    Configs,
    /// Its safetensors files.
    Weights,
    /// The files of a dataset that match a glob.
    Dataset(&'a str),
}

#[derive(Debug, Clone)]
pub struct Ray {
    pub is_installed: bool,
    /// The installed version, if it is too old to keep other users out of a private cluster.
    pub version_without_tokens: Option<String>,
    /// The address of the cluster that this program is connected to, or that `RAY_ADDRESS` names.
    pub address: Option<String>,
}

/// After an error, a logger is called again at a later step.
pub trait Logger {
    fn log(&mut self, step: u64, metrics: &Metrics) -> Result<()>;
    fn log_samples(&mut self, step: u64, samples: &[ValidationSample]) -> Result<()>;
    /// `ending` is `None` if the run has failed.
    fn finish(&mut self, ending: Option<Ending>) -> Result<()>;
}
