//! Many workers that act as one. The driver's side of data and tensor parallelism.
//!
//! Work is divided among replicas. The workers of one replica get the same requests in the same
//! order, and that alone keeps them in step. Sampling goes by the replicas of the sampler's mesh, and
//! all else by the learner's. Nothing here sees a tensor or a network.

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
    Completion, Meanwhile, Mesh, PeakMemory, Progress, Reply, Request, Role, RouteSource,
    RouteTrees, Saved, Score, Scores, Sequence, TowerPasses, Transport, Update, Updated, Worker,
    WorkerSpec,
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
    learners: Mesh,
    samplers: Mesh,
    /// Its replicas hold the same images. Each is made of whole replicas of both meshes.
    viewers: Mesh,
    /// Where the meshes differ, whether the actor's weights were last sent into the sampler's.
    is_arranged_for_sampling: bool,
    dispatcher: Dispatcher,
    media: MediaRouter,
    /// What rows cost each loaded model.
    costs: BTreeMap<Role, Costs>,
}

impl WorkerGroup {
    /// `spec` is that of any of the workers.
    pub fn new(spec: &WorkerSpec, transport: Box<dyn Transport>) -> Self {
        let (learners, samplers) = (spec.rank.mesh, spec.sampling_mesh());
        let mut sizes = (1..).map(|count| count * learners.replica_size());
        let size = sizes.find(|size| size.is_multiple_of(samplers.replica_size())).expect("one");
        let viewers = Mesh::new(learners.workers() / size, size);
        Self {
            replicas: Replicas::new(learners.workers(), transport),
            learners,
            samplers,
            viewers,
            is_arranged_for_sampling: false,
            dispatcher: Dispatcher::new(
                samplers.data,
                spec.sampler.max_sequences,
                spec.sampler.kv_blocks,
            ),
            media: MediaRouter::new(viewers.data),
            costs: BTreeMap::new(),
        }
    }

    /// After a worker's error, cancels all sampling so that the group can serve other requests.
    fn recover(&mut self) -> Result<()> {
        if self.replicas.recover()? {
            let cancel = self.dispatcher.reset();
            self.send_to_all(&cancel)?;
        }
        Ok(())
    }

    /// Sends a request to a replica of `mesh`, after any of its images that the replica lacks.
    fn send(&mut self, mesh: Mesh, replica: usize, request: &Request) -> Result<()> {
        let viewers = replica * mesh.replica_size() / self.viewers.replica_size();
        for ahead in self.media.ahead_of(viewers, request)? {
            self.replicas.send(self.viewers, viewers, &ahead)?;
        }
        self.replicas.send(mesh, replica, request)
    }

    fn send_to_all(&mut self, request: &Request) -> Result<()> {
        self.replicas.send(Mesh::new(1, self.learners.workers()), 0, request)
    }

    /// Has the actor's weights moved into one phase's mesh, ahead of a request that needs them there.
    fn arrange(&mut self, for_sampling: bool) -> Result<()> {
        if self.samplers == self.learners || self.is_arranged_for_sampling == for_sampling {
            return Ok(());
        }
        self.is_arranged_for_sampling = for_sampling;
        self.send_to_all(&Request::Rearrange { for_sampling })
    }

    fn drop_media(&mut self, first_ids: Vec<u32>) -> Result<()> {
        let requests = self.media.drop_items(first_ids, self.dispatcher.queued_prompts())?;
        requests.iter().try_for_each(|(to, request)| self.replicas.send(self.viewers, *to, request))
    }

    fn costs(&self, role: Role) -> Costs {
        self.costs.get(&role).copied().unwrap_or_default()
    }

    /// The indices of each replica's rows.
    fn shares(&self, rows: &[&Sequence], costs: Costs) -> Result<Vec<Vec<usize>>> {
        balance(rows, self.learners.data, costs, self.media.items())
    }

    fn refill(&mut self) -> Result<()> {
        self.dispatcher.refill();
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        for (replica, request) in self.dispatcher.take_outbox() {
            if matches!(request, Request::Sample {}) {
                self.arrange(true)?;
            }
            self.send(self.samplers, replica, &request)?;
        }
        Ok(())
    }

