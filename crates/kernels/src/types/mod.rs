//! The arguments and results that an operation shares with its versions for each backend.

mod adamw_step;
mod dispatch;
mod heads;
mod kv_cache;
mod rotary;
mod segment;
mod token_stats;

pub use adamw_step::AdamwStep;
pub use dispatch::Dispatch;
pub(crate) use dispatch::indices;
pub use heads::Heads;
pub use kv_cache::{BLOCK_TOKENS, KvBlocks, Span};
pub use rotary::{HeadNorms, Rotary, Rotation};
pub use segment::Segment;
pub use token_stats::{TokenGradient, TokenStats};
