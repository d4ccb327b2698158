//! `trainer.profile`.

use std::path::{Path, absolute};

use ferl_base::trace::Trace;
use ferl_base::{IoContext, Result};
use ferl_protocol::Worker;

use crate::Reporter;

/// The traces of one start of a run, in `profile/K` of its folder.
pub(crate) struct Profile<'a> {
    trace: Option<Trace>,
    reporter: &'a dyn Reporter,
}

impl<'a> Profile<'a> {
    pub fn start(
        run_folder: &Path,
        worker: &mut dyn Worker,
        reporter: &'a dyn Reporter,
    ) -> Result<Self> {
        let mut folders = (1..).map(|number| run_folder.join(format!("profile/{number}")));
        let folder = folders.find(|folder| !folder.exists()).expect("an unused number");
        let trace = Trace::start(&folder.join("driver.json"), "driver")?;
        worker.profile(absolute(&folder).at(&folder, "find the folder")?)?;
        reporter
            .note(&format!("The profile goes to {}. Perfetto opens its files.", folder.display()));
        Ok(Self { trace: Some(trace), reporter })
    }
}

impl Drop for Profile<'_> {
    /// A profile that cannot be written costs a warning, and not the run.
    fn drop(&mut self) {
        if let Some(Err(error)) = self.trace.take().map(Trace::finish) {
            self.reporter.warn(&error.to_string());
        }
    }
}
