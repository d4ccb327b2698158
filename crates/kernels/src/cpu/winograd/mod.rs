//! f32 matrix products with fewer multiplications, for a CPU whose adders would otherwise idle.
//!
//! Zen 3 and Zen 4 have two vector adders beside their two multipliers. Winograd's identity (1968)
//! gives them work: `a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1`, where the last two terms
//! belong to one operand each, and are summed once. Large products also take one step of Strassen's
//! method.
//!
//! Both methods add values that a plain product only multiplies. So each row of `a` and column of
//! `b` is first scaled to a length near 1, by a power of two, which is exact. A result's error is
//! then a few roundings of `|row| |column|`, however small these are beside the others. It can be
//! some tens if nearly all of a row's length is in two values that are paired.

mod operand;
mod repacked;
mod strassen;
#[cfg(test)]
mod tests;
mod tile;

pub(crate) use repacked::Repacked;
pub(crate) use strassen::{is_large, peak, strassen};

/// The rows of `a` that are packed side by side.
const A_LANES: usize = 8;
/// The columns of `b` that are packed side by side.
const B_LANES: usize = 16;
/// The most steps of a tile, at which a narrow one's operands still fit in an L1 cache of 32 KB. A
/// wide one does enough with each line to read them from the L2 cache.
const DEPTH: usize = 320;
