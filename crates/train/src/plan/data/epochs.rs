//! The order in which a run draws its rows, and how many steps its epochs last.

use std::ops::Range;

use ferl_base::{Error, Result, count};
use ferl_data::{Dataset, Prefetcher, RowOrder};
use ferl_runs::{Cursor, SavedEpochs};

/// A dataset as an endless series of draws. As in verl, each epoch drops its last partial batch.
#[derive(Clone, Copy)]
pub(crate) struct Epochs {
    order: RowOrder,
    order_checksum: u32,
    /// Draws in one epoch.
    len: usize,
    batch: usize,
    /// The step that this start of the run follows, and the rows that were trained on by then.
    start: (u64, Cursor),
}

impl Epochs {
    /// `seed` is `None` for the rows' own order.
    pub fn new(rows: usize, fingerprint: u32, batch: usize, seed: Option<u64>) -> Result<Self> {
        if rows < batch {
            return Err(Error::new(
                "data.train_batch_size",
                format!("a batch of {batch} is more than the dataset's {}", count(rows, "row")),
                format!("set data.train_batch_size={rows} or less"),
            ));
        }
        let order = serde_json::json!([rows, fingerprint, seed]).to_string();
        Ok(Self {
            order: RowOrder::new(rows, seed.is_some(), seed.unwrap_or(0)),
            order_checksum: crc32fast::hash(order.as_bytes()),
            len: rows / batch * batch,
            batch,
            start: (0, Cursor::default()),
        })
    }

    /// Goes on after `step`. A checkpoint with no `saved` epochs took every step with `old_batch`.
    pub fn resume(&mut self, step: u64, saved: Option<SavedEpochs>, old_batch: usize) {
        let trained = || self.after(Cursor::default(), step as usize * old_batch);
        let mut trained = saved.map_or_else(trained, |saved| saved.trained);
        if saved.is_some_and(|saved| self.is_reordered(saved)) {
            // The new epoch is a whole one, in place of the one that was cut short.
            trained.position = 0;
        }
        self.start = (step, trained);
    }

    /// Whether positions that were saved with `saved` now name other rows.
    pub fn is_reordered(&self, saved: SavedEpochs) -> bool {
        saved.order != self.order_checksum
    }

    pub fn saved(&self, step: u64) -> SavedEpochs {
        let (start, trained) = self.start;
        let trained = self.after(trained, (step - start) as usize * self.batch);
        SavedEpochs { order: self.order_checksum, trained }
    }

    pub fn steps_per_epoch(&self) -> usize {
        self.len / self.batch
    }

    /// The step at which the rows of `epochs` epochs have been trained on, or `limit`.
    pub fn total_steps(&self, epochs: usize, limit: Option<usize>) -> u64 {
        let (start, trained) = self.start;
        let rows = epochs.saturating_sub(trained.epoch).saturating_mul(self.len);
        let steps = rows.saturating_sub(trained.position.min(self.len)) / self.batch;
        start.saturating_add(steps as u64).min(limit.map_or(u64::MAX, |limit| limit as u64))
    }

    pub fn after(&self, cursor: Cursor, draws: usize) -> Cursor {
        // The epoch may have shrunk since the cursor was saved.
        let position = cursor.position.min(self.len) + draws;
        Cursor {
            draws: cursor.draws + draws as u64,
            epoch: cursor.epoch + position / self.len,
            position: position % self.len,
        }
    }

    /// The items of these draws, counted from `cursor`. The images of `ahead` more are then decoded
    /// in the background.
    pub fn draw<D: Dataset>(
        &self,
        data: &Prefetcher<D>,
        cursor: Cursor,
        draws: Range<usize>,
        ahead: usize,
    ) -> Result<Vec<D::Item>> {
        let row_of = |draw: u64| {
            let at = self.after(cursor, (draw - cursor.draws) as usize);
            Some(self.order.index(at.epoch, at.position))
        };
        data.get(cursor.draws + draws.start as u64..cursor.draws + draws.end as u64, ahead, row_of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rows that two epochs of 64 train on, with a batch size for each start and its steps.
    fn rows_trained(starts: &[(usize, u64)]) -> usize {
        let (mut step, mut saved, mut rows) = (0, None, 0);
        for &(batch, steps) in starts {
            let mut epochs = Epochs::new(64, 0, batch, Some(1)).unwrap();
            epochs.resume(step, saved, batch);
            let last = epochs.total_steps(2, None).min(step + steps);
            rows += (last - step) as usize * batch;
            (step, saved) = (last, Some(epochs.saved(last)));
        }
        rows
    }

    #[test]
    fn epochs_count_rows_whatever_the_batch_size_becomes() {
        assert_eq!(rows_trained(&[(8, 99)]), 128);
        assert_eq!(rows_trained(&[(8, 4), (16, 99)]), 128);
        assert_eq!(rows_trained(&[(16, 5), (4, 4), (32, 99)]), 128);
        assert_eq!(rows_trained(&[(8, 3), (16, 99)]), 120);
    }

    #[test]
    fn other_rows_or_another_seed_are_another_order_and_another_batch_is_not() {
        let saved = Epochs::new(8, 5, 2, Some(1)).unwrap().saved(2);
        let differs = |rows, print, batch, seed| {
            Epochs::new(rows, print, batch, seed).unwrap().is_reordered(saved)
        };
        assert!(!differs(8, 5, 4, Some(1)));
        assert!(differs(10, 5, 2, Some(1)) && differs(8, 6, 2, Some(1)));
        assert!(differs(8, 5, 2, Some(2)) && differs(8, 5, 2, None));
    }
}
