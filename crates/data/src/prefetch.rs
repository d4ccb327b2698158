//! Reads the rows that a run is about to draw, so that their images are decoded during the step.
//!
//! Nothing but time depends on it. A row that fails is passed over, and fails again when it is drawn.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use ferl_base::Result;

/// Prompts or examples by index.
#[expect(clippy::len_without_is_empty, reason = "an empty set does not open")]
pub trait Dataset: Send + Sync + 'static {
    type Item: Clone + Send + 'static;

    fn len(&self) -> usize;

    /// The items at these indices, which are below [`len`](Self::len).
    fn get(&self, indices: &[usize]) -> Result<Vec<Self::Item>>;

    fn has_media(item: &Self::Item) -> bool;
}

/// A series of draws from a dataset. Until one has shown media, it keeps nothing and has no thread.
pub struct Prefetcher<D: Dataset> {
    dataset: Arc<D>,
    state: RefCell<State<D::Item>>,
}

struct State<T> {
    has_media: bool,
    /// By the number of their draw.
    ready: BTreeMap<u64, T>,
    job: Option<Job<T>>,
}

struct Job<T> {
    is_cancelled: Arc<AtomicBool>,
    thread: JoinHandle<Vec<(u64, T)>>,
}

impl<D: Dataset> Prefetcher<D> {
    pub fn new(dataset: Arc<D>) -> Self {
        let state = State { has_media: false, ready: BTreeMap::new(), job: None };
        Self { dataset, state: state.into() }
    }

    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// The items of `draws`, whose rows `row_of` gives. The `window` draws that follow are then read
    /// in the background, and as many before them are kept, in case they are drawn again.
    pub fn get(
        &self,
        draws: Range<u64>,
        window: usize,
        row_of: impl Fn(u64) -> Option<usize>,
    ) -> Result<Vec<D::Item>> {
        let mut state = self.state.borrow_mut();
        let items = state.take(&*self.dataset, draws.clone(), &row_of)?;
        if state.has_media {
            let (next, window) = (draws.end, window as u64);
            state
                .ready
                .retain(|draw, _| (next.saturating_sub(window)..next + window).contains(draw));
            state.job =
                Job::start(self.dataset.clone(), state.missing(next..next + window, row_of));
        }
        Ok(items)
    }

    /// The same for one pass over the dataset in its own order.
    pub fn in_order(&self, rows: Range<usize>, window: usize) -> Result<Vec<D::Item>> {
        let row_of = |draw| Some(draw as usize).filter(|&row| row < self.dataset.len());
        self.get(rows.start as u64..rows.end as u64, window, row_of)
    }
}

impl<T: Clone> State<T> {
    fn take<D: Dataset<Item = T>>(
        &mut self,
        dataset: &D,
        draws: Range<u64>,
        row_of: &impl Fn(u64) -> Option<usize>,
    ) -> Result<Vec<T>> {
        self.settle();
        let (missing, rows): (Vec<_>, Vec<_>) =
            self.missing(draws.clone(), row_of).into_iter().unzip();
        let items = match dataset.get(&rows) {
            // An error counts the rows that were read, so it must come from reading them all.
            Err(_) if self.ready.range(draws.clone()).next().is_some() => {
                return dataset.get(&Vec::from_iter(draws.filter_map(row_of)));
            }
            items => items?,
        };
        self.has_media |= items.iter().any(D::has_media);
        if !self.has_media {
            return Ok(items);
        }
        self.ready.extend(missing.into_iter().zip(items));
        Ok(self.ready.range(draws).map(|(_, item)| item.clone()).collect())
    }

    /// The draws that are not ready, with their rows.
    fn missing(
        &self,
        draws: Range<u64>,
        row_of: impl Fn(u64) -> Option<usize>,
    ) -> Vec<(u64, usize)> {
        let missing = draws.filter(|draw| !self.ready.contains_key(draw));
        missing.filter_map(|draw| Some((draw, row_of(draw)?))).collect()
    }
}

impl<T> State<T> {
    /// Ends the job after the rows that it is at, and takes what it has read.
    fn settle(&mut self) {
        if let Some(Job { is_cancelled, thread }) = self.job.take() {
            is_cancelled.store(true, Ordering::Relaxed);
            // A row that panics does so again when it is drawn.
            self.ready.extend(thread.join().unwrap_or_default());
        }
    }
}

