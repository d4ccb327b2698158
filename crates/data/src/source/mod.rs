//! Rows by number, from files or from memory.

mod arrow;
mod csv;
mod environments;
pub(crate) mod fingerprint;
mod index;
mod json;
mod parquet;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferl_base::{Error, IoContext, Problems, Result};
use serde_json::{Map, Value};

use self::csv::CsvFile;
pub use self::environments::{Split, lists_environments, open_environments};
use self::index::without_mark;
use self::json::JsonFile;
use self::parquet::{ParquetFile, Spool};
use crate::limits::MAX_ROW;

/// One record of a dataset: its columns by name.
pub type Row = Map<String, Value>;

/// The first few column names for an error message, each cut short if it is long.
pub(crate) fn list_of<'a>(names: impl Iterator<Item = &'a String>) -> String {
    Vec::from_iter(names.take(12).map(|name| format!("`{name:.40}`"))).join(", ")
}

/// Whether a value has a file in it, as the Parquet reader and the Python API write one.
pub(crate) fn holds_file(value: &Value) -> bool {
    match value {
        Value::String(text) => text.starts_with("data:;base64,"),
        Value::Array(items) => items.iter().any(holds_file),
        Value::Object(fields) => fields.values().any(holds_file),
        _ => false,
    }
}

/// A dataset whose rows can be read in any order.
pub trait RowSource: Send + Sync {
    fn len(&self) -> usize;

    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One row for each index, in the order given. Indices are below [`len`](Self::len).
    ///
    /// An error that concerns one row alone has [`locate`](Self::locate) as its subject. Any
    /// other error ends a scan of the dataset.
    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>>;

    /// Where a user finds this row, as in `train.parquet, row 3`. Rows count from 1.
    fn locate(&self, index: usize) -> String;

    /// Where the relative paths in this row start. An empty path is the working directory.
    fn folder(&self, _index: usize) -> &Path {
        Path::new("")
    }

    /// Whether the rows are made up from a short description, and so are all cheap to check.
    fn is_generated(&self) -> bool {
        false
    }

    /// A checksum that changes when rows are added, removed, edited or reordered, and stays the
    /// same when a file is moved or touched.
    fn fingerprint(&self) -> u32 {
        fingerprint::of_sampled_rows(self)
    }
}

/// Shares a program's rows among the starts of its run.
impl RowSource for Arc<dyn RowSource> {
    fn len(&self) -> usize {
        (**self).len()
    }

    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        (**self).rows(indices)
    }

    fn locate(&self, index: usize) -> String {
        (**self).locate(index)
    }

    fn folder(&self, index: usize) -> &Path {
        (**self).folder(index)
    }

    fn is_generated(&self) -> bool {
        (**self).is_generated()
    }

    fn fingerprint(&self) -> u32 {
        (**self).fingerprint()
    }
}

/// Rows that a program handed over.
pub struct MemoryRows {
    name: String,
    rows: Vec<Row>,
}

impl MemoryRows {
    /// `name` takes the place of a file's name in messages.
    pub fn new(name: impl Into<String>, rows: Vec<Row>) -> Self {
        let name = name.into();
        Self { name, rows }
    }
}

impl RowSource for MemoryRows {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        Ok(indices.iter().map(|&i| self.rows[i].clone()).collect())
    }

    fn locate(&self, index: usize) -> String {
        format!("{}, row {}", self.name, index + 1)
    }

    fn fingerprint(&self) -> u32 {
        fingerprint::of_rows(&self.rows)
    }
}

/// Opens Parquet, JSON, JSON Lines and CSV files as one dataset. A file's content tells its format,
/// except that CSV needs its name too, since any text would pass for it. Binary values in
/// `media_columns` are files, and become `data:` URIs.
pub fn open_files(paths: &[PathBuf], media_columns: &[&str]) -> Result<Box<dyn RowSource>> {
    let spool = Arc::new(Spool::new());
    let mut problems = Problems::default();
    let parts: Vec<_> = paths
        .iter()
        .filter_map(|path| problems.check(open_file(path, &spool, media_columns)))
        .collect();
    problems.finish()?;
    let starts = Starts::of(parts.iter().map(|part| part.len()));
    Ok(Box::new(Concatenation { paths: paths.to_vec(), parts, starts }))
}

