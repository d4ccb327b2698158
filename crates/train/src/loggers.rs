//! `trainer.logger`. A logger that is missing or failing costs a warning, never the run.

use std::time::{Duration, Instant};

use ferl_base::Result;
use ferl_config::scrub;

use crate::{Ending, Host, Logger, Metrics, Reporter, RunInfo, ValidationSample};

/// A call that takes this long to fail has waited for a service that is down.
const SLOW_FAILURE: Duration = Duration::from_secs(10);
/// After a slow failure, a logger backs off for this many times as long as its call took,
/// so that it cannot halt the run.
const BACKOFF: u32 = 10;

/// A run's loggers, which outlast a restart. Only the console shows a repeated step.
pub(crate) struct Loggers {
    has_console: bool,
    others: Vec<Retried>,
    last_step: Option<u64>,
    /// How the run ended. `None` unless it has ended without an error.
    ending: Option<Ending>,
}

/// A logger that is tried again after it has failed.
struct Retried {
    logger: Box<dyn Logger>,
    /// Whether its last call failed. One warning is enough until it works again.
    is_failing: bool,
    retry_at: Instant,
}

impl Loggers {
    pub fn start(
        names: &[String],
        run: &RunInfo,
        host: &dyn Host,
        reporter: &dyn Reporter,
    ) -> Self {
        let mut others = Vec::new();
        for name in names.iter().filter(|name| *name != "console") {
            match host.logger(name, run) {
                Ok(logger) => {
                    others.push(Retried { logger, is_failing: false, retry_at: Instant::now() })
                }
                Err(error) => reporter.warn(&format!(
                    "{error}\n  The run goes on without this logger; metrics.jsonl has every step."
                )),
            }
        }
        let has_console = names.iter().any(|name| name == "console");
        Self { has_console, others, last_step: None, ending: None }
    }

    pub fn log(&mut self, step: u64, metrics: &Metrics, reporter: &dyn Reporter) {
        if self.has_console {
            reporter.step(step, metrics);
        }
        self.each(step, reporter, |logger| logger.log(step, metrics));
        self.last_step = self.last_step.max(Some(step));
    }

    pub fn log_samples(
        &mut self,
        step: u64,
        samples: &[ValidationSample],
        reporter: &dyn Reporter,
    ) {
        // A template or a tool may have put a secret into the text.
        let samples = Vec::from_iter(samples.iter().map(|sample| ValidationSample {
            input: scrub(&sample.input),
            output: scrub(&sample.output),
            score: sample.score,
        }));
        if self.has_console {
            reporter.samples(step, &samples);
        }
        self.each(step, reporter, |logger| logger.log_samples(step, &samples));
    }

    /// Unless this is called, [`finish`](Self::finish) marks the run as failed.
    pub fn record_ending(&mut self, ending: Ending) {
        self.ending = Some(ending);
    }

    pub fn finish(self, reporter: &dyn Reporter) {
        for Retried { mut logger, is_failing, .. } in self.others {
            if let (Err(error), false) = (logger.finish(self.ending), is_failing) {
                reporter.warn(&error.to_string());
            }
        }
    }

    fn each(
        &mut self,
        step: u64,
        reporter: &dyn Reporter,
        call: impl Fn(&mut dyn Logger) -> Result<()>,
    ) {
        if self.last_step >= Some(step) {
            return;
        }
        for other in self.others.iter_mut().filter(|other| other.retry_at <= Instant::now()) {
            let start = Instant::now();
            let Err(error) = call(other.logger.as_mut()) else {
                other.is_failing = false;
                continue;
            };
            let mut when = "at the next step".to_owned();
            if start.elapsed() >= SLOW_FAILURE {
                let backoff = start.elapsed() * BACKOFF;
                other.retry_at = Instant::now() + backoff;
                when = format!("in {} s", backoff.as_secs());
            }
            if !std::mem::replace(&mut other.is_failing, true) {
                reporter.warn(&format!("{error}\n  This logger is tried again {when}."));
            }
        }
    }
}
