//! `trainer.profile`, `perf/mfu` and the peaks of a GPU's memory.

use std::path::absolute;
use std::time::Instant;

use ferl_base::trace::{self, Trace};
use ferl_base::{IoContext, Result};
use ferl_protocol::PeakMemory;

use crate::drive::{Halt, Method};
use crate::metrics::Record;
use crate::run::Run;
use crate::{Metrics, Reporter};

/// The traces of one start of a run, in `profile/K` of its folder.
pub(crate) struct Profile<'a> {
    trace: Option<Trace>,
    reporter: &'a dyn Reporter,
}

impl<'a> Profile<'a> {
    /// `None` unless the run asks for one.
    pub fn start(method: &mut dyn Method, run: &Run<'a>) -> Result<Option<Self>> {
        let Some(run_folder) = run.profiled_folder() else { return Ok(None) };
        let (worker, reporter) = (method.state().0, run.reporter);
        let mut folders = (1..).map(|number| run_folder.join(format!("profile/{number}")));
        let folder = folders.find(|folder| !folder.exists()).expect("an unused number");
        let trace = Trace::start(&folder.join("driver.json"), "driver")?;
        worker.profile(absolute(&folder).at(&folder, "find the folder")?)?;
        reporter
            .note(&format!("The profile goes to {}. Perfetto opens its files.", folder.display()));
        Ok(Some(Self { trace: Some(trace), reporter }))
    }
}

impl Drop for Profile<'_> {
    /// A run is worth more than its profile.
    fn drop(&mut self) {
        if let Some(Err(error)) = self.trace.take().map(Trace::finish) {
            self.reporter.warn(&error.to_string());
        }
    }
}

/// Takes a step, and adds to its figures the share of the peak that its multiplications reached.
pub(crate) fn measured_step(
    method: &mut dyn Method,
    step: u64,
    run: &mut Run,
) -> Result<Metrics, Halt> {
    // Leaves out the work of any validation since the last step.
    method.state().0.work().map_err(Halt::Stopped)?;
    let (start, phase) = (Instant::now(), trace::phase("step"));
    let mut metrics = method.step(step, run)?;
    let seconds = start.elapsed().as_secs_f64();
    drop(phase);
    metrics.set("perf/mfu", method.state().0.work()? / seconds);
    metrics.extend(method.state().0.take_peak_memory()?.into_iter().flat_map(memory_figures));
    Ok(metrics)
}

/// In GiB, for each phase that has occurred since the last step.
fn memory_figures(PeakMemory { planned, allocated, reserved }: PeakMemory) -> Metrics {
    let mut figures = Metrics::new();
    for (name, peaks) in [("planned", planned), ("allocated", allocated), ("reserved", reserved)] {
        for ((phase, bytes), (_, measured)) in peaks.named().into_iter().zip(allocated.named()) {
            let gib = (measured > 0).then_some(bytes as f64 / f64::from(1 << 30));
            figures.set(format!("perf/{name}_{phase}_gb"), gib);
        }
    }
    figures
}
