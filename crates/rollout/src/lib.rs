//! Turns prompts into scored groups of episodes. It sees a `Sampler`, and never a tensor.

mod agents;
mod collect;
mod episode;
mod failures;
mod filter;
mod group;
pub mod hermes;
mod judge;
mod running;
#[cfg(test)]
mod tests;

pub use agents::{Agents, Call, Door, Gateway};
pub use collect::{Collected, Collector, Demand, Sampling, Watcher};
pub use episode::{Conduct, Event, History, Listener, Path, Question, Transcript};
pub use failures::{Cause, Failures, Floor, VOTE};
pub use filter::{Dropped, Filter};
pub use group::{Draw, Group, Sample};
pub use judge::Judge;