fn open_file(
    path: &Path,
    spool: &Arc<Spool>,
    media_columns: &[&str],
) -> Result<Box<dyn RowSource>> {
    let refuse = |cause: &str, remedy: &str| Err(Error::new(path.display(), cause, remedy));
    let metadata = fs::metadata(path).at(path, READ)?;
    if !metadata.is_file() {
        let kind = if metadata.is_dir() { "folder" } else { "pipe or device" };
        return refuse(
            &format!("is a {kind}, not a dataset file"),
            "name each Parquet, JSON, JSON Lines or CSV file, as in [a.parquet,b.parquet]",
        );
    }
    let file = DataFile { path: path.to_owned(), size: metadata.len() };
    let mut head = Vec::new();
    file.open()?.take(64).read_to_end(&mut head).at(path, READ)?;
    let named = |ending: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending));
    let mut marks = without_mark(&head).iter().filter(|byte| !byte.is_ascii_whitespace());
    let is_json =
        matches!((marks.next(), marks.next()), (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{')));
    let source: Box<dyn RowSource> = if head.starts_with(b"PAR1") {
        Box::new(ParquetFile::open(file, spool.clone(), media_columns)?)
    } else if let Some((cause, remedy)) = other_format(&head) {
        return refuse(cause, remedy);
    } else if (named("csv") || named("tsv")) && !is_json {
        Box::new(CsvFile::open(file, if named("tsv") { b'\t' } else { b',' })?)
    } else {
        Box::new(JsonFile::open(file)?)
    };
    if source.is_empty() {
        return refuse("has no rows", "write the dataset again, or leave this file out");
    }
    Ok(source)
}

/// Recognises formats that are not datasets but are mistaken for one. Gives a cause and a remedy.
fn other_format(head: &[u8]) -> Option<(&'static str, &'static str)> {
    Some(match head {
        [0x1F, 0x8B, ..]
        | [0x28, 0xB5, 0x2F, 0xFD, ..]
        | [0xFD, b'7', b'z', ..]
        | [b'B', b'Z', b'h', _, 0x31, 0x41, ..] => ("is compressed", "unpack it first"),
        [b'P', b'K', 3, 4, ..] | [0xD0, 0xCF, 0x11, 0xE0, ..] => (
            "is a workbook or an archive",
            "save the sheet as \"CSV UTF-8\", or unpack the archive",
        ),
        [0xFF, 0xFF, 0xFF, 0xFF, ..] | [b'A', b'R', b'R', b'O', b'W', b'1', ..] => {
            ("is an Arrow file", "write it with to_parquet rather than save_to_disk or to_feather")
        }
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [1..=127, 0, ..] | [0, 1..=127, ..] => {
            ("is encoded as UTF-16", "save it as UTF-8")
        }
        _ if head.starts_with(b"version https://git-lfs") => {
            ("is a Git LFS pointer, not the data", "run `git lfs pull` in its repository")
        }
        _ => return None,
    })
}

fn too_large(location: String) -> Error {
    Error::new(
        location,
        format!("is larger than {MAX_ROW}, the limit for one row"),
        "look for a quote that is never closed, or one object that holds all the rows; \
         keep bulky data in files that the row names",
    )
}

const READ: &str = "read the dataset";

/// A file that is opened for each read, so that a thousand shards hold no descriptors.
struct DataFile {
    path: PathBuf,
    size: u64,
}

impl DataFile {
    fn locate(&self, index: usize) -> String {
        format!("{}, row {}", self.path.display(), index + 1)
    }

    fn open(&self) -> Result<File> {
        let file = File::open(&self.path).at(&self.path, READ)?;
        if file.metadata().at(&self.path, READ)?.len() != self.size {
            return Err(Error::new(
                self.path.display(),
                "changed while it was in use",
                "let whatever writes it finish, then run the command again",
            ));
        }
        Ok(file)
    }
}

/// The first row of each of several consecutive parts, and then the total.
struct Starts(Vec<usize>);

impl Starts {
    fn of(lengths: impl Iterator<Item = usize>) -> Self {
        let mut starts = vec![0];
        for (part, length) in lengths.enumerate() {
            starts.push(starts[part] + length);
        }
        Self(starts)
    }

    fn total(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    /// The part that holds a row, and the row's index within it.
    fn find(&self, index: usize) -> (usize, usize) {
        let part = self.0.partition_point(|&start| start <= index) - 1;
        (part, index - self.0[part])
    }
}

struct Concatenation {
    paths: Vec<PathBuf>,
    parts: Vec<Box<dyn RowSource>>,
    starts: Starts,
}

impl RowSource for Concatenation {
    fn len(&self) -> usize {
        self.starts.total()
    }

    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        let places: Vec<_> = indices.iter().map(|&i| self.starts.find(i)).collect();
        let mut rows = Vec::with_capacity(indices.len());
        for run in places.chunk_by(|a, b| a.0 == b.0) {
            let within: Vec<usize> = run.iter().map(|place| place.1).collect();
            rows.extend(self.parts[run[0].0].rows(&within)?);
        }
        Ok(rows)
    }

    fn locate(&self, index: usize) -> String {
        let (part, within) = self.starts.find(index);
        self.parts[part].locate(within)
    }

    fn folder(&self, index: usize) -> &Path {
        self.paths[self.starts.find(index).0].parent().unwrap_or(Path::new(""))
    }

    fn fingerprint(&self) -> u32 {
        fingerprint::of_numbers(self.parts.iter().map(|part| part.fingerprint().into()))
    }
}

#[cfg(test)]
mod tests;
