//! `ferl report`: reads the runs, and writes the page.

use std::fs;
use std::path::Path;

use ferl_base::{Bytes, Error, IoContext, Result};
use ferl_train::Reporter;

use crate::Terminal;
use crate::arguments::Report;

pub fn report(
    Report { runs, output }: Report,
    chart_library: &dyn Fn() -> Result<String>,
    terminal: &Terminal,
) -> Result<()> {
    check_output(&output)?;
    let report = ferl_report::Report::read(&runs)?;
    let html = report.to_html(&chart_library()?);
    fs::write(&output, &html).at(&output, "write the report")?;
    report.gaps().for_each(|gap| terminal.warn(&gap));
    terminal.note(&format!("Wrote {} ({})", output.display(), Bytes(html.len() as u64)));
    Ok(())
}

/// An earlier report is replaced, but a mistake such as `-o run/metrics.jsonl` must cost nothing.
fn check_output(output: &Path) -> Result<()> {
    let has_content = fs::metadata(output).is_ok_and(|file| file.is_file() && file.len() > 0);
    if has_content && output.extension().is_none_or(|ending| ending != "html") {
        let cause = "this file exists, and is not a page that a report may replace";
        return Err(Error::new(output.display(), cause, "give --output a name that ends in .html"));
    }
    Ok(())
}
