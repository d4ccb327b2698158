//! Parquet. Reaching one row means decoding much of its row group, which may hold a million.
//! So a group is decoded once, when it is first needed, into a spool that allows random access.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{env, fmt};

use arrow_array::StructArray;
use arrow_schema::DataType;
use ferl_base::{Error, Result, panic_text};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use serde_json::Value;
use tempfile::SpooledTempFile;

use super::arrow::{Columns, Meaning};
use super::{DataFile, Row, RowSource, Starts, fingerprint, too_large};
use crate::json;
use crate::limits::MAX_ROW;

const ROWS_DECODED_AT_ONCE: i64 = 256;
const BYTES_DECODED_AT_ONCE: i64 = 16 << 20;
const SPOOL_BYTES_IN_MEMORY: usize = 32 << 20;

/// Decoded rows as JSON: in memory while they are few, then in a file without a name, which
/// the system removes however the process ends.
pub(super) struct Spool(Mutex<SpooledTempFile>);

impl Spool {
    pub(super) fn new() -> Self {
        Self(Mutex::new(SpooledTempFile::new(SPOOL_BYTES_IN_MEMORY)))
    }

    fn lock(&self) -> MutexGuard<'_, SpooledTempFile> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn spool_error(error: io::Error) -> Error {
    Error::new(
        env::temp_dir().display(),
        format!("cannot keep the decoded rows of a Parquet file: {error}"),
        "set TMPDIR to a folder with room for the dataset, uncompressed",
    )
}

pub(super) struct ParquetFile {
    file: DataFile,
    metadata: ArrowReaderMetadata,
    meaning: Meaning,
    fingerprint: u32,
    group_starts: Starts,
    spool: Arc<Spool>,
    /// For each row group: the offset of each row in the spool, and then of the last one's end.
    bounds: Vec<OnceLock<Result<Vec<u64>>>>,
}

impl ParquetFile {
    pub(super) fn open(file: DataFile, spool: Arc<Spool>, media_columns: &[&str]) -> Result<Self> {
        // Without the writer's Arrow schema, large, view and dictionary types read as plain ones.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let metadata = guarded(&file, || {
            ArrowReaderMetadata::load(&file.open()?, options)
                .map_err(|error| unreadable(&file, error))
        })?;
        let groups = metadata.metadata().row_groups();
        let row = DataType::Struct(metadata.schema().fields().clone());
        Ok(Self {
            meaning: Meaning::of(
                &row,
                &mut metadata.parquet_schema().columns().iter(),
                media_columns,
            ),
            fingerprint: fingerprint::of_sampled_blocks(&file)?,
            group_starts: Starts::of(groups.iter().map(|group| group.num_rows().max(0) as usize)),
            bounds: groups.iter().map(|_| OnceLock::new()).collect(),
            file,
            metadata,
            spool,
        })
    }

    fn decode(&self, group: usize) -> Result<Vec<u64>> {
        let (file, declared) = (&self.file, self.metadata.metadata().row_group(group));
        let row_bytes = declared.total_byte_size() / declared.num_rows().max(1);
        let at_once = (BYTES_DECODED_AT_ONCE / row_bytes.max(1)).clamp(1, ROWS_DECODED_AT_ONCE);
        let batches =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file.open()?, self.metadata.clone())
                .with_row_groups(vec![group])
                .with_batch_size(at_once as usize)
                .build()
                .map_err(|error| unreadable(file, error))?;
        let mut spool = self.spool.lock();
        let mut offset = spool.seek(SeekFrom::End(0)).map_err(spool_error)?;
        let mut bounds = vec![offset];
        let mut text = Vec::new();
        for batch in batches {
            let batch = batch.map_err(|error| unreadable(file, error))?;
            let rows = batch.num_rows();
            let batch = StructArray::from(batch);
            for row in 0..rows {
                serde_json::to_writer(&mut text, &Columns(&batch, row, &self.meaning)).map_err(
                    |error| {
                        let remedy = "drop that column, or store it as text";
                        Error::new(file.path.display(), error.to_string(), remedy)
                    },
                )?;
                bounds.push(offset + text.len() as u64);
            }
            spool.write_all(&text).map_err(spool_error)?;
            offset += text.len() as u64;
            text.clear();
        }
        if (bounds.len() - 1) as i64 != declared.num_rows() {
            return Err(unreadable(file, "its rows are not as many as it declares"));
        }
        Ok(bounds)
    }

    fn row(&self, index: usize) -> Result<Row> {
        let (group, row) = self.group_starts.find(index);
        let bounds = self.bounds[group].get_or_init(|| guarded(&self.file, || self.decode(group)));
        let bounds = bounds.as_ref().map_err(Error::clone)?;
        let length = bounds[row + 1] - bounds[row];
        if length > MAX_ROW.0 {
            return Err(too_large(self.locate(index)));
        }
        let mut text = vec![0; length as usize];
        let mut spool = self.spool.lock();
        spool.seek(SeekFrom::Start(bounds[row])).map_err(spool_error)?;
        spool.read_exact(&mut text).map_err(spool_error)?;
        drop(spool);
        match json::parse(&text) {
            Ok(Value::Object(row)) => Ok(row),
            Ok(_) => Err(Error::internal(self.locate(index), "is not an object")),
            Err(fault) => Err(Error::new(self.locate(index), format!("is {fault}"), "flatten it")),
        }
    }
}

impl RowSource for ParquetFile {
    fn len(&self) -> usize {
        self.group_starts.total()
    }

    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        indices.iter().map(|&index| self.row(index)).collect()
    }

    fn locate(&self, index: usize) -> String {
        self.file.locate(index)
    }

    fn fingerprint(&self) -> u32 {
        self.fingerprint
    }
}

/// Turns a panic into an error, since the Parquet library panics on some damaged files.
fn guarded<T>(file: &DataFile, read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read))
        .unwrap_or_else(|panic| Err(unreadable(file, panic_text(&*panic))))
}

fn unreadable(file: &DataFile, cause: impl fmt::Display) -> Error {
    Error::new(
        file.path.display(),
        format!("cannot be read as Parquet: {cause}"),
        "the file is probably cut short or damaged; write or download it again",
    )
}
