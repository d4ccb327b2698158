//! Turns prompts into scored groups of episodes. It sees a `Sampler`, and never a tensor.

mod agents;
mod collect;
mod episode;
mod executor;
mod failures;
mod filter;
pub mod formats;
mod group;
mod hosts;
mod reward_source;
mod stored;
#[cfg(test)]
mod tests;

pub use agents::{Agents, Endpoint, Gateway, GatewayEvent};
pub use collect::{
    BatchSpec, Collected, Collector, GroupRunner, Position, Progress, Prompts, Quota, Sampling,
};
pub use episode::{ChatPrompt, Counter, EpisodeStats, History, Listener, TokenPath, Trajectory};
pub use failures::{Cause, Failures, Floor, VOTE};
pub use filter::{Dropped, Filter, is_constant};
pub use group::{EpisodeGroup, IndexedPrompt, Sample};
pub use hosts::{AgentHosts, AgentKind, AgentSetup, Catalogue, HostLimits, VisionSetup};
pub use reward_source::RewardSource;
pub use stored::StoredGroups;
