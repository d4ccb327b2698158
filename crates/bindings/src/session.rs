//! The commands, as methods that Python calls.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferl_base::{Error, Result};
use ferl_cli::{Context, Terminal};
use ferl_config::{Dtype, Sources};
use ferl_train::{Ending, Host, Job, Metrics, Outcome, Reporter};
use pyo3::prelude::*;

use crate::errors::{detached, malformed};
use crate::host::{PyHost, PyStream};
use crate::plugins::{PyReward, Registry};
use crate::rows::GivenRows;

/// One command's connection to the Python program around it.
#[pyclass(frozen, module = "ferl._native")]
pub struct Session {
    host: PyHost,
    terminal: Terminal,
}

/// A `ferl._api.Request`.
#[derive(FromPyObject)]
struct Request {
    recipe: Option<String>,
    config: Option<PathBuf>,
    values: String,
    overrides: Vec<String>,
    dry_run: bool,
    train_rows: Option<GivenRows>,
    val_rows: Option<GivenRows>,
    reward: Option<Py<PyAny>>,
    reward_checksum: Option<u32>,
}

/// The fields of a `ferl.Result`.
type Fields = (u64, Option<PathBuf>, Option<PathBuf>, Metrics, &'static str);

#[pymethods]
impl Session {
    #[new]
    fn new(host: Py<PyAny>, python: PathBuf, out: Py<PyAny>, err: Py<PyAny>) -> Self {
        Self {
            host: PyHost {
                object: host,
                python,
                is_interrupted: AtomicBool::new(false),
                is_watching: AtomicBool::new(false),
            },
            terminal: Terminal::new(Box::new(PyStream(out)), Box::new(PyStream(err))),
        }
    }

    fn cli(&self, py: Python<'_>, arguments: Vec<OsString>, registry: Registry) -> u8 {
        py.detach(|| {
            let context = Context {
                host: &self.host,
                terminal: &self.terminal,
                plugins: &|sources| registry.bind(sources),
                check_gpu: &crate::gpu_check::run,
                chart_library: &|| self.host.chart_library(),
            };
            ferl_cli::run(arguments, &context)
        })
    }

    fn train(&self, py: Python<'_>, request: Request, registry: Registry) -> PyResult<Fields> {
        detached(py, || self.run(ferl_train::train, request, &registry))
    }

    fn evaluate(&self, py: Python<'_>, request: Request, registry: Registry) -> PyResult<Fields> {
        detached(py, || self.run(ferl_train::evaluate, request, &registry))
    }

    fn sft(&self, py: Python<'_>, request: Request, registry: Registry) -> PyResult<Fields> {
        detached(py, || self.run(ferl_train::sft, request, &registry))
    }

    fn export(
        &self,
        py: Python<'_>,
        source: &str,
        output: PathBuf,
        dtype: &str,
        base_model: Option<&str>,
    ) -> PyResult<()> {
        detached(py, || {
            let dtype = Dtype::from_name(dtype).ok_or_else(|| {
                let cause = format!("`{dtype}` is not supported");
                Error::new("dtype", cause, "give `float32` or `bfloat16`")
            })?;
            ferl_train::export(source, &output, dtype, base_model, Default::default(), &self.host)
        })
    }

    fn log_probs(
        &self,
        py: Python<'_>,
        model: &str,
        prompts: Vec<Vec<u32>>,
        responses: Vec<Vec<u32>>,
        temperature: f64,
    ) -> PyResult<Vec<Vec<f32>>> {
        detached(py, || ferl_train::log_probs(model, prompts, responses, temperature, &self.host))
    }

    /// Whether the work will notice [`interrupt`](Self::interrupt). Until then it has nothing to save.
    fn is_watching(&self) -> bool {
        self.host.is_watching.load(Ordering::Relaxed)
    }

    /// Asks the work to stop, and tells the user. Any thread may call it.
    fn interrupt(&self, py: Python<'_>, note: &str) {
        self.host.is_interrupted.store(true, Ordering::Relaxed);
        // The bar's lock may be held by a thread that is waiting for the GIL to print.
        py.detach(|| self.terminal.note(note));
    }

    /// Removes the progress bar.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.terminal.finish());
    }
}

impl Session {
    fn run(
        &self,
        command: fn(Job, &dyn Host, &dyn Reporter) -> Result<Outcome>,
        request: Request,
        registry: &Registry,
    ) -> Result<Fields> {
        let sources = Sources {
            recipe: request.recipe,
            file: request.config,
            values: serde_json::from_str(&request.values).map_err(malformed)?,
            overrides: request.overrides,
        };
        let job = Job {
            plugins: registry.bind(&sources),
            sources,
            dry_run: request.dry_run,
            train_rows: request.train_rows.map(|rows| rows.open("train_data")).transpose()?,
            val_rows: request.val_rows.map(|rows| rows.open("val_data")).transpose()?,
            reward: (request.reward).map(|caller| Arc::new(PyReward(caller)) as _),
            reward_checksum: request.reward_checksum,
        };
        let outcome = command(job, &self.host, &self.terminal)?;
        let ending = match outcome.ending {
            Ending::Finished => "finished",
            Ending::AlreadyFinished => "already_finished",
            Ending::Interrupted => "interrupted",
            Ending::DryRun => "dry_run",
        };
        Ok((outcome.step, outcome.folder, outcome.checkpoint, outcome.metrics, ending))
    }
}