    /// Passes a reply about sampling to the dispatcher, and returns any that someone awaits.
    fn route_reply(&mut self, replica: usize, reply: Reply) -> Option<Reply> {
        match reply {
            Reply::Sample(progress) => self.dispatcher.receive(replica, progress),
            Reply::Submit(()) | Reply::Cancel(()) | Reply::CancelSample(()) => {}
            Reply::AddMedia(()) | Reply::DropMedia(()) | Reply::Rearrange(()) => {}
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

    fn ask(&mut self, mesh: Mesh, request: Request) -> Result<Vec<Reply>> {
        self.ask_while(mesh, vec![request; mesh.data], &mut |_| {})
    }

    fn ask_each_worker(&mut self, request: Request) -> Result<Vec<Reply>> {
        self.ask(Mesh::new(self.learners.workers(), 1), request)
    }

    /// Sends each replica of `mesh` its request, and returns their replies once every worker is done.
    fn ask_while(
        &mut self,
        mesh: Mesh,
        requests: impl IntoIterator<Item = Request>,
        meanwhile: Meanwhile,
    ) -> Result<Vec<Reply>> {
        self.recover()?;
        for (replica, request) in requests.into_iter().enumerate() {
            if needs_learners_weights(&request) {
                self.arrange(false)?;
            }
            self.send(mesh, replica, &request)?;
        }
        meanwhile(None);
        let mut replies = Vec::from_iter((0..mesh.data).map(|_| None));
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
        let replies = self.ask_while(self.learners, requests, meanwhile)?;
        for (reply, rows) in replies.into_iter().zip(&shares) {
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
        let replies = self.ask_while(self.learners, requests, meanwhile)?;
        let mut parts = replies.into_iter().map(|reply| match reply {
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

    /// Each worker knows only the digests of the files that it wrote.
    fn save(&mut self, request: Request, meanwhile: Meanwhile) -> Result<Saved> {
        let each = Mesh::new(self.learners.workers(), 1);
        let replies = self.ask_while(each, vec![request; each.data], meanwhile);
        // After one writer's error the folder is removed, which must wait for the others.
        let replies = replies.inspect_err(|_| drop(self.recover()))?;
        let mut parts = replies.into_iter().map(|reply| match reply {
            Reply::Save(saved) => Ok(saved),
            _ => Err(mismatch()),
        });
        let mut whole = parts.next().expect("a worker")?;
        for part in parts {
            whole.digests.extend(part?.digests);
        }
        Ok(whole)
    }

    fn take_routes(&mut self, source: RouteSource) -> Result<RouteTrees> {
        let mut all = RouteTrees::default();
        let mesh = match source {
            RouteSource::Sampler { .. } => self.samplers,
            RouteSource::Scoring => self.learners,
        };
        for reply in self.ask(mesh, Request::TakeRoutes { source })? {
            let Reply::TakeRoutes(routes) = reply else { return Err(mismatch()) };
            all.merge(routes);
        }
        Ok(all)
    }

    /// The mean of the workers' replies to `Work`.
    fn work(&mut self) -> Result<f64> {
        let count = self.learners.workers();
        let seconds =
            self.ask_each_worker(Request::Work {})?.into_iter().map(|reply| match reply {
                Reply::Work(seconds) => Ok(seconds / count as f64),
                _ => Err(mismatch()),
            });
        seconds.sum()
    }

    fn take_tower_passes(&mut self) -> Result<TowerPasses> {
        let mut all = TowerPasses::default();
        for reply in self.ask_each_worker(Request::TakeTowerPasses {})? {
            let Reply::TakeTowerPasses(passes) = reply else { return Err(mismatch()) };
            all += passes;
        }
        Ok(all)
    }

    fn take_peak_memory(&mut self) -> Result<Option<PeakMemory>> {
        let replies = self.ask_each_worker(Request::TakePeakMemory {})?;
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
        let mesh = self.learners;
        if let Request::Load { load } = &request {
            self.costs.insert(load.role, Costs::of(load, mesh));
        }
        Ok(match request {
            Request::Load { .. }
            | Request::Copy { .. }
            | Request::Publish { .. }
            | Request::PrepareTransfer { .. }
            | Request::Transfer {}
            | Request::RecordRoutes { .. }
            | Request::Profile { .. } => {
                self.ask_while(mesh, vec![request; mesh.data], meanwhile)?.swap_remove(0)
            }
            // The bursts under way end first, and the next `Advance` returns what they finished.
            Request::Pause {} => {
                let mut replies = self.ask_while(mesh, vec![request; mesh.data], meanwhile)?;
                self.dispatcher.is_paused = true;
                replies.swap_remove(0)
            }
            Request::Save { .. } => Reply::Save(self.save(request, meanwhile)?),
            Request::Rearrange { for_sampling } => Reply::Rearrange(self.arrange(for_sampling)?),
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

/// A reward model shares no weights with the actor, so it scores while sampling goes on.
fn needs_learners_weights(request: &Request) -> bool {
    use Request::{Copy, Load, Save, Update};
    match request {
        Request::Score { score } => score.role != Role::RewardModel,
        other => matches!(other, Load { .. } | Save { .. } | Copy { .. } | Update { .. }),
    }
}

fn mismatch() -> Error {
    Error::internal("worker group", "a worker's reply is to another request")
}
