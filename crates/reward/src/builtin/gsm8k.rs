//! GSM8K: the number after `#### `.

use serde::Deserialize;

use super::text::{last_capture, tail};

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Strict,
    /// The last number of all, with its commas.
    Flexible,
}

/// The truth may be a worked solution, as in the `answer` column of GSM8K itself.
pub fn is_right(solution: &str, truth: &str) -> bool {
    let truth = match truth.rsplit_once("####") {
        Some((_, number)) => &number.trim().replace(',', ""),
        None => truth,
    };
    extract(solution, Method::Strict).is_some_and(|answer| answer == truth)
}

pub fn extract(solution: &str, method: Method) -> Option<String> {
    let end = tail(solution, 300);
    match method {
        Method::Strict => Some(last_capture(regex!("#### (-?[0-9.,]+)"), end)?.replace(',', "")),
        Method::Flexible => {
            let numbers = || regex!("-?[0-9.,]+").find_iter(end).map(|found| found.as_str());
            let last = numbers().filter(|number| *number != ".").last();
            last.or_else(|| numbers().next()).map(str::to_owned)
        }
    }
}
