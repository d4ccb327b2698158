//! A worker's rank, node and process, as errors and `workers.json` name them.

use std::fmt;
use std::net::SocketAddr;

use serde_json::{Value, json};

use super::shape::WorkerKind;

#[derive(Debug, Clone)]
pub struct WorkerInfo {
    /// Among the workers of both sides.
    pub rank: usize,
    pub side: WorkerKind,
    /// The rank that users are told.
    pub rank_in_side: usize,
    pub host: String,
    pub address: SocketAddr,
    pub pid: u32,
    /// Among the job's nodes.
    pub(super) node_index: usize,
    /// The CPUs of its node, as Ray counts them.
    pub(super) node_cpus: usize,
    pub(super) is_on_driver_node: bool,
}

impl WorkerInfo {
    pub fn record(&self) -> Value {
        let Self { rank_in_side, host, address, pid, .. } = self;
        let mut record =
            json!({"rank": rank_in_side, "host": host, "address": address.ip(), "pid": pid});
        if self.side != WorkerKind::Both {
            record["side"] = json!(self.side.noun());
        }
        record
    }

    pub(super) fn node(&self) -> String {
        format!("{} ({})", self.host, self.address.ip())
    }
}

impl fmt::Display for WorkerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} on {}, pid {}", self.side.noun(), self.rank_in_side, self.node(), self.pid)
    }
}
