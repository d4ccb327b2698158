//! Scores responses, with the built-in scorers or with a user's reward function.
//!
//! [`Scorer`] is the way in. It works in the background, so sampling goes on meanwhile.

mod builtin;
mod overlong;
mod protocol;
mod route;
mod sample;
mod scorer;

pub use builtin::{builtin_scorers, call_builtin};
pub use overlong::Overlong;
pub use route::RewardFunction;
pub use sample::{Outcome, Reward, RewardInput};
pub use scorer::Scorer;

#[cfg(test)]
mod tests;
