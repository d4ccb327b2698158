//! Runs users' tools, interactions, environments and agents in Python processes.
//!
//! [`Hosts`] loads them, and gives each episode a [`Remote`]. Its futures need no particular
//! executor. The Python side is `ferl._host.agents`.

mod hosts;
mod process;
mod protocol;
mod remote;
mod supervisor;

pub use hosts::{Hosts, Limits};
pub use protocol::{Answer, Ask, Catalogue, Idempotent, Kind, LoopOutput, Setup, ToolResult, Turn};
pub use remote::Remote;

#[cfg(test)]
mod tests;
