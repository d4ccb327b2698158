//! The finished groups in a checkpoint, which a resumed run trains on without sampling them again.
//!
//! The types in these files are a stored format, which `docs/runs.md` describes.

mod group;
mod ids;
mod media;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;

use ferl_base::{Error, IoContext, Result};
use ferl_data::Tokenizer;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::group::StoredGroup;
use self::media::{StoredMedia, StoredSource};
use crate::group::{EpisodeGroup, IndexedPrompt};

const GROUPS: &str = "groups.jsonl";
/// The images and videos that the groups' prompts do not have: those of tools and environments.
const MEDIA: &str = "media.jsonl";

/// The groups of a checkpoint that have yet to be restored.
#[derive(Default)]
pub struct StoredGroups {
    by_draw: BTreeMap<u64, StoredGroup>,
    media: StoredMedia,
}

impl StoredGroups {
    /// Writes the `groups` that can be stored to `folder`, which is made only if there are any.
    /// The others are sampled again after a resume.
    pub fn write<'a>(
        folder: &Path,
        groups: impl IntoIterator<Item = &'a EpisodeGroup>,
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        let mut items = BTreeMap::new();
        let store = |group: &EpisodeGroup| {
            let stored = StoredGroup::new(group, tokenizer).transpose()?;
            Some(stored.map(|(line, shown)| {
                let own = shown.into_iter().filter(|it| !group.input.prompt.media.contains(it));
                items.extend(own.map(|item| (item.digest, item)));
                line
            }))
        };
        let mut lines = groups.into_iter().filter_map(store).peekable();
        if lines.peek().is_none() {
            return Ok(());
        }
        fs::create_dir(folder).at(folder, "make the folder")?;
        write_lines(&folder.join(GROUPS), lines)?;
        write_lines(&folder.join(MEDIA), items.values().map(StoredSource::new).map(Ok))
    }

    /// Reads a folder that [`Self::write`] has made. No image is decoded yet.
    pub fn read(folder: &Path) -> Result<Self> {
        let groups: Vec<StoredGroup> = read_lines(&folder.join(GROUPS))?;
        Ok(Self {
            by_draw: groups.into_iter().map(|group| (group.draw, group)).collect(),
            media: StoredMedia::new(read_lines(&folder.join(MEDIA))?),
        })
    }

    pub fn len(&self) -> usize {
        self.by_draw.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_draw.is_empty()
    }

    /// Takes the group of `input`'s draw, if there is one, and processes the images that its episodes
    /// were shown. An error says why the group does not fit `input`, which can be sampled again.
    pub fn restore(
        &mut self,
        input: &IndexedPrompt,
        tokenizer: &Tokenizer,
    ) -> Result<Option<EpisodeGroup>> {
        let stored = self.by_draw.remove(&input.index);
        let group = stored.map(|group| group.restore(input, &self.media, tokenizer));
        if self.is_empty() {
            self.media = StoredMedia::default();
        }
        group.transpose()
    }
}

fn write_lines(path: &Path, lines: impl Iterator<Item = Result<impl Serialize>>) -> Result<()> {
    const WRITE: &str = "write the file";
    let mut file = BufWriter::new(File::create(path).at(path, WRITE)?);
    for line in lines {
        let written = serde_json::to_writer(&mut file, &line?).map_err(io::Error::from);
        written.and_then(|()| writeln!(file)).at(path, WRITE)?;
    }
    file.flush().at(path, WRITE)
}

fn read_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let file = BufReader::new(File::open(path).at(path, "read the file")?);
    let lines = serde_json::Deserializer::from_reader(file).into_iter();
    lines.collect::<Result<_, _>>().map_err(|error| {
        let cause = format!("the checkpoint is damaged: {error}");
        Error::new(path.display(), cause, "resume from an earlier checkpoint")
    })
}

/// Why a stored group cannot be used. It is sampled again, so there is nothing to put right.
fn unfit(cause: impl Into<String>) -> Error {
    Error::new("a stored group", cause, "nothing is lost: its prompt is sampled again")
}
