//! A `global_step_N` folder and its manifest. `docs/runs.md` describes the format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Result};
use ferl_data::Tokenizer;
use ferl_protocol::{Digest, Digests, Role};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::RunPlan;
use super::files::{numbered, partial, sync_folder, write_atomically};
use super::history::{Stored, restore};
use super::inputs::Checksums;
use super::origins::Fingerprints;
use crate::cursor::SavedEpochs;
use crate::Metrics;
use crate::plan::Epochs;

const FORMAT: u64 = 1;
pub(super) const MANIFEST: &str = "checkpoint.json";
pub(super) const LATEST: &str = "latest_checkpointed_iteration.txt";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    #[serde(skip)]
    pub path: PathBuf,
    format: u64,
    ferl_version: String,
    pub command: String,
    pub step: u64,
    state: Value,
    pub settings: Value,
    /// So that a kill between saving and logging loses no line.
    metrics: Stored,
    /// Whether the step's validation was due and did not end.
    #[serde(default)]
    pub(super) owes_validation: bool,
    #[serde(default)]
    pub(super) origins: Fingerprints,
    #[serde(default)]
    pub(super) inputs: Checksums,
    #[serde(default)]
    pub(super) epochs: Option<SavedEpochs>,
    /// The time that the run's chat templates print.
    #[serde(default)]
    template_date: Option<String>,
    files: Digests,
}

/// What the driver puts in a checkpoint.
pub(super) struct Snapshot<'a> {
    pub step: u64,
    pub state: Value,
    pub metrics: &'a Metrics,
    pub owes_validation: bool,
    pub is_rolling: bool,
}

/// Why a checkpoint cannot be used.
pub(super) enum Unusable {
    /// An older one may still do.
    Damaged(String),
    TooNew(Error),
}

pub(super) fn step_folder(run: &Path, step: u64) -> PathBuf {
    run.join(format!("global_step_{step}"))
}

/// The steps that have a folder in `run`, newest first.
pub(super) fn steps_in(run: &Path) -> Vec<u64> {
    let mut steps = Vec::from_iter(numbered(run, "global_step_", ""));
    steps.retain(|&step| step_folder(run, step).is_dir());
    steps.sort_unstable_by(|a, b| b.cmp(a));
    steps.dedup();
    steps
}

/// A save stages the new number first, so it counts from the moment that its checkpoint appears.
pub(super) fn latest_step(run: &Path) -> Option<u64> {
    let named_in = |file: &Path| fs::read_to_string(file).ok()?.trim().parse().ok();
    let staged = named_in(&partial(&run.join(LATEST)));
    named_in(&run.join(LATEST)).max(staged.filter(|&step| step_folder(run, step).is_dir()))
}

/// The checkpoint that a run's folder names as its latest.
pub(crate) fn latest_in(run: &Path) -> Option<PathBuf> {
    latest_step(run).map(|step| step_folder(run, step))
}

impl Checkpoint {
    /// The checkpoint at `path`, if it is one. No weights are read.
    pub fn peek(path: &Path) -> Option<Self> {
        Self::open(path, false).ok()
    }

    pub fn had_input(&self, name: &str) -> bool {
        self.inputs.contains_key(name)
    }

    /// Makes the files in `folder` durable, and lists them in its manifest. Those that a worker
    /// has `written` are durable already, and are not read again.
    pub(super) fn seal(
        folder: &Path,
        written: &Digests,
        plan: &RunPlan,
        origins: Fingerprints,
        Snapshot { step, state, metrics, owes_validation, .. }: Snapshot,
    ) -> Result<()> {
        let mut files = BTreeMap::new();
        add_files(folder, Path::new(""), written, &mut files).at(folder, "write the checkpoint")?;
        if let Some(unseen) = written.keys().find(|file| !file.exists()) {
            return Err(Error::new(
                unseen.display(),
                "a worker wrote this file, and the driver cannot see it",
                "choose a trainer.default_local_dir that all nodes share",
            ));
        }
        let manifest = Self {
            path: PathBuf::new(),
            format: FORMAT,
            ferl_version: env!("CARGO_PKG_VERSION").into(),
            command: plan.command.into(),
            step,
            state,
            settings: plan.info.settings.clone(),
            metrics: metrics.iter().map(|(name, &value)| (name.clone(), Some(value))).collect(),
            owes_validation,
            origins,
            inputs: plan.inputs.checksums.clone(),
            epochs: plan.epochs.map(|epochs| epochs.saved(step)),
            template_date: Some(plan.tokenizer.date()),
            files,
        };
        write_atomically(&folder.join(MANIFEST), |file| {
            Ok(serde_json::to_writer_pretty(file, &manifest)?)
        })
    }

