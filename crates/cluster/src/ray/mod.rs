//! The driver's side of workers on Ray: their start, and the cause when one is lost.
//!
//! [`Cluster::connect`] is the one way to Ray, and [`Cluster::spawn`] gives the [`RayWorkers`].

mod fault;
mod launch;
mod monitor;
mod process;
mod shape;
mod waiting;
mod worker_info;
mod workers;

pub use fault::{Cause, Fault};
pub use launch::{Cluster, ClusterKind};
pub use process::Node;
pub use shape::{Shape, Topology, WorkerKind};
pub use waiting::Waiting;
pub use worker_info::WorkerInfo;
pub use workers::{RayWorkers, RequiredFile};
