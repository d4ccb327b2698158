//! What both kinds of dataset share: the choice of rows, and the check at start-up.

use std::num::NonZero;
use std::{panic, thread};

use ferl_base::{Error, Problem, Problems, Result, count};

use crate::columns::Record;
use crate::source::fingerprint;
use crate::{RowSource, order};

const HEAD_ROWS: usize = 10_000;
const ROWS_READ_AT_ONCE: usize = 512;
const ROWS_WORTH_A_THREAD: usize = 32;
const BAD_ROWS_SHOWN: usize = 5;

/// How much of a dataset is checked when it is opened. The rest is checked as it is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scan {
    /// The first 10,000 rows.
    Head,
    All,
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
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Changes with the source's rows, and with the choice among them.
    pub fn fingerprint(&self) -> u32 {
        let chosen = self.chosen.iter().flatten().map(|&index| index as u64);
        let whole = [self.source.fingerprint().into(), self.len as u64];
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
        self.visit(indices.iter().copied(), convert, |_, item| items.push(item))?;
        Ok(items)
    }

    /// Converts the rows that `scan` covers and hands each to `accept`, in order, with its index.
    /// Returns how many there were.
    pub fn scan<T: Send>(
        &self,
        scan: Scan,
        convert: impl Fn(&Record) -> Result<T> + Sync,
        accept: impl FnMut(usize, T),
    ) -> Result<usize> {
        let rows = match scan {
            Scan::Head => self.len.min(HEAD_ROWS),
            Scan::All => self.len,
        };
        self.visit(0..rows, convert, accept).map(|()| rows)
    }

    fn visit<T: Send>(
        &self,
        mut indices: impl ExactSizeIterator<Item = usize>,
        convert: impl Fn(&Record) -> Result<T> + Sync,
        mut accept: impl FnMut(usize, T),
    ) -> Result<()> {
        let rows = indices.len();
        let mut problems = Problems::default();
        let mut bad = 0;
        while indices.len() > 0 {
            let chunk: Vec<usize> = indices.by_ref().take(ROWS_READ_AT_ONCE).collect();
            let records = self.read(&chunk)?;
            let items =
                map_in_parallel(&records, |record| convert(record.as_ref().map_err(Error::clone)?));
            for (index, item) in chunk.into_iter().zip(items) {
                match item {
                    Ok(item) => accept(index, item),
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
        problems.finish()
    }

    /// The outer error concerns a whole file, and the inner ones a row each.
    fn read(&self, indices: &[usize]) -> Result<Vec<Result<Record>>> {
        let indices: Vec<usize> = indices.iter().map(|&index| self.in_source(index)).collect();
        let locations = indices.iter().map(|&index| self.source.locate(index));
        if let Ok(rows) = self.source.rows(&indices) {
            let records = rows.into_iter().zip(locations);
            return Ok(records.map(|(row, location)| Ok(Record { row, location })).collect());
        }
        let read_alone = |(&index, location): (&usize, String)| match self.source.rows(&[index]) {
            Ok(mut rows) => Ok(Ok(Record { row: rows.remove(0), location })),
            Err(error) if error.problems()[0].subject == location => Ok(Err(error)),
            Err(error) => Err(error),
        };
        indices.iter().zip(locations).map(read_alone).collect()
    }

    fn in_source(&self, index: usize) -> usize {
        self.chosen.as_ref().map_or(index, |chosen| chosen[index])
    }
}

/// Maps on scoped threads, which leave no pool behind to compete with the model's threads.
fn map_in_parallel<A: Sync, B: Send>(items: &[A], map: impl Fn(&A) -> B + Sync) -> Vec<B> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let mut shares = items.chunks(items.len().div_ceil(threads).max(ROWS_WORTH_A_THREAD));
    let map_share = |share: &[A]| share.iter().map(&map).collect::<Vec<B>>();
    thread::scope(|scope| {
        let own = shares.next().unwrap_or_default();
        let others: Vec<_> = shares.map(|share| scope.spawn(|| map_share(share))).collect();
        let mut results = map_share(own);
        for other in others {
            results.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        }
        results
    })
}
