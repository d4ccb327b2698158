//! The arguments and results that an operation shares with its versions for each backend.

mod adamw_step;
mod dispatch;
mod heads;
mod kv_cache;
mod norm;
mod recurrence;
mod rotary;
mod segment;
mod state_slots;
mod token_stats;

pub use adamw_step::AdamwStep;
pub use dispatch::Dispatch;
pub(crate) use dispatch::indices;
pub use heads::Heads;
pub use kv_cache::{BLOCK_TOKENS, KvBlocks, Span};
pub use norm::Norm;
pub use recurrence::{DeltaHeads, Recurrence};
pub use rotary::{HeadNorms, Rotary, Rotation};
pub use segment::Segment;
pub use state_slots::{StateSlots, StateSpan};
pub use token_stats::{TokenGradient, TokenStats};
