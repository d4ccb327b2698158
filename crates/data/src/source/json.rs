//! JSON and JSON Lines.

use std::io::{BufRead, BufReader, Read};

use ferl_base::{Error, IoContext, Result};
use serde_json::Value;

use super::fingerprint::ChecksumReader;
use super::index::{BLOCK_BYTES, Index, line_end, without_mark};
use super::{DataFile, READ, Row, RowSource};
use crate::json::{self, kind_of};
use crate::limits::MAX_ROW;

pub(super) struct JsonFile {
    index: Index,
    checksum: u32,
}

impl JsonFile {
    pub(super) fn open(file: DataFile) -> Result<Self> {
        let mut reader = BufReader::with_capacity(BLOCK_BYTES, ChecksumReader::new(file.open()?));
        let head = reader.fill_buf().at(&file.path, READ)?;
        let (start, line_end) = (head.len() - content(head).len(), line_end(head));
        let first_line = head[start..].split(|&byte| byte == line_end).next();
        let row_depth = match first_line.unwrap_or_default().trim_ascii_end() {
            [b'[', ..] => Some(1),
            // Indented objects, one after another, as `jq` prints them.
            [b'{'] => Some(0),
            [b'{', ..] | [] => None,
            line => {
                let start = String::from_utf8_lossy(&line[..line.len().min(20)]);
                return Err(Error::new(
                    file.path.display(),
                    format!("is not Parquet, JSON or JSON Lines: it starts with {start:?}"),
                    "JSON starts with [ and JSON Lines with {; \
                     if it is CSV, end its name with .csv or .tsv",
                ));
            }
        };
        let index = if let Some(row_depth) = row_depth {
            reader.consume(start);
            index_values(Index::new(file), &mut reader, start as u64, row_depth)?
        } else {
            index_lines(Index::new(file), &mut reader, line_end)?
        };
        Ok(Self { index, checksum: reader.into_inner().checksum() })
    }

    fn parse(&self, index: usize, text: &[u8]) -> Result<Row> {
        let mut text = text.trim_ascii();
        // A joined file may begin with a mark and a blank line.
        while let Some(rest) = text.strip_suffix("\u{feff}".as_bytes()) {
            text = rest.trim_ascii_end();
        }
        let text = text.strip_suffix(b",").unwrap_or(text);
        let (cause, remedy) = match json::parse(text) {
            Ok(Value::Object(row)) => return Ok(row),
            Ok(other) => (
                format!("is {}, not an object", kind_of(&other)),
                r#"write each row as {"column": value, ...}"#,
            ),
            Err(_) if str::from_utf8(text).is_err() => {
                ("is not UTF-8".to_owned(), "save the file as UTF-8")
            }
            Err(fault) => (
                format!("is {fault}"),
                "fix or remove the row; JSON Lines has one whole object on each line, \
                 and a position here counts from the row's start",
            ),
        };
        Err(Error::new(self.locate(index), cause, remedy))
    }
}

impl RowSource for JsonFile {
    fn len(&self) -> usize {
        self.index.len()
    }

    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        self.index.rows(indices, |index, text| self.parse(index, text))
    }

    fn locate(&self, index: usize) -> String {
        self.index.locate(index)
    }

    fn fingerprint(&self) -> u32 {
        self.checksum
    }
}

fn content(text: &[u8]) -> &[u8] {
    without_mark(text).trim_ascii_start()
}

/// One object on each line. A broken line leaves its neighbours readable.
fn index_lines(mut index: Index, mut reader: impl BufRead, line_end: u8) -> Result<Index> {
    let (mut offset, mut text) = (0, Vec::new());
    for line in 0.. {
        text.clear();
        let mut bounded = reader.by_ref().take(MAX_ROW.0 + 1);
        if bounded.read_until(line_end, &mut text).at(&index.file.path, READ)? == 0 {
            break;
        }
        if !content(&text).is_empty() {
            index.push(offset, Some(line));
        }
        offset += text.len() as u64;
        index.check_size(offset)?;
    }
    Ok(index)
}

fn index_values(
    mut index: Index,
    mut reader: impl BufRead,
    mut offset: u64,
    row_depth: usize,
) -> Result<Index> {
    let broken = |index: &Index, cause: &str| {
        Error::new(
            index.locate(index.len().saturating_sub(1)),
            cause,
            "look for a missing quote or bracket here or just before; \
             a file is one array of objects, or has one object on each line",
        )
    };
    let mut scanner = Scanner { row_depth, ..Scanner::default() };
    while let block @ [_, ..] = reader.fill_buf().at(&index.file.path, READ)? {
        let scanned = scanner.feed(block, offset);
        for start in scanner.starts.drain(..) {
            index.check_size(start)?;
            index.push(start, None);
        }
        scanned.map_err(|cause| broken(&index, cause))?;
        let length = block.len();
        reader.consume(length);
        offset += length as u64;
        index.check_size(offset)?;
    }
    if scanner.depth > 0 || scanner.in_string {
        return Err(broken(&index, "the file ends before its JSON does"));
    }
    index.end = scanner.array_end.unwrap_or(offset);
    Ok(index)
}

/// Finds the rows by counting the brackets that lie outside strings.
#[derive(Default)]
struct Scanner {
    row_depth: usize,
    depth: usize,
    in_row: bool,
    in_string: bool,
    escaped: bool,
    starts: Vec<u64>,
    array_end: Option<u64>,
}

impl Scanner {
    fn feed(&mut self, block: &[u8], start: u64) -> Result<(), &'static str> {
        for (offset, &byte) in (start..).zip(block) {
            if self.escaped {
                self.escaped = false;
            } else if self.in_string {
                self.in_string = byte != b'"';
                self.escaped = byte == b'\\';
            } else if !byte.is_ascii_whitespace() {
                self.structure(byte, offset)?;
            }
        }
        Ok(())
    }

    fn structure(&mut self, byte: u8, offset: u64) -> Result<(), &'static str> {
        if self.array_end.is_some() {
            return Err("text follows the end of the JSON array");
        }
        if self.depth == self.row_depth && !self.in_row && !matches!(byte, b',' | b']') {
            self.starts.push(offset);
            self.in_row = true;
        }
        match byte {
            b'"' => self.in_string = true,
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => {
                self.depth =
                    self.depth.checked_sub(1).ok_or("a bracket closes that never opened")?;
                self.in_row = self.depth > self.row_depth;
                self.array_end = (self.depth < self.row_depth).then_some(offset);
            }
            b',' if self.depth == self.row_depth => self.in_row = false,
            _ => {}
        }
        Ok(())
    }
}