/// A processor may be Python's, which no thread may call once the run is over.
impl<T> Drop for State<T> {
    fn drop(&mut self) {
        self.settle();
    }
}

impl<T: Send + 'static> Job<T> {
    /// `None` if there is nothing to read, or no thread to be had.
    fn start<D: Dataset<Item = T>>(dataset: Arc<D>, draws: Vec<(u64, usize)>) -> Option<Self> {
        draws.first()?;
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let is_wanted = {
            let is_cancelled = is_cancelled.clone();
            move || !is_cancelled.load(Ordering::Relaxed)
        };
        let read_all = move || {
            // Half the cores, since the model's threads are at work too.
            let at_once = thread::available_parallelism().map_or(1, NonZero::get).div_ceil(2);
            let read = |draws: &[(u64, usize)]| {
                let (draws, rows): (Vec<_>, Vec<_>) = draws.iter().copied().unzip();
                draws.into_iter().zip(dataset.get(&rows).unwrap_or_default())
            };
            draws.chunks(at_once).take_while(|_| is_wanted()).flat_map(read).collect()
        };
        let thread = thread::Builder::new().name("ferl-prefetch".into()).spawn(read_all).ok()?;
        Some(Self { is_cancelled, thread })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use ferl_base::Error;

    use super::*;
    use crate::testing::message_of;

    /// A row is its own index. Row 13 is bad, and those from `first_with_media` on have media.
    struct Numbers {
        first_with_media: usize,
        read: Mutex<Vec<usize>>,
    }

    impl Dataset for Numbers {
        type Item = (usize, bool);

        fn len(&self) -> usize {
            16
        }

        fn get(&self, indices: &[usize]) -> Result<Vec<Self::Item>> {
            if indices.contains(&13) {
                return Err(Error::new("row 13", format!("is bad among {}", indices.len()), ""));
            }
            self.read.lock().unwrap().extend(indices);
            Ok(indices.iter().map(|&row| (row, row >= self.first_with_media)).collect())
        }

        fn has_media(item: &Self::Item) -> bool {
            item.1
        }
    }

    fn prefetcher(first_with_media: usize) -> Prefetcher<Numbers> {
        Prefetcher::new(Arc::new(Numbers { first_with_media, read: Mutex::default() }))
    }

    /// The rows of `draws`, and all that have been read once the background is idle.
    fn draw(prefetcher: &Prefetcher<Numbers>, draws: Range<usize>) -> (Vec<usize>, Vec<usize>) {
        let items = prefetcher.in_order(draws, 4).unwrap();
        while prefetcher.state.borrow().job.as_ref().is_some_and(|job| !job.thread.is_finished()) {
            thread::yield_now();
        }
        (items.iter().map(|item| item.0).collect(), prefetcher.dataset.read.lock().unwrap().clone())
    }

    #[test]
    fn each_draw_is_read_once_and_ahead_and_an_error_waits_for_its_draw() {
        let prefetcher = prefetcher(0);
        assert_eq!(draw(&prefetcher, 0..4), (vec![0, 1, 2, 3], Vec::from_iter(0..8)));
        // Dynamic sampling draws a few more, and the next step begins with one that it abandoned.
        assert_eq!(draw(&prefetcher, 4..6), (vec![4, 5], Vec::from_iter(0..10)));
        assert_eq!(draw(&prefetcher, 5..8), (vec![5, 6, 7], Vec::from_iter(0..12)));
        assert_eq!(prefetcher.state.borrow().ready.keys().next(), Some(&4));
        assert_eq!(draw(&prefetcher, 8..12).0, [8, 9, 10, 11]);
        assert!(message_of(prefetcher.in_order(12..16, 4)).contains("is bad among 4"));
    }

    #[test]
    fn rows_without_media_are_read_only_when_they_are_drawn() {
        let prefetcher = prefetcher(6);
        assert_eq!(draw(&prefetcher, 0..4).1, [0, 1, 2, 3]);
        assert_eq!(draw(&prefetcher, 4..8).1, Vec::from_iter(0..12));
    }
}
