//! CSV with a header line. Every cell is text, or null if it is empty.
//!
//! A lenient reader takes a stray quote or comma for data and shifts or swallows cells. So each
//! cell's quoting is checked, and each row must have as many cells as the header.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader};

use csv_core::{ReadFieldResult, ReadRecordResult, Reader, ReaderBuilder};
use ferl_base::{Error, IoContext, Result, count};
use serde_json::Value;

use super::fingerprint::ChecksumReader;
use super::index::{BLOCK_BYTES, Index, line_end, without_mark};
use super::{DataFile, READ, Row, RowSource, list_of, too_large};
use crate::limits::MAX_ROW;

const SEPARATORS: [u8; 3] = *b",;\t";
const QUOTING: &str = r#"put the whole cell in quotes and double those in it: "a ""b"", c""#;
const HEADER: &str = "the first line must name every column; remove any title above it";

/// A cause and a remedy.
type Fault = (String, &'static str);

pub(super) struct CsvFile {
    index: Index,
    checksum: u32,
    separator: u8,
    names: Vec<String>,
    /// Whether spaces follow the header's separators, and so are layout in the rows too.
    is_padded: bool,
}

impl CsvFile {
    /// `usual` is the separator that the file's name implies.
    pub(super) fn open(file: DataFile, usual: u8) -> Result<Self> {
        let path = file.path.clone();
        let mut input = BufReader::with_capacity(BLOCK_BYTES, ChecksumReader::new(file.open()?));
        let head = input.fill_buf().at(&path, READ)?;
        let (separator, line_end) = (separator(head, usual), line_end(head));
        let mut offset = head.len() - without_mark(head).len();
        input.consume(offset);

        let lines = |text: &[u8]| text.iter().filter(|&&byte| byte == line_end).count();
        let mut parser = parser(separator);
        let mut index = Index::new(file);
        let (mut header, mut record, mut line) = (Vec::new(), Vec::new(), 0);
        while next_record(&mut parser, &mut input, &mut record).at(&path, READ)? {
            let blank = record.iter().take_while(|byte| b"\r\n".contains(byte)).count();
            let text = without_mark(&record[blank..]);
            let text = text.strip_suffix(b"\r").or(text.strip_suffix(b"\n")).unwrap_or(text);
            let is_empty = text.iter().all(|byte| [separator, b' ', b'"'].contains(byte));
            // Joining files repeats the header.
            let is_skipped = is_empty || text == header || declared_separator(text).is_some();
            if !is_skipped && header.is_empty() {
                header = text.to_vec();
            } else if !is_skipped {
                index.push((offset + blank) as u64, Some(line + lines(&record[..blank])));
            }
            if record.len() as u64 > MAX_ROW.0 {
                return Err(too_large(format!("{}, line {}", path.display(), line + 1)));
            }
            offset += record.len();
            line += lines(&record);
        }

        let faulty =
            |(cause, remedy)| Error::new(format!("{}, header", path.display()), cause, remedy);
        let cells = cells(&mut parser, &header).map_err(faulty)?;
        let is_padded = header.windows(2).any(|pair| pair == [separator, b' ']);
        let checksum = input.into_inner().checksum();
        Ok(Self { index, checksum, separator, names: names(&cells).map_err(faulty)?, is_padded })
    }

    fn row(&self, cells: Vec<String>) -> Result<Row, Fault> {
        let named = || list_of(self.names.iter().filter(|name| !name.is_empty()));
        if cells.len() != self.names.len() {
            let (found, wanted) = (count(cells.len(), "cell"), self.names.len());
            return Err((
                format!("has {found}, and the header has {wanted}: {}", named()),
                "put quotes around a cell that holds a separator or a line break, \
                 and remove any title above the header",
            ));
        }
        let mut row = Row::new();
        for (column, (name, cell)) in self.names.iter().zip(&cells).enumerate() {
            let cell = if self.is_padded { cell.trim_matches(' ') } else { cell };
            if !name.is_empty() {
                row.insert(name.clone(), Value::from((!cell.is_empty()).then_some(cell)));
            // pandas writes its index first, without a name.
            } else if !row.is_empty() && !cell.is_empty() {
                let column = column + 1;
                return Err((
                    format!(
                        "has a value in column {column}, but the header names only {}",
                        named()
                    ),
                    HEADER,
                ));
            }
        }
        Ok(row)
    }
}

impl RowSource for CsvFile {
    fn len(&self) -> usize {
        self.index.len()
    }

    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        let mut parser = parser(self.separator);
        self.index.rows(indices, |index, text| {
            let row = cells(&mut parser, text).and_then(|cells| self.row(cells));
            row.map_err(|(cause, remedy)| Error::new(self.locate(index), cause, remedy))
        })
    }

    fn locate(&self, index: usize) -> String {
        self.index.locate(index)
    }

    fn fingerprint(&self) -> u32 {
        self.checksum
    }
}

