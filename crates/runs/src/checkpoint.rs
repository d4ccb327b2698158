//! A `global_step_N` folder and its manifest. `docs/runs.md` describes the format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use ferl_base::{Error, IoContext, Result};
use ferl_protocol::{Digest, Digests, INDEX_EXTENSION};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cursor::SavedEpochs;
use crate::files::{numbered, partial, sync_folder, write_atomically};
use crate::inputs::{Checksums, Inputs, MediaChecksums};
use crate::metrics::{Metrics, Stored, restore};

/// Format 2 has numbered files of tensors, or what only a run that samples ahead leaves: finished
/// groups, or draws beyond its cursor that are trained. Any other checkpoint has format 1, which
/// older releases can resume.
const NEWEST_FORMAT: u64 = 2;
/// The files that are verified at once. Their threads mostly wait for the disk.
const READERS: usize = 16;
/// The folder of the finished groups that wait for a later step.
pub const GROUPS: &str = "groups";
pub(crate) const MANIFEST: &str = "checkpoint.json";
pub(crate) const LATEST: &str = "latest_checkpointed_iteration.txt";

/// A fingerprint of each set of weights that the run began from, by the model's name.
pub type Fingerprints = BTreeMap<String, u32>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(skip)]
    pub path: PathBuf,
    format: u64,
    ferl_version: String,
    pub command: String,
    pub step: u64,
    state: Value,
    pub settings: Value,
    /// The step's metrics, so that a kill between saving and logging loses no line of them.
    metrics: Stored,
    /// Whether the step's validation was due and did not end.
    #[serde(default)]
    pub(crate) owes_validation: bool,
    #[serde(default)]
    pub origins: Fingerprints,
    #[serde(default)]
    pub(crate) inputs: Checksums,
    #[serde(default, skip_serializing_if = "MediaChecksums::is_empty")]
    pub(crate) media: MediaChecksums,
    #[serde(default)]
    pub epochs: Option<SavedEpochs>,
    /// The time that the run's chat templates print.
    #[serde(default)]
    pub template_date: Option<String>,
    files: Digests,
}

/// What the trainer puts in a checkpoint's manifest. The fields are those of [`Checkpoint`].
pub struct Snapshot<'a> {
    pub step: u64,
    pub state: Value,
    pub metrics: &'a Metrics,
    pub owes_validation: bool,
    pub origins: Fingerprints,
    pub epochs: Option<SavedEpochs>,
    pub template_date: String,
}

/// Why a checkpoint cannot be used.
pub(crate) enum Unusable {
    /// An older checkpoint may still be usable.
    Damaged(String),
    TooNew(Error),
}

pub(crate) fn step_folder(run: &Path, step: u64) -> PathBuf {
    run.join(format!("global_step_{step}"))
}

/// The steps that have a folder in `run`, newest first.
pub(crate) fn steps_in(run: &Path) -> Vec<u64> {
    let mut steps = numbered(run, "global_step_", "").unwrap_or_default();
    steps.dedup();
    steps.into_iter().rev().filter(|&step| step_folder(run, step).is_dir()).collect()
}

/// The step in [`LATEST`]. A save stages the new number first, which counts once its folder appears.
pub(crate) fn latest_step(run: &Path) -> Option<u64> {
    let named_in = |file: &Path| fs::read_to_string(file).ok()?.trim().parse().ok();
    let staged = named_in(&partial(&run.join(LATEST)));
    named_in(&run.join(LATEST)).max(staged.filter(|&step| step_folder(run, step).is_dir()))
}

/// The step and path of the checkpoint that a run's folder names as its latest.
pub fn latest_checkpoint(run: &Path) -> Option<(u64, PathBuf)> {
    latest_step(run).map(|step| (step, step_folder(run, step)))
}

