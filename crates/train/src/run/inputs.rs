//! What decides a run's result besides its settings and models: its rows and its plug-ins' code.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf, absolute};

use ferl_base::{IoContext, Result};
use ferl_config::scrub;
use ferl_reward::{Source, SourceKind, Sources};

use super::files::{partial, publish};

/// Where a run keeps the code that its latest start used.
pub(super) const CODE: &str = "plugin_copies";

pub(crate) const REWARD_FUNCTION: &str = "the reward function";
pub(crate) const TRAINING_DATA: &str = "the training data";
pub(crate) const VALIDATION_DATA: &str = "the validation data";

/// By the name that a user knows the input under, as in `the training data` or `reward.py`.
pub(super) type Checksums = BTreeMap<String, u32>;

#[derive(Default)]
pub(crate) struct Inputs {
    pub(super) checksums: Checksums,
    /// By absolute path, without any key that is written into it.
    code: BTreeMap<PathBuf, Vec<u8>>,
    /// The names of the YAML and JSON files of tools, interactions and agents.
    configs: Vec<String>,
}

impl Inputs {
    pub fn add(&mut self, name: &str, checksum: Option<u32>) {
        self.checksums.extend(checksum.map(|checksum| (name.to_owned(), checksum)));
    }

    pub fn add_plugins(&mut self, sources: &Sources) {
        for (file, Source { kind, bytes }) in sources.files() {
            let name = file.display().to_string();
            self.add(&name, Some(crc32fast::hash(&bytes)));
            match kind {
                SourceKind::Code => {
                    let code = scrub(&String::from_utf8_lossy(&bytes)).into_bytes();
                    self.code.insert(absolute(&file).unwrap_or(file), code);
                }
                SourceKind::Config => self.configs.push(name),
            }
        }
    }

    /// Such a file is not copied, and a change to it may be no more than a new key.
    pub(super) fn may_hold_secrets(&self, name: &str) -> bool {
        self.configs.iter().any(|config| config == name)
    }

    /// The names of the inputs that differ from `saved`. One that only one side has goes with a
    /// setting that differs, or with an input that does.
    pub(super) fn changed<'a>(&'a self, saved: &'a Checksums) -> impl Iterator<Item = &'a String> {
        let differs =
            |(name, now): &(&String, &u32)| saved.get(*name).is_some_and(|old| old != *now);
        self.checksums.iter().filter(differs).map(|(name, _)| name)
    }

    /// Each file's content, and its place in `folder`, where the files lie as they do to each other.
    fn copies<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = (PathBuf, &'a [u8])> {
        let first = self.code.keys().next().into_iter();
        let mut above = first.flat_map(|file| file.ancestors().skip(1));
        let root = above.find(|root| self.code.keys().all(|file| file.starts_with(root)));
        self.code.iter().filter_map(move |(file, content)| {
            Some((folder.join(file.strip_prefix(root?).ok()?), &content[..]))
        })
    }

    /// Whether `run` already holds a copy of this version of the code.
    pub(super) fn is_code_saved(&self, run: &Path) -> bool {
        let is_same = |(copy, content): (PathBuf, _)| fs::read(copy).is_ok_and(|it| it == content);
        self.copies(&run.join(CODE)).all(is_same)
    }

    /// Call it once any other version has been set aside.
    pub(super) fn save_code(&self, run: &Path) -> Result<()> {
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
