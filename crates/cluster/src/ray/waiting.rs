//! What every wait for Ray or a worker shares: it can be interrupted, and it has a deadline.

use std::time::Duration;

use ferl_base::{Error, Result};

/// How often a wait looks for an interruption.
pub const POLL_PERIOD: Duration = Duration::from_millis(100);

/// Lets the run interrupt a wait, and show the user what a long one is for.
pub trait Waiting {
    fn is_interrupted(&self) -> bool;
    fn note(&self, text: &str);
}

pub fn check_interrupt(waiting: &dyn Waiting) -> Result<()> {
    match waiting.is_interrupted() {
        true => Err(Error::new("workers", "interrupted", "run the command again to go on")),
        false => Ok(()),
    }
}

pub fn unexpected_reply() -> Error {
    Error::internal("workers", "a reply came that belongs to another request")
}

/// A time limit from the settings. One of over a year is as good as none, and cannot overflow a
/// clock.
pub fn seconds(limit_s: f64) -> Duration {
    Duration::from_secs_f64(limit_s.clamp(0.001, 365.0 * 86_400.0))
}
