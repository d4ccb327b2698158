use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use ferl_base::{Error, Result, is_out_of_memory, panic_text, trace};
use ferl_kernels::cuda::Gpu;
use ferl_model::{Families, Model};
use ferl_params::{CollectiveFailed, Collectives, ProcessGroups, TensorOptions, Transfer};
use ferl_protocol::{
    Failure, Load, Meanwhile, Mesh, Reply, Request, Role, RouteSource, RouteTrees, Score, Scores,
    Side, Update, Updated, Worker, WorkerSpec,
};

use crate::loaded::LoadedModel;
use crate::logits::Logits;
use crate::machine;
use crate::meter::Meter;
use crate::phase::{Phase, Phases};
use crate::sampler::{Padding, Sampler};
use crate::sampling_layout::SamplingLayout;
use crate::visual::Encoders;

/// A worker that computes on the calling thread.
pub struct LocalWorker {
    process_groups: ProcessGroups,
    side: Side,
    world_rank: usize,
    options: TensorOptions,
    families: Families,
    models: Models,
    sampler: Sampler,
    /// The mesh in which this worker samples.
    sampling_mesh: Mesh,
    /// The actor in that mesh, unless it is the learner's.
    sampling_layout: Option<SamplingLayout>,
    /// Hold the images and videos, and the caches of their features, for all models.
    encoders: Encoders,
    /// Set while the routes of the actor's scoring are recorded.
    scored_routes: Option<RouteTrees>,
    /// What the last request has prepared. Any request but `Transfer` frees it.
    transfer: Option<Transfer>,
    logits: Logits,
    meter: Meter,
    /// The GPU, or `None` on a CPU. A failure to open it is the reply to every request.
    gpu: Result<Option<Rc<Gpu>>>,
    /// Tracks the step's phase on a GPU. `None` on a CPU.
    phases: Option<Phases>,
    /// The failure that made this worker leave a pass or an exchange, in which others may still wait.
    /// It is the reply to all later requests.
    loss: Option<Failure>,
}

#[derive(Default)]
struct Models(BTreeMap<Role, LoadedModel>);

impl Models {
    fn get(&mut self, role: Role) -> Result<&mut LoadedModel> {
        self.0.get_mut(&role).ok_or_else(|| Self::missing(role))
    }

    /// The actor that the sampler runs.
    fn sampled<'a>(&'a mut self, layout: &'a Option<SamplingLayout>) -> Result<&'a Model> {
        match layout {
            Some(layout) => Ok(&layout.model),
            None => Ok(&self.get(Role::Actor)?.model),
        }
    }

    fn missing(role: Role) -> Error {
        Error::internal("worker", format!("the model `{}` is not loaded", role.name()))
    }
}

impl LocalWorker {
    /// A worker that runs alone, with no collectives.
    pub fn new(spec: &WorkerSpec) -> Self {
        Self::among(ProcessGroups::unconnected(spec.rank), spec)
    }

    /// One of several, which must all be sent the requests that a worker group sends.
    pub fn with_collectives(spec: &WorkerSpec, collectives: Box<dyn Collectives>) -> Self {
        Self::among(ProcessGroups::new(spec.rank, machine::device(spec.device), collectives), spec)
    }

    /// Builds backbones from these families in place of the native ones.
    pub fn with_families(self, families: Families) -> Self {
        Self { families, ..self }
    }

    fn among(process_groups: ProcessGroups, spec: &WorkerSpec) -> Self {
        machine::prepare_process(spec.threads);
        let gpu = Gpu::open(machine::device(spec.device));
        let planned = spec.predicted.unwrap_or_default();
        Self {
            process_groups,
            side: spec.side,
            world_rank: spec.world_rank(),
            options: TensorOptions {
                device: machine::device(spec.device),
                kind: machine::kind(spec.precision),
            },
            families: Families::ALL,
            models: Models::default(),
            sampler: Sampler::new(spec.sampler),
            sampling_mesh: spec.sampling_mesh(),
            sampling_layout: None,
            encoders: Encoders::new(spec),
            scored_routes: None,
            transfer: None,
            logits: Logits::default(),
            meter: Meter::new(),
            phases: gpu.clone().ok().flatten().map(|gpu| Phases::new(gpu, planned)),
            gpu,
            loss: None,
        }
    }

