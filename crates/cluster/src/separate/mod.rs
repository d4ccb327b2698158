//! Samplers and learners on separate devices, behind the interface of a single worker.

mod split;

use std::sync::Arc;

use ferl_base::Result;
use ferl_media::MediaStore;
use ferl_protocol::{
    BucketLimit, Load, Meanwhile, MediaSender, Offload, PeakMemory, Reply, Request, Role,
    RouteSource, Transport, Worker, WorkerSpec,
};

use crate::group::WorkerGroup;

/// Two worker groups, each with its own mesh.
///
/// The samplers hold a frozen copy of the actor, whose weights `Publish` replaces, and any reward
/// model. The learners hold the actor and all other models.
pub struct SeparateWorkers {
    learners: Box<dyn Worker>,
    samplers: Box<dyn Worker>,
    /// The learners' share of all workers.
    learners_share: f64,
    bucket: BucketLimit,
    /// Whether the actor may have changed since the samplers got its weights.
    has_new_weights: bool,
}

impl SeparateWorkers {
    /// The specs are those of any worker of each side, and `transport` reaches them all by their
    /// world ranks. Each side is sent the items of `media` that its requests show.
    pub fn new(
        learners: &WorkerSpec,
        samplers: &WorkerSpec,
        transport: Box<dyn Transport>,
        media: Option<Arc<MediaStore>>,
        bucket_bytes: u64,
    ) -> Self {
        let group = |spec, transport| -> Box<dyn Worker> {
            let group = Box::new(WorkerGroup::new(spec, Box::new(transport)));
            match &media {
                Some(store) => Box::new(MediaSender::new(group, store.clone())),
                None => group,
            }
        };
        let count = learners.rank.mesh.workers();
        let [to_learners, to_samplers] = split::split(transport, count);
        Self {
            learners: group(learners, to_learners),
            samplers: group(samplers, to_samplers),
            learners_share: count as f64 / learners.world_size() as f64,
            bucket: BucketLimit { bytes: bucket_bytes, precision: samplers.precision },
            has_new_weights: false,
        }
    }

    /// Has both sides work at once. The samplers get their request while the learners' is under way.
    fn ask_each(&mut self, requests: [Request; 2], meanwhile: Meanwhile) -> Result<[Reply; 2]> {
        let [to_learners, to_samplers] = requests;
        let mut ask_samplers = || self.samplers.call_while(to_samplers.clone(), meanwhile);
        let mut second = None;
        let first = self.learners.call_while(to_learners, &mut |_| {
            second.get_or_insert_with(&mut ask_samplers);
        })?;
        Ok([first, second.unwrap_or_else(ask_samplers)?])
    }

    fn ask_both(&mut self, request: Request, meanwhile: Meanwhile) -> Result<Reply> {
        let [first, second] = self.ask_each([request.clone(), request], meanwhile)?;
        Ok(match (first, second) {
            (Reply::Work(learning), Reply::Work(sampling)) => {
                Reply::Work(sampling + self.learners_share * (learning - sampling))
            }
            (Reply::TakeTowerPasses(mut passes), Reply::TakeTowerPasses(more)) => {
                passes += more;
                Reply::TakeTowerPasses(passes)
            }
            (Reply::TakePeakMemory(a), Reply::TakePeakMemory(b)) => {
                Reply::TakePeakMemory(a.into_iter().chain(b).reduce(PeakMemory::max))
            }
            (empty, _) => empty,
        })
    }

    fn load_actor(&mut self, load: Box<Load>, meanwhile: Meanwhile) -> Result<Reply> {
        let frozen = Box::new(Load { trained: false, offload: Offload::NONE, ..*load.clone() });
        let [reply, _] =
            self.ask_each([load, frozen].map(|load| Request::Load { load }), meanwhile)?;
        self.has_new_weights = false;
        Ok(reply)
    }

    /// No worker starts to exchange weights until all have finished their bursts and are ready. So
    /// one that fails leaves no other waiting for it, and the learners can still save.
    fn publish(&mut self, version: u64, meanwhile: Meanwhile) -> Result<Reply> {
        if self.has_new_weights {
            self.ask_both(Request::PrepareTransfer { bucket: self.bucket }, meanwhile)?;
            self.ask_both(Request::Transfer {}, meanwhile)?;
            self.has_new_weights = false;
        }
        self.samplers.call_while(Request::Publish { version }, meanwhile)
    }

    fn ask_learners(&mut self, request: Request, meanwhile: Meanwhile) -> Result<Reply> {
        self.has_new_weights |= match &request {
            Request::Update { update } => update.role == Role::Actor,
            Request::Copy { to, .. } => *to == Role::Actor,
            _ => false,
        };
        self.learners.call_while(request, &mut |_| meanwhile(Some(self.samplers.as_mut())))
    }
}

impl Worker for SeparateWorkers {
    fn call(&mut self, request: Request) -> Result<Reply> {
        self.call_while(request, &mut |_| {})
    }

    fn call_while(&mut self, request: Request, meanwhile: Meanwhile) -> Result<Reply> {
        match request {
            Request::Pause {} => Ok(Reply::Pause(())),
            Request::Publish { version } => self.publish(version, meanwhile),
            Request::Load { load } if load.role == Role::Actor => self.load_actor(load, meanwhile),
            request => match recipient(&request) {
                Recipient::Learners => self.ask_learners(request, meanwhile),
                Recipient::Samplers => self.samplers.call_while(request, meanwhile),
                Recipient::Both => self.ask_both(request, meanwhile),
            },
        }
    }
}

enum Recipient {
    Learners,
    Samplers,
    Both,
}

fn recipient(request: &Request) -> Recipient {
    let holder = |role| match role {
        Role::RewardModel => Recipient::Samplers,
        Role::Actor | Role::Reference | Role::Critic => Recipient::Learners,
    };
    match request {
        Request::Load { load } => holder(load.role),
        Request::Score { score } => holder(score.role),
        Request::Save { role, .. } => holder(*role),
        Request::Update { .. } | Request::Copy { .. } | Request::Rearrange { .. } => {
            Recipient::Learners
        }
        Request::RecordRoutes { source } | Request::TakeRoutes { source } => match source {
            RouteSource::Sampler { .. } => Recipient::Samplers,
            RouteSource::Scoring => Recipient::Learners,
        },
        Request::Submit { .. }
        | Request::Cancel { .. }
        | Request::CancelSample { .. }
        | Request::Advance {}
        | Request::Sample {}
        | Request::TakeDrawn {}
        | Request::Pause {}
        | Request::Publish { .. } => Recipient::Samplers,
        Request::AddMedia { .. }
        | Request::DropMedia { .. }
        | Request::PrepareTransfer { .. }
        | Request::Transfer {}
        | Request::Work {}
        | Request::TakeTowerPasses {}
        | Request::TakePeakMemory {}
        | Request::Profile { .. } => Recipient::Both,
    }
}
