//! Runs one command line to its exit status.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use ferl_algo::Plugins;
use ferl_base::{Error, IoContext, Result, count};
use ferl_config::Sources;
use ferl_train::{Download, Ending, Host, Job, Progress, Reporter};

use crate::arguments::{Command, Data, Export, Gsm8k, Run};
use crate::report::report;
use crate::serve::serve;
use crate::{Terminal, catch_panics, completions};

const GSM8K_REPOSITORY: &str = "openai/gsm8k";

/// What the program around the command supplies.
pub struct Context<'a> {
    pub host: &'a dyn Host,
    pub terminal: &'a Terminal,
    /// The registered estimators and losses, bound to a run's settings.
    pub plugins: &'a dyn Fn(&Sources) -> Plugins,
    /// Writes the report of these stages of `ferl gpu-check`, and says whether all passed.
    pub check_gpu: &'a dyn Fn(&Path, &[String]) -> Result<bool>,
    /// The text of plotly.js, for `ferl report`.
    pub chart_library: &'a dyn Fn() -> Result<String>,
}

#[derive(Debug, Clone, Copy)]
enum Status {
    Success = 0,
    Failure = 1,
    Usage = 2,
    Interrupted = 130,
}

/// Runs a command line, which lacks the program's name, and returns its exit status.
pub fn run(arguments: Vec<OsString>, context: &Context) -> u8 {
    let result = catch_panics(|| match Command::read(arguments) {
        Ok(command) => context.dispatch(command),
        Err(usage) => Ok(context.explain(&usage)),
    });
    context.terminal.finish();
    result.unwrap_or_else(|error| {
        context.terminal.error(&error);
        Status::Failure
    }) as u8
}

impl Context<'_> {
    fn dispatch(&self, command: Command) -> Result<Status> {
        let (host, terminal) = (self.host, self.terminal);
        match command {
            Command::Train(run) => {
                self.with_job(run, |job| Ok(ferl_train::train(job, host, terminal)?.ending))
            }
            Command::Sft(run) => {
                self.with_job(run, |job| Ok(ferl_train::sft(job, host, terminal)?.ending))
            }
            Command::Eval(run) => self.with_job(run, |job| self.evaluate(job)),
            Command::Report(options) => {
                report(options, self.chart_library, terminal).map(|()| Status::Success)
            }
            Command::Export(export) => self.export(&export),
            Command::Serve(options) => serve(options, host, terminal).map(|()| Status::Success),
            Command::Data(Data::Gsm8k(gsm8k)) => self.gsm8k(gsm8k),
            Command::GpuCheck { stages, report } => {
                let passed = (self.check_gpu)(&report, &stages)?;
                Ok(if passed { Status::Success } else { Status::Failure })
            }
            Command::Completions { shell } => {
                terminal.print(&completions::script(shell));
                Ok(Status::Success)
            }
        }
    }

    fn explain(&self, usage: &clap::Error) -> Status {
        self.terminal.usage(usage);
        if usage.use_stderr() { Status::Usage } else { Status::Success }
    }

    fn with_job(&self, run: Run, work: impl FnOnce(Job) -> Result<Ending>) -> Result<Status> {
        let dry_run = run.dry_run;
        let sources = match run.sources() {
            Ok(sources) => sources,
            Err(usage) => return Ok(self.explain(&usage)),
        };
        let job = Job { plugins: (self.plugins)(&sources), sources, dry_run, ..Job::default() };
        Ok(match work(job)? {
            Ending::Interrupted => Status::Interrupted,
            Ending::Finished | Ending::AlreadyFinished | Ending::DryRun => Status::Success,
        })
    }

    fn evaluate(&self, job: Job) -> Result<Ending> {
        self.terminal.hide_steps();
        let outcome = ferl_train::evaluate(job, self.host, self.terminal)?;
        if outcome.ending == Ending::Finished {
            let metrics = serde_json::json!(outcome.metrics);
            self.terminal.print(&format!("{metrics:#}"));
        }
        Ok(outcome.ending)
    }

    fn export(&self, export: &Export) -> Result<Status> {
        // Asking also tells the host to let the export finish, so that it leaves no partial files.
        if self.host.is_interrupted() {
            return Ok(Status::Interrupted);
        }
        self.terminal.progress(Progress {
            step: 0,
            total_steps: 0,
            phase: "exporting",
            part: None,
        });
        let Export { source, output, .. } = export;
        let base_model = export.base_model.as_deref();
        ferl_train::export(
            source,
            output,
            export.dtype.into(),
            base_model,
            export.backbone,
            self.host,
        )?;
        self.terminal.note(&format!("Wrote {}", output.display()));
        Ok(Status::Success)
    }

    fn gsm8k(&self, gsm8k: Gsm8k) -> Result<Status> {
        let inputs = match (gsm8k.train, gsm8k.test) {
            (Some(train), Some(test)) => [vec![train], vec![test]],
            _ => {
                let files = Download::Dataset("main/*.parquet");
                let folder = self.host.download(GSM8K_REPOSITORY, files)?.join("main");
                [shards(&folder, "train")?, shards(&folder, "test")?]
            }
        };
        fs::create_dir_all(&gsm8k.output).at(&gsm8k.output, "make the folder")?;
        for (split, inputs) in ["train", "test"].into_iter().zip(inputs) {
            let output = gsm8k.output.join(format!("{split}.parquet"));
            let rows = count(ferl_data::gsm8k::convert(&inputs, split, &output)?, "row");
            (self.terminal).note(&format!("Wrote {rows} to {}", output.display()));
        }
        Ok(Status::Success)
    }
}

/// A split's files on the hub are named as in `train-00000-of-00001.parquet`.
fn shards(folder: &Path, split: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).at(folder, "list the dataset")? {
        let entry = entry.at(folder, "list the dataset")?;
        if entry.file_name().to_string_lossy().starts_with(split) {
            files.push(entry.path());
        }
    }
    if files.is_empty() {
        return Err(Error::new(
            GSM8K_REPOSITORY,
            format!("{} has no {split} split", folder.display()),
            "run the command again with the hub in reach, or give --train and --test",
        ));
    }
    files.sort();
    Ok(files)
}