    fn handle(&mut self, request: Request, meanwhile: &mut dyn FnMut()) -> Result<Reply> {
        let _entered = self.gpu.clone()?.map(|gpu| gpu.enter());
        let transfer = self.transfer.take().filter(|_| matches!(request, Request::Transfer {}));
        Ok(match request {
            Request::Load { load } => Reply::Load(self.load(*load)?),
            Request::Save { role, folder } => {
                self.sampler.release_cache_if_idle();
                Reply::Save(self.models.get(role)?.save(&folder)?)
            }
            Request::Copy { from, to } => Reply::Copy(self.copy(from, to)?),
            Request::AddMedia { item } => {
                self.encoders.add_item(item);
                Reply::AddMedia(())
            }
            Request::DropMedia { first_ids } => {
                self.encoders.drop_items(&first_ids);
                Reply::DropMedia(())
            }
            Request::Submit { requests } => Reply::Submit(
                requests.into_iter().try_for_each(|request| self.sampler.submit(request))?,
            ),
            Request::Cancel { requests } => {
                self.sampler.abort(&requests);
                Reply::Cancel(())
            }
            Request::CancelSample { request, sample } => {
                self.sampler.abort_sample(request, sample);
                Reply::CancelSample(())
            }
            Request::TakeDrawn {} => Reply::TakeDrawn(self.sampler.take_drawn()),
            Request::Advance {} => {
                self.enter_sampling();
                let actor = self.models.sampled(&self.sampling_layout)?;
                Reply::Advance(self.sampler.advance(actor, &mut self.logits)?)
            }
            Request::Sample {} => {
                self.enter_sampling();
                let actor = self.models.sampled(&self.sampling_layout)?;
                Reply::Sample(self.sampler.burst(actor, &mut self.logits)?)
            }
            Request::Pause {} => {
                self.sampler.release_cache();
                Reply::Pause(())
            }
            Request::Publish { version } => {
                self.sampler.publish(version);
                Reply::Publish(())
            }
            Request::PrepareTransfer { bucket } => {
                let actor = self.models.get(Role::Actor)?;
                self.transfer = Some(actor.prepare_transfer(self.side, bucket));
                Reply::PrepareTransfer(())
            }
            Request::Transfer {} => {
                let actor = self.models.get(Role::Actor)?;
                transfer.expect("a prepared transfer").run(&actor.model.params);
                Reply::Transfer(())
            }
            Request::Rearrange { for_sampling } => Reply::Rearrange(self.rearrange(for_sampling)?),
            Request::Score { score } => Reply::Score(self.score(&score, meanwhile)?),
            Request::RecordRoutes { source } => {
                // Tokens that earlier requests left in the cache would never be routed again.
                self.sampler.release_cache_if_idle();
                match source {
                    RouteSource::Sampler { requests } => self.sampler.record_routes(requests),
                    RouteSource::Scoring => self.scored_routes = Some(RouteTrees::default()),
                }
                Reply::RecordRoutes(())
            }
            Request::TakeRoutes { source } => Reply::TakeRoutes(match source {
                RouteSource::Sampler { .. } => self.sampler.take_routes(),
                RouteSource::Scoring => self.scored_routes.take().unwrap_or_default(),
            }),
            Request::Update { update } => Reply::Update(self.update(&update, meanwhile)?),
            Request::Work {} => {
                // The peak is that of the device's own GEMM, not of a GPU that is emulated on it.
                drop(_entered);
                let mut measure = || self.meter.take_work(self.options);
                Reply::Work(match &mut self.phases {
                    Some(phases) => phases.unmeasured(measure),
                    None => measure(),
                })
            }
            Request::TakeTowerPasses {} => Reply::TakeTowerPasses(self.encoders.take_passes()),
            Request::TakePeakMemory {} => {
                Reply::TakePeakMemory(self.phases.as_mut().map(Phases::take_peaks))
            }
            Request::Profile { folder } => {
                Reply::Profile(self.meter.profile(&folder, self.world_rank)?)
            }
        })
    }

    /// Parks what `phase` does not use.
    fn enter(&mut self, phase: Phase) {
        if let Some(phases) = &mut self.phases {
            phases.enter(
                phase,
                self.models.0.iter_mut().map(|(&role, loaded)| (role, &mut loaded.offloaded)),
            );
        }
    }

    /// Enters the sampling phase unless the sampler is idle, since the driver polls an idle one
    /// too.
    fn enter_sampling(&mut self) {
        if !self.sampler.is_idle() {
            self.enter(Phase::Sampling);
        }
    }

    /// The KV pool goes first, and the sampling phase parks what it does not use.
    fn rearrange(&mut self, for_sampling: bool) -> Result<()> {
        if self.sampling_layout.as_ref().is_none_or(|layout| layout.has_weights == for_sampling) {
            return Ok(());
        }
        self.sampler.release_cache();
        self.enter(Phase::Sampling);
        // Its rows are as wide as this worker's share of the vocabulary in the mesh that it leaves.
        self.logits = Logits::default();
        let actor = &mut self.models.get(Role::Actor)?.model;
        self.sampling_layout.iter_mut().for_each(|layout| layout.switch(actor));
        if actor.params.trains_tower() {
            self.encoders.forget_sampled();
        }
        Ok(())
    }

    /// Scores sequences. While responses are running the phase stays that of sampling, so the
    /// scoring model's weights are uploaded beside the KV pool.
    fn score(&mut self, score: &Score, meanwhile: &mut dyn FnMut()) -> Result<Vec<Scores>> {
        self.sampler.release_cache_if_idle();
        self.enter(if self.sampler.is_running() {
            Phase::Sampling
        } else {
            Phase::Scoring(score.role)
        });
        let routes = self.scored_routes.as_mut().filter(|_| score.role == Role::Actor);
        // One recording covers one set of weights, whatever their version.
        let routes = routes.map(|trees| trees.of_version(0));
        self.models.get(score.role)?.score(&mut self.logits, score, routes, meanwhile)
    }

