//! Starts workers on Ray, reaches them, and finds the cause when one is lost.
//!
//! Ray places the processes and tells how they ended. Requests go straight to each worker over TCP,
//! and tensors from worker to worker through torch.distributed.
//!
//! On the driver, a [`Cluster`] is connected to and then hires a [`Crew`]. A worker's process runs
//! [`serve`].

mod crew;
mod fault;
mod group;
mod launch;
mod line;
mod link;
mod machine;
mod monitor;
mod ray;
mod relay;
mod serve;
mod shape;
mod vitals;
mod wire;

pub use crew::{Crew, Member, Needed};
pub use fault::{Cause, Fault};
pub use group::WorkerGroup;
pub use launch::{Cluster, Site, Waiting};
pub use machine::{Gpu, Machine};
pub use ray::Node;
pub use serve::{Torch, serve};
pub use shape::Shape;

/// A time limit from the settings. One of over a year is as good as none, and cannot overflow a clock.
fn seconds(limit_s: f64) -> std::time::Duration {
    std::time::Duration::from_secs_f64(limit_s.clamp(0.001, 365.0 * 86_400.0))
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> ferl_base::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(|error| {
        let remedy = "raise the limit on processes (ulimit -u)";
        ferl_base::Error::new("workers", format!("cannot start a thread: {error}"), remedy)
    })
}
