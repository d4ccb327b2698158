//! Bounds on one row. Each lies far above real use, and turns a stall into a quick refusal.

use ferl_base::Bytes;

/// The largest row. Programming tasks keep up to about 100 MB of test cases in a row.
pub(crate) const MAX_ROW: Bytes = Bytes(256_000_000);

/// The most text that is tokenised, unless it is to be truncated: about two million tokens.
pub(crate) const MAX_CONVERSATION: Bytes = Bytes(8_000_000);

/// The deepest nesting of lists and mappings.
pub(crate) const MAX_DEPTH: usize = 64;
