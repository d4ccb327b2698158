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
/// Each thread holds a whole decoded picture, so memory must not grow with the number of cores.
const DECODING_THREADS: usize = 8;
const ROWS_WORTH_A_THREAD: usize = 32;
const BAD_ROWS_SHOWN: usize = 5;
/// A bad row may cost a download's whole timeout, so reading ends after this many.
const BAD_ROWS_READ: usize = 20;

/// How much of a dataset is checked when it is opened. The rest is checked as it is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scan {
    /// The first 10,000 rows, or fewer if they have many images. All rows that are generated.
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
        let scan = if scan == Scan::Head && self.source.is_generated() { Scan::All } else { scan };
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
        let failures = AtomicUsize::new(0);
        'reading: while indices.len() > 0 && bad < BAD_ROWS_READ {
            let (chunk, records) = self.read_chunk(&mut indices)?;
            let is_wanted = || failures.load(Ordering::Relaxed) < BAD_ROWS_READ;
            let items = map_in_parallel(&records, self.has_media, is_wanted, |record| {
                let item = record.as_ref().map_err(Error::clone).and_then(&convert);
                failures.fetch_add(usize::from(item.is_err()), Ordering::Relaxed);
                item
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
                        } else if bad == BAD_ROWS_READ {
                            break 'reading;
                        }
                    }
                }
            }
        }
        if bad > BAD_ROWS_SHOWN {
            problems.add(Problem::new(
                "data",
                format!("{} among the {rows} checked", count(bad - BAD_ROWS_SHOWN, "more bad row")),
                format!("the same remedies may apply; a check ends after {BAD_ROWS_READ} bad rows"),
            ));
        }
        problems.finish().map(|()| rows)
    }

    /// The next of `indices`, and their rows. A row's size is known only once it is read, so those
    /// that may hold images are read a few at a time.
    fn read_chunk(
        &self,
        indices: &mut impl ExactSizeIterator<Item = usize>,
    ) -> Result<(Vec<usize>, Vec<Result<Record>>)> {
        let step = if self.has_media { DECODING_THREADS } else { ROWS_READ_AT_ONCE };
        let (mut chunk, mut records, mut bytes) = (Vec::new(), Vec::new(), 0);
        while indices.len() > 0 && chunk.len() < ROWS_READ_AT_ONCE && bytes < BYTES_READ_AT_ONCE {
            let start = chunk.len();
            chunk.extend(indices.by_ref().take(step));
            records.extend(self.read(&chunk[start..])?);
            bytes += records[start..].iter().flatten().map(|it| bytes_of(&it.row)).sum::<usize>();
        }
        Ok((chunk, records))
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

/// Roughly the memory that a row takes. Its files are `data:` URIs or lists of numbers.
fn bytes_of(row: &Row) -> usize {
    fn of(value: &Value) -> usize {
        size_of::<Value>()
            + match value {
                Value::String(text) => text.len(),
                Value::Array(items) => items.iter().map(of).sum(),
                Value::Object(fields) => bytes_of(fields),
                _ => 0,
            }
    }
    row.values().map(of).sum()
}

/// Maps on scoped threads, which leave no pool behind to compete with the model's threads. The
/// caller may be the sampler's thread, so it takes no share of work that `is_heavy`. Once no more
/// `is_wanted`, the items that were begun are finished, so the results are those of a prefix.
fn map_in_parallel<A: Sync, B: Send>(
    items: &[A],
    is_heavy: bool,
    is_wanted: impl Fn() -> bool + Sync,
    map: impl Fn(&A) -> B + Sync,
) -> Vec<B> {
    let threads = match is_heavy {
        true => items.len().min(DECODING_THREADS),
        false => items.len().div_ceil(ROWS_WORTH_A_THREAD),
    };
    let threads = threads.min(cores());
    if threads <= 1 && !is_heavy {
        return items.iter().take_while(|_| is_wanted()).map(map).collect();
    }
    let next = AtomicUsize::new(0);
    let work = || {
        let places =
            std::iter::from_fn(|| is_wanted().then(|| next.fetch_add(1, Ordering::Relaxed)));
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{assert_mentions, memory, write};
    use crate::{Split, open_environments};

    fn with_media(source: Box<dyn RowSource>) -> Table {
        Table { has_media: true, ..Table::new(source, None, None).unwrap() }
    }

    #[test]
    fn every_kind_of_check_ends_after_a_few_bad_rows() {
        let table = with_media(memory(vec![json!({}); 1000]));
        for scan in [Scan::Head, Scan::All, Scan::Decoded] {
            let tried = AtomicUsize::new(0);
            let fail = |record: &Record| -> Result<()> {
                tried.fetch_add(1, Ordering::Relaxed);
                Err(record.error("images", "is unreachable", "fix it"))
            };
            let result = table.scan(scan, fail, |_, ()| ControlFlow::Continue(()));
            assert_mentions(result, "15 more bad rows among the 20 checked");
            assert!(tried.into_inner() <= BAD_ROWS_READ + DECODING_THREADS);
        }
    }

    #[test]
    fn large_rows_after_small_ones_are_read_a_few_at_a_time() {
        let size = BYTES_READ_AT_ONCE / DECODING_THREADS;
        for file in [json!("x".repeat(size)), json!(vec![0; size / size_of::<Value>()])] {
            let mut rows = vec![json!({}); ROWS_READ_AT_ONCE];
            rows.extend(vec![json!({"images": file}); 2 * DECODING_THREADS]);
            let table = with_media(memory(rows));
            let mut indices = 0..table.len();
            let lengths = [(); 3].map(|()| table.read_chunk(&mut indices).unwrap().1.len());
            assert_eq!(lengths, [ROWS_READ_AT_ONCE, DECODING_THREADS, DECODING_THREADS]);
        }
    }

    #[test]
    fn a_list_of_environments_is_checked_to_its_end() {
        let folder = tempfile::tempdir().unwrap();
        let list = format!("envs: [{{name: A, n_envs: {HEAD_ROWS}}}, {{name: B, n_envs: 1}}]");
        let source = open_environments(&[write(&folder, "envs.yaml", list)], Split::Training, 0);
        let table = with_media(source.unwrap());
        let checked = table.scan(Scan::Head, |_| Ok(()), |_, ()| ControlFlow::Continue(()));
        assert_eq!(checked.unwrap(), HEAD_ROWS + 1);
    }
}
