//! A run's position in its data, as checkpoints store it.

use serde::{Deserialize, Serialize};

/// How far a run has drawn.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The rows drawn in the whole run.
    pub draws: u64,
    pub epoch: usize,
    pub position: usize,
}

/// What a checkpoint says of the epochs, besides the cursor.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SavedEpochs {
    /// A checksum of the rows and of their shuffling, which together give a position its meaning.
    pub order: u32,
    /// The rows that count towards `trainer.total_epochs`: one batch for each step. The cursor is
    /// ahead of this where dynamic sampling has dropped groups, or an epoch was cut short.
    pub trained: Cursor,
}

impl Cursor {
    /// The start of an epoch of which nothing has been drawn.
    pub fn at_new_epoch(self) -> Self {
        Self { epoch: self.epoch + usize::from(self.position > 0), position: 0, ..self }
    }
}
