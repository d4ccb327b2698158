//! The transport, seen as one queue of requests for each replica of any mesh of the workers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferl_base::{Error, Result};
use ferl_protocol::{Answer, Failure, Meanwhile, Mesh, Reply, Request, Transport};

/// How often the transport is polled. The deadlines are the transport's own.
const WAIT: Duration = Duration::from_millis(5);
/// How long the others get to finish after a worker's error, before they count as stuck on it.
const GRACE: Duration = Duration::from_secs(60);

pub struct Replicas {
    transport: Box<dyn Transport>,
    /// For each rank's unanswered requests, the replica that it replies for, if it is its first.
    unanswered: Vec<VecDeque<Option<usize>>>,
    /// A worker's error, until all workers are known to be ready for more.
    failure: Option<Error>,
    /// An error after which the workers will never be ready for more.
    loss: Option<Error>,
}

impl Replicas {
    pub fn new(workers: usize, transport: Box<dyn Transport>) -> Self {
        Self { transport, unanswered: vec![VecDeque::new(); workers], failure: None, loss: None }
    }

    pub fn is_busy(&self) -> bool {
        self.unanswered.iter().any(|requests| !requests.is_empty())
    }

    pub fn send(&mut self, mesh: Mesh, replica: usize, request: &Request) -> Result<()> {
        let ranks = replica * mesh.replica_size()..(replica + 1) * mesh.replica_size();
        for rank in ranks.clone() {
            self.unanswered[rank].push_back((rank == ranks.start).then_some(replica));
        }
        self.transport.send(ranks, request)
    }

    /// The next reply of a replica's first worker, which replies for all, unless `wait` passes with
    /// no answer or there is none to come. The other workers can add only an error.
    pub fn receive(&mut self, wait: Duration) -> Result<Option<(usize, Reply)>> {
        while self.is_busy()
            && let Some((replica, reply)) = self.next_answer(wait)?
        {
            let reply = reply.inspect_err(|error| self.failure = Some(error.clone()))?;
            if let Some(replica) = replica {
                return Ok(Some((replica, reply)));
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

    /// A worker's reply or its own error, with the replica that it replies for.
    fn next_answer(&mut self, wait: Duration) -> Result<Option<(Option<usize>, Result<Reply>)>> {
        let answer = self.transport.receive(wait).and_then(|answer| {
            let Some(Answer { rank, reply }) = answer else { return Ok(None) };
            let replica = self.unanswered[rank].pop_front().flatten();
            match reply {
                Ok(reply) => Ok(Some((replica, Ok(reply)))),
                Err(Failure::Own(error)) => Ok(Some((replica, Err(error)))),
                Err(Failure::Collective(error) | Failure::OutOfSync(error)) => Err(error),
            }
        });
        answer.inspect_err(|error| self.loss = Some(error.clone()))
    }
}
