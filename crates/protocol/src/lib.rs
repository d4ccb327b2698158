//! The typed requests and replies between the driver and its workers.
//!
//! They are plain values with no tensors in them, so a worker may be in this process or another.

mod context;
mod folder;
mod learning;
mod loading;
mod lora;
mod media;
mod memory;
mod mesh;
mod mixers;
mod modules;
mod objective;
mod parts;
mod routes;
mod sampling;
mod spec;
mod splitting;
mod tally;
mod token_data;
mod tower;
mod transport;

use std::path::PathBuf;
use std::sync::Arc;

pub use context::{EvenSplit, HeadShare, MixerWidths};
use ferl_base::{Error, Result};
use ferl_media::Item;
pub use folder::ModelFolder;
pub use learning::{Classifier, Optimiser, Score, Scores, Sequence, Update, Updated};
pub use loading::{
    BucketLimit, Device, Digest, Digests, FILE_BYTES, INDEX_EXTENSION, Load, PassLimits, Precision,
    Role, SamplerLimits, Saved, WorkerSpec,
};
pub use lora::{Factors, Lora, LoraTarget, Weight, selects};
pub use media::{ItemTable, MediaSender, TowerPasses};
pub use memory::{Offload, Parking, PeakMemory, PhaseBytes};
pub use mesh::{Axis, Group, Mesh, Rank, Side};
pub use mixers::{AttentionSpec, MixerSpec, RecurrenceSpec};
pub use modules::{Frozen, ModuleSpec, ParamKind, ParamSpec, Split};
pub use objective::{ActorLoss, Aggregation, Loss, Objective, OldPolicy, PolicyTerm};
pub use parts::{Layout, Part, Stored};
pub use routes::{RouteNode, RouteSource, RouteTree, RouteTrees, Routes, UNROUTED};
pub use sampling::{
    Alternatives, Completion, Drawn, Finish, Generate, Report, Sampler, SamplingParams,
    StreamingSampler, Token,
};
use serde::{Deserialize, Serialize};
pub use spec::{
    BackboneKind, BucketSpec, HeadSpec, ModelSpec, ModuleId, MropeSpec, Output, PositionLimit,
    RoutingSpec, VisualSpec, Width,
};
pub use tally::{Statistic, Tally};
pub use token_data::TokenData;
pub use tower::{TowerCaches, TowerCost, TowerSpec};
pub use transport::{Answer, Failure, Progress, Transport};

/// What the driver does while it waits for a reply. It gets the samplers if they are free to serve
/// requests, which they are only on devices of their own.
pub type Meanwhile<'a> = &'a mut dyn FnMut(Option<&mut dyn Worker>);

/// Holds models, and samples from, scores with and updates them.
pub trait Worker {
    fn call(&mut self, request: Request) -> Result<Reply>;

    /// As [`Self::call`], and runs `meanwhile` now and then until the reply is there.
    fn call_while(&mut self, request: Request, _meanwhile: Meanwhile) -> Result<Reply> {
        self.call(request)
    }
}

/// Declares each request with its reply, and a method of `dyn Worker` that pairs the two.
macro_rules! requests {
    ($($(#[$doc:meta])* $name:ident, fn $method:ident($($field:ident: $type:ty),*) -> $reply:ty;)*) => {
        #[derive(Debug, Clone, Serialize, Deserialize)]
        pub enum Request {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        #[derive(Debug, Serialize, Deserialize)]
        pub enum Reply {
            $($name($reply),)*
        }

        impl Request {
            /// For reports of what a worker was doing.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name { .. } => stringify!($method),)*
                }
            }
        }

        impl dyn Worker + '_ {
            $($(#[$doc])* pub fn $method(&mut self, $($field: $type),*) -> Result<$reply> {
                match self.call(Request::$name { $($field),* })? {
                    Reply::$name(reply) => Ok(reply),
                    _ => Err(Error::internal(stringify!($method), "the reply is to another request")),
                }
            })*
        }
    };
}

requests! {
    /// Reads a model, and with it any optimiser state.
    Load, fn load(load: Box<Load>) -> ();
    /// Writes a model's weights and any optimiser state.
    Save, fn save(role: Role, folder: PathBuf) -> Saved;
    /// Gives a frozen model the present weights of a trained one.
    Copy, fn copy(from: Role, to: Role) -> ();
    /// Holds an image or a video, whose visual ids later requests may have. See [`MediaSender`].
    AddMedia, fn add_media(item: Arc<Item>) -> ();
    /// Lets go of the items whose visual ids begin with these. Running responses go on.
    DropMedia, fn drop_media(first_ids: Vec<u32>) -> ();
    /// Queues prompts for the actor.
    Submit, fn submit(requests: Vec<Generate>) -> ();
    /// Drops whatever is queued or running for these requests.
    Cancel, fn cancel(requests: Vec<u64>) -> ();
    /// The same for one sample of a request.
    CancelSample, fn cancel_sample(request: u64, sample: usize) -> ();
    /// Runs one pass of the sampler, and returns the responses that it finished.
    Advance, fn advance() -> Vec<Completion>;
    /// Runs several passes, and takes the tokens drawn. A worker group asks this of a distant worker.
    Sample, fn sample() -> Progress;
    /// The tokens drawn since the last call, for requests that asked for them.
    TakeDrawn, fn take_drawn() -> Drawn;
    /// Frees the KV pool for scoring, updating or saving on the sampler's devices. Unfinished
    /// responses go on at the next `Advance`, which computes their past again.
    Pause, fn pause() -> ();
    /// From now on the sampler draws with the actor's present weights, and calls them `version`.
    /// Nothing that other weights have computed is used again.
    Publish, fn publish(version: u64) -> ();
    /// On separate devices, makes all that the next request, a `Transfer`, needs.
    PrepareTransfer, fn prepare_transfer(bucket: BucketLimit) -> ();
    /// Learners send the actor's trainable weights, and samplers take them in place of their own.
    Transfer, fn transfer() -> ();
    /// Workers that have a mesh for each phase move the actor's weights into the sampler's, or back
    /// into the learner's. That pauses sampling. A worker group asks this of all its workers at once.
    Rearrange, fn rearrange(for_sampling: bool) -> ();
    /// Log-probs or values, without gradients.
    Score, fn score(score: Score) -> Vec<Scores>;
    /// From now on, records the experts that the actor's tokens are routed to.
    RecordRoutes, fn record_routes(source: RouteSource) -> ();
    /// The routes that were recorded since the last call. That ends the recording of scoring, while
    /// the sampler's goes on.
    TakeRoutes, fn take_routes(source: RouteSource) -> RouteTrees;
    /// One optimiser step.
    Update, fn update(update: Box<Update>) -> Updated;
    /// The seconds that the multiplications since the last call would take at the devices' peak.
    Work, fn work() -> f64;
    /// What all models' vision towers have computed since the last call.
    TakeTowerPasses, fn take_tower_passes() -> TowerPasses;
    /// Each phase's peak since the last call, on the fullest GPU. `None` on a CPU.
    TakePeakMemory, fn take_peak_memory() -> Option<PeakMemory>;
    /// Each worker with a process of its own writes a trace into this folder from now on.
    Profile, fn profile(folder: PathBuf) -> ();
}
