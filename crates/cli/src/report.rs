//! `ferl report`: reads the runs, and writes the page.

use std::fs;
use std::path::Path;

use ferl_base::{Bytes, Error, IoContext, Result};
use ferl_train::Reporter;

use crate::Context;
use crate::arguments::Report;

pub fn report(Report { runs, output }: Report, context: &Context) -> Result<()> {
    check_output(&output)?;
    let report = ferl_report::Report::read(&runs)?;
    let html = report.to_html(&(context.chart_library)()?);
    fs::write(&output, &html).at(&output, "write the report")?;
    report.gaps().for_each(|gap| context.terminal.warn(&gap));
    context.terminal.note(&format!("Wrote {} ({})", output.display(), Bytes(html.len() as u64)));
    Ok(())
}

/// An earlier report is replaced, but a slip such as `-o run/metrics.jsonl` must cost nothing.
fn check_output(output: &Path) -> Result<()> {
    let has_content = fs::metadata(output).is_ok_and(|file| file.is_file() && file.len() > 0);
    if has_content && output.extension().is_none_or(|ending| ending != "html") {
        let cause = "this file exists, and is not a page that a report may replace";
        return Err(Error::new(output.display(), cause, "give --output a name that ends in .html"));
    }
    Ok(())
}
