//! Checksums that tell whether a dataset has changed. None depends on a file's name or date.

use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use crc32fast::Hasher;
use ferl_base::{IoContext, Result};

use super::{DataFile, READ, Row, RowSource, holds_file};

const SAMPLED_BLOCKS: usize = 64;
const BLOCK_BYTES: usize = 64 << 10;
const SAMPLED_ROWS: usize = 1000;
/// A dataset class may decode a row's images each time that it is read.
const SAMPLED_ROWS_WITH_FILES: usize = 32;

/// Checksums a text file during the pass that finds its rows.
pub(super) struct ChecksumReader<R> {
    input: R,
    hasher: Hasher,
}

impl<R> ChecksumReader<R> {
    pub fn new(input: R) -> Self {
        Self { input, hasher: Hasher::new() }
    }

    pub fn checksum(self) -> u32 {
        self.hasher.finalize()
    }
}

impl<R: Read> Read for ChecksumReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        Ok(length)
    }
}

/// Checksums a file's size and 4 MB spread from its first byte to its last. In Parquet, a change
/// to a row moves the compressed bytes after it, and shows in the footer.
pub(super) fn of_sampled_blocks(file: &DataFile) -> Result<u32> {
    let (input, size) = (file.open()?, file.size as usize);
    let mut block = vec![0; BLOCK_BYTES.min(size)];
    let mut hasher = Hasher::new();
    hasher.update(&file.size.to_le_bytes());
    for number in spread(size.div_ceil(BLOCK_BYTES), SAMPLED_BLOCKS) {
        let start = (number * BLOCK_BYTES).min(size - block.len());
        input.read_exact_at(&mut block, start as u64).at(&file.path, READ)?;
        hasher.update(&block);
    }
    Ok(hasher.finalize())
}

/// Checksums the length and 1,000 rows spread over a dataset whose rows are computed. If rows
/// differ at each read, as with random augmentation, only the length counts.
pub(super) fn of_sampled_rows(source: &(impl RowSource + ?Sized)) -> u32 {
    // A row that cannot be read is reported when a batch needs it, if it ever is.
    let sample = || {
        let (mut checksums, mut has_files) = (Vec::new(), false);
        let stride = source.len().min(SAMPLED_ROWS).div_ceil(SAMPLED_ROWS_WITH_FILES);
        for (place, index) in spread(source.len(), SAMPLED_ROWS).enumerate() {
            if !has_files || place % stride == 0 {
                let rows = source.rows(&[index]).unwrap_or_default();
                has_files |= rows.iter().flat_map(Row::values).any(holds_file);
                checksums.push(of_rows(&rows).into());
            }
        }
        of_numbers(checksums)
    };
    let rows = Some(sample()).filter(|&first| first == sample());
    of_numbers([source.len() as u64].into_iter().chain(rows.map(u64::from)))
}

pub(super) fn of_rows(rows: &[Row]) -> u32 {
    let mut hasher = Hasher::new();
    for row in rows {
        hasher.update(&serde_json::to_vec(row).expect("a row holds only JSON values"));
    }
    hasher.finalize()
}

pub(crate) fn of_numbers(numbers: impl IntoIterator<Item = u64>) -> u32 {
    let mut hasher = Hasher::new();
    numbers.into_iter().for_each(|number| hasher.update(&number.to_le_bytes()));
    hasher.finalize()
}

/// At most `most` evenly spaced indices below `len`, with the first and the last.
fn spread(len: usize, most: usize) -> impl Iterator<Item = usize> {
    let count = len.min(most);
    (0..count)
        .map(move |place| (place as u128 * (len - 1) as u128 / (count - 1).max(1) as u128) as usize)
}