    fn load(&mut self, load: Load) -> Result<()> {
        let role = load.role;
        if role == Role::Actor {
            self.sampler.padding = Padding::new(&load.padding_ids, self.options.device);
        }
        // Its weights stay on the device, so another model's can be compared with them. On the
        // samplers' own devices they only seem frozen.
        let actor = (role != Role::Actor && self.models.0.contains_key(&Role::Actor))
            .then_some(Role::Actor)
            .filter(|_| !matches!(self.side, Side::Samplers { .. }));
        let peer = load.shares_with.or(actor).map(|other| self.models.get(other)).transpose()?;
        let loaded = LoadedModel::load(
            load,
            self.families,
            self.process_groups.clone(),
            self.options,
            peer,
            &self.encoders.learners,
        )?;
        if role == Role::Actor {
            self.sampler.encoder = self.encoders.for_sampler(&loaded.encoder);
            if let Side::Alternating { samplers, bucket_bytes } = self.side {
                let groups = self.process_groups.in_mesh(samplers);
                self.sampling_layout =
                    Some(SamplingLayout::new(&loaded.model, self.families, groups, bucket_bytes)?);
            }
        }
        self.models.0.insert(role, loaded);
        Ok(())
    }

    fn copy(&mut self, from: Role, to: Role) -> Result<()> {
        self.sampler.release_cache_if_idle();
        let mut target = self.models.0.remove(&to).ok_or_else(|| Models::missing(to))?;
        let copied = self.models.get(from).map(|source| target.copy_trained(source));
        self.models.0.insert(to, target);
        copied
    }

    fn update(&mut self, update: &Update, meanwhile: &mut dyn FnMut()) -> Result<Updated> {
        if self.sampler.is_running() {
            return Err(Error::internal(
                "worker",
                "an update would change the weights under running responses",
            ));
        }
        self.sampler.release_cache_if_idle();
        self.enter(Phase::Updating(update.role));
        self.models.get(update.role)?.update(&mut self.logits, update, meanwhile)
    }

    /// As [`Worker::call`], and tells whose failure an error is.
    pub fn serve(&mut self, request: Request) -> Result<Reply, Failure> {
        self.serve_while(request, &mut || {})
    }

    /// libtorch's errors arrive as panics. They become errors that keep their text.
    fn serve_while(
        &mut self,
        request: Request,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Reply, Failure> {
        // The driver queues requests ahead. Their collectives would pair with the last pass's, and
        // they might find weights that are half rearranged.
        self.loss.clone().map_or(Ok(()), Err)?;
        let subject = format!("worker ({})", request.name());
        // The driver polls with these, so they would fill a trace. The sampler traces its passes.
        let is_poll = matches!(
            request,
            Request::AddMedia { .. }
                | Request::Submit { .. }
                | Request::Advance {}
                | Request::Sample {}
                | Request::TakeDrawn {}
        );
        let is_transfer = matches!(request, Request::Transfer {} | Request::Rearrange { .. });
        let mesh = match request {
            Request::Advance {} | Request::Sample {} => self.sampling_mesh,
            _ => self.process_groups.rank.mesh,
        };
        let _phase = (!is_poll).then(|| trace::phase(request.name()));
        let panic = match catch_unwind(AssertUnwindSafe(|| self.handle(request, meanwhile))) {
            Ok(reply) => return reply.map_err(Failure::Own),
            Err(panic) => panic,
        };
        if let Some(CollectiveFailed(error)) = panic.downcast_ref() {
            return Err(self.loss.insert(Failure::Collective(error.clone())).clone());
        }
        let text = panic_text(&*panic);
        let error = if is_out_of_memory(&text) {
            let remedy = "lower actor.ppo_max_token_len_per_gpu (data.max_token_len_per_gpu in sft) \
                          or rollout.gpu_memory_utilization, or set model.enable_gradient_checkpointing=true";
            Error::new(subject, text, remedy)
        } else {
            Error::internal(subject, text)
        };
        // Those at the other end would wait for this worker for ever.
        if is_transfer {
            return Err(self.loss.insert(Failure::Collective(error)).clone());
        }
        if mesh.has_joint_passes() {
            return Err(self.loss.insert(Failure::OutOfSync(error)).clone());
        }
        Err(Failure::Own(error))
    }
}

impl Worker for LocalWorker {
    fn call(&mut self, request: Request) -> Result<Reply> {
        self.call_while(request, &mut |_| {})
    }

    /// `meanwhile` runs between micro-batches.
    fn call_while(&mut self, request: Request, meanwhile: Meanwhile) -> Result<Reply> {
        self.serve_while(request, &mut || meanwhile(None)).map_err(
            |(Failure::Own(error) | Failure::Collective(error) | Failure::OutOfSync(error))| error,
        )
    }
}
