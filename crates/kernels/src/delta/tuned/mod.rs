//! The CPU's version. A task takes one key head through all stages, a chunk at a time, so that what
//! lies between the projections and the output stays in the core's cache.

mod head;
pub mod packed;
pub mod paged;
mod rule;
mod tokens;

/// The most tokens in a chunk. The work for each token grows with it, and the number of states that
/// a backward pass holds falls.
pub const CHUNK: usize = 32;
