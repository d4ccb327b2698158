//! Runs users' Python code in host processes, and survives their hangs and crashes.
//!
//! A [`Launcher`] starts a host on this machine or on another node, and a [`Supervisor`] watches
//! it. Two pools build on these: a [`JobQueue`] gives stateless calls, such as rewards, to any free
//! host, and a [`PinnedPool`] keeps an episode on the host that holds its state. What a call means
//! is up to a [`Protocol`].

mod failure;
mod launcher;
mod pinned;
mod protocol;
mod queue;
mod supervisor;
mod util;

pub use failure::{Failure, FailureKind};
pub use launcher::{
    BuiltinScorers, Ended, FileKind, Launcher, Nodes, PluginFile, PluginFiles, Process,
};
pub use pinned::PinnedPool;
pub use protocol::{Blame, CallEvent, Exit, Loss, Protocol, Reply};
pub use queue::{Capacity, JobProtocol, JobQueue, JobResult};
pub use supervisor::{Host, Supervisor};
pub use util::{lock, seconds};
