//! Calls users' tools, interactions, environments and agents, which run in `ferl._host.agents`.
//!
//! [`AgentHosts`] loads them, and gives each episode a [`HostClient`], whose futures need no
//! particular executor.

mod client;
mod media;
mod protocol;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ferl_base::{Error, Result};
use ferl_plugins::{Launcher, PinnedPool, Supervisor, seconds};
use serde_json::{Map, Value};
use tokio::sync::watch;

pub(crate) use self::client::HostClient;
pub(crate) use self::media::EpisodeMedia;
pub use self::protocol::{AgentKind, AgentSetup, Catalogue, VisionSetup};
use self::protocol::{AgentProtocol, Method, Request};
pub(crate) use self::protocol::{
    GenerateRequest, LoopOutput, ResetResult, TokenOutput, ToolResult,
};

#[derive(Debug, Clone, Copy)]
pub struct HostLimits {
    pub processes: usize,
    /// For a tool call, an interaction's turn, a reset or a step.
    pub call_timeout_s: f64,
    /// For a whole custom loop or function, less the time in which sampling is paused.
    pub episode_timeout_s: f64,
}

/// The processes that hold the agents' plug-ins. None outlives the driver.
pub struct AgentHosts {
    pool: PinnedPool<AgentProtocol>,
    catalogue: Catalogue,
    limits: HostLimits,
    /// Whether sampling is paused for an update. That time is not on the clock of any episode.
    pub(crate) is_paused: watch::Sender<bool>,
}

impl AgentHosts {
    /// Loads every plug-in in a first process, and reports all their problems together.
    pub fn start(launcher: &Launcher, setup: AgentSetup, limits: HostLimits) -> Result<Arc<Self>> {
        let set_up = serde_json::to_string(&Request::SetUp(&setup)).map_err(|error| {
            Error::new("rollout.multi_turn", error.to_string(), "rename that file or folder")
        })?;
        let supervisor = Supervisor::processes(launcher.clone(), set_up);
        let (pool, catalogue) = PinnedPool::start(supervisor, limits.processes)?;
        Ok(Arc::new(Self { pool, catalogue, limits, is_paused: watch::Sender::new(false) }))
    }

    pub fn catalogue(&self) -> &Catalogue {
        &self.catalogue
    }

    /// `row` has the dataset's columns, and `raw_prompt`, `index`, `tools_kwargs` and
    /// `interaction_kwargs`. Nothing is sent before the first call.
    pub(crate) fn episode(self: &Arc<Self>, row: Map<String, Value>) -> HostClient {
        HostClient::new(self.clone(), row)
    }

    fn timeout_s(&self, method: &Method) -> f64 {
        let HostLimits { call_timeout_s, episode_timeout_s, .. } = self.limits;
        let timeout_s = if method.is_whole_episode() { episode_timeout_s } else { call_timeout_s };
        timeout_s.clamp(0.0, seconds(f64::MAX).as_secs_f64())
    }
}
