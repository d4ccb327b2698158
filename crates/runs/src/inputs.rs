//! What decides a run's result besides its settings and models: its rows and its plug-ins' code.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf, absolute};

use ferl_base::{IoContext, Result};
use ferl_config::scrub;

use crate::files::{partial, publish};

/// Where a run keeps the code that its latest start used.
pub(crate) const CODE: &str = "plugin_copies";

pub const REWARD_FUNCTION: &str = "the reward function";
pub const TRAINING_DATA: &str = "the training data";
pub const VALIDATION_DATA: &str = "the validation data";

/// Each input's CRC-32, by the name that a user knows, as in `the training data` or `reward.py`.
pub(crate) type Checksums = BTreeMap<String, u32>;

/// By a dataset's name, two checksums of the images and videos that were read at start-up: of their
/// paths and URLs, and of what those held.
pub(crate) type MediaChecksums = BTreeMap<String, [u32; 2]>;

#[derive(Default)]
pub struct Inputs {
    pub(crate) checksums: Checksums,
    pub(crate) media: MediaChecksums,
    /// Each plug-in's source by its absolute path, with any API key in it scrubbed.
    code: BTreeMap<PathBuf, Vec<u8>>,
    /// The names of the YAML and JSON files of tools, interactions and agents.
    configs: Vec<String>,
}

impl Inputs {
    pub fn add(&mut self, name: &str, checksum: Option<u32>) {
        self.checksums.extend(checksum.map(|checksum| (name.to_owned(), checksum)));
    }

    /// Adds a dataset, by a checksum of its rows and any [`MediaChecksums`].
    pub fn add_data(&mut self, name: &str, rows: u32, media: Option<[u32; 2]>) {
        self.add(name, Some(rows));
        self.media.extend(media.map(|media| (name.to_owned(), media)));
    }

    /// Adds a plug-in's source file, of which the run keeps a copy.
    pub fn add_code(&mut self, file: PathBuf, bytes: &[u8]) {
        self.add(&file.display().to_string(), Some(crc32fast::hash(bytes)));
        let code = scrub(&String::from_utf8_lossy(bytes)).into_bytes();
        self.code.insert(absolute(&file).unwrap_or(file), code);
    }

    /// Adds a plug-in's YAML or JSON file.
    pub fn add_config(&mut self, file: &Path, bytes: &[u8]) {
        self.add(&file.display().to_string(), Some(crc32fast::hash(bytes)));
        self.configs.push(file.display().to_string());
    }

    /// A config file may hold API keys. So it is not copied, and a change to it may be harmless.
    pub(crate) fn may_hold_secrets(&self, name: &str) -> bool {
        self.configs.iter().any(|config| config == name)
    }

    /// The names of the inputs that differ from `saved`. An input that only one side has is not
    /// listed, since some setting or other input then differs too.
    pub(crate) fn changed<'a>(&'a self, saved: &'a Checksums) -> impl Iterator<Item = &'a String> {
        let differs =
            |(name, now): &(&String, &u32)| saved.get(*name).is_some_and(|old| old != *now);
        self.checksums.iter().filter(differs).map(|(name, _)| name)
    }

    /// The names of the datasets whose paths or URLs now lead to other images or videos. Where other
    /// ones were read, as after a change of the rows, nothing can be said.
    pub(crate) fn with_changed_media<'a>(
        &'a self,
        saved: &'a MediaChecksums,
    ) -> impl Iterator<Item = &'a String> {
        self.media.iter().filter_map(|(name, [names, contents])| {
            let [old_names, old_contents] = saved.get(name)?;
            (old_names == names && old_contents != contents).then_some(name)
        })
    }

    /// Each source file's path under `folder` and its content. The files keep their relative paths.
    fn copies<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = (PathBuf, &'a [u8])> {
        let first = self.code.keys().next().into_iter();
        let mut above = first.flat_map(|file| file.ancestors().skip(1));
        let root = above.find(|root| self.code.keys().all(|file| file.starts_with(root)));
        self.code.iter().filter_map(move |(file, content)| {
            Some((folder.join(file.strip_prefix(root?).ok()?), &content[..]))
        })
    }

    /// Whether `run` already holds a copy of this version of the code.
    pub(crate) fn is_code_saved(&self, run: &Path) -> bool {
        let is_same = |(copy, content): (PathBuf, _)| fs::read(copy).is_ok_and(|it| it == content);
        self.copies(&run.join(CODE)).all(is_same)
    }

    /// Copies the plug-ins into `run`. Any other version there must have been set aside.
    pub(crate) fn save_code(&self, run: &Path) -> Result<()> {
        if self.is_code_saved(run) {
            return Ok(());
        }
        let (folder, unnamed) = (run.join(CODE), partial(&run.join(CODE)));
        let _ = fs::remove_dir_all(&unnamed);
        let written = self.copies(&unnamed).try_for_each(|(copy, content)| {
            copy.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(copy, content)
        });
        written.and_then(|()| publish(&unnamed, &folder)).at(&folder, "copy the plug-ins")
    }
}
