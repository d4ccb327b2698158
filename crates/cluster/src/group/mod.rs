//! Many workers that act as one. The driver's side of data and tensor parallelism.
//!
//! Work is divided among replicas. The workers of one replica get the same requests in the same
//! order, and that alone keeps them in step. Nothing here sees a tensor or a network.

mod balance;
mod dispatch;
mod media;
mod replicas;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use ferl_base::{Error, Result};
use ferl_protocol::{
    Completion, Meanwhile, PeakMemory, Progress, Reply, Request, Role, RouteSource, RouteTrees,
    Score, Scores, Sequence, TowerPasses, Transport, Update, Updated, Worker, WorkerSpec,
};

use self::balance::{Costs, balance};
use self::dispatch::Dispatcher;
use self::media::MediaRouter;
use self::replicas::Replicas;

/// How long `Advance` waits for a reply, before the driver gets back to its rewards and tools.
const ADVANCE_WAIT: Duration = Duration::from_millis(10);

/// All the workers of a layout, behind the interface of a single worker.
///
/// Requests about sampling return before the workers have served them, so their errors come later.
pub struct WorkerGroup {
    replicas: Replicas,
    dispatcher: Dispatcher,
    media: MediaRouter,
    /// What rows cost each loaded model.
    costs: BTreeMap<Role, Costs>,
}

impl WorkerGroup {
    /// `spec` is that of any of the workers.
    pub fn new(spec: &WorkerSpec, transport: Box<dyn Transport>) -> Self {
        let mesh = spec.rank.mesh;
        Self {
            replicas: Replicas::new(mesh, transport),
            dispatcher: Dispatcher::new(
                mesh.data,
                spec.sampler.max_sequences,
                spec.sampler.kv_blocks,
            ),
            media: MediaRouter::new(mesh.data),
            costs: BTreeMap::new(),
        }
    }

    /// After a worker's error, cancels all sampling so that the group can serve other requests.
    fn recover(&mut self) -> Result<()> {
        if self.replicas.recover()? {
            let cancel = self.dispatcher.reset();
            (0..self.replicas.count())
                .try_for_each(|replica| self.replicas.send(replica, &cancel))?;
        }
        Ok(())
    }

    /// Sends a request, after any of its images that the replica lacks.
    fn send(&mut self, replica: usize, request: &Request) -> Result<()> {
        let ahead = self.media.ahead_of(replica, request)?;
        ahead.iter().chain([request]).try_for_each(|request| self.replicas.send(replica, request))
    }

    fn drop_media(&mut self, first_ids: Vec<u32>) -> Result<()> {
        let requests = self.media.drop_items(first_ids, self.dispatcher.queued_prompts())?;
        requests.iter().try_for_each(|(replica, request)| self.replicas.send(*replica, request))
    }

    fn costs(&self, role: Role) -> Costs {
        self.costs.get(&role).copied().unwrap_or_default()
    }

    /// The indices of each replica's rows.
    fn shares(&self, rows: &[&Sequence], costs: Costs) -> Result<Vec<Vec<usize>>> {
        balance(rows, self.replicas.count(), costs, self.media.items())
    }

    fn refill(&mut self) -> Result<()> {
        self.dispatcher.refill();
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        let mut outbox = self.dispatcher.take_outbox().into_iter();
        outbox.try_for_each(|(replica, request)| self.send(replica, &request))
    }

    /// Passes a reply about sampling to the dispatcher, and returns any that someone awaits.
    fn route_reply(&mut self, replica: usize, reply: Reply) -> Option<Reply> {
        match reply {
            Reply::Sample(progress) => self.dispatcher.receive(replica, progress),
            Reply::Submit(()) | Reply::Cancel(()) | Reply::CancelSample(()) => {}
            Reply::AddMedia(()) | Reply::DropMedia(()) => {}
            other => return Some(other),
        }
        None
    }

    fn advance(&mut self) -> Result<Vec<Completion>> {
        self.recover()?;
        self.dispatcher.is_paused = false;
        self.refill()?;
        let mut wait = if self.dispatcher.has_progress() { Duration::ZERO } else { ADVANCE_WAIT };
        while let Some((replica, reply)) = self.replicas.receive(wait)? {
            self.route_reply(replica, reply);
            wait = Duration::ZERO;
        }
        self.refill()?;
        Ok(self.dispatcher.advance())
    }

