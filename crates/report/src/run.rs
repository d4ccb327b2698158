//! One run's folder.

use std::fs;
use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Result};
use ferl_runs::{METRICS, SETTINGS};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::gap;
use crate::samples::Samples;
use crate::settings;
use crate::timeline::Timeline;

#[derive(Serialize)]
pub struct RunReport {
    pub name: String,
    settings: Map<String, Value>,
    #[serde(flatten)]
    timeline: Timeline,
    training: Option<Samples>,
    validation: Option<Samples>,
    /// What the page leaves out, because it was missing, damaged or too large.
    pub gaps: Vec<String>,
}

impl RunReport {
    pub fn read(folder: &Path, name: String, sample_bytes: usize) -> Result<Self> {
        let mut gaps = Vec::new();
        let tree = settings::read(folder, &mut gaps);
        let timeline = Timeline::read(folder, &tree, &mut gaps)?;
        let [training, validation] = ["rollout_data_dir", "validation_data_dir"].map(|key| {
            let records = settings::locate(&tree, key, folder)?;
            // A run makes the folder with its first file, and the curves are worth having without.
            Samples::read(&records, sample_bytes / 2, &mut gaps).unwrap_or_else(|error| {
                gaps.push(format!("trainer.{key}: {}", gap(&error)));
                None
            })
        });
        Ok(Self { name, settings: settings::flatten(&tree), timeline, training, validation, gaps })
    }
}

/// The absolute path of the run's folder that a user means.
pub fn find(path: &Path) -> Result<PathBuf> {
    let mut folder = path.canonicalize().at(path, "find the run")?;
    if folder.ends_with(METRICS) {
        folder.pop();
    }
    if is_run(&folder) {
        return Ok(folder);
    }
    let entries = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let near = entries.filter(|inner| is_run(inner)).min();
    let near = near.or_else(|| folder.parent().filter(|outer| is_run(outer)).map(Path::to_owned));
    let example = near.map_or(String::new(), |run| format!(", such as {}", run.display()));
    Err(Error::new(
        path.display(),
        format!("this is not a run's folder: it has neither {METRICS} nor {SETTINGS}"),
        format!("name a run's trainer.default_local_dir{example}"),
    ))
}

fn is_run(folder: &Path) -> bool {
    [METRICS, SETTINGS].iter().any(|name| folder.join(name).is_file())
}

/// The shortest end of each path that no other has.
pub fn names(folders: &[PathBuf]) -> Vec<String> {
    let name = |folder: &PathBuf| {
        let ends = folder.ancestors().skip(1).filter_map(|outer| folder.strip_prefix(outer).ok());
        let mut unique =
            ends.filter(|end| folders.iter().all(|other| other == folder || !other.ends_with(end)));
        unique.next().unwrap_or(folder).display().to_string()
    };
    folders.iter().map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_named_as_briefly_as_tells_them_apart() {
        let folders = ["/x/grpo/seed1", "/x/ppo/seed1", "/x/ppo/seed2", "/ppo/seed1"];
        assert_eq!(
            names(&folders.map(PathBuf::from)),
            ["grpo/seed1", "x/ppo/seed1", "seed2", "/ppo/seed1"]
        );
    }
}