    /// Reads the manifest and checks each file's size, and with `read_files` its checksum too.
    pub(super) fn open(path: &Path, read_files: bool) -> Result<Self, Unusable> {
        let damaged = |file: &Path, cause: &dyn std::fmt::Display| {
            Unusable::Damaged(format!("{}: {cause}", file.display()))
        };
        let bad_manifest = |cause: &dyn std::fmt::Display| damaged(Path::new(MANIFEST), cause);
        let text = fs::read(path.join(MANIFEST)).map_err(|error| bad_manifest(&error))?;
        let manifest: Value =
            serde_json::from_slice(&text).map_err(|error| bad_manifest(&error))?;
        if let Some(format) = manifest["format"].as_u64().filter(|&format| format > FORMAT) {
            let cause =
                format!("the checkpoint has format {format}, and this ferl reads up to {FORMAT}");
            return Err(Unusable::TooNew(Error::new(path.display(), cause, "upgrade ferl")));
        }
        let checkpoint: Self =
            serde_json::from_value(manifest).map_err(|error| bad_manifest(&error))?;
        for (name, expected) in &checkpoint.files {
            let file = path.join(name);
            let bytes = fs::metadata(&file).map_err(|error| damaged(name, &error))?.len();
            if bytes != expected.bytes {
                return Err(damaged(name, &format!("it has {bytes} bytes of {}", expected.bytes)));
            }
            if read_files
                && File::open(&file)
                    .and_then(|file| digest(&file))
                    .map_err(|error| damaged(name, &error))?
                    != *expected
            {
                return Err(damaged(name, &"its checksum is wrong"));
            }
        }
        Ok(Self { path: path.to_owned(), ..checkpoint })
    }

    pub fn state<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_value(self.state.clone()).map_err(|error| {
            Error::new(
                self.path.join(MANIFEST).display(),
                error.to_string(),
                "resume from an earlier checkpoint",
            )
        })
    }

    /// `epochs`, counting the rows that were trained on up to this checkpoint.
    pub fn resume_epochs(&self, mut epochs: Epochs) -> Epochs {
        let batch = self.settings["data"]["train_batch_size"].as_u64().unwrap_or(0);
        epochs.resume(self.step, self.epochs, batch as usize);
        epochs
    }

    /// Keeps the prompts of a resumed run as they were, on any later day.
    pub fn restore_date(&self, tokenizer: &mut Tokenizer) -> Result<()> {
        self.template_date.as_ref().map_or(Ok(()), |date| tokenizer.set_date(date))
    }

    pub fn metrics(&self) -> Metrics {
        restore(self.metrics.clone())
    }

    /// The role's folder, if the checkpoint has one.
    pub fn role(&self, role: Role) -> Option<PathBuf> {
        self.files
            .keys()
            .any(|file| file.starts_with(role.name()))
            .then(|| self.path.join(role.name()))
    }
}

fn add_files(root: &Path, folder: &Path, written: &Digests, files: &mut Digests) -> io::Result<()> {
    for entry in fs::read_dir(root.join(folder))? {
        let name = folder.join(entry?.file_name());
        if root.join(&name).is_dir() {
            add_files(root, &name, written, files)?;
        } else if let Some(&digest) = written.get(&root.join(&name)) {
            files.insert(name, digest);
        } else {
            let file = File::open(root.join(&name))?;
            files.insert(name, digest(&file)?);
            file.sync_all()?;
        }
    }
    sync_folder(&root.join(folder));
    Ok(())
}

fn digest(file: &File) -> io::Result<Digest> {
    let (mut reader, mut hasher, mut bytes) =
        (BufReader::with_capacity(1 << 20, file), crc32fast::Hasher::new(), 0);
    loop {
        let chunk = reader.fill_buf()?;
        let len = chunk.len();
        if len == 0 {
            return Ok(Digest { bytes, crc32: hasher.finalize() });
        }
        hasher.update(chunk);
        bytes += len as u64;
        reader.consume(len);
    }
}