pub fn latest_in(run: &Path) -> Option<PathBuf> {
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

    /// Makes the files in `folder` durable, and lists them in its manifest. The files that workers
    /// have `written` are durable already, and are not read again.
    pub(crate) fn seal(
        folder: &Path,
        written: &Digests,
        command: &str,
        settings: &Value,
        inputs: &Inputs,
        snapshot: Snapshot,
    ) -> Result<()> {
        let Snapshot { step, state, metrics, owes_validation, origins, epochs, template_date } =
            snapshot;
        let mut files = BTreeMap::new();
        add_files(folder, Path::new(""), written, &mut files).at(folder, "write the checkpoint")?;
        if let Some(unseen) = written.keys().find(|file| !file.exists()) {
            let cause = "a worker wrote this file, and the driver cannot see it";
            let remedy = "choose a trainer.default_local_dir that all nodes share";
            return Err(Error::new(unseen.display(), cause, remedy));
        }
        let is_ahead = state.get("consumed").is_some() || folder.join(GROUPS).exists();
        let is_cut = files.keys().any(|file| file.to_string_lossy().ends_with(INDEX_EXTENSION));
        let manifest = Self {
            path: PathBuf::new(),
            format: if is_ahead || is_cut { 2 } else { 1 },
            ferl_version: env!("CARGO_PKG_VERSION").into(),
            command: command.into(),
            step,
            state,
            settings: settings.clone(),
            metrics: metrics.iter().map(|(name, &value)| (name.clone(), Some(value))).collect(),
            owes_validation,
            origins,
            inputs: inputs.checksums.clone(),
            media: inputs.media.clone(),
            epochs,
            template_date: Some(template_date),
            files,
        };
        write_atomically(&folder.join(MANIFEST), |file| {
            Ok(serde_json::to_writer_pretty(file, &manifest)?)
        })
    }

    /// Reads the manifest and checks each file's size, and with `read_files` its checksum too.
    pub(crate) fn open(path: &Path, read_files: bool) -> Result<Self, Unusable> {
        let damaged = |file: &Path, cause: &dyn std::fmt::Display| {
            Unusable::Damaged(format!("{}: {cause}", file.display()))
        };
        let file = Path::new(MANIFEST);
        let text = fs::read(path.join(file)).map_err(|error| damaged(file, &error))?;
        let manifest: Value = serde_json::from_slice(&text).map_err(|it| damaged(file, &it))?;
        if let Some(format) = manifest["format"].as_u64().filter(|&format| format > NEWEST_FORMAT) {
            let cause = format!(
                "the checkpoint has format {format}, and this ferl reads up to {NEWEST_FORMAT}"
            );
            return Err(Unusable::TooNew(Error::new(path.display(), cause, "upgrade ferl")));
        }
        let checkpoint = Self::deserialize(manifest).map_err(|error| damaged(file, &error))?;
        for (name, expected) in &checkpoint.files {
            let bytes = fs::metadata(path.join(name)).map_err(|error| damaged(name, &error))?.len();
            if bytes != expected.bytes {
                return Err(damaged(name, &format!("it has {bytes} bytes of {}", expected.bytes)));
            }
        }
        if read_files && let Some((name, cause)) = first_damaged(path, &checkpoint.files) {
            return Err(damaged(name, &cause));
        }
        Ok(Self { path: path.to_owned(), ..checkpoint })
    }

    /// The trainer's own state, such as its position in the data.
    pub fn state<T: DeserializeOwned>(&self) -> Result<T> {
        let (file, remedy) = (self.path.join(MANIFEST), "resume from an earlier checkpoint");
        T::deserialize(&self.state)
            .map_err(|error| Error::new(file.display(), error.to_string(), remedy))
    }

    pub fn metrics(&self) -> Metrics {
        restore(self.metrics.clone())
    }

    /// The folder `name`, such as `actor` or [`GROUPS`], if the checkpoint has one.
    pub fn folder(&self, name: &str) -> Option<PathBuf> {
        self.files.keys().any(|file| file.starts_with(name)).then(|| self.path.join(name))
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

/// The first of the `files` in `folder` that does not have its digest, and why.
fn first_damaged<'a>(folder: &Path, files: &'a Digests) -> Option<(&'a PathBuf, String)> {
    let unread = Mutex::new(files.iter());
    let next = || unread.lock().expect("no reader panics").next();
    let damage = |(name, expected): (&'a PathBuf, &Digest)| match File::open(folder.join(name))
        .and_then(|file| digest(&file))
    {
        Ok(found) if found == *expected => None,
        Ok(_) => Some((name, "its checksum is wrong".to_owned())),
        Err(error) => Some((name, error.to_string())),
    };
    thread::scope(|scope| {
        let reader = |_| scope.spawn(|| std::iter::from_fn(&next).find_map(&damage));
        let readers = Vec::from_iter((0..READERS.min(files.len())).map(reader));
        readers.into_iter().filter_map(|reader| reader.join().expect("no reader panics")).min()
    })
}

fn digest(mut file: &File) -> io::Result<Digest> {
    let (mut buffer, mut hasher, mut bytes) = (vec![0; 1 << 20], crc32fast::Hasher::new(), 0);
    while let len @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..len]);
        bytes += len as u64;
    }
    Ok(Digest { bytes, crc32: hasher.finalize() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seal(folder: &Path) -> Checkpoint {
        let snapshot = Snapshot {
            step: 1,
            state: Value::Null,
            metrics: &Metrics::new(),
            owes_validation: false,
            origins: Fingerprints::new(),
            epochs: None,
            template_date: String::new(),
        };
        let _ = fs::remove_file(folder.join(MANIFEST));
        let (written, inputs) = (Digests::new(), Inputs::default());
        Checkpoint::seal(folder, &written, "train", &Value::Null, &inputs, snapshot).unwrap();
        Checkpoint::open(folder, true).ok().unwrap()
    }

    #[test]
    fn numbered_files_have_format_2_and_each_is_verified() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text| fs::write(folder.path().join(name), text).unwrap();
        let names =
            Vec::from_iter((0..READERS + 3).map(|at| format!("optimizer-{at}.safetensors")));
        names.iter().for_each(|name| write(name, "whole"));
        assert_eq!(seal(folder.path()).format, 1);
        write("optimizer.safetensors.index.json", "{}");
        assert_eq!(seal(folder.path()).format, 2);
        for name in &names {
            write(name, "wrong");
            let Err(Unusable::Damaged(cause)) = Checkpoint::open(folder.path(), true) else {
                panic!("the damage to {name} went unnoticed");
            };
            assert_eq!(cause, format!("{name}: its checksum is wrong"));
            write(name, "whole");
        }
    }
}
