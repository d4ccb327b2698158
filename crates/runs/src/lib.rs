//! A run's folder: its checkpoints, its metrics and the alerts that they raise.
//!
//! It knows no model, tokenizer or worker. A checkpoint's models are folders that the caller fills.

mod alerts;
mod changes;
mod checkpoint;
mod cursor;
mod files;
mod folder;
mod inputs;
mod lock;
mod metrics;
mod resume;
mod retention;
mod spec;
mod superseded;

pub use alerts::{Alert, Alerts};
pub use checkpoint::{Checkpoint, Fingerprints, GROUPS, Snapshot, latest_checkpoint, latest_in};
pub use cursor::{Cursor, SavedEpochs};
pub use files::{
    ERROR, FAULTS, IMAGES, METRICS, SETTINGS, WORKERS, append_line, preview_file, record_file,
    recorded_steps, write_atomically,
};
pub use folder::RunFolder;
pub use inputs::{Inputs, REWARD_FUNCTION, TRAINING_DATA, VALIDATION_DATA};
pub use lock::Lock;
pub use metrics::{Metrics, MetricsLine};
pub use resume::{ResumeSettings, find_resume};
pub use retention::SavedModel;
pub use spec::{RunInfo, RunSpec, Schedule};
pub use superseded::set_aside;

/// Shows messages to the user.
pub trait Console {
    fn note(&self, text: &str);
    fn warn(&self, text: &str);
}
