//! The transport, seen as one queue of requests for each replica.

use std::time::{Duration, Instant};

use ferl_base::{Error, Result};
use ferl_protocol::{Answer, Failure, Meanwhile, Mesh, Reply, Request, Transport};

/// How often the transport is polled. The deadlines are the transport's own.
const WAIT: Duration = Duration::from_millis(5);
/// How long the others get to finish after a worker's error, before they count as stuck on it.
const GRACE: Duration = Duration::from_secs(60);

pub struct Replicas {
    pub mesh: Mesh,
    transport: Box<dyn Transport>,
    /// The number of requests that each rank has yet to answer.
    unanswered: Vec<usize>,
    /// A worker's error, until all workers are known to be ready for more.
    failure: Option<Error>,
    /// An error after which the workers will never be ready for more.
    loss: Option<Error>,
}

impl Replicas {
    pub fn new(mesh: Mesh, transport: Box<dyn Transport>) -> Self {
        Self { mesh, transport, unanswered: vec![0; mesh.workers()], failure: None, loss: None }
    }

    pub fn count(&self) -> usize {
        self.mesh.data
    }

    pub fn is_busy(&self) -> bool {
        self.unanswered.iter().any(|&count| count > 0)
    }

    pub fn send(&mut self, replica: usize, request: &Request) -> Result<()> {
        let ranks = replica * self.mesh.replica_size()..(replica + 1) * self.mesh.replica_size();
        self.unanswered[ranks.clone()].iter_mut().for_each(|count| *count += 1);
        self.transport.send(ranks, request)
    }

    /// The next reply of a replica's first worker, which replies for all, unless `wait` passes with
    /// no answer or there is none to come. The other workers can add only an error.
    pub fn receive(&mut self, wait: Duration) -> Result<Option<(usize, Reply)>> {
        while self.is_busy()
            && let Some((rank, reply)) = self.next_answer(wait)?
        {
            let reply = reply.inspect_err(|error| self.failure = Some(error.clone()))?;
            if rank.is_multiple_of(self.mesh.replica_size()) {
                return Ok(Some((rank / self.mesh.replica_size(), reply)));
            }
        }
        Ok(None)
    }

    /// As [`receive`](Self::receive), however long it takes, and runs `meanwhile` every few
    /// milliseconds. `None` once every request is answered.
    pub fn next(&mut self, meanwhile: Meanwhile) -> Result<Option<(usize, Reply)>> {
        while self.is_busy() {
            if let Some(reply) = self.receive(WAIT)? {
                return Ok(Some(reply));
            }
            meanwhile(None);
        }
        Ok(None)
    }

    /// After a worker's error, discards the answers that were under way, so that the weights can
    /// still be saved. Returns whether there had been one.
    pub fn recover(&mut self) -> Result<bool> {
        self.loss.clone().map_or(Ok(()), Err)?;
        let Some(error) = self.failure.clone() else { return Ok(false) };
        let start = Instant::now();
        while self.is_busy() {
            if start.elapsed() > GRACE {
                return Err(error);
            }
            self.next_answer(WAIT)?;
        }
        self.failure = None;
        Ok(true)
    }

    /// A rank with its reply, or with its own error.
    fn next_answer(&mut self, wait: Duration) -> Result<Option<(usize, Result<Reply>)>> {
        let answer = self.transport.receive(wait).and_then(|answer| {
            let Some(Answer { rank, reply }) = answer else { return Ok(None) };
            self.unanswered[rank] -= 1;
            match reply {
                Ok(reply) => Ok(Some((rank, Ok(reply)))),
                Err(Failure::Own(error)) => Ok(Some((rank, Err(error)))),
                Err(Failure::Collective(error) | Failure::OutOfSync(error)) => Err(error),
            }
        });
        answer.inspect_err(|error| self.loss = Some(error.clone()))
    }
}
