//! Many workers as one.
//!
//! A [`WorkerGroup`] divides each request among its workers, through any `Transport`. Ray places
//! the workers' processes and tells how they ended. Requests go straight to each worker over TCP,
//! and tensors from worker to worker through torch.distributed. A worker's process runs [`serve`].
//! [`SeparateWorkers`] are two groups, of which one samples while the other learns.

mod group;
mod machine;
mod ray;
mod separate;
mod serve;
mod transport;

pub use group::WorkerGroup;
pub use machine::{Gpu, Machine};
pub use ray::*;
pub use separate::SeparateWorkers;
pub use serve::{Torch, serve};

fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> ferl_base::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(|error| {
        let remedy = "raise the limit on processes (ulimit -u)";
        ferl_base::Error::new("workers", format!("cannot start a thread: {error}"), remedy)
    })
}
