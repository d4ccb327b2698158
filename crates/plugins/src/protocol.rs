//! What every kind of host replies, and what its callers are told.

use std::fmt::Display;
use std::time::Duration;

use ferl_base::Error;
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// One kind of host: the messages that are particular to it, and how it is treated.
pub trait Protocol: Sized + 'static {
    /// It displays as one line of JSON.
    type Request: Display + Send;
    /// The host's description of the plug-ins that it has loaded.
    type Ready: DeserializeOwned + Clone + Send + Sync;
    /// What a running call may ask of the driver.
    type Callback: DeserializeOwned + Send;
    type Output: DeserializeOwned + Send;

    /// The Python module that serves the requests.
    const MODULE: &str;
    /// The setting that limits the number of hosts, for error messages.
    const WORKERS_KEY: &str;
    /// How long a host has to exit by itself after its input ends, before it is killed.
    const EXIT_GRACE: Duration;
    /// Whether hosts send [`Reply::Begun`]. If so, a killed host's last replies are still read.
    const REPORTS_BEGUN: bool;

    /// The error for a host that ended while it loaded. `how` completes "the process ...".
    fn start_error(how: &str) -> Error;
}

/// A line of JSON from a host. Each `u64` is a call's id.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", bound = "")]
pub enum Reply<P: Protocol> {
    Ready(P::Ready),
    /// The plug-ins cannot be loaded.
    Refused(Error),
    /// The user's code is about to run for this call.
    Begun(u64),
    Callback {
        id: u64,
        request: P::Callback,
    },
    Finished {
        id: u64,
        outcome: P::Output,
    },
    /// A heartbeat, from a host that enforces its calls' time limits itself.
    Alive,
    /// A thread cannot be stopped, so the host should get no new episodes.
    Draining,
    /// The event loop cannot be freed from this call, or from code that belongs to no call.
    Stuck(Option<u64>),
}

/// A call gets any number of callbacks, and then one of the other two.
pub enum CallEvent<P: Protocol> {
    Callback(P::Callback),
    Finished(P::Output),
    Lost(Loss),
}

/// How a host was lost.
#[derive(Clone)]
pub enum Exit {
    StartFailed(Error),
    /// The text completes "the process ...", as in `"exited with status 1"`.
    Crashed(String),
    /// It overran its calls' time limit, and was killed.
    Stuck,
}

/// What the loss of a host means for one call.
pub struct Loss {
    pub exit: Exit,
    pub blame: Blame,
    /// Whether the user's code may have run for the call.
    pub had_begun: bool,
}

/// A call's part in the loss of its host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blame {
    /// The call had not begun.
    Queued,
    /// The call was running, but another is known to be the cause.
    Bystander,
    /// The call was one of several that were running.
    Suspect,
    /// The call is the cause, or no host can start, so a retry is of no use.
    Fatal,
}
