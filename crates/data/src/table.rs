//! What both kinds of dataset share: the choice of rows, and the check at start-up.

use std::num::NonZero;
use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use ferl_base::{Error, Problem, Problems, Result, count};
use serde_json::Value;

use crate::columns::Record;
use crate::media::Decode;
use crate::source::fingerprint;
use crate::{Row, RowSource, order};

const HEAD_ROWS: usize = 10_000;
const ROWS_READ_AT_ONCE: usize = 512;
/// Rows that hold images are large, so fewer of them are read at once.
const BYTES_READ_AT_ONCE: usize = 16 << 20;
const ROWS_WORTH_A_THREAD: usize = 32;
const BAD_ROWS_SHOWN: usize = 5;

/// How much of a dataset is checked when it is opened. The rest is checked as it is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scan {
    /// The first 10,000 rows, or fewer if they have many images.
    Head,
    /// Every row, with the headers of its images.
    All,
    /// Every row, with its images decoded.
    Decoded,
}

impl Scan {
    pub(crate) fn decode(self) -> Decode {
        if self == Self::Decoded { Decode::Pixels } else { Decode::Headers }
    }
}

/// The lengths in tokens, before truncation, of the rows that were checked and kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Lengths {
    pub shortest: usize,
    pub longest: usize,
    rows: usize,
    total: usize,
}

impl Lengths {
    pub fn mean(&self) -> f64 {
        self.total as f64 / self.rows.max(1) as f64
    }

    pub(crate) fn add(&mut self, length: usize) {
        self.shortest = if self.rows == 0 { length } else { self.shortest.min(length) };
        self.longest = self.longest.max(length);
        self.rows += 1;
        self.total += length;
    }
}

/// The rows of a source that a run uses.
pub(crate) struct Table {
    source: Box<dyn RowSource>,
    /// The source's index of each row of the table, unless the table has every row.
    chosen: Option<Vec<usize>>,
    len: usize,
    /// Whether a row may have images, and so be worth a thread of its own.
    pub has_media: bool,
    source_fingerprint: OnceLock<u32>,
}