fn parser(separator: u8) -> Reader {
    ReaderBuilder::new().delimiter(separator).build()
}

/// The separator that is commonest outside quotes in the first line, and otherwise `usual`.
fn separator(head: &[u8], usual: u8) -> u8 {
    let mut lines = without_mark(head).trim_ascii_start().split(|byte| b"\r\n".contains(byte));
    let line = lines.next().unwrap_or_default();
    let unquoted = || line.split(|&byte| byte == b'"').step_by(2).flatten();
    let uses = |separator: &u8| unquoted().filter(|&byte| byte == separator).count();
    let commonest = SEPARATORS.into_iter().rev().chain([usual]).max_by_key(uses);
    declared_separator(line).or(commonest).unwrap_or(usual)
}

/// Excel's `sep=;` line.
fn declared_separator(line: &[u8]) -> Option<u8> {
    match line.strip_prefix(b"sep=")? {
        [separator] => Some(*separator),
        _ => None,
    }
}

/// Fills `record` with the next record's raw bytes, unless the file has ended. It stops early in a
/// record that is too large.
fn next_record(
    parser: &mut Reader,
    input: &mut impl BufRead,
    record: &mut Vec<u8>,
) -> io::Result<bool> {
    let (mut cells, mut ends) = ([0; 1024], [0; 16]);
    record.clear();
    while record.len() as u64 <= MAX_ROW.0 {
        let block = input.fill_buf()?;
        let (result, read, ..) = parser.read_record(block, &mut cells, &mut ends);
        record.extend_from_slice(&block[..read]);
        input.consume(read);
        if matches!(result, ReadRecordResult::Record | ReadRecordResult::End) {
            break;
        }
    }
    Ok(!record.is_empty())
}

/// The cells of the record with which `text` begins.
fn cells(parser: &mut Reader, text: &[u8]) -> Result<Vec<String>, Fault> {
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let text = [text, b"\n"].concat();
    let (mut rest, mut buffer, mut cells) = (&text[..], vec![0; text.len()], Vec::new());
    parser.reset();
    loop {
        let spaces = rest.iter().take_while(|&&byte| byte == b' ').count();
        let is_quoted = rest.get(spaces) == Some(&b'"');
        rest = &rest[if is_quoted { spaces } else { 0 }..];
        let (result, read, length) = parser.read_field(rest, &mut buffer);
        let misquoted = |fault| (format!("has {fault} in column {}", cells.len() + 1), QUOTING);
        let ReadFieldResult::Field { record_end } = result else {
            return Err(misquoted("a quote that is never closed"));
        };
        let mut cell = str::from_utf8(&buffer[..length])
            .map_err(|_| ("is not UTF-8".into(), "save the file as \"CSV UTF-8\""))?;
        if is_quoted {
            let written = &rest[..read - 1];
            let spaces = written.iter().rev().take_while(|&&byte| byte == b' ').count();
            cell = &cell[..length - spaces];
            let proper = format!("\"{}\"", cell.replace('"', "\"\""));
            if written[..written.len() - spaces] != *proper.as_bytes() {
                return Err(misquoted("text after a closing quote"));
            }
        }
        cells.push(cell.replace("\r\n", "\n"));
        rest = &rest[read..];
        if record_end {
            return Ok(cells);
        }
    }
}

fn names(header: &[String]) -> Result<Vec<String>, Fault> {
    let names = Vec::from_iter(header.iter().map(|name| name.trim().to_owned()));
    let mut seen = HashSet::new();
    match names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        Some(name) => Err((format!("names two columns `{name}`"), "rename or remove one of them")),
        None => Ok(names),
    }
}
