//! One HTML page about one or more runs.
//!
//! It only reads a run's files and takes no lock, so the run may be going on. What it keeps of them
//! is bounded, however long the run was. The scripts in `page/` draw that in the browser.

mod curves;
mod lines;
mod page;
mod pictures;
mod run;
mod samples;
mod settings;
mod text;
mod timeline;

use std::path::PathBuf;

use ferl_base::{Error, Problems, Result};
use serde::Serialize;

use run::RunReport;

/// The page's budget in bytes for the sampled groups of all runs together. Their pictures get
/// as much again.
const SAMPLE_BYTES: usize = 8_000_000;

/// All that the page shows. Its JSON is what the page's scripts read.
#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    runs: Vec<RunReport>,
}

impl Report {
    /// Reads runs. Each path is a run's folder, or its `metrics.jsonl`.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let (mut problems, mut folders) = (Problems::default(), Vec::new());
        for folder in paths.iter().filter_map(|path| problems.check(run::find(path))) {
            if !folders.contains(&folder) {
                folders.push(folder);
            }
        }
        let runs = (folders.iter().zip(run::names(&folders)))
            .map(|(folder, name)| RunReport::read(folder, name, SAMPLE_BYTES / folders.len()))
            .filter_map(|run| problems.check(run))
            .collect();
        problems.finish().map(|()| Self { version: env!("CARGO_PKG_VERSION"), runs })
    }

    /// What was missing or could not be read. The page lists it too.
    pub fn gaps(&self) -> impl Iterator<Item = String> {
        self.runs.iter().flat_map(|run| run.gaps.iter().map(|gap| format!("{}: {gap}", run.name)))
    }

    /// The whole page. `plotly` is the text of plotly.js.
    pub fn to_html(&self, plotly: &str) -> String {
        page::assemble(&serde_json::to_string(self).expect("every key is text"), plotly)
    }
}

/// Describes an error that costs the page only a part, for its list of gaps.
fn gap(error: &Error) -> String {
    let causes = error.problems().iter().map(|it| format!("{}: {}", it.subject, it.cause));
    Vec::from_iter(causes).join("; ")
}