    fn ask(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Reply>> {
        self.ask_while(requests, &mut |_| {})
    }

    /// Sends each replica its request, and returns their replies once every worker is done.
    fn ask_while(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        meanwhile: Meanwhile,
    ) -> Result<Vec<Reply>> {
        self.recover()?;
        for (replica, request) in requests.into_iter().enumerate() {
            self.send(replica, &request)?;
        }
        meanwhile(None);
        let mut replies = Vec::from_iter((0..self.replicas.count()).map(|_| None));
        while let Some((replica, reply)) = self.replicas.next(meanwhile)? {
            if let Some(reply) = self.route_reply(replica, reply) {
                replies[replica] = Some(reply);
            }
        }
        replies.into_iter().map(|reply| reply.ok_or_else(mismatch)).collect()
    }

    fn score(&mut self, score: &Score, meanwhile: Meanwhile) -> Result<Vec<Scores>> {
        let shares = self.shares(&Vec::from_iter(&score.sequences), self.costs(score.role))?;
        let requests = shares.iter().map(|rows| {
            let sequences = rows.iter().map(|&row| score.sequences[row].clone()).collect();
            Request::Score { score: Score { sequences, ..*score } }
        });
        let mut all = vec![Scores::default(); score.sequences.len()];
        for (reply, rows) in self.ask_while(requests, meanwhile)?.into_iter().zip(&shares) {
            let Reply::Score(scores) = reply else { return Err(mismatch()) };
            rows.iter().zip(scores).for_each(|(&row, scores)| all[row] = scores);
        }
        Ok(all)
    }

    /// The objective has the denominators of the whole mini-batch, so the replicas' gradients add up.
    fn update(&mut self, update: Update, meanwhile: Meanwhile) -> Result<Updated> {
        let sequences = Vec::from_iter(update.rows.iter().map(|(sequence, _)| sequence));
        let shares = self.shares(&sequences, self.costs(update.role).in_update())?;
        let requests = shares.into_iter().map(|rows| {
            let rows = rows.into_iter().map(|row| update.rows[row].clone()).collect();
            let objective = update.objective.clone();
            Request::Update { update: Box::new(Update { rows, objective, ..update }) }
        });
        let mut parts = self.ask_while(requests, meanwhile)?.into_iter().map(|reply| match reply {
            Reply::Update(updated) => Ok(updated),
            _ => Err(mismatch()),
        });
        let mut whole = parts.next().expect("a replica")?;
        for part in parts {
            let part = part?;
            whole.tally.merge(part.tally);
            whole.peak_bytes = whole.peak_bytes.max(part.peak_bytes);
        }
        Ok(whole)
    }

    fn take_routes(&mut self, source: RouteSource) -> Result<RouteTrees> {
        let mut all = RouteTrees::default();
        for reply in self.ask(vec![Request::TakeRoutes { source }; self.replicas.count()])? {
            let Reply::TakeRoutes(routes) = reply else { return Err(mismatch()) };
            all.merge(routes);
        }
        Ok(all)
    }

    /// The mean of the replicas' replies to `Work`. The workers of a replica have equal shares.
    fn work(&mut self) -> Result<f64> {
        let count = self.replicas.count();
        let seconds =
            self.ask(vec![Request::Work {}; count])?.into_iter().map(|reply| match reply {
                Reply::Work(seconds) => Ok(seconds / count as f64),
                _ => Err(mismatch()),
            });
        seconds.sum()
    }

    fn take_tower_passes(&mut self) -> Result<TowerPasses> {
        let mut all = TowerPasses::default();
        for reply in self.ask(vec![Request::TakeTowerPasses {}; self.replicas.count()])? {
            let Reply::TakeTowerPasses(passes) = reply else { return Err(mismatch()) };
            all += passes;
        }
        Ok(all)
    }

    /// A replica's first worker, which replies for it, holds the largest shard of every tensor.
    fn take_peak_memory(&mut self) -> Result<Option<PeakMemory>> {
        let replies = self.ask(vec![Request::TakePeakMemory {}; self.replicas.count()])?;
        let peaks = replies.into_iter().map(|reply| match reply {
            Reply::TakePeakMemory(peaks) => Ok(peaks),
            _ => Err(mismatch()),
        });
        Ok(peaks.collect::<Result<Vec<_>>>()?.into_iter().flatten().reduce(PeakMemory::max))
    }
}

impl Worker for WorkerGroup {
    fn call(&mut self, request: Request) -> Result<Reply> {
        self.call_while(request, &mut |_| {})
    }

    fn call_while(&mut self, request: Request, meanwhile: Meanwhile) -> Result<Reply> {
        if let Request::Load { load } = &request {
            self.costs.insert(load.role, Costs::of(load, self.replicas.mesh));
        }
        Ok(match request {
            // Rank 0 writes the files, so its reply is the one that knows of them.
            Request::Load { .. }
            | Request::Save { .. }
            | Request::Copy { .. }
            | Request::Publish { .. }
            | Request::PrepareTransfer { .. }
            | Request::Transfer {}
            | Request::RecordRoutes { .. }
            | Request::Profile { .. } => {
                self.ask_while(vec![request; self.replicas.count()], meanwhile)?.swap_remove(0)
            }
            // The bursts under way end first, and the next `Advance` returns what they finished.
            Request::Pause {} => {
                let mut replies =
                    self.ask_while(vec![request; self.replicas.count()], meanwhile)?;
                self.dispatcher.is_paused = true;
                replies.swap_remove(0)
            }
            Request::AddMedia { item } => {
                self.media.add(item);
                Reply::AddMedia(())
            }
            Request::DropMedia { first_ids } => Reply::DropMedia(self.drop_media(first_ids)?),
            Request::Submit { requests } => {
                self.recover()?;
                requests.into_iter().for_each(|request| self.dispatcher.submit(request));
                Reply::Submit(self.refill()?)
            }
            Request::Cancel { requests } => {
                self.dispatcher.cancel(&requests);
                Reply::Cancel(self.flush()?)
            }
            Request::CancelSample { request, sample } => {
                self.dispatcher.cancel_sample(request, sample);
                Reply::CancelSample(self.flush()?)
            }
            Request::Advance {} => Reply::Advance(self.advance()?),
            Request::TakeDrawn {} => Reply::TakeDrawn(self.dispatcher.take_drawn()),
            Request::Sample {} => {
                let completions = self.advance()?;
                let tokens = self.dispatcher.take_drawn().tokens;
                Reply::Sample(Progress { completions, tokens, kv_blocks: None })
            }
            Request::Score { score } => Reply::Score(self.score(&score, meanwhile)?),
            Request::TakeRoutes { source } => Reply::TakeRoutes(self.take_routes(source)?),
            Request::Update { update } => Reply::Update(self.update(*update, meanwhile)?),
            Request::Work {} => Reply::Work(self.work()?),
            Request::TakeTowerPasses {} => Reply::TakeTowerPasses(self.take_tower_passes()?),
            Request::TakePeakMemory {} => Reply::TakePeakMemory(self.take_peak_memory()?),
        })
    }
}

fn mismatch() -> Error {
    Error::internal("worker group", "a worker's reply is to another request")
}
