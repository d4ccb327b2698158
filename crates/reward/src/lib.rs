//! Scores responses: the built-in scorers, and the pool that runs users' reward functions.
//!
//! [`Scorer`] is the way in. It works in the background, so sampling goes on meanwhile.

#[macro_use]
mod builtin;
mod launcher;
mod overlong;
mod pool;
mod protocol;
mod sample;
mod scorer;
mod sql;

pub use builtin::call_builtin;
pub use launcher::{
    Ended, KillOnDrop, Launcher, Nodes, Process, Replies, Requests, Source, SourceKind, Sources,
};
pub use overlong::Overlong;
pub use pool::RewardFunction;
pub use sample::{Failure, FailureKind, Outcome, Reward, Sample};
pub use scorer::Scorer;

#[cfg(test)]
mod tests;
