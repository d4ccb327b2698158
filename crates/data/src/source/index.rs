//! Where the rows of a text file lie. One pass finds them; each is parsed when it is read.

use std::os::unix::fs::FileExt;

use ferl_base::{IoContext, Result};

use super::{DataFile, READ, Row, too_large};
use crate::limits::MAX_ROW;

pub(super) const BLOCK_BYTES: usize = 1 << 20;

/// Drops the byte order mark that joining files can leave on any line.
pub(super) fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text)
}

/// The byte that ends the lines of a file that begins with `head`.
pub(super) fn line_end(head: &[u8]) -> u8 {
    if head.contains(&b'\r') && !head.contains(&b'\n') { b'\r' } else { b'\n' }
}

pub(super) struct Index {
    pub file: DataFile,
    /// The offset of each row's first byte. A row is followed only by what holds no row.
    starts: Vec<u64>,
    /// Where the last row ends.
    pub end: u64,
    /// Maps rows to line numbers: each row at which `line - row` grows, with the new difference.
    leads: Vec<(usize, usize)>,
}

impl Index {
    pub fn new(file: DataFile) -> Self {
        Self { end: file.size, file, starts: Vec::new(), leads: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    /// Adds a row. Lines count from 0.
    pub fn push(&mut self, start: u64, line: Option<usize>) {
        let row = self.len();
        self.starts.push(start);
        if let Some(lead) = line.map(|line| line.saturating_sub(row))
            && lead != self.lead(row)
        {
            self.leads.push((row, lead));
        }
    }

    /// Refuses the file if its last row, which reaches `offset` so far, is too large.
    pub fn check_size(&self, offset: u64) -> Result<()> {
        match self.starts.last() {
            Some(start) if offset - start > MAX_ROW.0 => {
                Err(too_large(self.locate(self.len() - 1)))
            }
            _ => Ok(()),
        }
    }

    pub fn locate(&self, index: usize) -> String {
        match self.lead(index) {
            0 => self.file.locate(index),
            lead => format!("{} (line {})", self.file.locate(index), index + lead + 1),
        }
    }

    pub fn rows(
        &self,
        indices: &[usize],
        mut parse: impl FnMut(usize, &[u8]) -> Result<Row>,
    ) -> Result<Vec<Row>> {
        let file = self.file.open()?;
        let read = |&index: &usize| {
            let (start, end) = (self.starts[index], self.starts.get(index + 1));
            let mut text = vec![0; (end.unwrap_or(&self.end) - start) as usize];
            file.read_exact_at(&mut text, start).at(&self.file.path, READ)?;
            parse(index, without_mark(&text))
        };
        indices.iter().map(read).collect()
    }

    fn lead(&self, index: usize) -> usize {
        let earlier = &self.leads[..self.leads.partition_point(|&(row, _)| row <= index)];
        earlier.last().map_or(0, |&(_, lead)| lead)
    }
}
