//! Where rows come from, and the order in which a run draws them.

use std::path::{Path, PathBuf};

use ferl_base::{Error, Problem, Problems, Result, count};
use ferl_config::CustomClass;
use ferl_data::{MemoryRows, Order, Row, RowSource, open_files};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Host;

/// A dataset as the user gave it.
pub(crate) struct Rows<'a> {
    /// `train` or `val`.
    pub split: &'static str,
    pub files: &'a [PathBuf],
    pub in_memory: Option<Vec<Row>>,
    pub class: &'a CustomClass,
}

impl Rows<'_> {
    fn key(&self) -> String {
        format!("data.{}_files", self.split)
    }

    pub fn is_given(&self) -> bool {
        self.in_memory.is_some() || !self.files.is_empty()
    }

    /// `None` if there is nothing to open, or it is a class and no tokenizer could be found for it.
    pub fn open(
        self,
        is_required: bool,
        tokenizer: Option<&Path>,
        settings: &Value,
        host: &dyn Host,
    ) -> Result<Option<Box<dyn RowSource>>> {
        let key = self.key();
        if !self.is_given() {
            let missing = Error::new(
                &key,
                "is not set",
                format!("add {key}=FILE, a Parquet, JSON, JSON Lines or CSV file"),
            );
            return if is_required { Err(missing) } else { Ok(None) };
        }
        if let Some(rows) = self.in_memory {
            return Ok(Some(Box::new(MemoryRows::new(format!("{}_data", self.split), rows))));
        }
        if self.class.path.is_some() {
            return tokenizer
                .map(|folder| host.custom_dataset(self.class, self.files, folder, settings))
                .transpose();
        }
        let mut problems = Problems::default();
        for file in self.files.iter().filter(|file| !file.exists()) {
            let remedy = "check the path; a relative one starts at the working directory";
            problems.add(Problem::new(&key, format!("{} does not exist", file.display()), remedy));
        }
        problems.finish()?;
        open_files(self.files).map(Some)
    }
}

/// How far a run has drawn. This is all that an exact resume needs to know about the data.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// In the whole run.
    pub draws: u64,
    pub epoch: usize,
    pub position: usize,
}

/// A dataset as an endless series of draws. As in verl, each epoch drops its last partial batch.
pub(crate) struct Epochs {
    order: Order,
    /// Draws in one epoch.
    len: usize,
    pub steps_per_epoch: usize,
}

impl Epochs {
    pub fn new(rows: usize, batch: usize, shuffle: bool, seed: u64) -> Result<Self> {
        if rows < batch {
            return Err(Error::new(
                "data.train_batch_size",
                format!("a batch of {batch} is more than the dataset's {}", count(rows, "row")),
                format!("set data.train_batch_size={rows} or less"),
            ));
        }
        Ok(Self {
            order: Order::new(rows, shuffle, seed),
            len: rows / batch * batch,
            steps_per_epoch: rows / batch,
        })
    }

    pub fn total_steps(&self, epochs: usize, limit: Option<usize>) -> u64 {
        self.steps_per_epoch.saturating_mul(epochs).min(limit.unwrap_or(usize::MAX)) as u64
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

    /// The rows of these draws, counted from `cursor`.
    pub fn rows(&self, cursor: Cursor, draws: std::ops::Range<usize>) -> Vec<usize> {
        draws
            .map(|draw| self.after(cursor, draw))
            .map(|at| self.order.index(at.epoch, at.position))
            .collect()
    }
}