impl Table {
    /// Takes at most `limit` rows: the first ones, or a random choice where there is a seed.
    pub fn new(
        source: Box<dyn RowSource>,
        limit: Option<usize>,
        seed: Option<u64>,
    ) -> Result<Self> {
        if source.is_empty() {
            return Err(Error::new(
                "data",
                "the dataset has no rows",
                "give it at least one file or row",
            ));
        }
        // As in verl, a limit of 0 is no limit.
        let limit = limit.filter(|limit| (1..source.len()).contains(limit));
        Ok(Self {
            chosen: limit.zip(seed).map(|(limit, seed)| order::subset(source.len(), limit, seed)),
            len: limit.unwrap_or(source.len()),
            source,
            has_media: false,
            source_fingerprint: OnceLock::new(),
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Changes with the source's rows, and with the choice among them.
    pub fn fingerprint(&self) -> u32 {
        let chosen = self.chosen.iter().flatten().map(|&index| index as u64);
        let source = *self.source_fingerprint.get_or_init(|| self.source.fingerprint());
        let whole = [source.into(), self.len as u64];
        fingerprint::of_numbers(whole.into_iter().chain(chosen))
    }

    /// Narrows the table to these of its rows.
    pub fn keep(&mut self, indices: &[usize]) {
        self.chosen = Some(indices.iter().map(|&index| self.in_source(index)).collect());
        self.len = indices.len();
    }

    /// Reads and converts rows. Bad ones are reported together.
    pub fn get<T: Send>(
        &self,
        indices: &[usize],
        convert: impl Fn(&Record) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut items = Vec::with_capacity(indices.len());
        self.visit(indices.iter().copied(), convert, |_, item| {
            items.push(item);
            ControlFlow::Continue(())
        })?;
        Ok(items)
    }

    /// Converts the rows that `scan` covers and hands each to `accept`, in order, with its index.
    /// A break ends [`Scan::Head`] early. Returns how many rows there were.
    pub fn scan<T: Send>(
        &self,
        scan: Scan,
        convert: impl Fn(&Record) -> Result<T> + Sync,
        mut accept: impl FnMut(usize, T) -> ControlFlow<()>,
    ) -> Result<usize> {
        let rows = match scan {
            Scan::Head => self.len.min(HEAD_ROWS),
            Scan::All | Scan::Decoded => self.len,
        };
        self.visit(0..rows, convert, |index, item| match accept(index, item) {
            ControlFlow::Break(()) if scan == Scan::Head => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        })
    }

    fn visit<T: Send>(
        &self,
        mut indices: impl ExactSizeIterator<Item = usize>,
        convert: impl Fn(&Record) -> Result<T> + Sync,
        mut accept: impl FnMut(usize, T) -> ControlFlow<()>,
    ) -> Result<usize> {
        let (mut problems, mut rows, mut bad) = (Problems::default(), 0, 0);
        let mut at_once = if self.has_media { cores() } else { ROWS_READ_AT_ONCE };
        'reading: while indices.len() > 0 {
            let chunk: Vec<usize> = indices.by_ref().take(at_once).collect();
            let records = self.read(&chunk)?;
            let largest = records.iter().flatten().map(|record| text_bytes(&record.row)).max();
            let fitting = BYTES_READ_AT_ONCE / largest.unwrap_or(0).max(1);
            at_once = fitting.max(cores()).min(ROWS_READ_AT_ONCE);
            let items = map_in_parallel(&records, self.has_media, |record| {
                convert(record.as_ref().map_err(Error::clone)?)
            });
            for (index, item) in chunk.into_iter().zip(items) {
                rows += 1;
                match item.map(|item| accept(index, item)) {
                    Ok(ControlFlow::Continue(())) => {}
                    Ok(ControlFlow::Break(())) => break 'reading,
                    Err(error) => {
                        bad += 1;
                        if bad <= BAD_ROWS_SHOWN {
                            problems.add(error);
                        }
                    }
                }
            }
        }
        if bad > BAD_ROWS_SHOWN {
            problems.add(Problem::new(
                "data",
                format!("{} among the {rows} checked", count(bad - BAD_ROWS_SHOWN, "more bad row")),
                "the same remedies may apply; --dry-run checks every row",
            ));
        }
        problems.finish().map(|()| rows)
    }

    /// The outer error concerns a whole file, and the inner ones a row each.
    fn read(&self, indices: &[usize]) -> Result<Vec<Result<Record>>> {
        let indices: Vec<usize> = indices.iter().map(|&index| self.in_source(index)).collect();
        let record = |(row, &index): (Row, &usize)| {
            let (location, folder) = (self.source.locate(index), self.source.folder(index).into());
            Ok(Record { row, location, folder })
        };
        if let Ok(rows) = self.source.rows(&indices) {
            return Ok(rows.into_iter().zip(&indices).map(record).collect());
        }
        let read_alone = |index: &usize| match self.source.rows(&[*index]) {
            Ok(mut rows) => Ok(record((rows.remove(0), index))),
            Err(error) if error.problems()[0].subject == self.source.locate(*index) => {
                Ok(Err(error))
            }
            Err(error) => Err(error),
        };
        indices.iter().map(read_alone).collect()
    }

    fn in_source(&self, index: usize) -> usize {
        self.chosen.as_ref().map_or(index, |chosen| chosen[index])
    }
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// The bytes of all text in a row, in which files are `data:` URIs.
fn text_bytes(row: &Row) -> usize {
    fn of(value: &Value) -> usize {
        match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(of).sum(),
            Value::Object(fields) => text_bytes(fields),
            _ => 0,
        }
    }
    row.values().map(of).sum()
}

/// Maps on scoped threads, which leave no pool behind to compete with the model's threads. The
/// caller may be the sampler's thread, so it takes no share of work that `is_heavy`.
fn map_in_parallel<A: Sync, B: Send>(
    items: &[A],
    is_heavy: bool,
    map: impl Fn(&A) -> B + Sync,
) -> Vec<B> {
    let threads = items.len().div_ceil(if is_heavy { 1 } else { ROWS_WORTH_A_THREAD }).min(cores());
    if threads <= 1 && !is_heavy {
        return items.iter().map(map).collect();
    }
    let next = AtomicUsize::new(0);
    let work = || {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        Vec::from_iter(places.map_while(|place| Some((place, map(items.get(place)?)))))
    };
    let mut results = thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        let joined = workers.into_iter().map(|worker| worker.join());
        Vec::from_iter(
            joined.flat_map(|done| done.unwrap_or_else(|cause| panic::resume_unwind(cause))),
        )
    });
    results.sort_unstable_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}
