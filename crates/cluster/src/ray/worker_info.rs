//! A worker's rank, node and process, as errors and `workers.json` name them.

use std::fmt;
use std::net::SocketAddr;

use serde_json::{Value, json};

#[derive(Debug, Clone)]
pub struct WorkerInfo {
    pub rank: usize,
    pub host: String,
    pub address: SocketAddr,
    pub pid: u32,
    /// The CPUs of its node, as Ray counts them.
    pub(super) node_cpus: usize,
    pub(super) is_on_driver_node: bool,
}

impl WorkerInfo {
    pub fn record(&self) -> Value {
        json!({"rank": self.rank, "host": self.host, "address": self.address.ip(), "pid": self.pid})
    }

    pub(super) fn node(&self) -> String {
        format!("{} ({})", self.host, self.address.ip())
    }
}

impl fmt::Display for WorkerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {} on {}, pid {}", self.rank, self.node(), self.pid)
    }
}
