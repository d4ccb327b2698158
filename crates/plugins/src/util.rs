//! Threads, locks and time limits.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferl_base::{Error, Result};

/// A time limit from the settings, capped at a year so that it fits in JSON and in an `Instant`.
pub fn seconds(limit_s: f64) -> Duration {
    Duration::from_secs_f64(limit_s.clamp(0.0, 365.0 * 86_400.0))
}

/// Ignores poisoning, so it suits only values that a panic cannot leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread. If there is none to be had, the error says to lower the setting `workers_key`.
pub fn spawn(
    name: &str,
    workers_key: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    // Python and SQLite both recurse as if they had a main thread's stack.
    let builder = thread::Builder::new().name(name.into()).stack_size(16 << 20);
    builder.spawn(work).map_err(|error| {
        let remedy = "lower it, or raise the limit on processes (ulimit -u)";
        Error::new(workers_key, format!("cannot start a thread: {error}"), remedy)
    })
}
