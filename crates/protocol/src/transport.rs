//! How the driver reaches workers in other processes.

use std::ops::Range;
use std::time::Duration;

use ferl_base::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Completion, Reply, Request, Token};

/// What a burst of the sampler's passes has brought.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub completions: Vec<Completion>,
    pub tokens: Vec<Token>,
    /// The blocks of the worker's KV pool, if it has one now. They may be fewer than were planned.
    pub kv_blocks: Option<usize>,
}

/// Why a worker has no reply to a request.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Failure {
    Own(Error),
    /// An exchange with other workers failed, so the cause may lie with one of them.
    Collective(Error),
    /// Its own error made it leave a pass of a split model. The replica's other workers have begun
    /// collectives that any later one would pair with, so none of them can serve again.
    OutOfSync(Error),
}

/// What a worker says to the oldest request that it has not answered.
#[derive(Debug)]
pub struct Answer {
    pub rank: usize,
    /// A failure concerns only this worker and those of its mesh.
    pub reply: Result<Reply, Failure>,
}

/// Each worker serves its requests one at a time, in the order of sending, and answers them all.
///
/// An error from either method means that the workers are lost, and says why. That is also how a
/// [`Failure::Collective`] is reported.
pub trait Transport {
    /// Queues `request` for each of `ranks`, however busy they are.
    fn send(&mut self, ranks: Range<usize>, request: &Request) -> Result<()>;
    /// The next answer of any worker, or `None` if none comes within `wait`.
    fn receive(&mut self, wait: Duration) -> Result<Option<Answer>>;
}
